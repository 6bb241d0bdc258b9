"""`fedexec train`: a model from the files that workers hold."""

from pathlib import Path
from typing import Any

import click

import fedexec as fx
from fedexec.cli._classifier import Training, fit, training_options
from fedexec.cli._reading import listed


@click.command(epilog="Example: fedexec train --worker 127.0.0.1:7001 --worker 127.0.0.1:7002 --label outcome")
@click.option("--worker", "workers", multiple=True, required=True, metavar="[NAME@]HOST:PORT", help="May be repeated.")
@click.option("--dataset", metavar="NAME", help="As in the workers' --data.  [default: the only one]")
@click.option(
    "--credentials",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A coordinator's folder from `fedexec certs`. Not needed on loopback.",
)
@click.option("--columns", multiple=True, metavar="A,B", help="Learn from these columns only.")
@training_options
def train(
    workers: tuple[str, ...], dataset: str | None, credentials: Path | None, columns: tuple[str, ...], **options: Any
) -> None:
    """As `fedexec simulate`, on data that stays with the workers. Only aggregates leave them."""
    from fedexec import rpc

    fleet = rpc.dial_workers(list(map(rpc.Address.parse, workers)), rpc.Credentials(credentials))
    with fx.Runtime(rpc.composed(fleet)) as runtime:
        held = {slot: {line.partition(": ")[0] for line in slot.status().datasets} for slot in fleet.slots}
        names = sorted(set().union(*held.values()))
        if dataset is None and len(names) != 1:
            raise click.UsageError(f"Name the data with --dataset. The workers hold: {', '.join(names) or 'none'}")
        dataset = dataset or names[0]
        for slot in fleet.slots:
            if dataset not in held[slot] and not slot.status().children:
                raise click.ClickException(
                    f"{slot.label} holds no dataset {dataset!r}. Start it with --data {dataset}=PATH."
                )
        fit(runtime.dataset(dataset), Training(**options), listed(columns))
