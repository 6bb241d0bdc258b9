"""One atom of every client, left on the workers that hold it. This process knows its type, and where it is."""

from collections import abc
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from fedexec.language._arrays import HostArray
from fedexec.language._columns import Local, Stacked, empty_column
from fedexec.language._errors import bad_data
from fedexec.language._listed import Listed, like_of
from fedexec.language._types import AtomType, canonical

ANYWHERE = -1
"""The home of a client whose value is in this process, beside others that are on workers."""


class Shelf(Protocol):
    """One version of one worker's part of a store."""

    def piece(self, atom: int) -> "Piece":
        """Its positions are the clients' keys."""

    def save(self, run: str, version: str) -> None: ...


class Keeper(Protocol):
    """A worker, as one that keeps its clients' state. `like` has a column of no clients for each atom."""

    def shelve(self, earlier: Shelf | None, like: Any, keys: HostArray, homes: HostArray, columns: Any) -> Shelf: ...

    def reopen(self, run: str, version: str, like: Any, keys: HostArray, homes: HostArray) -> Shelf: ...

    def keep_only(self, run: str, versions: list[str]) -> None: ...


class Piece(Protocol):
    """The part of a column that one worker holds."""

    @property
    def place(self) -> Any:
        """The worker, as a `Keeper`."""

    def read(self, positions: HostArray) -> Local:
        """Fetches some of its clients, if the worker allows that."""


@dataclass(frozen=True, eq=False)
class Nearby:
    """A piece in this process: one array, which all its clients share."""

    array: HostArray
    like: Stacked
    place = None

    def read(self, positions: HostArray) -> Local:
        return Listed([self.array] * len(positions), self.like)


@dataclass(frozen=True, eq=False)
class Pinned:
    stored_type: AtomType
    pieces: tuple[Piece, ...]
    piece_of: HostArray
    """Like the arrays below, it has one entry for each client."""
    positions: HostArray
    """Within the client's piece."""
    homes: HostArray
    """The site that holds the client. A relay's piece spans several."""
    lengths: HostArray | None = None
    """Known for a dataset only."""

    @classmethod
    def whole(cls, atom: AtomType, piece: Piece, homes: HostArray, lengths: HostArray | None = None) -> "Pinned":
        return cls(atom, (piece,), np.zeros(len(homes), np.intp), np.arange(len(homes)), homes, lengths)

    @classmethod
    def concatenate(cls, parts: abc.Sequence["Pinned"]) -> "Pinned":
        firsts = np.cumsum([0, *[len(part.pieces) for part in parts]])
        lengths = [part.lengths for part in parts if part.lengths is not None]
        return cls(
            parts[0].stored_type,
            tuple(piece for part in parts for piece in part.pieces),
            np.concatenate([part.piece_of + first for part, first in zip(parts, firsts, strict=False)]),
            np.concatenate([part.positions for part in parts]),
            np.concatenate([part.homes for part in parts]),
            np.concatenate(lengths) if len(lengths) == len(parts) else None,
        )

    @property
    def type(self) -> AtomType:
        return canonical(self.stored_type)

    @property
    def count(self) -> int:
        return len(self.homes)

    def take(self, clients: slice | HostArray) -> "Pinned":
        lengths = None if self.lengths is None else self.lengths[clients]
        where = self.piece_of[clients], self.positions[clients], self.homes[clients]
        return Pinned(self.stored_type, self.pieces, *where, lengths)

    def entered(self) -> "Column":
        return self.fetched.entered() if self.count and self.homes.max() == ANYWHERE else self

    @cached_property
    def fetched(self) -> Local:
        if not len(self.homes):
            return empty_column(self.type)
        parts: list[Any] = [
            self.pieces[piece].read(self.positions[self.piece_of == piece]) for piece in np.unique(self.piece_of)
        ]
        column: Local = parts[0].concatenate(parts).take(np.argsort(np.argsort(self.piece_of, kind="stable")))
        return column


Column = Local | Pinned


def fetched(column: Column) -> Local:
    return column.fetched if isinstance(column, Pinned) else column


def concatenate(parts: abc.Sequence[Any]) -> Column:
    # Beside pinned parts, a plain one is the empty share of a child that holds nothing.
    parts = [part for part in parts if isinstance(part, Pinned)] or parts
    if any(isinstance(part, Listed) for part in parts):
        return Listed([member for part in parts for member in part.raw_members()], like_of(parts[0]))
    column: Column = parts[0].concatenate(parts)
    return column


def homes_of(columns: abc.Iterable[Column], subject: str) -> HostArray | None:
    """Each client's site, by all columns that know it."""
    known = [column.homes for column in columns if isinstance(column, Pinned)]
    if not known:
        return None
    homes: HostArray = np.max(known, 0)
    if any(np.any((own != homes) & (own != ANYWHERE)) for own in known):
        raise bad_data(
            f"The client arguments of {subject} hold one client on two different workers",
            "Pass values that all come from the same workers of one runtime.",
        )
    return homes


def places_of(columns: abc.Sequence[Column], count: int) -> tuple[HostArray, dict[int, Keeper]]:
    """Each client's site, and the worker for each site."""
    keepers: dict[int, Keeper] = {}
    for column in columns:
        if isinstance(column, Pinned):
            for home, first in zip(*np.unique(column.homes, return_index=True), strict=True):
                if home != ANYWHERE:
                    keepers[int(home)] = column.pieces[column.piece_of[first]].place
    homes = homes_of(columns, "a ClientStore")
    return np.full(count, ANYWHERE) if homes is None else homes, keepers
