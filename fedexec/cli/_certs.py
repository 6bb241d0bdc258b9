"""`fedexec certs`: the credentials of a federation."""

from pathlib import Path

import click


@click.command(epilog="Example: fedexec certs federation --coordinator hub --worker oslo --worker rome")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--coordinator", multiple=True, metavar="NAME", help="A party that commands workers. May be repeated.")
@click.option("--worker", multiple=True, metavar="NAME", help="A party that runs clients. May be repeated.")
@click.option("--relay", multiple=True, metavar="NAME", help="A party that does both. May be repeated.")
@click.option("--days", type=click.FloatRange(0, 3650, min_open=True), default=365, show_default=True, help="Validity.")
def certs(
    directory: Path, coordinator: tuple[str, ...], worker: tuple[str, ...], relay: tuple[str, ...], days: float
) -> None:
    """Make a certificate authority in DIRECTORY, and one folder for each party.

    Run it again to add a party or renew one. Give each party its own folder, and keep DIRECTORY/authority secret.
    """
    from fedexec.rpc import Role, issue

    roles = {Role.COORDINATOR: coordinator, Role.WORKER: worker, Role.RELAY: relay}
    parties = [(name, role) for role, names in roles.items() for name in names]
    if not parties:
        raise click.UsageError("Name at least one --coordinator, --worker or --relay.")
    for name, role in parties:
        try:
            click.echo(f"{role} {name}: {issue(directory, name, role, days)}")
        except (OSError, ValueError) as error:
            raise click.ClickException(str(error)) from error
