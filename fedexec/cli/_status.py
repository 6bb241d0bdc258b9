"""`fedexec status`: what a listening worker is and holds."""

from pathlib import Path

import click


@click.command(epilog="Example: fedexec status 127.0.0.1:7001")
@click.argument("address")
@click.option("--credentials", type=Path, help="A coordinator's or relay's folder. Not needed on loopback.")
def status(address: str, credentials: Path | None) -> None:
    """Show the version, devices, datasets and memory of the worker at ADDRESS, which is [NAME@]HOST:PORT."""
    from fedexec import rpc

    fleet = rpc.dial_workers([rpc.Address.parse(address)], rpc.Credentials(credentials), starting_seconds=0)
    try:
        (slot,) = fleet.slots
        state, hello = slot.status(), slot.session(0).hello
    finally:
        fleet.close()
    held, limit, resident = (size / 2**20 for size in (state.held_bytes, hello.memory_limit, state.resident_bytes))
    facts = [
        ("name", slot.name),
        ("version", f"fedexec {hello.fedexec_version}, protocol {hello.protocol}, JAX {hello.jax_version}"),
        ("devices", ", ".join(state.devices)),
        *[("dataset", dataset) for dataset in state.datasets or ["none"]],
        *[("child", child) for child in state.children],
        ("coordinators", state.connections - 1),
        ("memory", f"{held:,.0f} MiB held for them, of at most {limit:,.0f}; {resident:,.0f} MiB resident"),
    ]
    for label, fact in facts:
        click.echo(f"{label + ':':14}{fact}")
