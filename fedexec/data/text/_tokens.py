"""Ragged rows of tokens, and the windows of fixed length that a model trains on."""

import operator
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from fedexec.data._dataset import FederatedDataset
from fedexec.language._arrays import HostArray
from fedexec.language._cohort import ClientId, client_ids
from fedexec.language._errors import bad_data


def listed(items: Any) -> list[Any]:
    """Python's own values, from a list, an array, or a pandas or Arrow column."""
    if hasattr(items, "columns"):
        raise bad_data("Expected one column, but got a whole table", 'Pick one, as in table["text"].')
    convert = getattr(items, "to_pylist", None) or getattr(items, "tolist", None)
    return items if type(items) is list else convert() if convert else list(items)


@dataclass(frozen=True, eq=False)
class Tokens:
    """Row `i` is `values[row_splits[i] : row_splits[i + 1]]`."""

    values: HostArray
    row_splits: HostArray

    @classmethod
    def of(cls, rows: list[list[Any]], dtype: Any = np.int32) -> "Tokens":
        splits = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, rows), np.int64, len(rows)), out=splits[1:])
        values: list[Any] = reduce(operator.iadd, rows, [])
        if dtype is object:
            return cls(np.array(values, object), splits)
        packed = np.empty(len(values), np.int32)
        struct.pack_into(f"{len(values)}i", packed.data, 0, *values)  # twice as fast as NumPy's own conversion
        return cls(packed, splits)

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __getitem__(self, row: int) -> HostArray:
        row = range(len(self))[operator.index(row)]
        return self.values[self.row_splits[row] : self.row_splits[row + 1]]

    def __iter__(self) -> Iterator[HostArray]:
        return (self[row] for row in range(len(self)))

    def tolist(self) -> list[list[Any]]:
        values = self.values.tolist()
        return [values[start:stop] for start, stop in pairwise(self.row_splits.tolist())]

    def windows(self, clients: Iterable[ClientId], length: int, overlap: int = 0, pad: int = 0) -> FederatedDataset:
        """Joins each client's rows, and cuts them into rows of `{"tokens": int32[length], "mask": bool[length]}`.

        Args:
            clients: The id of each row's client.
            length: Of a window. A client's last one is filled with `pad`, where its mask is false.
            overlap: How many tokens a window repeats from the one before. With 1, every token but a client's first is
                the target of next-token prediction exactly once.
            pad: The filler.
        """
        owners = listed(clients)
        if len(owners) != len(self) or not owners or self.values.dtype.kind not in "iu":
            raise bad_data(
                f"windows got {len(owners)} client ids for {len(self)} rows",
                "Give token ids, and one client for each row.",
            )
        if not (
            isinstance(length, int | np.integer) and isinstance(overlap, int | np.integer) and 0 <= overlap < length
        ):
            raise bad_data(
                f"windows got length={length!r} and overlap={overlap!r}", "Pass integers, the overlap below the length."
            )
        index: dict[ClientId, int] = {}
        owner_of_token = np.repeat(
            [index.setdefault(client, len(index)) for client in owners], np.diff(self.row_splits)
        )
        joined = np.append(self.values[np.argsort(owner_of_token, kind="stable")], np.int32(pad)).astype(np.int32)
        sizes, stride = np.bincount(owner_of_token, minlength=len(index)), length - overlap
        counts = np.where(sizes > 0, np.maximum(-(-(sizes - overlap) // stride), 1), 0)
        numbers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        positions = (np.repeat(np.cumsum(sizes) - sizes, counts) + numbers * stride)[:, None] + np.arange(length)
        mask = positions < np.repeat(np.cumsum(sizes), counts)[:, None]
        table = {"tokens": joined[np.where(mask, positions, -1)], "mask": mask}
        return FederatedDataset._from_table(table, counts, client_ids(index))
