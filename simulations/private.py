"""Accuracy against epsilon on Fashion-MNIST, with 3,000 clients of whom 300 are expected in each round."""

from pathlib import Path

import click
import optax
from fashion_mnist import data_option, read
from matplotlib.figure import Figure
from softmax import PARAMS, classifier

import fedexec as fx

CLIENTS, EXPECTED, DELTA = 3000, 300, 1e-5


def trained(aggregator, train, test, rounds, **options):
    """The test accuracy, and the last round's metrics."""
    server = optax.sgd(optax.linear_schedule(2.0, 0.0, rounds))
    algorithm = fx.learning.fed_avg(classifier, optax.sgd(0.2), server, batch_size=10, aggregator=aggregator)
    state, history = fx.learning.train(
        algorithm, algorithm.init(PARAMS), train, rounds, EXPECTED, progress=False, **options
    )
    return fx.learning.evaluate(classifier, state, test.all())["accuracy"], history[-1]


@click.command(help=__doc__, context_settings={"show_default": True})
@data_option
@click.option("--rounds", type=click.IntRange(min=1), default=100)
@click.option("--epsilon", "targets", type=float, multiple=True, default=(0.1, 0.25, 0.5, 1, 2, 4, 8))
@click.option("--output", type=Path, default="private.png")
def main(data, rounds, targets, output):
    train = fx.data.split_dirichlet(read(data, "train"), "label", CLIENTS, alpha=1.0)
    test = fx.data.split_iid(read(data, "t10k"), 10)
    baseline, _ = trained(fx.aggregators.mean(), train, test, rounds)
    click.echo(f"no privacy: {baseline:.1%}")
    points = {}
    for target in sorted(targets):
        aggregator = fx.aggregators.dp_mean(clip_norm=0.5, expected_clients=EXPECTED)
        accuracy, last = trained(aggregator, train, test, rounds, target_epsilon=target, delta=DELTA)
        points[last["epsilon"]] = accuracy
        click.echo(f"epsilon {last['epsilon']:.2f}: {accuracy:.1%}, noise multiplier {last['noise_multiplier']:.2f}")

    figure = Figure((6.5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=f"epsilon at delta = {DELTA:g}", ylabel="test accuracy", xscale="log")
    axes.plot(list(points), list(points.values()), "o-", label="dp_mean")
    axes.axhline(baseline, color="black", linestyle=":", label="no privacy")
    axes.legend()
    figure.savefig(output, dpi=100)
    click.echo(f"wrote {output}")


if __name__ == "__main__":
    main()
