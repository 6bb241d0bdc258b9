"""Softmax regression on any dataset with a label, as `fedexec simulate` and `fedexec train` run it."""

import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np

import fedexec as fx
from fedexec.cli._features import chosen_features, inputs, width_of
from fedexec.cli._reading import echo_table, printable
from fedexec.data._schema import matching

MODEL_FORMAT = 1

_MOST_CLASSES, _LARGEST_LABEL = 1000, 10_000
_MOST_SHOWN = 20
_USUAL_LABELS = ("label", "y", "target")


@dataclass(frozen=True)
class Training:
    label: str | None
    rounds: int
    clients_per_round: int | None
    learning_rate: float | None
    test_fraction: float
    seed: int
    output: Path | None


def training_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--label", metavar="COLUMN", help="What to predict.  [default: label, y or target]"),
        click.option(
            "--rounds", type=click.IntRange(min=1), default=200, show_default=True, help="Rounds of training."
        ),
        click.option("--clients-per-round", type=click.IntRange(min=1), help="[default: 10, or all]"),
        click.option("--learning-rate", type=float, help="Of the clients' SGD.  [default: by the number of inputs]"),
        click.option(
            "--test-fraction",
            type=click.FloatRange(0, 1, min_open=True, max_open=True),
            default=0.2,
            show_default=True,
            help="Of each client's rows, held out.",
        ),
        click.option(
            "--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True, help="Fixes all chance."
        ),
        click.option("--output", "-o", type=Path, help="Where the model goes.  [default: a new model*.json]"),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def fit(data: fx.data.FederatedDataset, settings: Training, columns: Sequence[str] = (), save: bool = True) -> None:
    """`columns` are those that the user chose, if any."""
    import optax

    started, names = time.perf_counter(), _column_names(data)
    label = matching(settings.label, names, "The data") if settings.label else _usual_label(names)
    names = list(dict.fromkeys(matching(name, names, "The data") for name in columns)) or names
    _require_settings(data, settings)
    if data.row_type.abstract()[label].shape:
        raise click.BadParameter(f"{label!r} has several values in a row.", param_hint="--label")
    labelled = data
    if jnp.issubdtype(data.row_type.abstract()[label].dtype, jnp.floating):
        labelled = data.filter(lambda row: row[label] == row[label])
    train, test = labelled.split(settings.test_fraction, settings.seed)
    if not (train.row_counts.any() and test.row_counts.any()):
        raise click.ClickException(f"{labelled.row_counts.sum()} row(s) with a label are too few to hold some out.")
    classes, majority = _classes(labelled, train, label)
    features, left_out = chosen_features(train, [name for name in names if name != label], bool(columns))
    if not features:
        raise click.ClickException(f"No column is left to learn from: {left_out or 'there is only the label'}.")

    cohort_size = settings.clients_per_round or min(len(data), 10)
    click.echo(f"{len(data):,} clients, {train.row_counts.sum():,} training rows, {cohort_size} clients a round")
    if unlabelled := data.row_counts.sum() - labelled.row_counts.sum():
        click.echo(f"{unlabelled:,} rows have no label, and are not used")
    click.echo(f"label: {printable(label)}, with {len(classes)} classes")
    click.echo(f"columns used: {_some([feature['column'] for feature in features])}")
    if left_out:
        click.echo(f"columns left out: {_some([f'{name} ({reason})' for name, reason in left_out.items()])}")

    def apply(params: Any, model_state: None, batch: fx.Batch, key: jax.Array, *, training: bool) -> Any:
        logits = inputs(features, batch.rows) @ params["weights"] + params["bias"]
        targets = batch.rows[label].astype(jnp.float32)[:, None] == np.array(classes, np.float32)
        metrics = {"accuracy": logits.argmax(-1) == targets.argmax(-1), "baseline": targets[:, majority]}
        return fx.learning.Output(optax.softmax_cross_entropy(logits, targets.astype(jnp.float32)), metrics=metrics)

    model, width = fx.learning.Model(apply), width_of(features)
    rate = optax.cosine_decay_schedule(settings.learning_rate or min(2 / width, 0.05), settings.rounds)
    algorithm = fx.learning.fed_avg(model, lambda round: optax.sgd(rate(round)), batch_size=16)
    state = algorithm.init(
        {"weights": jnp.zeros((width, len(classes))), "bias": jnp.zeros(len(classes))}, settings.seed
    )
    state, _ = fx.learning.train(algorithm, state, train, settings.rounds, cohort_size, seed=settings.seed)
    click.echo(f"{settings.rounds} rounds in {time.perf_counter() - started:.1f} s\n")
    _report(model, state, test)
    if save:
        categories = data.schema["columns"].get(label, {}).get("categories") if data.schema else None
        named = [categories[x] if categories and categories[x] is not None else x for x in classes]
        described = {"format": MODEL_FORMAT, "label": label, "classes": named, "features": features}
        if None in [*(categories or ()), *[name for feature in features for name in feature.get("categories", ())]]:
            click.echo("The model has codes without names. For those, start the workers with --schema.", err=True)
        _write(settings.output, described | {name: x.tolist() for name, x in state.params.items()})


def _column_names(data: fx.data.FederatedDataset) -> list[str]:
    row = data.row_type.abstract()
    if not isinstance(row, dict) or not all(hasattr(leaf, "dtype") for leaf in row.values()):
        raise click.ClickException(f"The rows must be a dict of arrays, but are {data.row_type}.")
    return list(dict.fromkeys([*(data.schema["columns"] if data.schema else ()), *row]))


def _usual_label(names: list[str]) -> str:
    if len(found := [name for name in names if name.lower() in _USUAL_LABELS]) != 1:
        raise click.UsageError(f"Say what to predict, with --label. The columns are: {_some(names)}")
    return found[0]


def _require_settings(data: fx.data.FederatedDataset, settings: Training) -> None:
    if (settings.clients_per_round or 0) > len(data):
        raise click.BadParameter(f"there are only {len(data)} clients.", param_hint="--clients-per-round")
    if settings.learning_rate is not None and not 0 < settings.learning_rate < math.inf:
        raise click.BadParameter("it must be a positive number.", param_hint="--learning-rate")
    if settings.output and (settings.output.exists() or not settings.output.parent.is_dir()):
        raise click.BadParameter(f"{settings.output} exists already, or its folder does not.", param_hint="--output")


def _classes(data: fx.data.FederatedDataset, train: fx.data.FederatedDataset, label: str) -> tuple[list[int], int]:
    """The label's values, and the position of the commonest in the training rows."""
    edges = np.arange(-_LARGEST_LABEL, _LARGEST_LABEL + 2) - 0.5

    def whole(row: Any) -> jax.Array:
        value = row[label].astype(jnp.float32)
        return jnp.where(value % 1 == 0, value, jnp.nan)

    counts, trained = (np.asarray(fx.analytics.histogram(part.all(), edges, of=whole)) for part in (data, train))
    present = np.flatnonzero(counts)
    if counts.sum() < data.row_counts.sum() or not 2 <= len(present) <= _MOST_CLASSES:
        raise click.BadParameter(
            f"{label!r} must have from 2 to {_MOST_CLASSES:,} classes: text, booleans, or whole numbers up to "
            f"{_LARGEST_LABEL:,}. This command does no regression.",
            param_hint="--label",
        )
    return (present - _LARGEST_LABEL).tolist(), int(trained[present].argmax())


def _report(model: Any, state: Any, test: fx.data.FederatedDataset) -> None:
    # One call for each client gives aggregates, which workers let out without --allow-collect.
    shown = test.client_ids if len(test) <= _MOST_SHOWN else []
    scores = {(x,): fx.learning.evaluate(model, state, test.select([x])) for x in shown if len(test) > 1}
    pooled = fx.learning.evaluate(model, state, test.all())
    rows = [
        [
            name,
            f"{x['examples']:,}",
            *[f"{x[share]:.1%}" if x["examples"] else "-" for share in ("accuracy", "baseline")],
        ]
        for (name,), x in scores.items()
    ]
    if rows:
        echo_table([["client", "held-out rows", "accuracy", "majority class"], *rows])
    click.echo(
        f"held-out accuracy: {pooled['accuracy']:.1%} on {pooled['examples']:,} rows "
        f"(majority-class baseline {pooled['baseline']:.1%}, loss {pooled['loss']:.3f})"
    )


def _write(output: Path | None, model: dict[str, Any]) -> None:
    names = (Path(f"model{f'-{number}' * (number > 1)}.json") for number in range(1, 10**6))
    output = output or next(name for name in names if not name.exists())
    try:
        with output.open("x", encoding="utf-8") as file:
            json.dump(model, file)
    except OSError as error:
        raise click.ClickException(f"Cannot write {output}: {error.strerror}.") from error
    click.echo(f"saved the model and its preprocessing in {output}")


def _some(names: list[str]) -> str:
    return ", ".join(map(printable, names[:50])) + f", and {len(names) - 50:,} more" * (len(names) > 50)
