"""How time, memory and compilations grow with clients and rounds. Each figure comes from a process of its own."""

import itertools
import multiprocessing
import threading
import time
from statistics import median

import numpy as np
import optax
import psutil
from workloads import LEARNING_RATE, WORKLOADS, jax_losses

import fedexec as fx


def resident_mb():
    return psutil.Process().memory_info().rss / 2**20


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def training(job, lengths):
    random = np.random.default_rng(0)
    rows = [{"x": random.random((n, 784), np.float32), "y": random.integers(0, 10, n)} for n in lengths]
    algorithm = fx.learning.fed_avg(
        lambda weights, rows, key: jax_losses(weights, rows["x"], rows["y"]), optax.sgd(LEARNING_RATE), batch_size=10
    )
    return fx.data.FederatedDataset(dict(enumerate(rows))), algorithm, algorithm.init(WORKLOADS[job].weights())


def mean_of_many(width):
    mean = fx.federated_computation(fx.federated_mean)
    cohorts = {n: fx.at_clients(stacked=np.ones((n, width), np.float32)) for n in (10_000, 100_000)}
    times = [[seconds(mean, cohort) for cohort in cohorts.values()] for _ in range(41)][1:]
    small, large = (1000 * median(column) for column in zip(*times, strict=True))
    print(f"mean of float32[{width}]: 10,000 clients {small:.2f} ms, 100,000 {large:.2f} ms, {large / small:.1f}x")


def working_memory(clients):
    data, algorithm, state = training("mlp", [20] * 1000)
    algorithm.step(state, data.sample(clients, seed=0))
    before, samples, done = resident_mb(), [], threading.Event()

    def watch():
        while not done.wait(0.001):
            samples.append(resident_mb())

    threading.Thread(target=watch).start()
    for seed in range(5):
        state, _ = algorithm.step(state, data.sample(clients, seed=seed))
    done.set()
    print(f"MLP rounds of {clients:,} clients: {before:.0f} MB between rounds, at most {max(samples):.0f} MB in them")


def long_run():
    random = np.random.default_rng(0)
    data, algorithm, state = training("linear", random.integers(1, 200, 300))
    with fx.local() as runtime:
        for rounds, total in itertools.pairwise([0, 1, 101, 2101]):
            for _ in range(total - rounds):
                state, _ = algorithm.step(state, data.sample(random.integers(1, 100), random))
            stats = runtime.stats()
            print(
                f"after {total:,} changing rounds: {resident_mb():.0f} MB, "
                f"{stats['compilations']} compilations, {stats['live_ids']} live ids"
            )


if __name__ == "__main__":
    studies = [(mean_of_many, 1), (mean_of_many, 1000), (working_memory, 100), (working_memory, 1000), (long_run,)]
    for study, *arguments in studies:
        process = multiprocessing.get_context("spawn").Process(target=study, args=arguments)
        process.start()
        process.join()
