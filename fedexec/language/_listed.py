"""A column whose clients' arrays lie apart. They are stacked when needed, by the child that needs them."""

from collections import abc
from functools import cached_property
from typing import Any

import numpy as np

from fedexec.language._arrays import HostArray, aligned_zeros, read_only
from fedexec.language._columns import Stacked
from fedexec.language._types import TensorType


class Listed(Stacked):
    arrays: abc.Sequence[HostArray]
    like: Stacked
    """A column of no clients, with the same type."""

    def __init__(self, arrays: abc.Sequence[HostArray], like: Stacked) -> None:
        vars(self).update(arrays=arrays, like=like, key_dtype=like.key_dtype)

    @classmethod
    def copy_of(cls, column: Any) -> "Listed":
        """With each client's array in memory of its own: a view would keep its whole cohort's values alive."""
        members = column.raw_members()
        return cls([x if _is_own(x) else read_only(np.array(x)) for x in members], like_of(column))

    @cached_property
    def data(self) -> HostArray:
        return self._filled(len(self.arrays))

    @property
    def type(self) -> TensorType:
        return self.like.type

    @property
    def item_bytes(self) -> int:
        return self.like.item_bytes

    @property
    def count(self) -> int:
        return len(self.arrays)

    def raw_members(self) -> abc.Sequence[HostArray]:
        return self.arrays

    def member(self, index: Any) -> Any:
        if index is ...:
            return super().member(index)
        return Stacked(self.arrays[index][None], self.key_dtype).member(0)

    def take(self, positions: slice | HostArray) -> "Listed":
        arrays = self.arrays
        return Listed(arrays[positions] if isinstance(positions, slice) else [arrays[i] for i in positions], self.like)

    def entered(self) -> Stacked:
        return self if self.like.entered() is self.like else super().entered()

    def padded(self, capacity: int, device: Any) -> Any:
        return Stacked(self._filled(capacity), self.key_dtype).member(...)

    def _filled(self, capacity: int) -> HostArray:
        data = aligned_zeros((capacity, *self.like.data.shape[1:]), self.like.data.dtype)
        for position, array in enumerate(self.arrays):
            data[position] = array
        return read_only(data)


def _is_own(array: Any) -> bool:
    return type(array) is np.ndarray and array.base is None and not array.flags.writeable


def like_of(column: Stacked) -> Stacked:
    return column.like if isinstance(column, Listed) else Stacked(np.empty_like(column.data[:0]), column.key_dtype)
