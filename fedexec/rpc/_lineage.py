"""What a coordinator knows of values at a worker: their types, and how to make them, there or on another worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import jax
import numpy as np

from fedexec.executors._call_state import CallState
from fedexec.language._arrays import HostArray
from fedexec.language._cohort import Cohort
from fedexec.language._columns import Local, Ragged, Rows, Stacked
from fedexec.language._errors import WorkerError
from fedexec.language._listed import Listed
from fedexec.language._pinned import ANYWHERE, Pinned
from fedexec.language._sequence import Stored
from fedexec.language._types import AtomType, SequenceType, TensorType, atom_type
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._fleet import Fleet
from fedexec.rpc._functions import Portable
from fedexec.rpc._plan_writer import PlanWriter, layout_message
from fedexec.rpc._session import Answer
from fedexec.rpc._slot import Slot


@dataclass(frozen=True)
class Place:
    """One worker, among the others."""

    fleet: Fleet
    index: int

    @property
    def slot(self) -> Slot:
        self.fleet.wait_until_ready()
        return self.fleet.slots[self.index]

    def cohort_message(self, writer: PlanWriter, cohort: Cohort) -> pb.Cohort:
        slot = self.slot
        costs = None if cohort.costs is None else writer.array(cohort.costs)
        homes = None if cohort.homes is None else writer.array(np.searchsorted(slot.sites, cohort.homes).astype("u2"))
        layout = layout_message(self.fleet.layout_for(slot))
        return pb.Cohort(count=cohort.count, costs=costs, homes=homes, layout=layout)

    def ask_alone(self, write: Any) -> Answer:
        """Runs a plan that is part of no call, and that no other worker can run."""
        call = CallState()
        try:
            return self.fleet.ask(self.slot, write, call)
        finally:
            call.end()


class Made(Protocol):
    """A value that steps make."""

    place: Place

    def write(self, writer: PlanWriter) -> int:
        """Its id, with whatever steps the worker still needs for it."""


@dataclass(frozen=True, eq=False)
class HeldAtom:
    """One atom of a made value. It is a `Piece`."""

    value: Made
    atom: int
    type: AtomType

    @property
    def place(self) -> Place:
        return self.value.place

    def held(self, writer: PlanWriter, positions: HostArray | None = None) -> pb.Input.Held:
        chosen = None if positions is None else writer.array(positions.astype(np.int32))
        return pb.Input.Held(id=self.value.write(writer), atom=self.atom, positions=chosen)

    def read(self, positions: HostArray) -> Local:
        answer = self.place.ask_alone(lambda writer: writer.plan.read.atoms.append(self.held(writer, positions)))
        return columns_in(answer, [self.type], len(positions))[0]


@dataclass(frozen=True, eq=False)
class Atom:
    """One atom of every client of a share: a leaf of a remote executor's values."""

    type: AtomType
    source: Any
    """A column, an array that all clients share, or the `HeldAtom` of a map."""

    @classmethod
    def of_column(cls, column: Local | Pinned) -> "Atom":
        with jax.enable_x64(True):  # it is narrowed later, by the settings of the function that reads it
            return cls(column.type, column)

    @classmethod
    def shared(cls, value: Any, count: int) -> "Atom":
        if not isinstance(value, Stored):
            return cls(atom_type(value), value)
        leaves, structure = jax.tree.flatten(value.buffer)
        rows = Rows(structure, tuple(map(Stacked.of, leaves)), int(value.offset) + len(value), is_population=True)
        offsets, lengths = (np.full(count, number, np.int32) for number in (value.offset, value.length))
        return cls(atom_type(value), Ragged(rows, offsets, lengths, value.bound or 0))

    @property
    def is_private(self) -> bool:
        """Whether it derives from data that the worker holds."""
        if isinstance(self.source, HeldAtom) and isinstance(self.source.value, Mapped):
            return self.source.value.private[self.source.atom]
        return isinstance(self.source, Pinned)

    def write(self, writer: PlanWriter) -> pb.Input:
        match self.source:
            case Listed() as column if len(set(map(id, column.arrays))) == 1:
                return pb.Input(shared=writer.array(column.arrays[0]))
            case Stacked(data):
                return pb.Input(stacked=writer.array(data))
            case Ragged() as column:
                return pb.Input(sequences=writer.sequences(column))
            case HeldAtom() as output:
                return pb.Input(held=output.held(writer))
            case Pinned() as column:
                return _pinned_input(writer, column)
        return pb.Input(shared=writer.array(self.source))


def _pinned_input(writer: PlanWriter, column: Pinned) -> pb.Input:
    """All its clients that are on a worker are in one piece."""
    pieces: Any = column.pieces
    is_nearby = column.homes == ANYWHERE
    if is_nearby.all():
        arrays = [pieces[piece].array for piece in column.piece_of]
        return Atom.of_column(Listed(arrays, pieces[column.piece_of[0]].like)).write(writer)
    nearby, positions = np.unique(column.piece_of[is_nearby]), column.positions
    if len(nearby):
        positions = np.where(is_nearby, -1 - np.searchsorted(nearby, column.piece_of), positions)
    held = pieces[column.piece_of[is_nearby.argmin()]].held(writer, positions)
    held.others.extend([writer.array(pieces[piece].array) for piece in nearby])
    return pb.Input(held=held)


class Mapped:
    """A map's result. It is sent with the first plan that needs it, and again if that must run on another worker."""

    def __init__(
        self,
        place: Place,
        call: CallState,
        cohort: Cohort,
        function: Portable,
        inputs: list[Atom],
        merge: Portable | None = None,
        zero: Sequence[Any] = (),
    ) -> None:
        self.place, self.call, self.cohort, self._function = place, call, cohort, function
        self._merge, self._zero = merge, zero
        self._inputs: list[Atom] | None = inputs

    @cached_property
    def private(self) -> list[bool]:
        """For each atom. Known once the map is written."""
        given = [self.cohort.homes is not None and atom.is_private for atom in self._inputs or ()]
        if not any(given):
            return [False] * (len(self._function.outputs) - len(self._zero))
        given = [True] * len(self._zero) + given
        return [any(given[atom] for atom in read) for read in self._function.reads[len(self._zero) :]]

    def write(self, writer: PlanWriter) -> int:
        def make() -> pb.Step:
            inputs = self._inputs
            if inputs is None:
                raise WorkerError(
                    f"{self.place.slot.label} held these client values, and they were lost with its connection. "
                    "Compute them again"
                )
            message = pb.Map(
                function=writer.function(self._function),
                cohort=self.place.cohort_message(writer, self.cohort),
                inputs=[atom.write(writer) for atom in inputs],
                merge=writer.function(self._merge) if self._merge else None,
                zero=map(writer.array, self._zero),
            )
            return pb.Step(map=message)

        return writer.step(self, make)

    def outlive_call(self) -> None:
        """Forgets its inputs. Or else a result that is passed from round to round would keep them all alive."""
        if any(self.private):
            self._inputs = None


def arrays_in(answer: Answer, types: Sequence[TensorType]) -> list[Stacked]:
    """The reply's tensors, which must be of `types`: a worker is not trusted with the coordinator's memory or types."""
    expected = [atom.raw() for atom in types]
    if [(x.shape, x.dtype.kind) for x in answer.arrays] != [(atom.shape, atom.dtype.kind) for atom in expected]:
        raise WorkerError(f"{answer.worker} answered with {list(map(atom_type, answer.arrays))}, not {expected}.")
    triples = zip(answer.arrays, expected, types, strict=True)
    return [Stacked.typed(array.astype(raw.dtype, copy=False), atom) for array, raw, atom in triples]


def columns_in(answer: Answer, types: Sequence[AtomType], count: int) -> list[Local]:
    expected: list[TensorType] = []
    for atom in types:
        if isinstance(atom, TensorType):
            expected.append(atom.stacked(count))
            continue
        lengths = answer.arrays[len(expected)] if len(expected) < len(answer.arrays) else np.zeros(0)
        if lengths.dtype != np.int32 or not np.all((lengths >= 0) & (lengths <= (atom.bound or 0))):
            raise WorkerError(f"{answer.worker} answered with sequences of impossible lengths.")
        expected += [
            TensorType((count,), lengths.dtype),
            *[row.stacked(int(lengths.sum())) for row in atom.row.tensors],
        ]
    arrays = iter(arrays_in(answer, expected))

    def ragged(atom: SequenceType) -> Ragged:
        lengths, *fields = (next(arrays) for _ in range(1 + len(atom.row.atoms)))
        return Ragged.over(Rows.pack(atom.row.structure, [fields]), lengths.data, atom.bound)

    return [ragged(atom) if isinstance(atom, SequenceType) else next(arrays) for atom in types]
