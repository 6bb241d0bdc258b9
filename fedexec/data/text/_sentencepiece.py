"""SentencePiece tokenising, with TensorFlow Text's options."""

import os
import random
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedexec.data._extras import imported
from fedexec.data._seeds import generator
from fedexec.data.text._sampling import Sampler, parsed_model
from fedexec.data.text._tokens import Tokens, listed
from fedexec.language._errors import DataError, bad_data

_MOST_CANDIDATES = 512  # the package's limit
_TEXTS_AT_ONCE = 512  # so few that their lists die young, and start no full garbage collection


class SentencePiece:
    """A model from a path or from bytes. It keeps no options, so threads may share it."""

    def __init__(self, model: str | os.PathLike[str] | bytes) -> None:
        package = imported("sentencepiece", "text", "SentencePiece")
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else "these bytes"
        try:
            data = (
                Path(model).expanduser().read_bytes()
                if isinstance(model, str | os.PathLike)
                else bytes(memoryview(model))
            )
            if not data:
                raise ValueError("it is empty")
            self._processor = package.SentencePieceProcessor(model_proto=data)
            # A file that is cut between two pieces still parses, but lacks the settings that come last.
            if not parsed_model(data).HasField("normalizer"):
                raise ValueError("it is cut short")
        except (OSError, RuntimeError, ValueError, TypeError) as error:
            reason = (
                "it is damaged, or no model" if isinstance(error, RuntimeError) else getattr(error, "strerror", error)
            )
            raise DataError(f"Cannot load {name} as a SentencePiece model: {reason}.") from error
        self.vocab_size: int = self._processor.vocab_size()
        self.unk_id, self.bos_id, self.eos_id, self.pad_id = (
            int(getattr(self._processor, f"{name}_id")()) for name in ("unk", "bos", "eos", "pad")
        )

    def tokenize(
        self,
        texts: Iterable[str | bytes] | str,
        nbest_size: Any = 0,
        alpha: Any = 1.0,
        seed: Any = None,
        add_bos: bool = False,
        add_eos: bool = False,
        reverse: bool = False,
        return_nbest: bool = False,
        out_type: type = int,
    ) -> Tokens:
        """One row of tokens for each text.

        Args:
            texts: One string counts as a list of one.
            nbest_size: 0 or 1 gives the best split, more samples from that many, and a negative value from all. It and
                `alpha` may have one value for each text.
            alpha: A split's probability is raised to this power. For a BPE model, it is the chance of skipping a merge.
            seed: Makes sampling repeat, in any process and with any number of threads.
            add_bos: Start each row with the model's BOS.
            add_eos: End each row with its EOS.
            reverse: Reverse each row, with those two.
            return_nbest: Give each text's `nbest_size` best splits as consecutive rows; fewer if it has no more.
            out_type: `int` for ids, or `str` for pieces.
        """
        texts = _listed(texts)
        if out_type not in (int, str):
            raise bad_data(f"tokenize got out_type={out_type!r}", "Pass int or str.")
        sizes, alphas = (
            _per_text("nbest_size", nbest_size, len(texts), "iu"),
            _per_text("alpha", alpha, len(texts), "iuf"),
        )
        if sizes.max(initial=0) > _MOST_CANDIDATES or (return_nbest and (np.ndim(nbest_size) or nbest_size < 1)):
            wanted = "With return_nbest, pass one number from 1 to" if return_nbest else "Pass at most"
            raise bad_data(f"tokenize got nbest_size={nbest_size!r:.60}", f"{wanted} {_MOST_CANDIDATES}.")
        self._require_markers(add_bos, add_eos)
        # The package reverses first and then adds the markers, so it gets no `reverse`.
        options = {"add_bos": bool(add_bos), "add_eos": bool(add_eos), "out_type": out_type}
        dtype = np.int32 if out_type is int else object
        try:
            if return_nbest:
                found = self._processor.nbest_encode(texts, nbest_size=int(nbest_size), **options)
                tokens = Tokens.of([row for candidates in found for row in candidates], dtype)
            elif np.any((sizes < 0) | (sizes > 1)):
                tokens = Tokens.of(self._sampled(texts, sizes, alphas, seed, options), dtype)
            else:
                tokens = self._best(texts, options, dtype)
        except (TypeError, UnicodeError):
            raise bad_data(
                "tokenize needs strings or bytes, with no lone surrogate", "Remove None and NaN first."
            ) from None
        except RuntimeError as error:
            raise bad_data(f"This model cannot do that: {error}", "Candidates need a unigram model.") from error
        return _reversed(tokens) if reverse else tokens

    def tokenize_with_offsets(
        self, texts: Iterable[str | bytes] | str, out_type: type = int
    ) -> tuple[Tokens, Tokens, Tokens]:
        """The best split, and where each token starts and ends: in characters of a `str`, or in bytes of `bytes`."""
        tokens = self.tokenize(texts := _listed(texts), out_type=out_type)
        found = self._processor.encode(texts, out_type="offset_mapping") if texts else []
        starts, ends = (Tokens.of([[span[side] for span in row["offsets"]] for row in found]) for side in (0, 1))
        return tokens, starts, ends

    def detokenize(
        self, tokens: Tokens | Iterable[Any], add_bos: bool = False, add_eos: bool = False, reverse: bool = False
    ) -> list[str]:
        """The text of each row of ids or pieces. BOS and EOS have no text, so only `reverse` matters."""
        try:
            rows = [np.asarray(row).tolist() for row in tokens] if not isinstance(tokens, Tokens) else tokens.tolist()
            return [self._processor.decode(row[::-1] if reverse else row[:]) if row[:] else "" for row in rows]
        except (IndexError, TypeError, RuntimeError) as error:
            raise bad_data(
                f"detokenize got no valid tokens: {error}", f"Pass rows of ids below {self.vocab_size}."
            ) from None

    def id_to_piece(self, ids: Any) -> Any:
        """Takes one id, or a list."""
        array = np.asarray(ids)
        if array.size and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= self.vocab_size):
            raise bad_data(f"id_to_piece got {ids!r:.60}", f"Pass integers from 0 to {self.vocab_size - 1}.")
        return list(map(self.id_to_piece, array)) if array.ndim else self._processor.id_to_piece(int(array))

    def piece_to_id(self, pieces: Any) -> Any:
        """Takes one piece, or a list. An unknown one gives `unk_id`."""
        return self._processor.piece_to_id(pieces) if isinstance(pieces, str) else list(map(self.piece_to_id, pieces))

    def _best(self, texts: list[Any], options: dict[str, Any], dtype: Any) -> Tokens:
        """One batch is made into arrays while others are split, which needs no GIL."""
        batches = [texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE)]
        if len(batches) < 4 * (cores := os.cpu_count() or 1):
            return Tokens.of(self._processor.encode(texts, **options) if texts else [], dtype)
        with ThreadPoolExecutor(cores, "fedexec tokenize") as pool:
            parts = list(
                pool.map(
                    lambda batch: Tokens.of(self._processor.encode(batch, num_threads=1, **options), dtype), batches
                )
            )
        lengths = np.concatenate([[0], *[np.diff(part.row_splits) for part in parts]])
        return Tokens(np.concatenate([part.values for part in parts]), np.cumsum(lengths))

    def _sampled(
        self, texts: list[Any], sizes: Any, alphas: Any, seed: Any, options: dict[str, Any]
    ) -> list[list[Any]]:
        groups, rows = defaultdict[tuple[int, float], list[int]](list), dict[int, list[Any]]()
        for index, setting in enumerate(
            zip(*[np.broadcast_to(x, len(texts)).tolist() for x in (sizes, alphas)], strict=True)
        ):
            groups[setting if setting[0] not in (0, 1) else (0, 1.0)].append(index)
        seeds = None if seed is None else generator(seed).integers(2**63, size=len(texts)).tolist()
        for (size, alpha), members in groups.items():
            if size and seeds:
                rows |= {i: self._seeded(texts[i], size, alpha, seeds[i], **options) for i in members}
            else:
                sampling = {"enable_sampling": True, "nbest_size": max(size, -1), "alpha": float(alpha)} if size else {}
                rows.update(
                    zip(
                        members, self._processor.encode([texts[i] for i in members], **options, **sampling), strict=True
                    )
                )
        return [rows[index] for index in range(len(texts))]

    def _seeded(
        self, text: Any, size: int, alpha: float, seed: int, add_bos: bool, add_eos: bool, out_type: type
    ) -> Any:
        markers = [
            [self.id_to_piece(marker)] if wanted else []
            for marker, wanted in ((self.bos_id, add_bos), (self.eos_id, add_eos))
        ]
        pieces = [*markers[0], *self._sampler.sample(text, size, alpha, random.Random(seed)), *markers[1]]
        return pieces if out_type is str else self.piece_to_id(pieces)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._processor)

    def _require_markers(self, add_bos: bool, add_eos: bool) -> None:
        if (add_bos and self.bos_id < 0) or (add_eos and self.eos_id < 0):
            raise bad_data("This model has no BOS or no EOS piece", "Leave out add_bos or add_eos.")


def _listed(texts: Any) -> list[Any]:
    return [texts] if isinstance(texts, str | bytes) or not isinstance(texts, Iterable) else listed(texts)


def _per_text(name: str, value: Any, count: int, kinds: str) -> Any:
    array = np.asarray(value)
    if array.shape not in ((), (count,)) or (
        array.size and (array.dtype.kind not in kinds or not np.isfinite(array).all())
    ):
        number = "number" if "f" in kinds else "integer"
        raise bad_data(
            f"tokenize got {name}={value!r:.60}", f"Pass one {number}, or one for each of the {count} texts."
        )
    return array


def _reversed(tokens: Tokens) -> Tokens:
    splits = tokens.row_splits
    mirrored = np.repeat(splits[:-1] + splits[1:] - 1, np.diff(splits)) - np.arange(splits[-1])
    return Tokens(tokens.values[mirrored], splits)
