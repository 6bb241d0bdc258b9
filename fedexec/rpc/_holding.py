"""One worker's part of a dataset, as a coordinator sees it. It keeps its recipe, to rebuild it after a restart."""

import json
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fedexec.compiler import LocalFunction
from fedexec.data._dataset import RowFunction
from fedexec.data._schema import Schema, schema_of
from fedexec.language._arrays import HostArray
from fedexec.language._cohort import ClientId, client_ids
from fedexec.language._columns import Local, bound_for
from fedexec.language._errors import DataError, Source, WorkerError
from fedexec.language._types import MemberType, SequenceType, TensorType
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._functions import portable
from fedexec.rpc._lineage import HeldAtom, Place
from fedexec.rpc._plan_writer import PlanWriter
from fedexec.rpc._session import Answer


class RemoteHolding:
    worker: str
    ids: list[ClientId]
    lengths: HostArray
    homes: HostArray
    row_type: MemberType
    schema: Schema | None

    def __init__(self, place: Place, recipe: Callable[[PlanWriter], pb.Step]) -> None:
        self.place, self._recipe = place, recipe

    @classmethod
    def named(cls, place: Place, name: str, ask: Callable[[Any], Answer | None]) -> "RemoteHolding | None":
        dataset = pb.Dataset(name=name)
        holding = cls(place, lambda writer: pb.Step(dataset=dataset))
        if (answer := ask(holding._describe)) is None:
            return None
        dataset.fingerprint = answer.reply.description.fingerprint
        place.slot.holds_data = True
        return holding._described(answer, None)

    def mapped(self, function: RowFunction, source: Source) -> "RemoteHolding":
        return self._by_function("map", function, source)

    def filtered(self, predicate: RowFunction, source: Source) -> "RemoteHolding":
        return self._by_function("filter", predicate, source)

    def keeping(self, rows: HostArray, clients: HostArray) -> "RemoteHolding":
        masks = {"rows": np.packbits(rows), "clients": np.packbits(clients)}
        return self._derived(
            self.row_type, lambda writer: {"keep": {name: writer.array(bits) for name, bits in masks.items()}}
        )

    def write(self, writer: PlanWriter) -> int:
        return writer.step(self, lambda: self._recipe(writer))

    def held(self, writer: PlanWriter, positions: HostArray) -> pb.Input.Held:
        return self._atom().held(writer, positions)

    def read(self, positions: HostArray) -> Local:
        return self._atom().read(positions)

    def _atom(self) -> HeldAtom:
        return HeldAtom(self, 0, SequenceType(self.row_type, bound_for(self.lengths), 1))

    def _by_function(self, operation: str, function: RowFunction, source: Source) -> "RemoteHolding":
        row = MemberType(jax.tree_util.treedef_tuple([self.row_type.structure]), self.row_type.atoms)
        sent, result = portable(LocalFunction(function, f"FederatedDataset.{operation} at {source}"), row)
        row_type = result if operation == "map" else self.row_type
        return self._derived(row_type, lambda writer: {operation: writer.function(sent)})

    def _derived(self, row_type: MemberType, operation: Callable[[PlanWriter], dict[str, Any]]) -> "RemoteHolding":
        # Only the source's recipe is kept, so that its rows are freed once the user lets go of it.
        place, recipe, source = self.place, self._recipe, weakref.ref(self)

        def derive(writer: PlanWriter) -> pb.Step:
            dataset = (source() or RemoteHolding(place, recipe)).write(writer)
            return pb.Step(derive=pb.Derive(dataset=dataset, **operation(writer)))

        derived = RemoteHolding(place, derive)
        return derived._described(self.place.ask_alone(derived._describe), row_type)

    def _describe(self, writer: PlanWriter) -> None:
        writer.plan.describe = self.write(writer)

    def _described(self, answer: Answer, row_type: MemberType | None) -> "RemoteHolding":
        self.worker = answer.worker
        try:
            ids, lengths, sites, *fields = answer.arrays
            self.ids, self.lengths = client_ids(json.loads(ids.tobytes())), lengths.astype(np.int32)
            self.homes = np.asarray(self.place.slot.sites)[sites]
            names, told = answer.reply.description.columns, answer.reply.description.schema
            self.schema = schema_of({x: dict(y) for x, y in json.loads(told)["columns"].items()}) if told else None
            types = [TensorType(field.shape[1:], field.dtype) for field in fields]
            atoms, structure = jax.tree.flatten(dict(zip(names, types, strict=row_type is None)))
            if not self.lengths.shape == self.homes.shape == (len(self.ids),) or np.any(self.lengths < 0):
                raise DataError("its ids and row counts do not match")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise WorkerError(f"{answer.worker} sent a malformed description of its dataset: {error}") from None
        self.row_type = row_type or MemberType(structure, tuple(atoms))
        return self
