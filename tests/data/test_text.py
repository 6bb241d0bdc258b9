import io
import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sentencepiece
from scipy import stats

import fedexec as fx
from fedexec.data import SentencePiece, Tokens
from fedexec.data.text import _sentencepiece

WORDS = "the then there these other mother nothing thing think in inn on one none note not tone stone".split()  # noqa: SIM905
TEXTS = ["the other one", "", "nothing in there", "stone é日 note"]


def trained(**options):
    random, model = np.random.default_rng(0), io.BytesIO()
    lines = (" ".join(random.choice(WORDS, 5)) for _ in range(300))
    options = {"vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **options)
    return model.getvalue()


MODEL = trained()
TOKENIZER, PACKAGE = SentencePiece(MODEL), sentencepiece.SentencePieceProcessor(model_proto=MODEL)


@pytest.mark.parametrize("out_type", [int, str])
def test_markers_are_reversed_too(out_type, monkeypatch):
    monkeypatch.setattr(_sentencepiece, "_TEXTS_AT_ONCE", 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    options = {"add_bos": True, "add_eos": True, "out_type": out_type}
    tokens = TOKENIZER.tokenize(np.array(TEXTS), reverse=True, **options)
    assert tokens.tolist() == [row[::-1] for row in PACKAGE.encode(TEXTS, **options)]
    assert tokens.row_splits.tolist() == np.cumsum([0, *map(len, tokens)]).tolist()
    assert TOKENIZER.detokenize(tokens, reverse=True)[:3] == TEXTS[:3]


def test_candidates_offsets_and_the_vocabulary():
    found = TOKENIZER.tokenize(TEXTS[::2], nbest_size=3, return_nbest=True)
    assert found.tolist() == [row for text in TEXTS[::2] for row in PACKAGE.nbest_encode(text, nbest_size=3)]
    for text in (TEXTS[3], TEXTS[3].encode()):
        pieces, starts, ends = TOKENIZER.tokenize_with_offsets([text], out_type=str)
        unknown = pieces[0].tolist().index("é日")
        assert text[starts[0][unknown] : ends[0][unknown]] in ("é日", "é日".encode())
    assert TOKENIZER.piece_to_id(TOKENIZER.id_to_piece([2, 5])) == [TOKENIZER.eos_id, 5]
    assert len(TOKENIZER.tokenize([])) == 0


@pytest.mark.parametrize(
    ("model", "nbest_size", "alpha"),
    [
        ({}, -1, 0.3),
        ({}, 5, 0.2),
        ({"byte_fallback": True, "vocab_size": 296}, -1, 0.3),
        ({"model_type": "bpe", "user_defined_symbols": ["ot"]}, -1, 0.3),
    ],
)
def test_seeded_sampling_has_the_packages_distribution(model, nbest_size, alpha):
    tokenizer, texts = SentencePiece(trained(**model)), ["there é日 note"] * 5000
    ours, theirs = (
        Counter(map(tuple, tokenizer.tokenize(texts, nbest_size, alpha, seed).tolist())) for seed in (0, None)
    )
    table = np.array([[ours[split], theirs[split]] for split in ours | theirs])
    common = table[table.sum(1) > 20]
    assert (len(common) > 1, common.sum() > 9000) == (True, True)
    assert stats.chi2_contingency(common).pvalue > 1e-8


def test_a_seed_repeats_in_any_thread_or_process_with_options_by_row(tmp_path):
    texts, sizes = [TEXTS[2]] * 60, [0, -1, 4] * 20

    def sampled(seed):
        return TOKENIZER.tokenize(texts, sizes, np.linspace(0, 0.3, 60), seed, add_eos=bool(seed % 2)).tolist()

    expected = list(map(sampled, range(8)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sampled, range(8))) == expected
    assert expected[0] != expected[2]
    assert expected[0][::3] == PACKAGE.encode(texts[::3])
    assert all(row in PACKAGE.nbest_encode(texts[0], nbest_size=4) for row in expected[0][2::3])
    (tmp_path / "model").write_bytes(MODEL)
    code = f"import fedexec as fx; print(fx.data.SentencePiece('model').tokenize({texts}, -1, 0.1, 5).tolist())"
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True).stdout
    assert json.loads(printed) == TOKENIZER.tokenize(texts, -1, 0.1, 5).tolist()


def test_windows():
    tokens = Tokens.of([[1, 2, 3], [9], [4, 5, 6], []])
    data = tokens.windows(["a", 7, "a", "quiet"], 4, overlap=1, pad=-1)
    assert {client: data[client]["tokens"].tolist() for client in data} == {
        "a": [[1, 2, 3, 4], [4, 5, 6, -1]],
        7: [[9, -1, -1, -1]],
        "quiet": [],
    }
    assert (data["a"]["mask"] == (data["a"]["tokens"] > 0)).all()
    assert tokens.windows("aaaa", 7).row_counts.tolist() == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SentencePiece(b""), "empty"),
        (lambda: SentencePiece(MODEL[:-5]), "damaged"),
        (lambda: SentencePiece("absent.model"), "No such file"),
        (lambda: TOKENIZER.tokenize(TEXTS, [2] * 4, return_nbest=True), "one number from 1"),
        (lambda: TOKENIZER.tokenize(TEXTS, return_nbest=True), "one number from 1"),
        (lambda: TOKENIZER.tokenize(TEXTS, [2, 2]), "each of the 4 texts"),
        (lambda: TOKENIZER.tokenize(TEXTS, 513), "at most 512"),
        (lambda: TOKENIZER.tokenize(["a", None]), "strings or bytes"),
        (lambda: TOKENIZER.detokenize([[10**6]]), "ids below"),
        (lambda: TOKENIZER.id_to_piece(-1), "from 0"),
        (lambda: TOKENIZER.tokenize(TEXTS).windows(["a"], 4), "one client for each row"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(fx.DataError, match=message):
        call()
