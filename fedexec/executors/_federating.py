"""Placements over one executor of unplaced values."""

from collections.abc import Sequence
from typing import Any

from fedexec.compiler import ClientLoop
from fedexec.executors._eager import EagerExecutor
from fedexec.executors._placing import Held, PlacingExecutor, Struct, call, part_of
from fedexec.executors._protocol import Executor
from fedexec.executors._values import BroadcastValue, Intrinsic
from fedexec.language._clients import ClientValues
from fedexec.language._cohort import Cohort

_CONCURRENT_FETCHES = 8


class FederatingExecutor(PlacingExecutor):
    """Runs the server and all clients on `executor`, by default a new `EagerExecutor`.

    A map or an aggregate over all its clients is one call there.
    """

    def __init__(self, executor: Executor | None = None) -> None:
        super().__init__(EagerExecutor() if executor is None else executor, (), _CONCURRENT_FETCHES)

    def _scatter(self, value: ClientValues | BroadcastValue) -> tuple[Any, ...]:
        if value.cohort.homes is not None:
            value.cohort.shares_by_home(())  # refuses any client that lives on a worker
        return (value if isinstance(value, ClientValues) else value.value,)

    def _gather(self, cohort: Cohort, parts: Sequence[Any]) -> ClientValues:
        (part,) = parts
        return part if isinstance(part, ClientValues) else ClientValues.repeat(part, cohort)

    def _map_clients(self, intrinsic: Intrinsic, cohort: Cohort, function: Any, values: Struct) -> tuple[Any, ...]:
        return (self._call_unplaced(ClientLoop(function, cohort, intrinsic.call), part_of(values, 0)),)

    def _fold_clients(self, intrinsic: Intrinsic, cohort: Cohort, value: Any, zero: Any, *functions: Any) -> Held:
        accumulate, merge = functions
        loop = ClientLoop(accumulate, cohort, intrinsic.call, merge)
        return call(self._server, loop, zero, part_of(value, 0))

    def _map_and_fold(
        self, intrinsic: Intrinsic, cohort: Cohort, value: Any, zero: Any, *functions: Any
    ) -> tuple[Held, tuple[Any, ...]]:
        accumulate, merge = functions
        pair = call(self._server, ClientLoop(accumulate, cohort, intrinsic.call, merge, True), zero, part_of(value, 0))
        return self._select(pair, 0), (self._select(pair, 1),)
