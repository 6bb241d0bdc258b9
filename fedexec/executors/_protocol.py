"""The `Executor` protocol, and the ids by which callers hold its values."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Protocol, Self, runtime_checkable

from fedexec.data._pinned_dataset import Holding
from fedexec.executors._call_state import CallState

Index = int | str | tuple[int, ...]
"""One element of a struct or, as a tuple of positions, a struct of several."""


class OwnedId:
    """The one handle on a value in an executor. It is freed by `with`, by `release()`, or when collected."""

    __slots__ = ("__weakref__", "_released", "executor", "key")

    def __init__(self, executor: "Executor", key: int) -> None:
        self.executor, self.key, self._released = executor, key, False

    def release(self) -> None:
        """Frees the value. Calls that already took it as input go on. Releasing again does nothing."""
        if not self._released:
            self.executor.dispose(self)
            self._released = True

    def mark_released(self) -> None:
        """For an executor's `dispose`."""
        self._released = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __del__(self) -> None:
        self.release()

    def __reduce__(self) -> NoReturn:
        raise TypeError("An id has one owner, so it cannot be copied or pickled.")

    def __repr__(self) -> str:
        return f"<id {self.key} of {type(self.executor).__name__}>"


@runtime_checkable
class Executor(Protocol):
    """Holds values and runs calls on them.

    `create_*` returns at once. A failure is stored on its id, and reaches every waiter and every dependent id. A
    freed or foreign id is an error. An executor may also have `stats()` and `close()` and, if it reaches workers,
    `sites()` and `holdings(name, call)`.
    """

    def create_value(self, value: Any) -> OwnedId:
        """Takes data, a local function or an intrinsic."""

    def create_struct(self, elements: Sequence[OwnedId] | Mapping[str, OwnedId]) -> OwnedId:
        """Makes a tuple, or a dict."""

    def create_selection(self, source: OwnedId, index: Index) -> OwnedId:
        """Picks from a struct. A placed struct keeps its placement."""

    def create_call(self, function: OwnedId, argument: OwnedId | None) -> OwnedId:
        """Calls `function`. A tuple is spread over its parameters, and None means that it has none."""

    def wait(self, value_id: OwnedId) -> None:
        """Blocks until the value exists, or raises what went wrong upstream. Fetches nothing."""

    def materialize(self, value_id: OwnedId) -> Any:
        """Waits for the value, and fetches it."""

    def dispose(self, value_id: OwnedId) -> None:
        """Frees the value."""


def stats_of(*executors: Executor) -> dict[str, int]:
    """The totals of those executors that keep statistics."""
    totals = dict.fromkeys(("live_ids", "compilations", "round_trips", "bytes_sent", "bytes_received"), 0)
    for executor in executors:
        for name, count in getattr(executor, "stats", dict)().items():
            totals[name] = totals.get(name, 0) + count
    return totals


def sites_of(executor: Executor) -> tuple[int, ...]:
    """The numbers of the places below `executor` that can hold data."""
    return tuple(getattr(executor, "sites", tuple)())


def holdings_of(executor: Executor, name: str, call: CallState) -> list[Holding]:
    """The parts of the dataset `name` on the workers below `executor`."""
    return list(executor.holdings(name, call)) if hasattr(executor, "holdings") else []


def close_all(*executors: Executor) -> None:
    for executor in executors:
        if hasattr(executor, "close"):
            executor.close()
