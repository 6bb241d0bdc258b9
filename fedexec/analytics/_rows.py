"""Folds over the rows of all clients, one batch at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedexec import language as fx
from fedexec.language import Tree

RowFunction = Callable[[Tree], Tree] | None

_BATCH_VALUES, _MOST_BATCH_ROWS = 8192, 256
_MOST_COUNTERS = 1 << 26
_ROUNDED = "Large integers are rounded to floats for this statistic. Subtract an offset with `of=`, or turn x64 mode on"


class Columns:
    """`of(row)` for the rows of `values`, with each leaf as a table of floats: a row for each row."""

    def __init__(self, subject: str, values: Tree, of: RowFunction) -> None:
        self._values, self._of = fx.federated_zip(values), of or (lambda row: row)
        member = self._values.type.member.abstract()
        is_nested = any(isinstance(x, fx.Sequence) for x in jax.tree.leaves(member, is_leaf=_is_sequence))
        if self._values.type.placement is not fx.CLIENTS or (is_nested and not _is_sequence(member)):
            raise fx.FederatedTypeError(
                f"{subject} needs a sequence of rows, or one row, at each client.\n  expected: {{rows*}}@CLIENTS\n"
                f"  got:      {self._values.type}\nPass data.all(), data.sample(n) or fx.at_clients([...])."
            )
        tables = fx.federated_map(lambda x: self._of(x.element(0) if _is_sequence(x) else x), self._values)
        self._like, self._structure = jax.tree.flatten(tables.type.member.abstract())
        if not self._like or not all(leaf.dtype.kind in "biufV" for leaf in self._like):
            raise fx.FederatedTypeError(f"{subject} needs real numbers, but got {tables.type}.\nPick some with `of=`.")
        self.widths = [math.prod(leaf.shape) for leaf in self._like]
        self.dtypes = [_float_for(leaf.dtype) for leaf in self._like]

    def fold(self, zeros: list[Any], add: Callable[..., Any], merge: Callable[[Any, Any], Any], *shared: Any) -> Tree:
        """A list with a state for each leaf. `add(state, table, *shared)` gets NaN in place of padding.

        Each of `shared` is a list at the server, with an entry for each leaf.
        """

        def accumulate(states: list[Any], value: Tree) -> Tree:
            member, lists = value

            def add_batch(states: list[Any], batch: fx.Batch) -> list[Any]:
                leaves = jax.tree.leaves(jax.vmap(self._of)(batch.rows))
                for leaf, dtype in zip(leaves, self.dtypes, strict=True):
                    if leaf.dtype.kind in "iu" and leaf.dtype.itemsize >= 4:
                        fx.check(leaf.astype(dtype).astype(leaf.dtype) == leaf, _ROUNDED, warn=True)
                tables = [
                    jnp.where(batch.mask[:, None], jnp.asarray(leaf, dtype).reshape(len(batch.mask), width), jnp.nan)
                    for leaf, dtype, width in zip(leaves, self.dtypes, self.widths, strict=True)
                ]
                return list(map(add, states, tables, *lists))

            if not _is_sequence(member):
                return add_batch(states, fx.Batch(jax.tree.map(lambda x: x[None], member), jnp.ones(1, bool)))
            # Clients are mostly far shorter than the longest, and padding costs as much as rows do.
            size = min(_BATCH_VALUES // max(*self.widths, 1), _MOST_BATCH_ROWS, (member.bound or 1) // 8)
            return fx.sequence_reduce(member.batches(max(size, 8)), states, add_batch)

        value = self._values, tuple(map(fx.federated_broadcast, shared))
        return fx.federated_aggregate(value, zeros, accumulate, lambda a, b: list(map(merge, a, b)), lambda x: x)

    def counters(self, *shape: int) -> list[Any]:
        """Zeros of `shape` for every element."""
        if (size := sum(self.widths) * math.prod(shape)) > _MOST_COUNTERS:
            raise fx.DataError(
                f"That takes {size:,} counters, over the limit of {_MOST_COUNTERS:,}.\nPick fewer columns with `of=`."
            )
        return [np.zeros((width, *shape), np.int32) for width in self.widths]

    def shaped(self, results: list[jax.Array]) -> Tree:
        """Each result's first axis, with an entry for each element, takes its leaf's shape."""
        leaves = [x.reshape((*leaf.shape, *x.shape[1:])) for x, leaf in zip(results, self._like, strict=True)]
        return jax.tree.unflatten(self._structure, leaves)


def add_counts(a: jax.Array, b: jax.Array) -> jax.Array:
    fx.check(a + b >= 0, "A count has passed 2**31 - 1. Divide the clients among several calls")
    return a + b


def _is_sequence(node: Any) -> bool:
    return isinstance(node, fx.Sequence)


def _float_for(dtype: Any) -> Any:
    is_wide = dtype.itemsize == 8 or (dtype.kind in "iu" and dtype.itemsize == 4)
    return jax.dtypes.canonicalize_dtype(np.float64 if is_wide else np.float32)
