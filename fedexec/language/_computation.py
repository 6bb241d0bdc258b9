"""`federated_computation`: traces a Python function into a graph, once for each type of arguments."""

import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from types import MethodType
from typing import Any, overload

import jax
import numpy as np

from fedexec.language._arrays import Tree
from fedexec.language._clients import ClientValues
from fedexec.language._cohort import Cohort
from fedexec.language._columns import Stacked
from fedexec.language._current import Prepared, current_runner
from fedexec.language._errors import Error, misuse
from fedexec.language._graph import Argument, Graph, Result
from fedexec.language._local import inside_local_function
from fedexec.language._pinned import ANYWHERE, homes_of
from fedexec.language._sequence import is_sequence
from fedexec.language._settings import Settings
from fedexec.language._types import CLIENTS, SERVER, MemberType, atom_type, flatten
from fedexec.language._value import USE_MAP, Trace, Value, active_trace, current_trace, enter_atom

_CACHED_TRACES = 128

Arguments = dict[int | str, Any]
"""By position, or by keyword."""


class Computation:
    """A federated program. Call it to run it on the current runtime, or inside another computation to nest it."""

    def __init__(self, function: Callable[..., Any], static_argnames: str | Iterable[str] = ()) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name: str = getattr(function, "__name__", "computation")
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names = {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
        unknown = names - set(self._signature.parameters)
        if unknown and all(p.kind is not p.VAR_KEYWORD for p in parameters):
            raise misuse(
                f"static_argnames names {sorted(unknown)}, which `{self._name}` does not take",
                f"Choose among its parameters: {self._signature}",
            )
        self._static = names | {position for position, name in enumerate(self._positional) if name in names}
        self._graphs: OrderedDict[Any, Graph] = OrderedDict()
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active_trace.get() is not None or inside_local_function.get():
            return self._inline(current_trace(f"The computation `{self._name}`"), args, kwargs)
        with jax.core.eval_context():  # under jax.jit, no tracer may end up in what is cached
            return current_runner().execute(functools.partial(self._prepare, args, kwargs))

    def trace(self, *args: Any, **kwargs: Any) -> Graph:
        """The typed graph for these arguments, without running it."""
        with jax.core.eval_context():
            return self._prepare(args, kwargs)[0]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<federated computation {self._name}{self._signature}>"

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], absent: Collection[int] = ()) -> Prepared:
        static, dynamic = self._split(args, kwargs)
        leaves, structure = flatten(list(dynamic.values()))
        leaves, cohort = _enter(leaves, f"`{self._name}`", absent)
        types = tuple([leaf.type if isinstance(leaf, ClientValues) else atom_type(leaf) for leaf in leaves])
        statics = tuple([(name, type(value), value) for name, value in static.items()])
        key = (statics, tuple(dynamic), structure, types, Settings.current())
        count = None if cohort is None else cohort.count
        with self._lock:
            found = (key, count) if (key, count) in self._graphs else key
            if found not in self._graphs:
                trace = Trace(self._name, count)
                graph = self._trace(trace, static, dict(zip(dynamic, structure.unflatten(leaves), strict=True)))
                found = (key, count) if trace.depends_on_client_count else key
                self._graphs[found] = graph
                if len(self._graphs) > _CACHED_TRACES:
                    self._graphs.popitem(last=False)
            self._graphs.move_to_end(found)
            return self._graphs[found], leaves, cohort

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, Arguments]:
        dynamic: Arguments = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        static = {name: dynamic.pop(name) for name in list(dynamic) if name in self._static}
        for name, value in static.items():
            try:
                hash(value)
            except TypeError as error:
                raise misuse(
                    f"The static argument `{self._name_of(name)}` of `{self._name}` is not hashable",
                    "Pass a tuple or another immutable value, or take it out of static_argnames.",
                ) from error
        return static, dynamic

    def _name_of(self, name: int | str) -> str:
        return self._positional[name] if isinstance(name, int) and name < len(self._positional) else str(name)

    def _trace(self, trace: Trace, static: Arguments, dynamic: Arguments) -> Graph:
        position = 0

        def argument(name: str, part: Tree) -> Value:
            nonlocal position
            at_clients = isinstance(part, ClientValues)
            member = part.type.member if at_clients else MemberType.of(part)
            value = trace.emit("argument", (), member, CLIENTS if at_clients else SERVER, data=Argument(name, position))
            position += 1 if at_clients else len(member.atoms)
            return value

        token = active_trace.set(trace)
        try:
            traced = {
                name: _map_placed_parts(functools.partial(argument, self._name_of(name)), value)
                for name, value in dynamic.items()
            }
            leaves, structure = flatten(self._call_body(static | traced))
            values = [self._placed(trace, "result", leaf) for leaf in leaves]
        finally:
            active_trace.reset(token)
        results = tuple(Result(value.type, value._refs) for value in values)
        return Graph(self._name, tuple(trace.nodes), results, structure, Settings.current())

    def _inline(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def zipped(name: int | str, part: Tree) -> Value:
            placed = jax.tree.map(
                lambda leaf: self._placed(trace, self._name_of(name), leaf), part, is_leaf=is_sequence
            )
            return trace.operand(self._name, self._name_of(name), placed)

        static, dynamic = self._split(args, kwargs)
        traced = {name: _map_placed_parts(functools.partial(zipped, name), value) for name, value in dynamic.items()}
        result = self._call_body(static | traced)
        return jax.tree.map(lambda leaf: self._placed(trace, "result", leaf), result, is_leaf=is_sequence)

    def _placed(self, trace: Trace, argument: str, leaf: Any) -> Value:
        if isinstance(leaf, Value):
            return trace.operand(self._name, argument, leaf)
        return trace.constant(f"`{self._name}`", argument, leaf)

    def _call_body(self, arguments: Arguments) -> Any:
        args = [arguments[position] for position in range(sum(isinstance(name, int) for name in arguments))]
        kwargs = {name: value for name, value in arguments.items() if isinstance(name, str)}
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise misuse(f"`{self._name}`: {error}", f"Call it as {self._name}{self._signature}.") from None
        try:
            return self._function(*args, **kwargs)
        except (TypeError, ValueError) as error:
            # JAX refuses a traced value in its own words, before any method of ours is called.
            if isinstance(error, Error) or not any(sign in str(error) for sign in ("__jax_array__", "_value.Value")):
                raise
            raise misuse("A JAX function was applied to a traced value", USE_MAP, during=error) from error


@overload
def federated_computation(
    function: Callable[..., Any], *, static_argnames: str | Iterable[str] = ()
) -> Computation: ...
@overload
def federated_computation(
    *, static_argnames: str | Iterable[str] = ()
) -> Callable[[Callable[..., Any]], Computation]: ...
def federated_computation(
    function: Callable[..., Any] | None = None, *, static_argnames: str | Iterable[str] = ()
) -> Any:
    """Makes a federated program of a function. Like `jax.jit`, it traces at the first call and caches by type.

    A bare argument is at the server, and `fx.at_clients(...)` is at the clients. Arguments named in
    `static_argnames` stay Python values, and each new one is traced anew.
    """
    if function is None:
        return functools.partial(Computation, static_argnames=static_argnames)
    return Computation(function, static_argnames)


def _enter(leaves: list[Any], subject: str, absent: Collection[int]) -> tuple[list[Any], Cohort | None]:
    """The arguments as a runtime takes them, with every client argument on the call's one cohort."""
    clients = [leaf for leaf in leaves if isinstance(leaf, ClientValues)]
    if not clients:
        return [enter_atom(leaf, subject) for leaf in leaves], None
    cohort = functools.reduce(Cohort.joined, [values.cohort for values in clients])
    columns = [column for values in clients for column in values.columns if not isinstance(column, Stacked)]
    lengths = [column.lengths for column in columns if column.lengths is not None]
    homes = homes_of(columns, subject)
    if homes is not None and ANYWHERE in homes:  # any worker will do for those, and none is needed if all are such
        homes = np.where(homes == ANYWHERE, homes.max(), homes) if homes.max() != ANYWHERE else None
    if homes is not None and absent:
        present = np.flatnonzero(~np.isin(homes, list(absent)))
        return _enter([leaf.take(present) if isinstance(leaf, ClientValues) else leaf for leaf in leaves], subject, ())
    costs = sum(lengths[1:], lengths[0].astype("int64") + 1) if lengths else None
    cohort = cohort.for_call(costs, homes)
    return [
        ClientValues(leaf.structure, [column.entered() for column in leaf.columns], cohort)
        if isinstance(leaf, ClientValues)
        else enter_atom(leaf, subject)
        for leaf in leaves
    ], cohort


def _map_placed_parts(function: Callable[[Tree], Value], argument: Tree) -> Tree:
    """Applies `function` to each largest part of `argument` that can be one traced value."""

    def is_one_value(part: Tree) -> bool:
        leaves, _ = flatten(part)
        if any(isinstance(leaf, ClientValues) for leaf in leaves):
            return isinstance(part, ClientValues)
        placements = {leaf.type.placement if isinstance(leaf, Value) else SERVER for leaf in leaves}
        return part is not None and len(placements) <= 1

    return jax.tree.map(function, argument, is_leaf=is_one_value)
