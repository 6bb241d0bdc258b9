"""`fedexec plot`: curves from the metrics of runs."""

import math
from pathlib import Path
from typing import Any

import click

import fedexec as fx
from fedexec.cli._drawing import drawing

_NOT_CURVES = ("round", "examples", "clients", "dropped_clients", "delta", "noise_multiplier", "eval_examples")
_MOST_PANELS = 12


@click.command(epilog="Example: fedexec plot runs/avg runs/prox --metric eval_accuracy --output accuracy.png")
@click.argument("runs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--metric", "-m", "metrics", multiple=True, help="May be repeated.  [default: all but the counts]")
@click.option("--output", "-o", type=Path, default="curves.png", show_default=True, help="A .png, .svg or .pdf file.")
def plot(runs: tuple[Path, ...], metrics: tuple[str, ...], output: Path) -> None:
    """Draw metrics by round, with a panel for each metric and a curve for each of the directories RUNS."""
    curves = {run: _curves(fx.learning.load_history(run.parent if run.is_file() else run)) for run in runs}
    known = list(dict.fromkeys(name for own in curves.values() for name in own))
    if unknown := [name for name in metrics if name not in known]:
        raise click.BadParameter(f"no run has {unknown[0]!r}. They have: {', '.join(known)}", param_hint="--metric")
    if not known:
        raise click.ClickException("These runs have no finished round yet.")
    names = list(metrics) or [name for name in known if name not in _NOT_CURVES] or known
    if not metrics and len(names) > _MOST_PANELS:
        click.echo(f"left out, unless named with --metric: {', '.join(names[_MOST_PANELS:])}")
        names = names[:_MOST_PANELS]

    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    with drawing(output, (4.5 * columns, 3.4 * rows + 0.4)) as figure:
        lines = {}
        for index, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, index, title=name, xlabel="round")
            axes.locator_params("x", integer=True)
            for colour, (run, own) in enumerate(curves.items()):
                if points := own.get(name):
                    style = ".-" if len(points) < 50 else "-"
                    (lines[run],) = axes.plot(list(points), list(points.values()), style, color=f"C{colour}")
        figure.legend(list(lines.values()), list(map(str, lines)), loc="outside lower center", ncols=columns)


def _curves(history: list[dict[str, Any]]) -> dict[str, dict[int, float]]:
    curves: dict[str, dict[int, float]] = {}
    for number, line in enumerate(history, 1):
        for name, value in line.items():
            if isinstance(value, int | float) and math.isfinite(value):
                curves.setdefault(name, {})[line.get("round", number)] = value
    return curves
