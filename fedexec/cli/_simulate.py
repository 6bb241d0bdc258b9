"""`fedexec simulate`: FedAvg on synthetic data."""

import math
import time
from typing import Any

import click
import jax
import jax.numpy as jnp

import fedexec as fx


@click.command(epilog="Example: fedexec simulate --rounds 500 --clients-per-round 5")
@click.option("--rounds", type=click.IntRange(min=1), default=200, show_default=True, help="Rounds of training.")
@click.option("--clients", type=click.IntRange(1, 10_000), default=30, show_default=True, help="Clients in all.")
@click.option("--clients-per-round", type=click.IntRange(min=1), help="Clients in each round.  [default: 10, or all]")
@click.option("--learning-rate", type=float, default=0.01, show_default=True, help="The rate of the clients' SGD.")
@click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True, help="Fixes data and training."
)
def simulate(rounds: int, clients: int, clients_per_round: int | None, learning_rate: float, seed: int) -> None:
    """Train softmax regression with FedAvg on synthetic(1, 1) data, and print its held-out accuracy."""
    import optax

    cohort_size = clients_per_round or min(clients, 10)
    if cohort_size > clients:
        raise click.BadParameter(f"there are only {clients} clients.", param_hint="--clients-per-round")
    if not 0 < learning_rate < math.inf:
        raise click.BadParameter("it must be a positive number.", param_hint="--learning-rate")
    started = time.perf_counter()
    train, test = fx.data.synthetic(1, 1, clients=clients, features=60, classes=10, seed=seed).split(0.1, seed)
    click.echo(f"synthetic(1, 1): {clients} clients, {train.row_counts.sum():,} training rows, {cohort_size} a round")

    def apply(params: Any, model_state: None, batch: fx.Batch, key: jax.Array, *, training: bool) -> Any:
        logits, labels = batch.rows["x"] @ params["weights"] + params["bias"], batch.rows["y"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return fx.learning.Output(losses, metrics={"accuracy": logits.argmax(-1) == labels})

    model = fx.learning.Model(apply)
    algorithm = fx.learning.fed_avg(model, optax.sgd(learning_rate), batch_size=10)
    state = algorithm.init({"weights": jnp.zeros((60, 10)), "bias": jnp.zeros(10)}, seed=seed)
    state, _ = fx.learning.train(algorithm, state, train, rounds, cohort_size, seed=seed)
    scores = fx.learning.evaluate(model, state, test.all())
    click.echo(f"{rounds} rounds in {time.perf_counter() - started:.1f} s")
    click.echo(
        f"held-out accuracy: {scores['accuracy']:.1%} on {scores['examples']:,} rows (loss {scores['loss']:.3f})"
    )
