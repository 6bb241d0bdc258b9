"""A server over children, each with a share of the clients. Only partials travel upward.

Shares are contiguous and balanced by cost, unless workers hold the clients' data.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedexec.compiler import IDENTITY
from fedexec.data._pinned_dataset import Holding
from fedexec.executors._call_state import CallState
from fedexec.executors._futures import Eventual, after, result_of
from fedexec.executors._placing import Held, PlacingExecutor, Struct, call, part_of, send
from fedexec.executors._protocol import Executor, holdings_of, sites_of
from fedexec.executors._values import BroadcastValue, Intrinsic, ServerValue
from fedexec.language._clients import ClientValues
from fedexec.language._cohort import Cohort, Share
from fedexec.language._errors import ExecutionError, misuse

_FETCHES_PER_EXECUTOR = 4


class ComposingExecutor(PlacingExecutor):
    """Runs server calls on `server`, and client calls on `children`, which are federating or composing executors."""

    def __init__(self, server: Executor, children: Sequence[Executor]) -> None:
        self._children = tuple(children)
        if not self._children:
            raise misuse("A ComposingExecutor needs at least one child", "With none, use a FederatingExecutor.")
        super().__init__(server, self._children, _FETCHES_PER_EXECUTOR * (len(self._children) + 1))

    def sites(self) -> tuple[int, ...]:
        return tuple(site for child in self._children for site in sites_of(child))

    def holdings(self, name: str, call: CallState) -> list[Holding]:
        found = [self._pool.submit(partial(holdings_of, child, name, call)) for child in self._children]
        return [holding for holdings in map(result_of, found) for holding in holdings]

    def _scatter(self, value: ClientValues | BroadcastValue) -> tuple[Any, ...]:
        shares = self._split(value.cohort)
        if isinstance(value, ClientValues):
            return tuple(map(send, self._children, [value.share(clients, share) for clients, share in shares]))
        return tuple(map(send, self._children, [BroadcastValue(value.value, share) for _, share in shares]))

    def _gather(self, cohort: Cohort, parts: Sequence[Any]) -> ClientValues:
        for index, part in enumerate(parts):
            if not isinstance(part, ClientValues):
                raise ExecutionError(f"Child {index} returned a {type(part).__name__} for a value at the clients.")
        joined = ClientValues.concatenate(parts, cohort)
        if cohort.homes is None:
            return joined
        positions: list[Any] = [clients for clients, _ in self._split(cohort)]
        return joined.share(np.argsort(np.concatenate(positions)), cohort)

    def _map_clients(self, intrinsic: Intrinsic, cohort: Cohort, function: Any, values: Struct) -> tuple[Any, ...]:
        return tuple(
            call(child, replace(intrinsic, cohort=share), function, *part_of(values, index).elements)
            for index, child, share in self._shares(cohort)
        )

    def _fold_clients(self, intrinsic: Intrinsic, cohort: Cohort, value: Any, zero: Any, *functions: Any) -> Eventual:
        partials = self._call_children(intrinsic, cohort, value, zero, *functions, IDENTITY)
        return self._merged(intrinsic, partials, functions[1])

    def _map_and_fold(
        self, intrinsic: Intrinsic, cohort: Cohort, value: Any, zero: Any, *functions: Any
    ) -> tuple[Eventual, tuple[Any, ...]]:
        pairs = self._call_children(intrinsic, cohort, value, zero, *functions)
        partials, parts = ([self._select(pair, index) for pair in pairs] for index in (0, 1))
        return self._merged(intrinsic, partials, functions[1]), tuple(parts)

    def _call_children(self, intrinsic: Intrinsic, cohort: Cohort, value: Any, *shared: Any) -> list[Held]:
        return [
            call(child, replace(intrinsic, cohort=share), part_of(value, index), *shared)
            for index, child, share in self._shares(cohort)
        ]

    def _merged(self, intrinsic: Intrinsic, partials: list[Held], merge: Any) -> Eventual:
        level = [after([self._fetch(held)], partial(_partial_in, intrinsic, i)) for i, held in enumerate(partials)]
        while len(level) > 1:  # neighbours merge as soon as both exist, so the tree never depends on timing
            pairs = [
                after(pair, partial(call, self._server, merge)) for pair in zip(level[::2], level[1::2], strict=False)
            ]
            level = pairs + level[2 * len(pairs) :]
        return level[0]

    def _shares(self, cohort: Cohort) -> list[tuple[int, Executor, Cohort]]:
        shares = self._split(cohort)
        return [(index, child, shares[index][1]) for index, child in enumerate(self._children)]

    def _split(self, cohort: Cohort) -> list[Share]:
        if cohort.homes is None:
            return cohort.shares(len(self._children))
        return cohort.shares_by_home(tuple(map(sites_of, self._children)))


def _partial_in(intrinsic: Intrinsic, index: int, result: Any) -> Any:
    if not isinstance(result, ServerValue):
        raise ExecutionError(
            f"Child {index} must answer {intrinsic.name} with a value at the server, but returned a "
            f"{type(result).__name__}. Use federating or composing executors as children."
        )
    return result.value
