"""Sequences: data whose length differs between clients, and is known only at run time.

A sequence is a length and a rule that gives element `i`, so taking, mapping and batching copy nothing.
"""

import dataclasses
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedexec.language import _shuffle
from fedexec.language._arrays import Tree, as_array, is_number_list, narrow, own
from fedexec.language._check import check
from fedexec.language._errors import is_called_by_user, misuse
from fedexec.language._loop import Body, loop

_STATIC = {"static": True}
_MOST_STEPS = 2**31 - 1

USE_ROWS = "Use fx.sequence_map(fn, s) for each row, s.padded(n).rows for whole arrays, or `.rows` outside a trace."


class Batch(NamedTuple):
    """A fixed number of rows. Where `mask` is false, the row repeats a real one and must not count."""

    rows: Tree
    mask: jax.Array


@dataclass(frozen=True, eq=False)
class Sequence(ABC):
    """Rows of one type. Build one with `fx.sequence`."""

    length: Any
    """The number of rows: a traced integer inside a local function."""
    bound: int | None = field(metadata=_STATIC)
    """A static limit on `length`, if there is one."""

    def __post_init__(self) -> None:
        # A sequence must be a pytree for JAX's sake, but its leaves are a length, an offset and all clients' rows.
        frame = sys._getframe(2)
        if frame.f_code is jax.tree_util.tree_map.__code__ and _changes_a_length(frame, self.length):
            raise misuse("jax.tree.map cannot reach the rows of a sequence", USE_ROWS)

    @abstractmethod
    def element(self, index: Any) -> Tree:
        """The row at `index`, which must lie below `length`."""

    @property
    def rows(self) -> Tree:
        """All rows, as a pytree of arrays with a leading row axis."""
        if isinstance(self.length, jax.core.Tracer):
            raise misuse(
                "A sequence has no `.rows` here, since its length is known only at run time",
                "Use `.padded(n)` for one batch of fixed size, or `.batches(size)` with fx.sequence_reduce.",
            )
        return self._first(int(self.length))

    def take(self, n: Any) -> Self:
        """The first `n` rows, or all if there are fewer."""
        n = _count("take", "n", n)
        return dataclasses.replace(self, length=_least(self.length, n), bound=_tighter(self.bound, n))

    def padded(self, n: int) -> Batch:
        """All rows as one batch of `n`. More than `n` rows is an error: `take(n)` first, to drop the rest."""
        positions = jnp.arange(_size("padded", "n", n), dtype=jnp.int32)
        if self.bound is None or self.bound > n:
            check(self.length <= n, f"padded({n}) got more than {n} rows. Raise n, or drop rows with take({n})")
        rows = self._elements(positions % jnp.maximum(self.length, 1))
        return Batch(_zero_unless(jnp.broadcast_to(self.length > 0, (n,)), rows), positions < self.length)

    def batches(
        self, size: int, key: Any = None, epochs: Any = 1, max_steps: Any = None, drop_remainder: bool = False
    ) -> "Sequence":
        """A sequence of `Batch`es. An epoch's end also ends a batch, and a `key` shuffles each epoch afresh.

        `size` is static. `epochs` and `max_steps` may be traced.
        """
        size, epochs = _size("batches", "size", size), _count("batches", "epochs", epochs)
        spare = 0 if drop_remainder else size - 1
        per_epoch = (self.length + spare) // size
        bound = (self.bound + spare) // size * epochs if self.bound is not None and isinstance(epochs, int) else None
        keys = None if key is None else _shuffle.round_keys(key)
        # A huge `epochs` beside `max_steps` is a way to ask for so many steps, and must not overflow.
        steps = per_epoch * _least(epochs, _MOST_STEPS // (per_epoch + (per_epoch == 0)))
        batches = _Batches(steps, bound, self, per_epoch, keys, size)
        return batches if max_steps is None else batches.take(_count("batches", "max_steps", max_steps))

    def stored(self, capacity: int | None = None) -> "Stored":
        """The same rows at the start of a buffer of their own, with zeros after them."""
        if self.bound is None:
            raise misuse(
                "A local function can return a sequence only if its length has a static limit",
                "`epochs` is traced here, so also give `batches` a Python integer as `max_steps`.",
            )
        buffer = self._window(capacity or max(self.bound, 1))
        return Stored(jnp.asarray(self.length, jnp.int32), self.bound, buffer, np.int32(0))

    def __len__(self) -> int:
        if isinstance(self.length, jax.core.Tracer):
            raise misuse("len() needs a static length, and a sequence's is known only at run time", "Use `.length`.")
        return int(self.length)

    def __getitem__(self, key: Any) -> NoReturn:
        raise misuse("A sequence cannot be indexed or iterated over", USE_ROWS)

    def _elements(self, positions: jax.Array) -> Tree:
        return jax.vmap(self.element)(positions)

    def _first(self, count: int) -> Tree:
        return self._elements(jnp.arange(count, dtype=jnp.int32))

    def _window(self, capacity: int) -> Tree:
        def write(buffer: Tree, index: Any) -> Tree:
            return jax.tree.map(lambda rows, row: rows.at[index].set(row), buffer, self.element(index))

        row = jax.eval_shape(self.element, np.int32(0))
        empty = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), row)
        step, closure = Body.trace(write, empty, np.int32(0))
        return loop(step, self.bound, jnp.asarray(self.length, jnp.int32), closure, empty)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Stored(Sequence):
    """`length` rows of `buffer`, from `offset` on. The rest of the buffer may belong to other clients."""

    buffer: Tree
    offset: Any

    def element(self, index: Any) -> Tree:
        def read(rows: Any) -> Any:
            row = self.offset + index
            return lax.dynamic_index_in_dim(narrow(rows), row, keepdims=False, allow_negative_indices=False)

        return jax.tree.map(read, self.buffer)

    def _first(self, count: int) -> Tree:
        return jax.tree.map(lambda rows: rows[int(self.offset) : int(self.offset) + count], self.buffer)

    def _window(self, capacity: int) -> Tree:
        positions = jnp.arange(capacity, dtype=jnp.int32)
        return _zero_unless(positions < self.length, self._elements(positions))

    def __repr__(self) -> str:
        if isinstance(self.length, int | np.integer | jax.Array) and not isinstance(self.length, jax.core.Tracer):
            return f"sequence({self.rows!r})"
        return f"sequence(length={self.length!r})"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Mapped(Sequence):
    source: Sequence
    closure: list[Any]
    function: Body = field(metadata=_STATIC)

    def element(self, index: Any) -> Tree:
        return self.function(self.closure, self.source.element(index))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Batches(Sequence):
    source: Sequence
    per_epoch: Any
    shuffle_keys: jax.Array | None
    size: int = field(metadata=_STATIC)

    def element(self, index: Any) -> Batch:
        # Truncating division will do, as nothing here is negative, and it is much less work than flooring.
        index = jnp.asarray(index, jnp.int32)
        per_epoch, rows = (jnp.maximum(jnp.asarray(n, jnp.int32), 1) for n in (self.per_epoch, self.source.length))
        slots = lax.rem(index, per_epoch) * self.size + jnp.arange(self.size, dtype=jnp.int32)
        positions = lax.rem(slots, rows)
        if self.shuffle_keys is not None:
            positions = _shuffle.shuffled(positions, rows, self.shuffle_keys, lax.div(index, per_epoch))
        return Batch(self.source._elements(positions), slots < self.source.length)


def sequence(rows: Tree) -> Sequence:
    """A sequence from a pytree of arrays that share a leading row axis. Concrete arrays are copied."""
    return view_as_sequence(rows, "fx.sequence", own)


def view_as_sequence(rows: Tree, subject: str, take_in: Callable[[Any, str], Any] = as_array) -> Stored:
    """As `sequence`, for callers that go on to copy the rows themselves."""
    leaves, structure = jax.tree.flatten(rows, is_leaf=is_number_list)
    leaves = [leaf if isinstance(leaf, jax.core.Tracer) else take_in(leaf, subject) for leaf in leaves]
    length = leading_size(leaves, subject, "row")
    if length == 0:  # a loop's body reads a row even if it never runs
        leaves = [_one_row(leaf) for leaf in leaves]
    return Stored(length, length, jax.tree.unflatten(structure, leaves), 0)


def is_sequence(node: Any) -> bool:
    return Sequence in type(node).__mro__  # isinstance is slow for abstract classes, and this runs on every leaf


def leading_size(arrays: list[Any], subject: str, axis: str) -> int:
    """The size of the first axis, which all `arrays` must share."""
    sizes = {array.shape[:1] for array in arrays}
    if len(sizes) != 1 or sizes == {()}:
        raise misuse(
            f"{subject} needs arrays that share a leading {axis} axis, but got the shapes "
            f"{[array.shape for array in arrays[:8]]}",
            f"Stack the values of each field, so that every array has one entry for each {axis}.",
        )
    return int(sizes.pop()[0])


def _changes_a_length(tree_map: FrameType, length: Any) -> bool:
    if not (type(length) in (int, float) or hasattr(length, "__array__")) or not is_called_by_user(tree_map):
        return False
    given = jax.tree.leaves(list(tree_map.f_locals.values()), is_leaf=is_sequence)
    return not any(is_sequence(node) and node.length is length for node in given)


def _one_row(empty: Any) -> Any:
    return (np if isinstance(empty, np.ndarray) else jnp).zeros((1, *empty.shape[1:]), empty.dtype)


def _zero_unless(keep: jax.Array, rows: Tree) -> Tree:
    def select(leaf: jax.Array) -> jax.Array:
        return lax.select(lax.broadcast_in_dim(keep, leaf.shape, (0,)), leaf, jnp.zeros_like(leaf))

    return jax.tree.map(select, rows)


def _least(a: Any, b: Any) -> Any:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else jnp.minimum(a, b)


def _tighter(bound: int | None, count: Any) -> int | None:
    if not isinstance(count, int):
        return bound
    return count if bound is None else min(bound, count)


def _size(method: str, name: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise misuse(f"{method} needs a static, positive `{name}`, but got {value!r}", "Pass a Python integer.")
    return int(value)


def _count(method: str, name: str, value: Any) -> Any:
    """A Python integer if `value` is static, and a traced int32 otherwise."""
    if isinstance(value, jax.Array) and value.shape == () and jnp.issubdtype(value.dtype, jnp.integer):
        return jnp.maximum(value, 0).astype(jnp.int32)
    if not isinstance(value, int | np.integer) or value < 0:
        raise misuse(f"{method} needs a count as `{name}`, but got {value!r}", "Pass an integer of at least 0.")
    return min(operator.index(value), _MOST_STEPS)
