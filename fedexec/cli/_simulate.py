"""`fedexec simulate`: a model from a file, or from synthetic data, in this process."""

from pathlib import Path
from typing import Any

import click

import fedexec as fx
from fedexec.cli._classifier import Training, fit, training_options
from fedexec.cli._reading import Reading, reading_options


@click.command(epilog="Example: fedexec simulate visits.csv --client-column hospital --label outcome")
@click.argument("data", type=Path, required=False)
@reading_options
@click.option(
    "--clients",
    type=click.IntRange(1, 10_000),
    help="Deal the rows at random among so many.  [default: as the data has them, 10 if it has one, 30 with no DATA]",
)
@training_options
def simulate(data: Path | None, reading: Reading, clients: int | None, **options: Any) -> None:
    """Train softmax regression with FedAvg on DATA, print its held-out accuracy, and save it.

    DATA is anything that fx.data.load reads. Without it, the data is synthetic(1, 1).
    """
    settings = Training(**options)
    if data is None:
        if any(vars(reading).values()):
            raise click.UsageError("--client-column, --columns, --schema and --split need DATA.")
        click.echo("no DATA was given, so this is synthetic(1, 1)")
        fit(fx.data.synthetic(1, 1, clients=clients or 30, seed=settings.seed), settings, save=bool(settings.output))
        return
    dataset = reading.with_column(settings.label).load(data)
    if clients or (len(dataset) == 1 and not reading.client_column):
        dataset = fx.data.split_iid(dataset, clients or min(10, int(dataset.row_counts.sum())), settings.seed)
        click.echo(f"the rows are dealt at random among {len(dataset)} clients")
    fit(dataset, settings, reading.columns)
