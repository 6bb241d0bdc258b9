"""`fedexec worker`: serves a coordinator until it is told to stop."""

import gc
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from types import FrameType

import click

from fedexec.cli._reading import Reading, reading_options
from fedexec.data._schema import read_schema
from fedexec.executors._stacks import usable_cores

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(epilog="Example: fedexec worker --listen 127.0.0.1:7001 --name oslo --data visits=oslo.csv")
@click.option("--listen", metavar="HOST:PORT", help="Wait for coordinators here. Port 0 picks a free one.")
@click.option(
    "--connect", metavar="[NAME@]HOST:PORT", help="Dial a coordinator instead, and again whenever it is lost."
)
@click.option("--name", help="With --credentials it is the certificate's. Without either, one is made up.")
@click.option("--credentials", type=_FOLDER, help="This party's folder from `fedexec certs`. Not needed on loopback.")
@click.option("--data", multiple=True, metavar="NAME=PATH", help="Hold a file or folder as a dataset. May be repeated.")
@reading_options
@click.option("--allow-collect", is_flag=True, help="Let single clients' values leave, and not only aggregates.")
@click.option("--state-dir", type=click.Path(path_type=Path), help="Save its clients' state here, for checkpoints.")
@click.option("--audit-log", type=click.Path(path_type=Path), help="Append who ran what, and what left, as JSON lines.")
@click.option(
    "--child", multiple=True, metavar="[NAME@]HOST:PORT", help="Be a relay over this worker. May be repeated."
)
@click.option(
    "--max-memory",
    type=click.FloatRange(0.001, 1e6),
    metavar="GIB",
    help="The most that coordinators may have it hold.  [default: 80% of memory]",
)
def worker(
    listen: str | None,
    connect: str | None,
    name: str | None,
    credentials: Path | None,
    data: tuple[str, ...],
    reading: Reading,
    allow_collect: bool,
    state_dir: Path | None,
    audit_log: Path | None,
    child: tuple[str, ...],
    max_memory: float | None,
) -> None:
    """Run clients for a coordinator. SIGTERM or Ctrl-C lets the running call finish; a second one does not."""
    from fedexec import rpc

    if (listen is None) == (connect is None):
        raise click.UsageError("Give exactly one of --listen and --connect.")
    if child and data:
        raise click.UsageError("A relay holds no data. Put the file on a worker, and add that as a --child.")
    if not data and any(vars(reading).values()):
        raise click.UsageError("--columns, --client-column, --schema and --split need --data.")
    paths = dict(_named_path(pair) for pair in data)
    if len(paths) < len(data):
        raise click.BadParameter("two datasets have the same name.", param_hint="--data")
    _log_to_stderr()
    if usable_cores() == 1:  # XLA's convolutions give the same bits with any number of threads but one
        os.environ.setdefault("PJRT_NPROC", "2")

    party = rpc.Credentials(credentials)
    process = rpc.Worker(rpc.Address.parse(listen or connect), party, name, is_relay=bool(child))
    schema = read_schema(reading.schema) if reading.schema else {}
    site = rpc.Site(
        {key: reading.load(path, process.name) for key, path in paths.items()},
        allow_collect,
        audit_log,
        (max_memory and int(max_memory * 2**30)) or None,
        rpc.dial_workers(list(map(rpc.Address.parse, child)), party) if child else None,
        state_dir,
        [name for name, column in schema.items() if "categories" in column],
    )

    gc.freeze()  # so that collections do not keep walking over JAX and the datasets

    def stop() -> None:
        process.stop()
        sys.stdout.flush()
        os._exit(0)  # XLA may still be inside a cancelled client, and would abort a normal exit

    def on_signal(number: int, frame: FrameType | None) -> None:
        for each in (signal.SIGTERM, signal.SIGINT):
            signal.signal(each, signal.SIG_DFL)
        threading.Thread(target=stop).start()

    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, on_signal)
    if listen:
        click.echo(f"listening on {process.listen(site)}")
    else:
        process.connect(site, lambda: click.echo(f"connected to {connect} as {process.name}"))
    threading.Event().wait()


def _named_path(pair: str) -> tuple[str, Path]:
    name, _, path = pair.partition("=")
    if not name or not path:
        raise click.BadParameter(f"write NAME=PATH, not {pair!r}.", param_hint="--data")
    return name, Path(path).expanduser()


def _log_to_stderr() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("fedexec")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
