"""Parameters may hold integers, which are not trained, and leaves that are not arrays, which are static."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedexec.language import Tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Arrays:
    """Any pytree as a pytree of arrays alone, so that it can cross a computation's boundary."""

    arrays: list[Any]
    statics: tuple[tuple[type, Any], ...] = field(metadata={"static": True})
    """With their types, as 1, 1.0 and True are equal."""
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Tree) -> "Arrays":
        leaves, structure = jax.tree.flatten(tree)
        statics = tuple([_ARRAY if _is_array(leaf) else (type(leaf), leaf) for leaf in leaves])
        return cls([leaf for leaf, static in zip(leaves, statics, strict=True) if static is _ARRAY], statics, structure)

    @property
    def tree(self) -> Tree:
        arrays = iter(self.arrays)
        return self.structure.unflatten([next(arrays) if kind is Arrays else leaf for kind, leaf in self.statics])


_ARRAY = (Arrays, None)


def trainable(tree: Tree) -> Tree:
    """`tree`, with None in place of all but its float arrays."""
    return jax.tree.map(lambda leaf: leaf if _is_float(leaf) else None, tree)


def overlaid(tree: Tree, part: Tree) -> Tree:
    """`tree`, with the leaves of `part` in place of its own. `part` has its structure, with None for what stays."""
    return jax.tree.map(lambda new, old: old if new is None else new, part, tree, is_leaf=lambda node: node is None)


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _is_float(leaf: Any) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
