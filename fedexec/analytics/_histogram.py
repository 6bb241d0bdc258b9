"""Counts by bin."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedexec import language as fx
from fedexec.analytics._rows import Columns, RowFunction, add_counts
from fedexec.language import Tree

_MOST_BINS = 1 << 20
_MOST_COMPARED = 64


def histogram(values: Tree, bins: Any, range: tuple[float, float] | None = None, *, of: RowFunction = None) -> Tree:
    """Exact counts along a last axis. `bins` lists the edges, or is a number of equal bins over `range`.

    As in NumPy, a bin includes its lower edge, the last one also its upper edge, and values outside are not counted.
    An edge may be infinite.
    """
    try:
        if np.ndim(bins) == 0 and (range is None or not 1 <= bins <= _MOST_BINS):
            raise ValueError(f"a number of bins is from 1 to {_MOST_BINS:,}, and needs range=(low, high)")
        edges = np.asarray(bins, float) if np.ndim(bins) else np.histogram_bin_edges([], bins, range)
        if edges.ndim != 1 or not 2 <= len(edges) <= _MOST_BINS + 1 or not np.all(edges[1:] > edges[:-1]):
            raise ValueError(f"it needs from 2 to {_MOST_BINS + 1:,} edges, in rising order")
    except (TypeError, ValueError) as error:
        raise fx.DataError(f"fx.analytics.histogram got bins={bins!r:.60}: {error}.") from None
    return _histogram(values, edges=tuple(edges.tolist()), of=of)


@fx.federated_computation(static_argnames=("edges", "of"))
def _histogram(values: Tree, *, edges: tuple[float, ...], of: RowFunction) -> Tree:
    columns, bins = Columns("fx.analytics.histogram", values, of), len(edges) - 1

    def add(counts: jax.Array, table: jax.Array) -> jax.Array:
        limits = np.array(edges, table.dtype)
        if not np.all(limits[1:] > limits[:-1]):
            raise fx.DataError(
                f"Some edges of the histogram are equal in {table.dtype}.\nSubtract an offset with `of=`."
            )
        places = jnp.searchsorted(limits[1:-1], table, "right", method=search_method(bins))
        is_inside = (table >= limits[0]) & (table <= limits[-1])
        return counts.at[np.arange(table.shape[1]), places].add(is_inside.astype(jnp.int32))

    return fx.federated_map(columns.shaped, columns.fold(columns.counters(bins), add, add_counts))


def search_method(size: int) -> str:
    return "compare_all" if size <= _MOST_COMPARED else "scan_unrolled"
