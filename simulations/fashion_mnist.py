"""Trains an MLP or a CNN with FedAvg on Fashion-MNIST, divided among 100 clients with Dirichlet label skew."""

import os
from pathlib import Path

import click
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import fedexec as fx

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
HOW_TO_GET = """On Debian or Ubuntu: sudo apt-get install dataset-fashion-mnist
Elsewhere: download the four *-ubyte.gz files from https://github.com/zalandoresearch/fashion-mnist
and name their folder with --data."""

data_option = click.option(
    "--data", type=Path, default=os.environ.get("FASHION_MNIST", DEBIAN_FOLDER), help="The IDX files' folder."
)

KERNELS = {
    "mlp": [(784, 200), (200, 200), (200, 10)],
    "cnn": [(3, 3, 1, 32), (3, 3, 32, 64), (1600, 128), (128, 10)],
}


def read(folder, part):
    def array(name):
        for path in (folder / f"{name}.gz", folder / name):
            if path.is_file():
                return fx.data.read_idx(path)
        raise click.ClickException(f"Fashion-MNIST is not in {folder}: {name}.gz is missing.\n{HOW_TO_GET}")

    return {"image": array(f"{part}-images-idx3-ubyte"), "label": array(f"{part}-labels-idx1-ubyte")}


def initial_layers(kernels, seed):
    random = np.random.default_rng(seed)
    return [
        (random.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape).astype("f4"), np.zeros(shape[-1], "f4"))
        for shape in kernels
    ]


def plain_convolution(images, kernel):
    return lax.conv_general_dilated(images, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def classify(layers, model_state, batch, key, *, training, convolve=plain_convolution):
    x, labels = batch.rows["image"][..., None] / 255, batch.rows["label"].astype(jnp.int32)
    for index, (kernel, bias) in enumerate(layers):
        x = jax.nn.relu(x) if index else x
        if kernel.ndim == 4:
            x = convolve(x, kernel)
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") + bias
        else:
            x = x.reshape(len(x), -1) @ kernel + bias
    losses = optax.softmax_cross_entropy_with_integer_labels(x, labels)
    return fx.learning.Output(losses, metrics={"accuracy": x.argmax(-1) == labels})


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", type=click.Choice(list(KERNELS)), default="cnn")
@data_option
@click.option("--rounds", type=click.IntRange(min=1), default=100)
@click.option("--clients-per-round", type=click.IntRange(1, 100), default=10)
@click.option("--alpha", type=float, default=0.5, help="The smaller, the more the clients' labels differ.")
@click.option("--seed", type=click.IntRange(min=0), default=0)
def main(model, data, rounds, clients_per_round, alpha, seed):
    try:
        train = fx.data.split_dirichlet(read(data, "train"), "label", clients=100, alpha=alpha, seed=seed)
        test = fx.data.split_iid(read(data, "t10k"), clients=10)
    except fx.DataError as error:
        raise click.ClickException(str(error)) from error

    classifier = fx.learning.Model(classify)
    # Momentum at the server, and a rate that falls to zero, smooth out the differences between cohorts.
    server = optax.sgd(optax.cosine_decay_schedule(1.0, rounds), momentum=0.7)
    algorithm = fx.learning.fed_avg(classifier, optax.sgd(0.05), server, batch_size=20)
    state = algorithm.init(initial_layers(KERNELS[model], seed), seed=seed)
    state, _ = fx.learning.train(algorithm, state, train, rounds, clients_per_round, seed=seed)
    click.echo(f"test accuracy: {fx.learning.evaluate(classifier, state, test.all())['accuracy']:.2%}")


if __name__ == "__main__":
    main()
