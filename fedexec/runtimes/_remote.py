"""Stacks whose children are workers. gRPC is imported only when one is built."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

from fedexec.executors import Executor
from fedexec.language._errors import bad_data
from fedexec.runtimes._runtime import Runtime

Folder = str | os.PathLike[str] | None

_MOST_WORKERS = 1024


def remote(
    addresses: Iterable[str], credentials: Folder = None, quorum: int | None = None, timeout: float | None = None
) -> Runtime:
    """A runtime with one child for each worker that listens at one of `addresses`.

    Args:
        addresses: Each is `HOST:PORT`, or `NAME@HOST:PORT` to insist on the worker whose certificate has that name.
        credentials: A coordinator's folder from `fedexec certs`. On loopback, none is needed.
        quorum: If workers that hold data are lost, calls go on while this many are left. See `runtime.missing`.
        timeout: The seconds that a call waits for its workers.
    """
    from fedexec import rpc

    listed = [addresses] if isinstance(addresses, str) or not isinstance(addresses, Iterable) else list(addresses)
    _require_settings("fx.remote", len(listed), quorum, timeout)
    fleet = rpc.dial_workers(list(map(rpc.Address.parse, listed)), rpc.Credentials(credentials), quorum, timeout)
    return Runtime(rpc.composed(fleet))


def listen(
    address: str,
    workers: int | Iterable[str],
    credentials: Folder = None,
    quorum: int | None = None,
    timeout: float | None = None,
    join_timeout: float = 300,
) -> "ListeningRuntime":
    """As `remote`, for workers that dial out. They become its children in order of name.

    Args:
        address: `HOST:PORT` to listen on. Port 0 picks a free one, which `.address` tells.
        workers: How many to wait for, or their names. With names, all others are turned away.
        credentials: As in `remote`.
        quorum: As in `remote`.
        timeout: As in `remote`.
        join_timeout: The seconds that entering it, or its first call, waits for them. After that a quorum will do.
    """
    from fedexec import rpc

    wanted: Any = [workers] if isinstance(workers, str) else list(workers) if isinstance(workers, Iterable) else workers
    if isinstance(wanted, list) and (not all(isinstance(x, str) for x in wanted) or len(set(wanted)) < len(wanted)):
        raise bad_data(f"fx.listen got workers={wanted!r}", "Pass a number, or a list of distinct names.")
    _require_settings("fx.listen", len(wanted) if isinstance(wanted, list) else wanted, quorum, timeout, join_timeout)
    lobby = rpc.Lobby(rpc.Address.parse(address), rpc.Credentials(credentials), wanted, quorum, timeout)
    lobby.fleet.wait_until_ready = partial(lobby.wait, join_timeout)
    return ListeningRuntime(rpc.composed(lobby.fleet), str(lobby.address), lobby.fleet.wait_until_ready)


class ListeningRuntime(Runtime):
    def __init__(self, executor: Executor, address: str, wait_for_workers: Any) -> None:
        super().__init__(executor)
        self.address = address
        """Where workers should connect."""
        self._wait_for_workers = wait_for_workers

    def __enter__(self) -> Self:
        self._require_open()
        try:
            self._wait_for_workers()
        except BaseException:
            self.close()
            raise
        return super().__enter__()


def _require_settings(subject: str, workers: Any, quorum: Any, *timeouts: Any) -> None:
    if type(workers) is not int or not 1 <= workers <= _MOST_WORKERS:
        raise bad_data(
            f"{subject} got {workers!r} workers", f"Give it 1 to {_MOST_WORKERS}. For more, put relays between."
        )
    if quorum is not None and (type(quorum) is not int or not 1 <= quorum <= workers):
        raise bad_data(f"{subject} got quorum={quorum!r}", f"It counts workers: pass an integer from 1 to {workers}.")
    for seconds in timeouts:
        if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < 1e9):
            raise bad_data(f"{subject} got a timeout of {seconds!r}", "Pass a positive, finite number of seconds.")
