"""Lowers every intrinsic to the few primitive steps that executors know, and every check to data."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedexec.compiler import _aggregates
from fedexec.compiler._checks import Flagging, merge_tallies, no_failures, tally, tallying_fold
from fedexec.compiler._program import Atoms, Fold, Kind, Program, Refs, Step, Watch
from fedexec.compiler._validate import live_nodes
from fedexec.language import check, sequence, sequence_map
from fedexec.language._errors import Error, FederatedTypeError
from fedexec.language._graph import Graph, Node, Ref
from fedexec.language._local import TracedFunction
from fedexec.language._settings import interpreting
from fedexec.language._types import CLIENTS, SERVER, AtomType, MemberType, TensorType


def lower(graph: Graph) -> Program:
    lowering = _Lowering(graph)
    for node in live_nodes(graph, _RULES):
        try:
            lowering.add(node)
        except Exception as error:
            reason = error if isinstance(error, Error) else repr(error)
            raise FederatedTypeError(f"{node} could not be compiled: {reason}") from error
    results = tuple(lowering.resolve(result.refs) for result in graph.results)
    return Program(tuple(lowering.steps), results, tuple(lowering.watches))


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.steps: list[Step] = []
        self.watches: list[Watch] = []
        self._types = {node.id: node.type.member.atoms for node in graph.nodes}
        self._broadcast_from: dict[Ref, Ref] = {}
        self._of_cohort: dict[Kind, Refs] = {}
        self._new_ids = itertools.count(max(self._types, default=0) + 1)

    def add(self, node: Node) -> None:
        _RULES[node.op](self, node, self.resolve(node.inputs))

    def resolve(self, refs: Refs) -> Refs:
        return tuple(self._broadcast_from.get(ref, ref) for ref in refs)

    def source(self, node: Node, inputs: Refs) -> None:
        self.steps.append(Step(Kind(node.op), node.type.placement, (), node.outputs, (str(node),), data=node.data))

    def broadcast(self, node: Node, inputs: Refs) -> None:
        self._broadcast_from.update(zip(node.outputs, inputs, strict=True))

    def collect(self, node: Node, inputs: Refs) -> None:
        self.steps.append(Step(Kind.COLLECT, SERVER, inputs, node.outputs, (str(node),)))

    def map(self, node: Node, inputs: Refs) -> None:
        self._map(node, inputs, Flagging.of(node.functions[0]))

    def keys(self, node: Node, inputs: Refs) -> None:
        def fold_in(atoms: Atoms) -> Atoms:
            key, (high, low) = atoms
            return (jax.random.fold_in(jax.random.fold_in(key, high), low),)

        self._map(node, inputs + self._cohort(Kind.HASHES), Flagging.plain(fold_in))

    def select(self, node: Node, inputs: Refs) -> None:
        (select_fn,) = node.functions

        def row(table: Atoms, key: Any) -> Any:
            if interpreting():
                return select_fn.result.structure.unflatten(select_fn.call_python((*table, key)))
            leaves = jax.core.eval_jaxpr(select_fn.jaxpr, select_fn.constants, *jax.tree.leaves(table), key)
            return select_fn.result.structure.unflatten(leaves)

        def rows(atoms: Atoms) -> Atoms:
            keys, max_key, *table = atoms
            with jax.numpy_dtype_promotion("standard"):
                valid = (keys >= 0) & (keys.astype(jnp.result_type(keys, max_key)) >= 0) & (keys <= max_key)
            check(valid, "A key of federated_select is outside [0, max_key]. Clip the keys, or raise max_key")
            return (sequence_map(lambda key: row(tuple(table), key), sequence(jnp.where(valid, keys, 0))),)

        self._map(node, inputs, _traced(node, rows, self._input_types(node)), Kind.SELECT)

    def aggregate(self, node: Node, inputs: Refs) -> None:
        self._fold(node, inputs, Kind.AGGREGATE, node.data, *map(Flagging.of, node.functions))

    def builtin(self, node: Node, inputs: Refs) -> None:
        values = self._input_types(node)
        monoid, kind = _monoid(node, values)
        state, size = tuple(TensorType(zero.shape, zero.dtype) for zero in monoid.zero), len(monoid.zero)

        def accumulate(atoms: Atoms) -> Atoms:
            return monoid.merge(atoms[:size], monoid.lift(atoms[size:]))

        # Tracing is only for finding checks, and is slow on a model of many arrays.
        accumulating = (
            _traced(node, accumulate, state + values) if kind is Kind.SECURE_SUM else Flagging.plain(accumulate)
        )
        merging = Flagging.plain(lambda atoms: monoid.merge(atoms[:size], atoms[size:]))
        self._fold(node, inputs, kind, monoid.zero, accumulating, merging, _traced(node, monoid.report, state))

    def _map(self, node: Node, inputs: Refs, function: Flagging, kind: Kind = Kind.MAP) -> None:
        placement, origins = node.type.placement, (str(node),)
        flags = self._fresh(1 if function.checks else 0)

        def apply(atoms: Atoms) -> Atoms:
            results, failed = function.call(atoms)
            if not failed:
                return results
            return (*results, tally(failed) if placement is SERVER else jnp.stack(failed))

        outputs = node.outputs + flags
        self.steps.append(Step(kind, placement, inputs, outputs, origins, apply, has_user_code=bool(node.functions)))
        if flags and placement is CLIENTS:
            fold = Fold(
                (no_failures(len(function.checks)),),
                lambda state, values: (merge_tallies(state[0], tally(*values)),),
                lambda a, b: (merge_tallies(a[0], b[0]),),
            )
            inputs, flags = flags + self._cohort(Kind.POSITIONS), self._fresh(1)
            self.steps.append(Step(Kind.AGGREGATE, SERVER, inputs, flags, origins, fold=fold, is_tally=True))
        self.watches += [Watch(function.checks, str(node), ref) for ref in flags]

    def _fold(
        self, node: Node, inputs: Refs, kind: Kind, zero: Atoms, accumulate: Flagging, merge: Flagging, report: Flagging
    ) -> None:
        fold = tallying_fold(zero, accumulate, merge)
        state = self._fresh(len(fold.zero))
        if checks := accumulate.checks + merge.checks:
            inputs += self._cohort(Kind.POSITIONS)
            self.watches.append(Watch(checks, str(node), state[-1]))
        self.steps.append(
            Step(kind, SERVER, inputs, state, (str(node),), fold=fold, has_user_code=bool(node.functions))
        )
        self._map(node, state[: len(zero)], report)

    def _cohort(self, kind: Kind) -> Refs:
        if kind not in self._of_cohort:
            self._of_cohort[kind] = self._fresh(1)
            self.steps.append(Step(kind, CLIENTS, (), self._of_cohort[kind], ()))
        return self._of_cohort[kind]

    def _fresh(self, count: int) -> Refs:
        node = next(self._new_ids)
        return tuple(Ref(node, atom) for atom in range(count))

    def _input_types(self, node: Node) -> tuple[Any, ...]:
        return tuple(self._types[ref.node][ref.atom] for ref in node.inputs)


def _traced(node: Node, function: Callable[[Atoms], Atoms], types: tuple[AtomType, ...]) -> Flagging:
    parameter = MemberType(jax.tree.structure((0,) * len(types)), types)
    return Flagging.of(TracedFunction.trace(node.op, "value", function, parameter))


def _monoid(node: Node, inputs: tuple[TensorType, ...]) -> tuple[_aggregates.Monoid, Kind]:
    types = node.type.member.tensors
    match node.op:
        case "federated_sum":
            return _aggregates.total(node.op, types), Kind.AGGREGATE
        case "federated_mean":
            return _aggregates.mean(types, inputs[-1] if len(inputs) > len(types) else None), Kind.AGGREGATE
        case "federated_min" | "federated_max":
            return _aggregates.extreme(node.op, types), Kind.AGGREGATE
        case "federated_secure_modular_sum":
            return _aggregates.modular_total(types, node.data), Kind.SECURE_SUM
        case "federated_secure_sum_bitwidth":
            bounds = tuple(2 ** min(bits, 64) - 1 for bits in node.data)
            return _aggregates.bounded_total(node.op, types, bounds), Kind.SECURE_SUM
        case _:
            return _aggregates.bounded_total(node.op, types, node.data), Kind.SECURE_SUM


_RULES: dict[str, Callable[[_Lowering, Node, Refs], None]] = {
    "argument": _Lowering.source,
    "constant": _Lowering.source,
    "federated_broadcast": _Lowering.broadcast,
    "federated_collect": _Lowering.collect,
    "federated_keys": _Lowering.keys,
    "federated_select": _Lowering.select,
    "federated_aggregate": _Lowering.aggregate,
    "federated_map": _Lowering.map,
    "federated_eval": _Lowering.map,
    "sequence_map": _Lowering.map,
    "sequence_reduce": _Lowering.map,
    "sequence_sum": _Lowering.map,
    "federated_sum": _Lowering.builtin,
    "federated_mean": _Lowering.builtin,
    "federated_min": _Lowering.builtin,
    "federated_max": _Lowering.builtin,
    "federated_secure_sum": _Lowering.builtin,
    "federated_secure_sum_bitwidth": _Lowering.builtin,
    "federated_secure_modular_sum": _Lowering.builtin,
}
