"""Loading, tokenising and saved populations, each in turn with its baseline. Usage: data.py TEXT SENTENCEPIECE_MODEL"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import optax
import psutil
import sentencepiece

import fedexec as fx

FEATURES = 20


def compare(name, ours, baseline, runs=7):
    ours(), baseline()
    seconds = np.array([[timed(action) for action in (ours, baseline)] for _ in range(runs)])
    ratios, (a, b) = seconds[:, 0] / seconds[:, 1], np.median(seconds, 0)
    in_all = seconds[:, 0].sum() / seconds[:, 1].sum()
    print(f"{name}: {a:.4f} s against {b:.4f} s; median ratio {np.median(ratios):.2f}x, of total time {in_all:.2f}x")


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def tables(folder):
    text, shuffled = "'user' ||", "hash(range) % ({rows} // 50)"
    for rows, kind, owner in [
        (5_000_000, "text ids, in random order", text + shuffled),
        (5_000_000, "number ids, in random order", shuffled),
        (5_000_000, "text ids, client by client", text + "range // 50"),
        (5_000_000, "number ids, client by client", "range // 50"),
        (500_000, "text ids, in random order", text + shuffled),
    ]:
        path = str(folder / "table.csv")
        numbers = ", ".join(f"round(random() * 100, 3) AS x{index}" for index in range(6))
        query = f"SELECT {owner.format(rows=rows)} AS who, {numbers}, range % 10 AS y FROM range({rows})"
        duckdb.sql(query).write_csv(path)
        name = f"a CSV of {rows:,} rows, with {kind}"
        compare(name, lambda path=path: fx.data.load(path, "who"), lambda path=path: duckdb.read_csv(path).fetchnumpy())


def text(path, model):
    ours, package = fx.data.SentencePiece(model), sentencepiece.SentencePieceProcessor(model)
    lines = Path(path).read_text().splitlines()
    for texts in (lines[:1000], lines, lines * 10):
        compare(
            f"tokenising {len(texts):,} lines",
            lambda x=texts: ours.tokenize(x),
            lambda x=texts: package.encode(x),
            max(400_000 // len(texts), 5),
        )


def population(folder, clients):
    def parts():
        random = np.random.default_rng(0)
        for first in range(0, clients, 100_000):
            who = np.repeat(np.arange(first, min(first + 100_000, clients)), 20)
            x = random.standard_normal((len(who), FEATURES), np.float32)
            yield fx.data.load({"who": who, "x": x, "y": x.sum(1)}, "who")

    fx.data.save(folder / str(clients), parts())
    data, seeds = fx.data.load(folder / str(clients)), itertools.count()
    algorithm = fx.learning.fed_avg(
        lambda w, rows, key: (rows["x"] @ w - rows["y"]) ** 2, optax.sgd(0.01), batch_size=10
    )
    state = algorithm.init(np.zeros(FEATURES, "f4"))
    return lambda: algorithm.step(state, data.sample(100, next(seeds)))


with tempfile.TemporaryDirectory() as scratch:
    large, small = (population(Path(scratch), clients) for clients in (1_000_000, 1000))
    large(), small()
    before = psutil.Process().memory_info().rss
    compare("a round of 100 among 1,000,000 saved clients, and among 1,000", large, small, 500)
    print(f"memory grew by {(psutil.Process().memory_info().rss - before) / 1e6:.0f} MB in those rounds")
    text(*sys.argv[1:])
    tables(Path(scratch))
