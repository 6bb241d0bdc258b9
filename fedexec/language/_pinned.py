"""One atom of every client, left on the workers that hold it. This process knows its type, and where it is."""

from collections import abc
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from fedexec.language._arrays import HostArray
from fedexec.language._columns import Local, empty_column
from fedexec.language._types import AtomType, canonical


class Piece(Protocol):
    """The part of a column that one worker holds."""

    def read(self, positions: HostArray) -> Local:
        """Fetches some of its clients, if the worker allows that."""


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

    def take(self, clients: slice | HostArray) -> "Pinned":
        lengths = None if self.lengths is None else self.lengths[clients]
        where = self.piece_of[clients], self.positions[clients], self.homes[clients]
        return Pinned(self.stored_type, self.pieces, *where, lengths)

    def entered(self) -> "Pinned":
        return self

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
    column: Column = parts[0].concatenate(parts)
    return column
