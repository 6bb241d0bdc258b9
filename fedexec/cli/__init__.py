"""The `fedexec` command."""

import warnings
from typing import Any

import click

import fedexec as fx
from fedexec.cli._certs import certs
from fedexec.cli._inspect import inspect
from fedexec.cli._plot import plot
from fedexec.cli._simulate import simulate
from fedexec.cli._status import status
from fedexec.cli._train import train
from fedexec.cli._worker import worker


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    click.echo(f"Warning: {message}", err=True)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except fx.Error as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Example: fedexec simulate --rounds 50",
)
@click.version_option(fx.__version__, prog_name="fedexec")
def main() -> None:
    """A federated computation runtime on JAX."""


for command in (certs, inspect, plot, simulate, status, train, worker):
    main.add_command(command)
