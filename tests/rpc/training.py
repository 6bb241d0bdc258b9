"""A small FedAvg job, and files that hold its data."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedexec as fx

total = fx.federated_computation(fx.federated_sum)
ALGORITHM = fx.learning.fed_avg(
    lambda w, rows, key: (jnp.tanh(rows["x"] @ w).sum(-1) - rows["y"]) ** 2, optax.sgd(0.01), batch_size=4
)


def initial_state():
    return ALGORITHM.init(jax.random.normal(jax.random.key(0), (8, 200)) / 50)


def table(ids, lengths, seed=0):
    random, count = np.random.default_rng(seed), sum(lengths)
    return {"who": np.repeat(ids, lengths), "x": random.normal(size=(count, 8)), "y": random.integers(0, 3, count)}


def as_dataset(*tables):
    return fx.data.FederatedDataset(
        {
            who: {name: rows[name][rows["who"] == who] for name in "xy"}
            for rows in tables
            for who in dict.fromkeys(rows["who"].tolist())
        }
    )


def holding(folder, name, rows):
    """The options of a worker `name` that holds `rows` as the dataset "visits"."""
    np.savez(folder / f"{name}.npz", **rows)
    return "--name", name, "--data", f"visits={folder / name}.npz", "--client-column", "who"


def traffic(runtime, action):
    before = runtime.stats()
    runtime.run(action)
    return {name: count - before[name] for name, count in runtime.stats().items()}


def busy(steps):
    """Takes about a second for every 2e8 steps."""
    return jax.lax.fori_loop(0, steps, lambda index, x: x * 0.999 + 1, 0.0)


slow_total = fx.federated_computation(lambda steps: fx.federated_sum(fx.federated_map(busy, steps)))
