"""The options of every command that reads data, and how such commands print it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

import fedexec as fx


@dataclass(frozen=True)
class Reading:
    client_column: str | None
    columns: list[str]
    schema: Path | None
    split: str | None

    def with_column(self, name: str | None) -> "Reading":
        return replace(self, columns=[*self.columns, name]) if self.columns and name else self

    def load(self, path: Path, client_id: str | None = None) -> fx.data.FederatedDataset:
        columns = self.columns or None
        return fx.data.load(path, self.client_column, columns, self.schema, split=self.split, client_id=client_id)


def reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes them on as the one argument `reading`."""

    @click.option("--client-column", metavar="COLUMN", help="Whose each row is. Without it, a file is one client.")
    @click.option("--columns", multiple=True, metavar="A,B", help="Load only these columns.")
    @click.option("--schema", type=Path, help="Fixes types and categories. `fedexec inspect` writes one.")
    @click.option("--split", metavar="NAME", help="Which part of a dataset that has several, such as train.")
    @functools.wraps(command)
    def with_reading(client_column: Any, columns: tuple[str, ...], schema: Any, split: Any, **others: Any) -> None:
        command(reading=Reading(client_column, listed(columns), schema, split), **others)

    return with_reading


def listed(groups: Sequence[str]) -> list[str]:
    return [name.strip() for group in groups for name in group.split(",")]


def echo_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def printable(value: object) -> str:
    """Text from a file must not steer the terminal."""
    return text if (text := str(value)).isprintable() else repr(text)
