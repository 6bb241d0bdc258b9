"""`fedexec inspect`: what a file loads as."""

import json
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

import fedexec as fx
from fedexec.cli._drawing import drawing
from fedexec.cli._reading import Reading, echo_table, printable, reading_options
from fedexec.data._schema import matching

_MOST_SHOWN, _MOST_COLUMNS_SHOWN, _MOST_LABELS = 20, 100, 1000
_MOST_READ_BYTES = 256 << 20


@click.command(epilog="Example: fedexec inspect visits.csv --client-column hospital --label outcome --plot skew.png")
@click.argument("data", type=Path)
@reading_options
@click.option("--label", metavar="COLUMN", help="Show how its values differ between clients.")
@click.option("--plot", type=Path, metavar="FILE", help="Draw the labels by client, as .png, .svg or .pdf.")
@click.option("--save-schema", type=Path, metavar="FILE", help="Write the types and categories, for --schema.")
def inspect(data: Path, reading: Reading, label: str | None, plot: Path | None, save_schema: Path | None) -> None:
    """Print the clients, rows, types and skew of DATA, which is anything that fx.data.load reads."""
    if plot and not label:
        raise click.UsageError("--plot needs --label.")
    if save_schema and save_schema.exists():
        raise click.BadParameter(f"{save_schema} exists already.", param_hint="--save-schema")
    dataset = reading.with_column(label).load(data)
    counts = dataset.row_counts
    click.echo(f"{len(dataset):,} clients, {counts.sum():,} rows")
    click.echo(f"rows per client: least {counts.min():,}, median {np.median(counts):g}, most {counts.max():,}")
    share = min(_MOST_READ_BYTES / max(int(counts.sum()) * dataset.row_type.nbytes, 1), 1)
    cohort = dataset.all() if share == 1 else dataset.sample(max(int(share * len(dataset)), 1), seed=0)
    if len(cohort) < len(dataset):
        click.echo(f"the rest is from a sample of {len(cohort):,} clients")
    fields, lengths = _fields(cohort)
    columns = dataset.schema["columns"] if dataset.schema else {}

    click.echo()
    described = [[name, *_described(array, columns.get(name, {}))] for name, array in fields.items()]
    echo_table([["column", "type", "missing", "values"], *described[:_MOST_COLUMNS_SHOWN]])
    if len(described) > _MOST_COLUMNS_SHOWN:
        click.echo(f"and {len(described) - _MOST_COLUMNS_SHOWN:,} more columns")
    click.echo()
    clients: list[list[Any]] = [
        [client, f"{size:,}"] for client, size in zip((cohort.ids or [])[:_MOST_SHOWN], lengths, strict=False)
    ]
    if label is None:
        echo_table([["client", "rows"], *clients])
    else:
        label = matching(label, fields, data)
        names, table, skew = _labels(label, fields[label], lengths, columns.get(label, {}).get("categories"))
        shown = [[*row, *own[:_MOST_SHOWN]] for row, own in zip(clients, table, strict=False)]
        echo_table([["client", "rows", *names[:_MOST_SHOWN]], *shown])
    if len(dataset) > _MOST_SHOWN:
        click.echo(f"and {len(dataset) - _MOST_SHOWN:,} more clients")
    if label is not None:
        click.echo(
            f"label skew: {skew:.2f} (the share of a client's rows that would have to change to match all; 0 is none)"
        )
        if plot:
            _draw(plot, label, names, table, cohort.ids or [])
    if save_schema:
        if dataset.schema is None:
            raise click.ClickException(f"{data} is not a table, so it has its own types and needs no schema.")
        try:
            save_schema.write_text(json.dumps(dataset.schema, indent=2, ensure_ascii=False) + "\n", "utf-8")
        except OSError as error:
            raise click.ClickException(f"Cannot write {save_schema}: {error.strerror}.") from error
        click.echo(f"wrote {save_schema}")


def _fields(cohort: fx.ClientValues) -> tuple[dict[str, Any], Any]:
    column: Any = cohort.columns[0]
    rows = column.rows.structure.unflatten([field.data for field in column.rows.take(column.row_indices())])
    named = {
        jax.tree_util.keystr(path, simple=True, separator="/") or "row": x
        for path, x in jax.tree.leaves_with_path(rows)
    }
    return named, column.lengths


def _described(array: Any, column: dict[str, Any]) -> list[object]:
    kind = column.get("type", str(array.dtype)) + (str(list(array.shape[1:])) if array.ndim > 1 else "")
    missing = np.count_nonzero(array != array)
    if (categories := column.get("categories")) is not None:
        values = f"{len(categories):,}: " + ", ".join(x[:30] for x in categories[:8]) + ", ..." * (len(categories) > 8)
    elif missing == array.size or array.dtype.kind == "c":
        values = ""
    else:
        ends = [np.fmin.reduce(array, None).item(), np.fmax.reduce(array, None).item()]
        values = " to ".join(
            str(np.datetime64(int(x // 1), "D")) if kind == "date" else str(x) if type(x) is not float else f"{x:.7g}"
            for x in ends
        )
    return [kind, f"{missing:,}", values]


def _labels(label: str, array: Any, lengths: Any, categories: list[str] | None) -> tuple[list[str], Any, float]:
    """The labels' names, their counts for the first clients, and the mean total variation from the pooled labels."""
    values, codes = np.unique(array, return_inverse=True)
    if array.ndim > 1 or len(values) > _MOST_LABELS:
        raise click.BadParameter(
            f"{label!r} has more than {_MOST_LABELS:,} values, or several in a row.", param_hint="--label"
        )
    cells, counts = np.unique(np.repeat(np.arange(len(lengths)), lengths) * len(values) + codes, return_counts=True)
    owners, kinds = np.divmod(cells, max(len(values), 1))
    skew = np.maximum(counts - lengths[owners] * np.bincount(codes)[kinds] / len(codes), 0).sum() / max(len(codes), 1)
    table = np.zeros((min(len(lengths), _MOST_COLUMNS_SHOWN), len(values)), int)
    first = owners < len(table)
    table[owners[first], kinds[first]] = counts[first]
    return (
        ["missing" if x != x else categories[int(x)] if categories else f"{x:.15g}" for x in values.tolist()],
        table,
        float(skew),
    )


def _draw(output: Path, label: str, names: list[str], table: Any, ids: list[Any]) -> None:
    with drawing(output, (max(6, len(table) / 8), 4.5)) as figure:
        axes, positions = figure.add_subplot(xlabel="client", ylabel="rows"), np.arange(len(table))
        bars = [
            axes.bar(positions, own, bottom=below)
            for own, below in zip(table.T, (table.cumsum(1) - table).T, strict=True)
        ]
        axes.set_xticks(
            positions, [printable(client)[:20] for client in ids[: len(table)]], rotation=90 * (len(table) > 6)
        )
        figure.legend(
            bars[:_MOST_SHOWN], list(map(printable, names[:_MOST_SHOWN])), title=label, loc="outside right upper"
        )
