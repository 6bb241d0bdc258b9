"""A figure that goes to a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from fedexec.data._extras import imported


@contextmanager
def drawing(output: Path, inches: tuple[float, float]) -> Iterator[Any]:
    with imported("matplotlib", "plot", "Plotting").rc_context({"text.parse_math": False}):  # names stay text
        figure = imported("matplotlib.figure", "plot", "Plotting").Figure(inches, layout="constrained")
        yield figure
        try:
            figure.savefig(output, dpi=120, format=output.suffix[1:] or "png")
        except (OSError, ValueError) as error:
            raise click.ClickException(f"Cannot write {output}: {error}") from error
    click.echo(f"wrote {output}")
