"""`ClientValues`: one value for each client, outside any trace."""

import operator
from collections import abc
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from fedexec.language._arrays import HostArray, Tree, as_array, is_key, is_number_list, own
from fedexec.language._cohort import ClientId, Cohort
from fedexec.language._columns import Ragged, Rows, Stacked
from fedexec.language._errors import FederatedTypeError, mismatch, misuse
from fedexec.language._pinned import Column, Pinned, concatenate, fetched
from fedexec.language._sequence import Stored, is_sequence, leading_size
from fedexec.language._types import CLIENTS, FederatedType, MemberType, Structure, TensorType, flatten


class ClientValues:
    """One value for each client, in order. Immutable. Build it with `fx.at_clients`."""

    def __init__(self, structure: Structure, columns: Iterable[Column], cohort: Cohort) -> None:
        self.structure = structure
        self.columns = tuple(columns)
        self.cohort = cohort

    @classmethod
    def repeat(cls, value: Tree, cohort: Cohort) -> "ClientValues":
        """The same value at every client, held once."""
        atoms, structure = flatten(value)
        columns = [(Ragged if is_sequence(atom) else Stacked).repeat(atom, cohort.count) for atom in atoms]
        return cls(structure, columns, cohort)

    @classmethod
    def concatenate(cls, shares: abc.Sequence["ClientValues"], cohort: Cohort) -> "ClientValues":
        filled = [share for share in shares if len(share)]
        if len(filled) == 1:
            return cls(filled[0].structure, filled[0].columns, cohort)
        return cls(
            shares[0].structure, map(concatenate, zip(*[share.columns for share in shares], strict=True)), cohort
        )

    @property
    def is_pinned(self) -> bool:
        """Whether any of it stays on workers, which then decide whether it may be read."""
        return any(isinstance(column, Pinned) for column in self.columns)

    def fetched(self) -> "ClientValues":
        """The same values, in this process."""
        return ClientValues(self.structure, map(fetched, self.columns), self.cohort)

    @property
    def ids(self) -> list[ClientId] | None:
        """The clients' ids, or None if they have none."""
        return self.cohort.ids

    @property
    def type(self) -> FederatedType:
        return FederatedType(MemberType(self.structure, tuple([column.type for column in self.columns])), CLIENTS)

    def select(self, ids: Iterable[ClientId]) -> "ClientValues":
        """The values of the clients `ids`, in that order."""
        return self.take(self.cohort.positions(ids))

    def take(self, positions: slice | HostArray) -> "ClientValues":
        return self.share(positions, self.cohort.take(positions))

    def share(self, positions: slice | HostArray, cohort: Cohort) -> "ClientValues":
        return ClientValues(self.structure, [column.take(positions) for column in self.columns], cohort)

    def stacked(self) -> Tree:
        """All values as one pytree of read-only arrays, with a leading client axis."""
        arrays = [column.member(...) for column in map(fetched, self.columns) if isinstance(column, Stacked)]
        if len(arrays) < len(self.columns):
            raise misuse(
                f"stacked() cannot stack {self.type}, since sequences differ in length",
                "Iterate over the clients, and read each sequence's `.rows`.",
            )
        return self.structure.unflatten(arrays)

    def __len__(self) -> int:
        return self.cohort.count

    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return self.take(position)
        if not hasattr(position, "__index__"):
            raise misuse(
                f"Client values are indexed by position, but got {position!r}",
                "Use .select([id]) for a client, or .stacked() to reach a field of all clients.",
            )
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"There is no position {position} among {len(self)} clients")
        return self.structure.unflatten([fetched(column).member(operator.index(position)) for column in self.columns])

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        if self.is_pinned:
            return f"<{len(self)} x {self.type}, on workers>"
        shown = [repr(value) for value in self[:3]] + ["..."] * (len(self) > 3)
        return f"<{len(self)} x {self.type}: {', '.join(shown)}>"


def at_clients(
    values: Iterable[Tree] | None = None,
    ids: Iterable[ClientId] | None = None,
    like: Tree = None,
    *,
    stacked: Tree = None,
) -> ClientValues:
    """Places values at the clients. They are copied.

    Args:
        values: One value for each client, all of one shape and dtype. Use `fx.sequence` where lengths differ.
        ids: One `str` or `int` for each client.
        like: An example value, which gives an empty list its type.
        stacked: Instead of `values`: a pytree of arrays with a leading client axis.
    """
    if (values is None) == (stacked is None):
        raise misuse("fx.at_clients takes either `values` or `stacked`", "Pass exactly one of them.")
    if values is None:
        leaves, structure = jax.tree.flatten(stacked, is_leaf=is_number_list)
        arrays = [own(leaf, "fx.at_clients") for leaf in leaves]
        count = leading_size(arrays, "fx.at_clients(stacked=...)", "client")
        return ClientValues(structure, map(Stacked.of, arrays), Cohort.of(count, ids))
    if isinstance(values, abc.Mapping) or not isinstance(values, Iterable):
        raise misuse(
            f"fx.at_clients takes a list with one value for each client, but got a {type(values).__name__}",
            "For a dict by client, write fx.at_clients(d.values(), ids=d). For a dict of arrays, use stacked=.",
        )
    members = list(values)
    cohort = Cohort.of(len(members), ids)
    if not members:
        if like is None:
            raise misuse("fx.at_clients cannot tell the type of an empty list", "Pass an example value as `like=`.")
        return at_clients([like]).share(slice(0), cohort)
    structure, atoms = _transpose(members, cohort)
    columns = [_ragged(same, cohort) if any(map(is_sequence, same)) else _stack(same, cohort) for same in atoms]
    return ClientValues(structure, columns, cohort)


def _transpose(members: list[Tree], cohort: Cohort) -> tuple[Structure, list[tuple[Any, ...]]]:
    """The members' one structure and, for each of its atoms, every member's."""
    flat = [flatten(member) for member in members]
    structure = flat[0][1]
    for position, (_, other) in enumerate(flat):
        if other != structure:
            raise _unlike(cohort, 0, structure, position, other)
    return structure, list(zip(*[atoms for atoms, _ in flat], strict=True))


def _stack(leaves: tuple[Any, ...], cohort: Cohort) -> Stacked:
    is_bare = [type(leaf) in (bool, int, float, complex) for leaf in leaves]
    if all(is_bare):
        return Stacked(own(leaves, "fx.at_clients"))
    arrays = [as_array(leaf, "fx.at_clients") for leaf in leaves]
    typed = arrays[is_bare.index(False)]
    for position in np.flatnonzero(is_bare):  # a Python number adopts the others' dtype, if that holds it
        if not is_key(typed) and np.result_type(typed.dtype, leaves[position]) == typed.dtype:
            adopted = arrays[position].astype(typed.dtype)
            arrays[position] = adopted if typed.dtype.kind in "fc" or adopted == leaves[position] else arrays[position]
    _require_one_type({position: (array.shape, array.dtype) for position, array in enumerate(arrays)}, cohort)
    if is_key(typed):
        return Stacked(np.array([Stacked.of(array).data for array in arrays]), typed.dtype)
    return Stacked(np.array([np.asarray(array) for array in arrays]))


def _ragged(sequences: tuple[Any, ...], cohort: Cohort) -> Ragged:
    for position, item in enumerate(sequences):
        if not is_sequence(item):
            raise _unlike(cohort, list(map(is_sequence, sequences)).index(True), "a sequence", position, "an array")
    structure, fields = _transpose([item.rows for item in sequences], cohort)
    lengths = [len(item) for item in sequences]
    # An empty sequence may be spelled `[]`, which says nothing of its type.
    filled = [position for position, length in enumerate(lengths) if length] or [0]
    for arrays in fields:
        _require_one_type({i: (arrays[i].shape[1:], arrays[i].dtype) for i in filled}, cohort)
    parts = [[Stacked.of(as_array(arrays[i], "fx.at_clients")) for arrays in fields] for i in filled]
    return Ragged.over(Rows.pack(structure, parts), lengths)


def enter_sequence(sequence: Any) -> Stored:
    """A server's sequence, padded as the clients' are, so that a new length rarely compiles."""
    column = _ragged((sequence,), Cohort(1)).entered()
    buffer = column.rows.structure.unflatten([field.member(...) for field in column.rows.fields])
    return Stored(column.lengths[0], column.bound, buffer, column.offsets[0])


def _require_one_type(types: dict[int, tuple[Any, Any]], cohort: Cohort) -> None:
    first_seen: dict[TensorType, int] = {}
    for (shape, dtype), position in {kind: position for position, kind in reversed(types.items())}.items():
        first_seen[TensorType(shape, jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True))] = position
    if len(first_seen) > 1:
        (expected, first), (got, other) = sorted(first_seen.items(), key=lambda item: item[1])[:2]
        raise _unlike(cohort, first, expected, other, got)


def _unlike(cohort: Cohort, first: int, expected: object, other: int, got: object) -> FederatedTypeError:
    return mismatch(
        f"All clients share one structure, shape and dtype, but {cohort.name(other)} differs from {cohort.name(first)}",
        expected=expected,
        got=got,
        argument="values",
        fix="Cast them alike. If the number of rows differs, wrap each client's rows in fx.sequence(rows).",
    )
