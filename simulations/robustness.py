"""Trains on Fashion-MNIST while a fifth of the clients send ten times the opposite of their update."""

from pathlib import Path

import click
import jax.numpy as jnp
import numpy as np
import optax
from fashion_mnist import data_option, read
from matplotlib.figure import Figure
from softmax import PARAMS, classifier

import fedexec as fx

CLIENTS, HOSTILE = 50, 10


class Attack(fx.learning.Method):
    """A client's state says whether it is hostile."""

    def init(self, params):
        return None, jnp.asarray(False)

    def at_client(self, client):
        trained = client.train()
        return trained._replace(update=optax.tree.scale(jnp.where(client.state, -10.0, 1.0), trained.update))


def accuracies(aggregator, hostile, train, test, rounds):
    algorithm = fx.learning.fed_avg(classifier, optax.sgd(0.05), batch_size=20, aggregator=aggregator, method=Attack())
    state = algorithm.init(PARAMS)
    marked = state.client_state.set(fx.at_clients(stacked=np.arange(CLIENTS) < hostile, ids=train.client_ids))
    _, history = fx.learning.train(
        algorithm,
        state.replace(client_state=marked),
        train,
        rounds,
        evaluate=lambda state: fx.learning.evaluate(classifier, state, test.all()),
        evaluate_every=1,
        progress=False,
    )
    return [metrics["eval_accuracy"] for metrics in history]


@click.command(help=__doc__, context_settings={"show_default": True})
@data_option
@click.option("--rounds", type=click.IntRange(min=1), default=30)
@click.option("--output", type=Path, default="robustness.png")
def main(data, rounds, output):
    train = fx.data.split_dirichlet(read(data, "train"), "label", CLIENTS, alpha=5.0)
    test = fx.data.split_iid(read(data, "t10k"), 10)
    contenders = {
        "mean, no attack": (fx.aggregators.mean(), 0),
        "mean": (fx.aggregators.mean(), HOSTILE),
        "median": (fx.aggregators.median(), HOSTILE),
        "trimmed mean": (fx.aggregators.trimmed_mean(HOSTILE / CLIENTS), HOSTILE),
        "Krum": (fx.aggregators.krum(HOSTILE), HOSTILE),
    }
    figure = Figure((6.5, 4), layout="constrained")
    axes = figure.add_subplot(title="20% hostile clients", xlabel="round", ylabel="test accuracy", ylim=(-0.02, 1))
    for name, (aggregator, hostile) in contenders.items():
        curve = accuracies(aggregator, hostile, train, test, rounds)
        axes.plot(range(1, rounds + 1), curve, "-" if hostile else "k:", label=name)
        click.echo(f"{name}: {curve[-1]:.1%}")
    axes.legend()
    figure.savefig(output, dpi=100)
    click.echo(f"wrote {output}")


if __name__ == "__main__":
    main()
