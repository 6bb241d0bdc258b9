"""Writes plans for one stream, and remembers what its worker already holds, so that nothing crosses twice.

A value stays on the worker for as long as the object that it was made from lives in this process.
"""

import itertools
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Hashable
from hashlib import sha256
from typing import Any, NamedTuple

import jax
import numpy as np

from fedexec.executors._stacks import Layout
from fedexec.language._arrays import HostArray
from fedexec.language._columns import Ragged, Rows, Stacked
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._codec import describe
from fedexec.rpc._functions import Portable

_SMALLEST_KEPT_ARRAY, _SMALLEST_KEPT_JAX_ARRAY = 4096, 128  # bytes. A frozen model has many small arrays.


class _Kept(NamedTuple):
    id: int
    owner: weakref.ref[Any]
    cached_bytes: int
    """Not 0 if it is only a copy of data that could be sent again."""


class Ledger:
    """What one worker holds. Not thread-safe, except that owners may die on any thread."""

    def __init__(self, cache_bytes: int) -> None:
        self.kept: OrderedDict[Hashable, _Kept] = OrderedDict()
        self.ids = itertools.count(1)
        self.dead: deque[tuple[Hashable, int]] = deque()
        self._cache_bytes = cache_bytes

    def take_released(self) -> list[int]:
        released = []
        while self.dead:
            key, value_id = self.dead.popleft()
            if key in self.kept and self.kept[key].id == value_id:
                del self.kept[key]
            released.append(value_id)
        return released

    def evict(self, in_use: Container[Hashable]) -> None:
        excess = sum(kept.cached_bytes for kept in self.kept.values()) - self._cache_bytes
        for key, kept in self.kept.items():
            if excess <= 0:
                break
            if kept.cached_bytes and key not in in_use:
                self.dead.append((key, kept.id))
                excess -= kept.cached_bytes


class PlanWriter:
    def __init__(self, ledger: Ledger, platforms: list[str]) -> None:
        self.frame = pb.Frame()
        self.plan = self.frame.plan
        self.arrays: list[HostArray] = []
        self.made: dict[Hashable, _Kept] = {}
        self._used: dict[Hashable, object] = {}
        """With their owners, which must not die before the plan is sent."""
        self._ledger, self._platforms = ledger, platforms

    def commit(self) -> None:
        self._ledger.kept.update(self.made)
        if any(kept.cached_bytes for kept in self.made.values()):
            self._ledger.evict(self._used)
        self.frame.released.extend(self._ledger.take_released())

    def step(self, owner: object, make: Callable[[], pb.Step], part: Hashable = None, cached_bytes: int = 0) -> int:
        """The id of `part` of `owner`. Unless the worker holds that, `make()` gives the step for it."""
        key, dead = (id(owner), part), self._ledger.dead
        self._used[key] = owner
        if key in self.made:
            return self.made[key].id
        if (kept := self._ledger.kept.get(key)) and kept.owner() is owner:
            self._ledger.kept.move_to_end(key)
            return kept.id
        step = make()
        step.id = value_id = next(self._ledger.ids)
        self.plan.steps.append(step)
        self.made[key] = _Kept(value_id, weakref.ref(owner, lambda _: dead.append((key, value_id))), cached_bytes)
        return value_id

    def tensor(self, array: HostArray, spare_rows: int = 0) -> int:
        self.frame.tensors.append(describe(array, spare_rows))
        self.arrays.append(array)
        return len(self.arrays) - 1

    def array(self, array: Any) -> pb.Array:
        data, part = Stacked.of(array).data, None
        is_jax = isinstance(array, jax.Array)
        if (
            data.nbytes < _SMALLEST_KEPT_JAX_ARRAY
            if is_jax
            else data.nbytes < _SMALLEST_KEPT_ARRAY or data.flags.writeable
        ):
            return pb.Array(tensor=self.tensor(data))
        if not is_jax:  # a share is a new view of the same memory in every call
            part = data.__array_interface__["data"][0], data.shape, data.strides, data.dtype
            while isinstance(array.base, np.ndarray):
                array = array.base
        return pb.Array(id=self.step(array, lambda: pb.Step(tensor=self.tensor(data)), part, data.nbytes))

    def sequences(self, column: Ragged) -> pb.Input.Sequences:
        """A dataset crosses whole and once. Of any other buffer, only these clients' rows do."""
        rows, first, count = column.rows, 0, column.rows.count
        if not rows.is_population:
            first, count = int(column.offsets[0]), int(column.lengths.sum())
            if not np.array_equal(column.offsets - first, np.cumsum(column.lengths) - column.lengths):
                column = Ragged.concatenate([column])
                rows, first = column.rows, 0
        fields = [field.data for field in rows.take(slice(first, first + count))]

        def make() -> pb.Step:
            tensors = [self.tensor(field, rows.capacity - count) for field in fields]
            return pb.Step(rows=pb.Rows(fields=tensors, count=count, is_population=rows.is_population))

        return pb.Input.Sequences(
            rows=self.step(rows, make, (first, count), _capacity_bytes(rows)),
            offsets=self.array(column.offsets - first),
            lengths=self.array(column.lengths),
        )

    def function(self, function: Portable) -> int:
        def make() -> pb.Step:
            variants = [
                pb.Function.Variant(
                    platform=platform,
                    module=self.tensor(np.frombuffer(module, np.uint8)),
                    digest=sha256(module).digest(),
                )
                for platform, module in zip(self._platforms, map(function.module, self._platforms), strict=True)
            ]
            message = pb.Function(
                variants=variants,
                constants=map(self.array, function.constants),
                inputs=function.inputs,
                outputs=function.outputs,
                x64=function.x64,
                origin=function.origin,
            )
            return pb.Step(function=message)

        return self.step(function, make)


def layout_message(layout: Layout) -> pb.Layout:
    return pb.Layout(children=map(layout_message, layout))


def _capacity_bytes(rows: Rows) -> int:
    return sum(field.data.nbytes for field in rows.fields)
