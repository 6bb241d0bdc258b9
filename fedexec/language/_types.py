"""Placements and types.

A value is a pytree of *atoms*, each an array or a whole sequence. Its type is that pytree of atom types, and a
placement.
"""

import enum
import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fedexec.language._arrays import Tree, is_key
from fedexec.language._sequence import Stored, is_sequence

Structure = Any
"""A `PyTreeDef`."""


class Placement(enum.Enum):
    """Where a value lives."""

    SERVER = "SERVER"
    CLIENTS = "CLIENTS"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


SERVER, CLIENTS = Placement.SERVER, Placement.CLIENTS


@dataclass(frozen=True, slots=True)
class TensorType:
    shape: tuple[int, ...]
    dtype: Any

    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def raw(self) -> "TensorType":
        """The type of its data, which differs only for a typed random key."""
        if not is_key(self):
            return self
        data = jax.eval_shape(jax.random.key_data, self.abstract())
        return TensorType(data.shape, data.dtype)

    @property
    def nbytes(self) -> int:
        size: int = math.prod(self.shape) * self.dtype.itemsize
        return size

    def stacked(self, count: int) -> "TensorType":
        return TensorType((count, *self.shape), self.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]" if self.shape else str(self.dtype)


@dataclass(frozen=True, slots=True)
class SequenceType:
    row: "MemberType"
    bound: int | None
    """No client has more rows."""
    capacity: int
    """The number of rows in the buffer that holds them."""

    def abstract(self) -> Stored:
        integer = jax.ShapeDtypeStruct((), np.int32)
        buffer = self.row.structure.unflatten([leaf.stacked(self.capacity).abstract() for leaf in self.row.tensors])
        return Stored(integer, self.bound, buffer, integer)

    def __repr__(self) -> str:
        return f"{self.row}*"


AtomType = TensorType | SequenceType


@dataclass(frozen=True, slots=True)
class MemberType:
    """The type of what one client, or the server, holds."""

    structure: Structure
    atoms: tuple[AtomType, ...]

    @classmethod
    def of(cls, value: Tree) -> "MemberType":
        atoms, structure = flatten(value)
        return cls(structure, tuple(map(atom_type, atoms)))

    @property
    def tensors(self) -> tuple[TensorType, ...]:
        return tuple(atom for atom in self.atoms if isinstance(atom, TensorType))

    @property
    def nbytes(self) -> int:
        """Of its arrays, sequences aside."""
        return sum(atom.nbytes for atom in self.tensors)

    def abstract(self) -> Tree:
        return self.structure.unflatten([atom.abstract() for atom in self.atoms])

    def __repr__(self) -> str:
        return repr(self.structure.unflatten(self.atoms))


@dataclass(frozen=True, slots=True)
class FederatedType:
    """Prints as `{float32[10]}@CLIENTS` or `float32[10]@SERVER`."""

    member: MemberType
    placement: Placement

    def __repr__(self) -> str:
        return f"{{{self.member}}}@CLIENTS" if self.placement is CLIENTS else f"{self.member}@SERVER"


def canonical(atom: AtomType) -> AtomType:
    """`atom`, in the dtypes that JAX gives it now."""
    if isinstance(atom, TensorType):
        return TensorType(atom.shape, jax.dtypes.canonicalize_dtype(atom.dtype, allow_extended_dtype=True))
    return SequenceType(
        MemberType(atom.row.structure, tuple(map(canonical, atom.row.atoms))), atom.bound, atom.capacity
    )


def flatten(value: Tree) -> tuple[list[Any], Structure]:
    """The atoms of `value`, and its structure."""
    return jax.tree.flatten(value, is_leaf=is_sequence)


def atom_type(atom: Any) -> AtomType:
    if isinstance(atom, Stored):
        leaves, structure = jax.tree.flatten(atom.buffer)
        row = MemberType(structure, tuple(TensorType(leaf.shape[1:], leaf.dtype) for leaf in leaves))
        return SequenceType(row, atom.bound, leaves[0].shape[0])
    return TensorType(atom.shape, atom.dtype)
