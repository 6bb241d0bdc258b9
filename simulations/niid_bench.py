"""NIID-Bench on Fashion-MNIST: LeNet, 10 clients, and 50 rounds of 10 epochs. Prints the best test accuracy."""

import time
from functools import partial
from pathlib import Path

import click
import jax.numpy as jnp
import numpy as np
import optax
from fashion_mnist import classify, data_option, read

import fedexec as fx

CLIENTS = 10
KERNELS = [(5, 5, 1, 6), (5, 5, 6, 16), (256, 120), (120, 84), (84, 10)]
ALGORITHMS = {
    "fedavg": fx.learning.fed_avg,
    "fedprox": lambda *args, **options: fx.learning.fed_prox(*args, mu=0.01, **options),
    "scaffold": lambda *args, **options: fx.learning.scaffold(*args, population=CLIENTS, **options),
    "fednova": fx.learning.fed_nova,
}


def balanced_dirichlet(rows, alpha, random):
    """Label by label, with nothing more for a client that has its even share already."""
    labels = rows["label"]
    while True:
        owners = np.full(len(labels), CLIENTS)
        for label in np.unique(labels):
            members = random.permutation(np.flatnonzero(labels == label))
            has_room = np.bincount(owners, minlength=CLIENTS)[:CLIENTS] < len(labels) / CLIENTS
            shares = random.dirichlet(np.full(CLIENTS, alpha)) * has_room
            cuts = (np.cumsum(shares / shares.sum()) * len(members)).astype(int)[:-1]
            owners[members] = np.searchsorted(cuts, np.arange(len(members)), side="right")
        if np.bincount(owners, minlength=CLIENTS).min() >= 10:
            return fx.data.FederatedDataset(
                {client: {name: column[owners == client] for name, column in rows.items()} for client in range(CLIENTS)}
            )


def initial_layers(random):
    """As PyTorch has it: weights and biases are uniform within one over the root of the fan-in."""
    return [
        tuple((random.uniform(-1, 1, size) / np.sqrt(np.prod(shape[:-1]))).astype("f4") for size in (shape, shape[-1]))
        for shape in KERNELS
    ]


def convolve(images, kernel):
    """NHWC by HWIO with no padding, as one matrix product. With so few channels, that halves a step on a CPU."""
    (count, height, width, _), (tall, wide, _, outputs) = images.shape, kernel.shape
    rows, columns = height - tall + 1, width - wide + 1
    lines = images.reshape(count, height, -1)
    patches = jnp.concatenate([lines[:, row : row + rows] for row in range(tall)], -1).reshape(count * rows, -1)
    placement = np.stack([np.eye(width, columns, -tap, np.float32) for tap in range(wide)])
    band = jnp.einsum("ijco,jwv->iwcvo", kernel, placement).reshape(-1, columns * outputs)
    return (patches @ band).reshape(count, rows, columns, outputs)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--algorithm", type=click.Choice(list(ALGORITHMS)), default="fedavg")
@click.option("--split", type=click.Choice(["iid", "dirichlet"]), default="dirichlet", help="Its alpha is 0.5.")
@data_option
@click.option("--rounds", type=click.IntRange(min=1), default=50)
@click.option("--epochs", type=click.IntRange(min=1), default=10)
@click.option("--seed", type=click.IntRange(min=0), default=42)
@click.option("--directory", type=Path, help="Keep metrics and checkpoints here, and resume from them.")
def main(algorithm, split, data, rounds, epochs, seed, directory):
    started, random = time.perf_counter(), np.random.default_rng(seed)
    model = fx.learning.Model(partial(classify, convolve=convolve))
    try:
        rows, test = read(data, "train"), fx.data.split_iid(read(data, "t10k"), CLIENTS).all()
        train = fx.data.split_iid(rows, CLIENTS, random) if split == "iid" else balanced_dirichlet(rows, 0.5, random)
        optimizer = optax.chain(optax.add_decayed_weights(1e-5), optax.sgd(0.01, momentum=0.9))
        chosen = ALGORITHMS[algorithm](model, optimizer, batch_size=64, epochs=epochs)
        _, history = fx.learning.train(
            chosen,
            chosen.init(initial_layers(random), seed=seed),
            train,
            rounds,
            directory=directory,
            evaluate=lambda state: fx.learning.evaluate(model, state, test),
            evaluate_every=1,
        )
    except fx.Error as error:
        raise click.ClickException(str(error)) from error
    best = max(history, key=lambda metrics: metrics["eval_accuracy"])
    click.echo(
        f"{algorithm} on {split}: best test accuracy {best['eval_accuracy']:.2%} in round {best['round']}, "
        f"{time.perf_counter() - started:.0f} s"
    )


if __name__ == "__main__":
    main()
