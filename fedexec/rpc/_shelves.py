"""A coordinator's handles on the client state that one worker keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fedexec.language._arrays import HostArray
from fedexec.language._cohort import Cohort
from fedexec.language._errors import WorkerError
from fedexec.language._pinned import Column
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._lineage import Atom, HeldAtom, Place
from fedexec.rpc._plan_writer import PlanWriter

Recipe = Callable[[PlanWriter], dict[str, Any]]


@dataclass(frozen=True)
class KeepingPlace(Place):
    """It is a `Keeper`."""

    def shelve(
        self, earlier: Any, like: Sequence[Any], keys: HostArray, homes: HostArray, columns: Sequence[Column]
    ) -> "RemoteShelf":
        def recipe(writer: PlanWriter) -> dict[str, Any]:
            inputs = [Atom.of_column(column).write(writer) for column in columns]
            return {"earlier": earlier and earlier.write(writer), "inputs": inputs}

        shelf = RemoteShelf(self, like, keys, homes, recipe)
        shelf.recipe = None  # or each version would keep all before it alive
        return shelf

    def reopen(self, run: str, version: str, like: Sequence[Any], keys: HostArray, homes: HostArray) -> "RemoteShelf":
        return RemoteShelf(self, like, keys, homes, lambda writer: {"saved": pb.Version(run=run, name=version)})

    def keep_only(self, run: str, versions: list[str]) -> None:
        self.ask_alone(lambda writer: writer.plan.keep_only.CopyFrom(pb.Versions(run=run, names=versions)))


class RemoteShelf:
    """One version of one worker's part of a store. It is made at once, so that a failure commits nothing."""

    def __init__(self, place: Place, like: Sequence[Any], keys: HostArray, homes: HostArray, recipe: Recipe) -> None:
        self.place, self._like, self._keys, self._homes = place, like, keys, homes
        self.recipe: Recipe | None = recipe
        place.ask_alone(lambda writer: writer.plan.read.awaited.append(self.write(writer)))

    def piece(self, atom: int) -> HeldAtom:
        with jax.enable_x64(True):
            return HeldAtom(self, atom, self._like[atom].type)

    def save(self, run: str, version: str) -> None:
        def write(writer: PlanWriter) -> None:
            writer.plan.save.CopyFrom(pb.Save(store=self.write(writer), version=pb.Version(run=run, name=version)))

        self.place.ask_alone(write)

    def write(self, writer: PlanWriter) -> int:
        def make() -> pb.Step:
            if self.recipe is None:
                raise WorkerError(
                    f"{self.place.slot.label} held its clients' state, which was lost with its connection. "
                    "Resume from a checkpoint, by calling train again with its directory"
                )
            message = pb.Store(
                like=[writer.tensor(column.data) for column in self._like],
                keys=writer.array(self._keys.astype(np.int32)),
                cohort=self.place.cohort_message(writer, Cohort(len(self._keys), homes=self._homes)),
                **self.recipe(writer),
            )
            return pb.Step(store=message)

        return writer.step(self, make)
