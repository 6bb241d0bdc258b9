"""What each algorithm and aggregator costs beside FedAvg, on the MLP job. Usage: learning.py [NAME...]

All take turns in one process, in a new order each round.
A ratio is the median over the rounds after the first, with their range.
"""

import sys
import tempfile
import time
from itertools import pairwise

import numpy as np
import optax
from workloads import LEARNING_RATE, WORKLOADS, jax_losses

import fedexec as fx
from fedexec import aggregators, learning

ROUNDS = 30

job = WORKLOADS["mlp"]
data = fx.data.FederatedDataset({client: {"x": x, "y": y} for client, (x, y) in enumerate(job.clients())})
private = {"noise_multiplier": 1.0, "clip_norm": 0.1, "expected_clients": job.cohort}


def built(algorithm=learning.fed_avg, **options):
    def loss(weights, rows, key):
        return jax_losses(weights, rows["x"], rows["y"])

    return algorithm(loss, optax.sgd(LEARNING_RATE), batch_size=job.batch_size, shuffle=False, **options)


CONTENDERS = {
    "fed_avg": built(),
    "fed_prox": built(learning.fed_prox, mu=0.01),
    "scaffold": built(learning.scaffold, population=len(data)),
    "fed_nova": built(learning.fed_nova),
    "fed_sgd": built(learning.fed_sgd),
    "personal": built(personal=["4", "5"]),
    "clipped": built(aggregator=aggregators.clipped(aggregators.mean(), 0.1)),
    "adaptively_clipped": built(aggregator=aggregators.adaptively_clipped(aggregators.mean())),
    "dp_mean": built(aggregator=aggregators.dp_mean(**private)),
    "quantized": built(aggregator=aggregators.quantized(aggregators.mean())),
    "median": built(aggregator=aggregators.median()),
    "trimmed_mean": built(aggregator=aggregators.trimmed_mean()),
    "krum": built(aggregator=aggregators.krum()),
}


def show(name, seconds, base):
    ratios = np.divide(seconds, base)
    print(f"{name:32} {np.median(seconds):.3f} s  {np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})")


def steps(names):
    states, seconds = {name: CONTENDERS[name].init(job.weights()) for name in names}, {name: [] for name in names}
    for index in range(ROUNDS):
        cohort = data.select(job.sample(index, len(data)))
        for name in np.random.default_rng(index).permutation(names).tolist():
            started = time.perf_counter()
            states[name], _ = CONTENDERS[name].step(states[name], cohort)
            seconds[name].append(time.perf_counter() - started)
    for name in names:
        show(name, seconds[name][1:], seconds["fed_avg"][1:])


def round_in_train(name, directory=None):
    algorithm, ends = CONTENDERS[name], []
    options = {"callbacks": [lambda state, metrics: ends.append(time.perf_counter())], "progress": False}
    learning.train(algorithm, algorithm.init(job.weights()), data, ROUNDS, job.cohort, directory, **options)
    return np.mean([end - start for start, end in pairwise(ends[:-1])])


def whole_runs():
    """With sampling, metrics, checkpoints and accounting."""
    seconds = {name: [] for name in ("fed_avg", "scaffold", "dp_mean")}
    base = []
    for _ in range(5):
        base.append(round_in_train("fed_avg"))
        for name, times in seconds.items():
            with tempfile.TemporaryDirectory() as directory:
                times.append(round_in_train(name, directory))
    for name, times in seconds.items():
        show(f"{name} in train, saving", times, base)


steps(list(dict.fromkeys(["fed_avg", *(sys.argv[1:] or CONTENDERS)])))
if not sys.argv[1:]:
    whole_runs()
