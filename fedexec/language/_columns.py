"""One atom of every client, in host memory: arrays stacked on a client axis, or sequences in one row buffer."""

import dataclasses
import math
import os
from collections import abc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedexec.language._arrays import HostArray, Tree, aligned_zeros, bucket, is_key, narrow, read_only
from fedexec.language._errors import DataError, bad_data
from fedexec.language._sequence import Stored
from fedexec.language._types import AtomType, MemberType, SequenceType, Structure, TensorType

RESIDENT_BYTES = 2 << 30
"""A row buffer up to this size goes to the device whole. From a larger one, each call gathers its cohort's rows."""

_SMALLEST_BOUND = 8
_FEWEST_GATHERED_IN_THREADS = 100_000  # rows
MOST_ROWS = 2**30


@dataclass(frozen=True, eq=False)
class Stacked:
    """Arrays along a leading axis. Typed random keys are held as their raw data."""

    data: HostArray
    key_dtype: Any = None

    @classmethod
    def of(cls, array: Any) -> "Stacked":
        if is_key(array):
            return cls(np.asarray(jax.random.key_data(array)), array.dtype)
        return cls(np.asarray(array))

    @classmethod
    def typed(cls, data: HostArray, atom: TensorType) -> "Stacked":
        """From raw `data`, whose members are of type `atom`."""
        return cls(data, atom.dtype if is_key(atom) else None)

    @classmethod
    def zeros(cls, atom: TensorType, count: int) -> "Stacked":
        raw = atom.raw()
        return cls.typed(read_only(aligned_zeros((count, *raw.shape), raw.dtype)), atom)

    @classmethod
    def repeat(cls, array: Any, count: int) -> "Stacked":
        one = cls.of(array)
        return cls(np.broadcast_to(one.data, (count, *one.data.shape)), one.key_dtype)

    @classmethod
    def concatenate(cls, parts: abc.Sequence["Stacked"], capacity: int | None = None) -> "Stacked":
        """`parts` end to end, then zeros up to `capacity`."""
        arrays = [part.data for part in parts]
        count, dtype = sum(map(len, arrays)), np.result_type(*{array.dtype for array in arrays})
        data = aligned_zeros((count if capacity is None else capacity, *arrays[0].shape[1:]), dtype)
        np.concatenate(arrays, out=data[:count])
        return Stacked(read_only(data), parts[0].key_dtype)

    @property
    def type(self) -> TensorType:
        if self.key_dtype is not None:
            return TensorType(self.data.shape[1:-1], self.key_dtype)
        return TensorType(self.data.shape[1:], jax.dtypes.canonicalize_dtype(self.data.dtype))

    @property
    def item_bytes(self) -> int:
        return math.prod(self.data.shape[1:]) * self.data.itemsize

    @property
    def count(self) -> int:
        return len(self.data)

    def raw_members(self) -> Any:
        """Each client's raw array."""
        return self.data

    def member(self, index: Any) -> Any:
        data = self.data[index]
        if self.key_dtype is not None:
            return jax.random.wrap_key_data(jnp.array(data), dtype=self.key_dtype)
        return read_only(data) if isinstance(data, np.ndarray) else data

    def take(self, positions: slice | HostArray) -> "Stacked":
        return Stacked(self.data[positions], self.key_dtype)

    def entered(self) -> "Stacked":
        data = narrow(self.data)
        return self if data is self.data else Stacked(data)

    def padded(self, capacity: int, device: Any) -> Any:
        return (self if len(self.data) == capacity else Stacked.concatenate([self], capacity)).member(...)


@dataclass(frozen=True, eq=False)
class Rows:
    """A row buffer. It never changes, so its narrowed form and its copies on devices are made once."""

    structure: Structure
    fields: tuple[Stacked, ...]
    count: int
    """How many rows are real. Zeros follow them."""
    is_population: bool = False
    """Whether these are a dataset's rows, from which many cohorts will be drawn."""
    _on_device: dict[Any, Tree] = field(default_factory=dict, init=False)
    _resized: dict[int, "Rows"] = field(default_factory=dict, init=False)

    @classmethod
    def pack(cls, structure: Structure, parts: abc.Sequence[abc.Sequence[Stacked]]) -> "Rows":
        """Joins `parts`, each of which holds some rows of every field."""
        count = sum(len(part[0].data) for part in parts)
        capacity = _checked_capacity(count, parts[0])
        return cls(structure, tuple(Stacked.concatenate(same, capacity) for same in zip(*parts, strict=True)), count)

    @classmethod
    def gather(cls, structure: Structure, fields: abc.Sequence[Stacked], order: HostArray) -> "Rows":
        """As `pack`, for the rows of `fields` at `order`, with one copy."""
        capacity = _checked_capacity(len(order), fields)

        def gathered(column: Stacked) -> Stacked:
            data = aligned_zeros((capacity, *column.data.shape[1:]), column.data.dtype)
            np.take(column.data, order, 0, data[: len(order)], mode="clip")  # the default mode buffers the result
            return Stacked(read_only(data), column.key_dtype)

        if len(order) < _FEWEST_GATHERED_IN_THREADS:
            return cls(structure, tuple(map(gathered, fields)), len(order))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "fedexec gather") as pool:
            return cls(structure, tuple(pool.map(gathered, fields)), len(order))

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self.structure, self.fields, self.count, self.is_population)  # without its caches

    @property
    def capacity(self) -> int:
        return len(self.fields[0].data)

    @property
    def is_resident(self) -> bool:
        return self.count * sum(column.item_bytes for column in self.fields) <= RESIDENT_BYTES

    @property
    def type(self) -> MemberType:
        return MemberType(self.structure, tuple(column.type for column in self.fields))

    def take(self, positions: slice | HostArray) -> list[Stacked]:
        return [column.take(positions) for column in self.fields]

    def entered(self) -> "Rows":
        is_narrow = all(
            column.key_dtype is not None or column.type.dtype == column.data.dtype for column in self.fields
        )
        return self if is_narrow else self._narrowed

    def with_capacity(self, capacity: int) -> "Rows":
        """The same rows in a buffer of `capacity`, if they fit. The last such buffer is kept."""
        if capacity == self.capacity or capacity < self.count:
            return self
        if (resized := self._resized.get(capacity)) is None:
            fields = self.take(slice(capacity))
            if capacity > self.capacity:
                fields = [Stacked.concatenate([column], capacity) for column in self.take(slice(self.count))]
            self._resized.clear()
            resized = self._resized[capacity] = dataclasses.replace(self, fields=tuple(fields))
        return resized

    def on(self, device: Any) -> Tree:
        if device not in self._on_device:
            arrays = jax.device_put([column.member(...) for column in self.fields], device, may_alias=True)
            self._on_device[device] = self.structure.unflatten(arrays)
        return self._on_device[device]

    @cached_property
    def _narrowed(self) -> "Rows":
        named, fields = jax.tree.leaves_with_path(self.structure.unflatten(self.take(slice(self.count)))), []
        for path, column in named:
            try:
                fields.append(column.entered())
            except DataError as error:
                raise DataError(
                    f"The {column.data.dtype} values of rows{jax.tree_util.keystr(path)} do not fit 32 bits, and JAX's "
                    'x64 mode is off.\nLoad it without that column, or call jax.config.update("jax_enable_x64", True).'
                ) from error
        return dataclasses.replace(Rows.pack(self.structure, [fields]), is_population=self.is_population)


@dataclass(frozen=True, eq=False)
class Ragged:
    """One sequence for each client, as offsets and lengths into a row buffer."""

    rows: Rows
    offsets: HostArray
    lengths: HostArray
    bound: int

    @classmethod
    def over(cls, rows: Rows, lengths: Any, bound: int | None = None) -> "Ragged":
        """Consecutive runs of `rows`."""
        lengths = np.asarray(lengths, np.int32)
        bound = bound_for(lengths) if bound is None else bound
        return cls(rows, np.cumsum(lengths, dtype=np.int32) - lengths, lengths, bound)

    @classmethod
    def repeat(cls, sequence: Stored, count: int) -> "Ragged":
        leaves, structure = jax.tree.flatten(sequence.rows)
        one = cls.over(Rows.pack(structure, [[Stacked.of(leaf) for leaf in leaves]]), [len(sequence)])
        return one.take(np.zeros(count, np.intp))

    @classmethod
    def concatenate(cls, parts: abc.Sequence["Ragged"]) -> "Ragged":
        """The clients of `parts`, in a buffer that holds their rows alone."""
        rows = Rows.pack(parts[0].rows.structure, [part.rows.take(part.row_indices()) for part in parts])
        return cls.over(rows, np.concatenate([part.lengths for part in parts]), max(part.bound for part in parts))

    @property
    def type(self) -> SequenceType:
        return SequenceType(self.rows.type, self.bound, self.rows.capacity)

    @property
    def item_bytes(self) -> int:
        return self.offsets.itemsize + self.lengths.itemsize

    @property
    def count(self) -> int:
        return len(self.lengths)

    def row_indices(self) -> HostArray:
        """The buffer position of every row, client by client."""
        starts = np.cumsum(self.lengths) - self.lengths
        indices: HostArray = np.repeat(self.offsets - starts, self.lengths) + np.arange(self.lengths.sum())
        return indices

    def member(self, index: int) -> Stored:
        length = int(self.lengths[index])
        start = int(self.offsets[index]) if length else 0
        leaves = [column.member(slice(start, start + max(length, 1))) for column in self.rows.fields]
        return Stored(length, length, self.rows.structure.unflatten(leaves), 0)

    def take(self, positions: slice | HostArray) -> "Ragged":
        return Ragged(self.rows, self.offsets[positions], self.lengths[positions], self.bound)

    def entered(self) -> "Ragged":
        column = self if self.rows.is_resident else Ragged.concatenate([self])
        rows = column.rows.entered()
        return column if rows is column.rows else dataclasses.replace(column, rows=rows)

    def padded(self, capacity: int, device: Any) -> Stored:
        """A sequence whose length and offset have a client axis."""
        lengths, offsets = (Stacked(array).padded(capacity, device) for array in (self.lengths, self.offsets))
        return Stored(lengths, self.bound, self.rows.on(device), offsets)


Local = Stacked | Ragged


def raw_arrays(column: Local) -> list[HostArray]:
    """Its data or, for sequences, their lengths and then each field's rows."""
    if isinstance(column, Stacked):
        return [column.data]
    return [column.lengths, *[part.data for part in column.rows.take(column.row_indices())]]


def bound_for(lengths: HostArray) -> int:
    return max(1 << int(lengths.max(initial=1) - 1).bit_length(), _SMALLEST_BOUND)


def capacity_for(rows: int, row_bytes: int) -> int:
    return bucket(rows, row_bytes) if rows * row_bytes <= RESIDENT_BYTES else rows


def _checked_capacity(count: int, fields: abc.Sequence[Stacked]) -> int:
    if count > MOST_ROWS:
        raise bad_data(f"{count:,} rows are over the limit of {MOST_ROWS:,}", "Make each row hold more values.")
    return capacity_for(count, sum(column.item_bytes for column in fields))


def empty_column(atom: AtomType) -> Local:
    """A column of no clients."""
    if isinstance(atom, TensorType):
        return Stacked.zeros(atom, 0)
    rows = Rows(atom.row.structure, tuple(Stacked.zeros(leaf, atom.capacity) for leaf in atom.row.tensors), 0)
    return Ragged.over(rows, [], atom.bound)
