"""Exact quantiles by radix selection: each pass counts the values by one more byte of their bits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedexec import language as fx
from fedexec.analytics._histogram import search_method
from fedexec.analytics._rows import Columns, RowFunction, add_counts
from fedexec.language import Tree

_MOST_LEVELS = 1001


def quantiles(values: Tree, q: Any, *, of: RowFunction = None) -> Tree:
    """The quantiles `q`, from 0 to 1, along a last axis; with no such axis if `q` is one number.

    They are those of `numpy.nanquantile`, but for rounding: the rank is off by at most `rows / 2**22`. It takes one
    pass over the rows for each byte of a float.
    """
    try:
        levels = np.asarray(q, float)
        if levels.ndim > 1 or not 1 <= levels.size <= _MOST_LEVELS or not np.all((levels >= 0) & (levels <= 1)):
            raise ValueError(f"it takes one number from 0 to 1, or a list of up to {_MOST_LEVELS:,}")
    except (TypeError, ValueError) as error:
        raise fx.DataError(f"fx.analytics.quantiles got q={q!r:.60}: {error}.") from None
    return _quantiles(values, levels=tuple(levels.reshape(-1).tolist()), shape=levels.shape, of=of)


class _Search(NamedTuple):
    """For each element, and for the value just below and just above each quantile."""

    prefixes: Any
    """The leading bits that are known."""
    shift: Any
    """How many bits follow the next byte."""
    ranks: Any
    """Among the values that share those."""
    fractions: Any
    """How far each quantile lies from the lower value to the upper. NaN if there are no values."""


@fx.federated_computation(static_argnames=("levels", "shape", "of"))
def _quantiles(values: Tree, *, levels: tuple[float, ...], shape: tuple[int, ...], of: RowFunction) -> Tree:
    columns = Columns("fx.analytics.quantiles", values, of)
    dtype = np.result_type(*columns.dtypes)
    unsigned = np.dtype(f"u{dtype.itemsize}")
    first: Any = unsigned.type(8 * dtype.itemsize - 8)

    def add(counts: jax.Array, table: jax.Array, known: tuple[jax.Array, jax.Array]) -> jax.Array:
        (prefixes, shift), elements = known, np.arange(table.shape[1])
        bits = _ordered(table.astype(dtype)) >> shift
        slots = _slots(prefixes, bits.T >> 8).T
        matches = ~jnp.isnan(table) & (prefixes[elements, slots] == bits >> 8)
        return counts.at[elements, slots, (bits & 255).astype(jnp.int32)].add(matches.astype(jnp.int32))

    def advance(search: _Search, counts: jax.Array) -> _Search:
        """The first pass also finds how many values there are, and so the ranks."""
        count, is_first = counts[:, :1].sum(2, dtype=jnp.int32), search.shift == first
        last = jnp.maximum(count - 1, 0)
        positions = last.astype(dtype) * np.array(levels, dtype)
        below = jnp.where(np.array(levels) == 1, last, jnp.minimum(positions.astype(jnp.int32), last))
        ranks = jnp.where(is_first, jnp.concatenate([below, jnp.minimum(below + 1, last)], 1), search.ranks)
        fractions = jnp.where(
            is_first, jnp.where(count > 0, jnp.clip(positions - below, 0, 1), jnp.nan), search.fractions
        )
        own = jnp.take_along_axis(counts, _slots(jnp.sort(search.prefixes), search.prefixes)[..., None], 1)
        is_passed = own.cumsum(2) <= ranks[..., None]
        prefixes = search.prefixes << 8 | jnp.minimum(is_passed.sum(2), 255).astype(unsigned)
        return _Search(prefixes, search.shift - 8, ranks - (own * is_passed).sum(2, dtype=jnp.int32), fractions)

    def interpolated(search: _Search) -> jax.Array:
        (below, above), fractions = jnp.split(_unordered(search.prefixes, dtype), 2, 1), search.fractions
        between = jnp.where((below == above) | (fractions == 0), below, below * (1 - fractions) + above * fractions)
        return jnp.where(jnp.isnan(fractions), jnp.nan, between).reshape(len(below), *shape)

    # The shift is a value, so that all passes are one program, which compiles once.
    zeros, advancing = columns.counters(2 * len(levels), 256), jax.jit(advance)
    blanks = [np.zeros((width, 2 * len(levels)), np.int32) for width in columns.widths]
    start = [_Search(x.astype(unsigned), first, x, x[:, : len(levels)].astype(dtype)) for x in blanks]
    searches = fx.federated_value(start, fx.SERVER)
    for _ in range(dtype.itemsize):
        known = fx.federated_map(lambda searches: [(jnp.sort(x.prefixes), x.shift) for x in searches], searches)
        counts = columns.fold(zeros, add, add_counts, known)
        searches = fx.federated_map(lambda *lists: list(map(advancing, *lists)), searches, counts)
    return fx.federated_map(lambda searches: columns.shaped(list(map(interpolated, searches))), searches)


def _slots(prefixes: jax.Array, wanted: jax.Array) -> Any:
    """Searches that share a prefix share the counters of the first in sorted order."""
    size = prefixes.shape[1]
    found = jax.vmap(lambda row, bits: jnp.searchsorted(row, bits, method=search_method(size)))(prefixes, wanted)
    return jnp.minimum(found, size - 1)


def _ordered(floats: jax.Array) -> jax.Array:
    """Unsigned integers in the same order."""
    bits = lax.bitcast_convert_type(floats, f"u{floats.itemsize}")
    return jnp.where(bits & _sign(bits) != 0, ~bits, bits | _sign(bits))


def _unordered(bits: jax.Array, dtype: Any) -> jax.Array:
    return lax.bitcast_convert_type(jnp.where(bits & _sign(bits) != 0, bits ^ _sign(bits), ~bits), dtype)


def _sign(bits: jax.Array) -> Any:
    return np.array(1 << 8 * bits.itemsize - 1, bits.dtype)
