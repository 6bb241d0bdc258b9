"""The executor whose clients live on a worker.

Creating, selecting and disposing only record. What a result needs goes to the worker as one chained plan, so an
aggregate is one round trip. Values at the server, and the structure of all values, stay in this process.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from fedexec.data._pinned_dataset import Holding
from fedexec.executors._call_state import CallState
from fedexec.executors._eager import EagerExecutor
from fedexec.executors._futures import Eventual, after, result_of
from fedexec.executors._placing import AtClients, PlacingExecutor, Struct, leaves_of, part_of
from fedexec.executors._values import BroadcastValue, Intrinsic
from fedexec.language._arrays import Tree
from fedexec.language._clients import ClientValues
from fedexec.language._cohort import Cohort
from fedexec.language._columns import Ragged, Stacked, empty_column
from fedexec.language._pinned import Column, Pinned
from fedexec.language._types import MemberType, atom_type, flatten
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._errors import NoSuchDataset
from fedexec.rpc._fleet import Fleet
from fedexec.rpc._functions import Portable, portable
from fedexec.rpc._holding import RemoteHolding
from fedexec.rpc._lineage import Atom, HeldAtom, Mapped, arrays_in, columns_in
from fedexec.rpc._plan_writer import PlanWriter
from fedexec.rpc._session import Answer, Write
from fedexec.rpc._shelves import KeepingPlace

_CONCURRENT_PLANS = 32


class RemoteExecutor(PlacingExecutor):
    """The child for worker number `index` of `fleet`. Closing it closes the fleet."""

    def __init__(self, fleet: Fleet, index: int = 0) -> None:
        super().__init__(EagerExecutor(), (), _CONCURRENT_PLANS)
        self._place = KeepingPlace(fleet, index)

    def sites(self) -> tuple[int, ...]:
        return self._place.slot.sites

    def holdings(self, name: str, call: CallState) -> list[Holding]:
        place = self._place
        try:
            holding = RemoteHolding.named(
                place, name, lambda write: place.fleet.ask_holder(place.slot, write, call, None)
            )
        except NoSuchDataset:
            return []
        return [holding] if holding else []

    def stats(self) -> dict[str, int]:
        remote = self._place.fleet.slots[self._place.index].stats()
        return {name: count + remote.get(name, 0) for name, count in super().stats().items()}

    def close(self) -> None:
        self._place.fleet.close()
        super().close()

    def _scatter(self, value: ClientValues | BroadcastValue) -> tuple[Any, ...]:
        if value.cohort.homes is not None:
            value.cohort.shares_by_home((self.sites(),))  # refuses clients that live elsewhere
        if isinstance(value, ClientValues):
            return (value.structure.unflatten(map(Atom.of_column, value.columns)),)
        atoms, structure = flatten(value.value)
        return (structure.unflatten([Atom.shared(atom, value.cohort.count) for atom in atoms]),)

    def _map_clients(self, intrinsic: Intrinsic, cohort: Cohort, function: Any, values: Struct) -> tuple[Any, ...]:
        inputs, structure = jax.tree.flatten(_as_tree(part_of(values, 0)))
        sent, result = portable(function, MemberType(structure, tuple([atom.type for atom in inputs])))
        mapped = Mapped(self._place, intrinsic.call, cohort, sent, inputs)
        atoms = [Atom(atom, HeldAtom(mapped, index, atom)) for index, atom in enumerate(result.atoms)]
        return (result.structure.unflatten(atoms),)

    def _fold_clients(self, intrinsic: Intrinsic, cohort: Cohort, value: Any, zero: Any, *functions: Any) -> Eventual:
        if not cohort.count:
            return zero
        zeros, inputs, accumulate, merge, result = _portable_fold(value, zero, *functions)

        def write(writer: PlanWriter) -> None:
            message = pb.Aggregate(
                accumulate=writer.function(accumulate),
                merge=writer.function(merge),
                zero=map(writer.array, zeros),
                cohort=self._place.cohort_message(writer, cohort),
                inputs=[atom.write(writer) for atom in inputs],
                is_secure=intrinsic.name == "federated_secure_sum",
            )
            writer.plan.aggregate.CopyFrom(message)

        return self._accumulator(write, intrinsic.call, cohort, zero, result)

    def _map_and_fold(
        self, intrinsic: Intrinsic, cohort: Cohort, value: Any, zero: Any, *functions: Any
    ) -> tuple[Eventual, tuple[Any, ...]]:
        zeros, inputs, accumulate, merge, result = _portable_fold(value, zero, *functions)
        mapped = Mapped(self._place, intrinsic.call, cohort, accumulate, inputs, merge, zeros)
        atoms = tuple(Atom(atom, HeldAtom(mapped, i, atom)) for i, atom in enumerate(result.atoms[len(zeros) :]))

        def write(writer: PlanWriter) -> None:
            writer.plan.partial = mapped.write(writer)

        return self._accumulator(write, intrinsic.call, cohort, zero, result) if cohort.count else zero, (atoms,)

    def _accumulator(self, write: Write, call: CallState, cohort: Cohort, zero: Tree, result: MemberType) -> Eventual:
        def accumulator(answer: Answer | None) -> Tree:
            if answer is None:
                return zero
            zeros, state = jax.tree.flatten(zero)
            arrays = arrays_in(answer, result.tensors[: len(zeros)])
            return jax.tree.unflatten(state, [array.member(...) for array in arrays])

        patiently = partial(self._pool.submit, partial(self._ask, write, call, cohort))
        return after([self._place.fleet.start(self._place.slot, write, call, patiently)], accumulator)

    def _gather(self, cohort: Cohort, parts: Sequence[Any]) -> Eventual:
        atoms, structure = jax.tree.flatten(parts[0])
        outputs = [atom.source for atom in atoms if isinstance(atom.source, HeldAtom)]

        def assemble(made: dict[HeldAtom, Column]) -> ClientValues:
            return ClientValues(structure, [_column(atom, cohort, made) for atom in atoms], cohort)

        return after([self._pool.submit(partial(self._finish, outputs, cohort, True)) if outputs else {}], assemble)

    def _wait(self, value: Any) -> None:
        placed = [leaf for leaf in leaves_of(value) if isinstance(leaf, AtClients)]
        for clients in placed:
            outputs = [atom.source for atom in jax.tree.leaves(clients.parts) if isinstance(atom.source, HeldAtom)]
            result_of(self._pool.submit(partial(self._finish, outputs, clients.cohort, False)))
        super()._wait(value)

    def _finish(self, outputs: list[Any], cohort: Cohort, fetch: bool) -> dict[HeldAtom, Column]:
        """Waits for the maps that make `outputs`. With `fetch`, brings those that may leave, and pins the others."""
        if not cohort.count or not outputs:
            return {output: empty_column(output.type) for output in outputs}
        maps: list[Mapped] = list(dict.fromkeys(output.value for output in outputs))
        public: list[HeldAtom] = []

        def write(writer: PlanWriter) -> None:
            writer.plan.read.awaited.extend([mapped.write(writer) for mapped in maps])
            public[:] = [output for output in dict.fromkeys(outputs) if fetch and not output.value.private[output.atom]]
            writer.plan.read.atoms.extend([output.held(writer) for output in public])

        answer = self._ask(write, maps[0].call, cohort)
        assert answer, "only an aggregate can do without a worker"
        made: dict[HeldAtom, Column] = dict(
            zip(public, columns_in(answer, [output.type for output in public], cohort.count), strict=True)
        )
        if fetch and cohort.homes is not None:
            for mapped in maps:
                mapped.outlive_call()
            made |= {
                output: Pinned.whole(output.type, output, cohort.homes) for output in outputs if output not in made
            }
        return made

    def _ask(self, write: Write, call: CallState, cohort: Cohort) -> Answer | None:
        fleet, slot = self._place.fleet, self._place.slot
        return fleet.ask_any(slot, write, call) if cohort.homes is None else fleet.ask_holder(slot, write, call, cohort)


def _portable_fold(
    value: Any, zero: Tree, accumulate: Any, merge: Any
) -> tuple[list[Any], list[Atom], Portable, Portable, MemberType]:
    """The leaves of `zero` and of `value`, both functions, and the type that `accumulate` returns."""
    zeros, state = jax.tree.flatten(zero)
    inputs, structure = jax.tree.flatten(_as_tree(part_of(value, 0)))
    types, pair = tuple(map(atom_type, zeros)), jax.tree_util.treedef_tuple
    given = MemberType(pair([state, structure]), types + tuple([atom.type for atom in inputs]))
    accumulating, result = portable(accumulate, given)
    return zeros, inputs, accumulating, portable(merge, MemberType(pair([state, state]), types + types))[0], result


def _as_tree(value: Any) -> Tree:
    return value.map(_as_tree).elements if isinstance(value, Struct) else value


def _column(atom: Atom, cohort: Cohort, made: dict[HeldAtom, Column]) -> Column:
    if isinstance(atom.source, HeldAtom):
        return made[atom.source]
    return (
        atom.source if isinstance(atom.source, Stacked | Ragged | Pinned) else Stacked.repeat(atom.source, cohort.count)
    )
