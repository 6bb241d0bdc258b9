"""Placements and the primitive intrinsics, written once for the federating and the composing executor.

Those two differ only in where clients live: how their values get there and back, and how they are looped over.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from fedexec.compiler import IDENTITY, ClientLoop, LocalFunction
from fedexec.executors._futures import Eventual, after, result_of
from fedexec.executors._protocol import Executor, Index, OwnedId
from fedexec.executors._table import TableExecutor
from fedexec.executors._unplaced import embed, pick
from fedexec.executors._values import BroadcastValue, Intrinsic, ServerValue
from fedexec.language._clients import ClientValues
from fedexec.language._cohort import Cohort
from fedexec.language._errors import ExecutionError


@dataclass(frozen=True, slots=True)
class Held:
    """A value in an executor below. Its id is released when the last value that refers to it goes."""

    executor: Executor
    id: OwnedId


@dataclass(frozen=True, slots=True)
class Struct:
    elements: tuple[Any, ...] | dict[str, Any]

    def map(self, function: Callable[[Any], Any]) -> "Struct":
        if isinstance(self.elements, dict):
            return Struct({name: function(element) for name, element in self.elements.items()})
        return Struct(tuple([function(element) for element in self.elements]))


@dataclass(frozen=True, slots=True)
class AtServer:
    value: Any


@dataclass(frozen=True, slots=True)
class AtClients:
    cohort: Cohort
    parts: tuple[Any, ...]
    """One for each share of the cohort."""


def send(executor: Executor, value: Any) -> Held:
    """`value` in `executor`. Whatever of it is held already must be held there."""
    if isinstance(value, Held):
        return value
    if not isinstance(value, Struct):
        return Held(executor, executor.create_value(value))
    elements: Any = value.map(lambda element: send(executor, element).id).elements
    return Held(executor, executor.create_struct(elements))


def call(executor: Executor, function: Any, *arguments: Any) -> Held:
    return Held(executor, executor.create_call(send(executor, function).id, send(executor, Struct(arguments)).id))


class PlacingExecutor(TableExecutor):
    """Keeps plain data as it is until a call needs it, and runs unplaced and server calls on `server`."""

    def __init__(self, server: Executor, children: Sequence[Executor], threads: int) -> None:
        super().__init__(threads, [server, *children])
        self._server = server

    @abstractmethod
    def _scatter(self, value: ClientValues | BroadcastValue) -> tuple[Any, ...]:
        """The parts of `value`."""

    @abstractmethod
    def _gather(self, cohort: Cohort, parts: Sequence[Any]) -> Eventual:
        """Joins fetched parts into `ClientValues`."""

    @abstractmethod
    def _map_clients(self, intrinsic: Intrinsic, cohort: Cohort, function: Any, values: Struct) -> tuple[Any, ...]:
        """The parts of the result."""

    @abstractmethod
    def _fold_clients(self, intrinsic: Intrinsic, cohort: Cohort, value: Any, zero: Any, *functions: Any) -> Eventual:
        """The fully merged accumulator, on the server. `functions` are accumulate and merge."""

    @abstractmethod
    def _map_and_fold(
        self, intrinsic: Intrinsic, cohort: Cohort, value: Any, zero: Any, *functions: Any
    ) -> tuple[Eventual, tuple[Any, ...]]:
        """What `_fold_clients` and `_map_clients` give."""

    def _embed(self, value: Any) -> Any:
        if isinstance(value, Intrinsic):
            return value
        if isinstance(value, ServerValue):
            return AtServer(embed(value.value))
        if isinstance(value, BroadcastValue):
            value = BroadcastValue(embed(value.value), value.cohort)
            return AtClients(value.cohort, self._scatter(value))
        value = embed(value)
        return AtClients(value.cohort, self._scatter(value)) if isinstance(value, ClientValues) else value

    def _struct(self, elements: Any) -> Struct:
        return Struct(elements)

    def _select(self, source: Any, index: Index) -> Any:
        match source:
            case AtServer(value):
                return AtServer(self._select(value, index))
            case AtClients(cohort, parts):
                return AtClients(cohort, tuple([self._select(part, index) for part in parts]))
            case Held(executor, held):
                return Held(executor, executor.create_selection(held, index))
            case Struct(elements):
                return Struct(pick(elements, index)) if isinstance(index, tuple) else pick(elements, index)
        return pick(source, index)

    def _call(self, function: Any, argument: Any) -> Eventual:
        if isinstance(function, ClientLoop):  # from a composing executor, whose server this is
            return after([self._fetch(argument)], partial(self._call_unplaced, function))
        if not isinstance(function, Intrinsic):
            return self._call_unplaced(_function("create_call", function), _unplaced("A local function", argument))
        if function.name not in _INTRINSICS:
            raise ExecutionError(f"There is no intrinsic {function.name!r}. Executors know {', '.join(_INTRINSICS)}.")
        is_spread = isinstance(argument, Struct) and isinstance(argument.elements, tuple)
        return _INTRINSICS[function.name](self, function, argument.elements if is_spread else (argument,))

    def _call_unplaced(self, function: Any, argument: Any) -> Held:
        server = self._server
        return Held(server, server.create_call(send(server, function).id, send(server, argument).id))

    def _wait(self, value: Any) -> None:
        waits = [self._pool.submit(partial(held.executor.wait, held.id)) for held in _held_in(value)]
        result_of(after(waits, lambda *done: None))

    def _fetch(self, value: Any) -> Eventual:
        match value:
            case Held(executor, held):
                if getattr(executor.materialize, "__func__", None) is TableExecutor.materialize:  # not overridden
                    return executor.materialize.__self__.fetch(held)  # type: ignore[attr-defined]
                return self._pool.submit(partial(executor.materialize, held))
            case AtServer(inner):
                return after([self._fetch(inner)], ServerValue)
            case AtClients(cohort, parts):
                return after([self._fetch(part) for part in parts], lambda *fetched: self._gather(cohort, fetched))
            case Struct(dict() as elements):
                return after(
                    [self._fetch(Struct(tuple(elements.values())))], lambda x: dict(zip(elements, x, strict=True))
                )
            case Struct(elements):
                return after([self._fetch(element) for element in elements], lambda *fetched: fetched)
        return value

    def _read(self, value: Any) -> Eventual:
        """As `_fetch`, but also asks workers for what would stay with them."""

        def read(tree: Any) -> Eventual:
            if not any(values.is_pinned for values in jax.tree.leaves(tree)):
                return tree
            return self._pool.submit(partial(jax.tree.map, ClientValues.fetched, tree))

        return after([self._fetch(value)], read)

    def _broadcast(self, intrinsic: Intrinsic, arguments: tuple[Any, ...]) -> Eventual:
        (value,) = _exactly(intrinsic, arguments, "value")
        cohort, fetched = _cohort(intrinsic), self._fetch(_at_server(intrinsic, value))
        return after([fetched], lambda data: AtClients(cohort, self._scatter(BroadcastValue(data, cohort))))

    def _map(self, intrinsic: Intrinsic, arguments: tuple[Any, ...]) -> Any:
        function, values = _function(intrinsic.name, *arguments[:1]), Struct(arguments[1:])
        if intrinsic.cohort is None:
            return AtServer(self._call_unplaced(function, _at_server(intrinsic, values)))
        parts = self._map_clients(intrinsic, intrinsic.cohort, function, _at_clients(intrinsic, values))
        return AtClients(intrinsic.cohort, parts)

    def _aggregate(self, intrinsic: Intrinsic, arguments: tuple[Any, ...]) -> Eventual:
        value, zero, *functions = _exactly(intrinsic, arguments, "value", "zero", "accumulate", "merge", "report")
        accumulate, merge, report = [_function(intrinsic.name, function) for function in functions]
        value, zero = _at_clients(intrinsic, value), self._fetch(_unplaced(f"`zero` of {intrinsic.name}", zero))
        fold = partial(self._fold_clients, intrinsic, _cohort(intrinsic), value)
        merged = after([zero, accumulate, merge], fold)
        return after(
            [merged], lambda state: AtServer(state if report is IDENTITY else call(self._server, report, state))
        )

    def _map_aggregate(self, intrinsic: Intrinsic, arguments: tuple[Any, ...]) -> Eventual:
        value, zero, *functions = _exactly(intrinsic, arguments, "value", "zero", "accumulate", "merge")
        functions, cohort = [_function(intrinsic.name, function) for function in functions], _cohort(intrinsic)
        value, zero = _at_clients(intrinsic, value), self._fetch(_unplaced(f"`zero` of {intrinsic.name}", zero))

        def start(zero: Any) -> Eventual:
            merged, parts = self._map_and_fold(intrinsic, cohort, value, zero, *functions)
            return after([merged], lambda state: Struct((AtServer(state), AtClients(cohort, parts))))

        return after([zero], start)

    def _collect(self, intrinsic: Intrinsic, arguments: tuple[Any, ...]) -> Eventual:
        (value,) = _exactly(intrinsic, arguments, "value")
        fetched = self._read(_at_clients(intrinsic, value))
        return after([fetched], lambda clients: AtServer(jax.tree.map(ClientValues.stacked, clients)))

    def _select_rows(self, intrinsic: Intrinsic, arguments: tuple[Any, ...]) -> Eventual:
        cohort = _cohort(intrinsic)
        loop = ClientLoop(_function(intrinsic.name, *arguments[:1]), cohort, intrinsic.call)
        values = [
            self._read(_at_clients(intrinsic, value)) if isinstance(value, AtClients) else _at_server(intrinsic, value)
            for value in arguments[1:]
        ]
        rows = after(values, lambda *data: self._fetch(call(self._server, loop, *data)))
        return after([rows], lambda selected: AtClients(cohort, self._scatter(selected)))


_INTRINSICS: dict[str, Callable[[PlacingExecutor, Intrinsic, tuple[Any, ...]], Eventual]] = {
    "federated_broadcast": PlacingExecutor._broadcast,
    "federated_map": PlacingExecutor._map,
    "federated_aggregate": PlacingExecutor._aggregate,
    "federated_map_aggregate": PlacingExecutor._map_aggregate,
    "federated_secure_sum": PlacingExecutor._aggregate,
    "federated_collect": PlacingExecutor._collect,
    "federated_select": PlacingExecutor._select_rows,
}


def leaves_of(value: Any) -> list[Any]:
    if not isinstance(value, Struct):
        return [value]
    elements = value.elements.values() if isinstance(value.elements, dict) else value.elements
    return [leaf for element in elements for leaf in leaves_of(element)]


def _held_in(value: Any) -> list[Held]:
    match value:
        case Held():
            return [value]
        case AtServer(inner):
            return _held_in(inner)
        case AtClients(_, parts):
            return [part for part in parts if isinstance(part, Held)]
        case Struct():
            return [held for leaf in leaves_of(value) for held in _held_in(leaf)]
    return []


def _describe(value: Any) -> str:
    placed = {AtServer: "a value at the server", AtClients: "a value at the clients"}
    return placed.get(type(value), "an unplaced value")


def _exactly(intrinsic: Intrinsic, arguments: tuple[Any, ...], *names: str) -> tuple[Any, ...]:
    if len(arguments) != len(names):
        raise ExecutionError(
            f"{intrinsic.name} takes {len(names)} argument(s) ({', '.join(names)}), but got {len(arguments)}."
        )
    return arguments


def _cohort(intrinsic: Intrinsic) -> Cohort:
    if intrinsic.cohort is None:
        raise ExecutionError(f"{intrinsic.name} needs to know its clients. Give the Intrinsic a cohort.")
    return intrinsic.cohort


def _function(subject: str, value: Any = None) -> LocalFunction:
    if not isinstance(value, LocalFunction):
        raise ExecutionError(f"{subject} needs an unplaced local function, but got {_describe(value)} that is not one.")
    return value


def _unplaced(subject: str, value: Any) -> Any:
    for leaf in leaves_of(value):
        if isinstance(leaf, AtServer | AtClients):
            raise ExecutionError(f"{subject} takes unplaced values, but got {_describe(leaf)}. Use federated_map.")
    return value


def _at_server(intrinsic: Intrinsic, value: Any) -> Any:
    """`value` without its placement."""
    if isinstance(value, Struct):
        return value.map(partial(_at_server, intrinsic))
    if not isinstance(value, AtServer):
        raise ExecutionError(f"{intrinsic.name} needs a value at the server, but got {_describe(value)}.")
    return value.value


def _at_clients(intrinsic: Intrinsic, value: Any) -> Any:
    for leaf in leaves_of(value):
        if not isinstance(leaf, AtClients):
            raise ExecutionError(f"{intrinsic.name} needs a value at the clients, but got {_describe(leaf)}.")
        if not leaf.cohort.splits_like(_cohort(intrinsic)):
            raise ExecutionError(
                f"{intrinsic.name} over {_cohort(intrinsic).count} clients got a value of another cohort, "
                f"of {leaf.cohort.count}. Give the intrinsic and all its values one cohort."
            )
    return value


def part_of(value: Any, index: int) -> Any:
    """One share of a value at the clients, or of a struct of them."""
    return value.map(lambda element: part_of(element, index)) if isinstance(value, Struct) else value.parts[index]
