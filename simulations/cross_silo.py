"""Trains across sites. Each is a worker process with a file of its own, and no row leaves it."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
import jax.numpy as jnp
import numpy as np
import optax

import fedexec as fx

FEATURES, CLASSES = 20, 4


def write_site(path, seed):
    """All sites follow one rule, but differ in size, in the mix of cases, and in where their features lie."""
    rule, random = np.random.default_rng(0).normal(size=(FEATURES, CLASSES)), np.random.default_rng(seed + 1)
    x = 50 + 10 * random.normal(random.normal(0, 0.5, FEATURES), 1, (random.integers(500, 3000), FEATURES))
    np.savez(path, x=x, y=np.argmax((x - 50) @ rule + random.normal(0, 5, (len(x), CLASSES)), axis=1))


@fx.federated_computation
def mean_and_deviation(data):
    def moments(rows):
        return jnp.float32(rows.length), fx.sequence_sum(fx.sequence_map(lambda row: (row["x"], row["x"] ** 2), rows))

    def finish(count, sums):
        return sums[0] / count, jnp.sqrt(sums[1] / count - (sums[0] / count) ** 2)

    return fx.federated_map(finish, *fx.federated_sum(fx.federated_map(moments, data)))


def classify(params, model_state, batch, key, *, training):
    logits, labels = batch.rows["x"] @ params["weights"] + params["bias"], batch.rows["y"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return fx.learning.Output(losses, metrics={"accuracy": logits.argmax(-1) == labels})


def train(runtime, rounds):
    data = runtime.dataset("cases")
    click.echo(f"rows by site: {dict(zip(data.client_ids, data.row_counts.tolist(), strict=True))}")
    scaled = data.map(lambda row, mean, scale: row | {"x": (row["x"] - mean) / scale}, *mean_and_deviation(data.all()))
    training, held_out = scaled.split(0.2)

    model = fx.learning.Model(classify)
    algorithm = fx.learning.fed_avg(model, optax.sgd(0.05), batch_size=32)
    state = algorithm.init({"weights": jnp.zeros((FEATURES, CLASSES)), "bias": jnp.zeros(CLASSES)})
    state, _ = fx.learning.train(algorithm, state, training, rounds)
    click.echo(f"held-out accuracy: {fx.learning.evaluate(model, state, held_out.all())['accuracy']:.1%}")
    click.echo(f"bytes that left the sites: {runtime.stats()['bytes_received']:,}")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--sites", type=click.IntRange(1, 16), default=3)
@click.option("--rounds", type=click.IntRange(min=1), default=50)
def main(sites, rounds):
    with ExitStack() as stack:
        folder, runtime = Path(stack.enter_context(tempfile.TemporaryDirectory())), fx.listen("127.0.0.1:0", sites)
        for index in range(sites):
            write_site(path := folder / f"site{index}.npz", index)
            options = ["--connect", runtime.address, "--name", path.stem, "--data", f"cases={path}"]
            worker = stack.enter_context(subprocess.Popen([sys.executable, "-m", "fedexec", "worker", *options]))
            stack.callback(worker.terminate)
        train(stack.enter_context(runtime), rounds)


if __name__ == "__main__":
    main()
