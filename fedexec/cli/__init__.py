"""The `fedexec` command."""

import click

import fedexec as fx
from fedexec.cli._simulate import simulate


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, epilog="Example: fedexec simulate --rounds 50")
@click.version_option(fx.__version__, prog_name="fedexec")
def main() -> None:
    """A federated computation runtime on JAX."""


main.add_command(simulate)
