"""Counts, means and variances, in one pass. They stay accurate for values that lie far from zero."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedexec import language as fx
from fedexec.analytics._rows import Columns, RowFunction, add_counts
from fedexec.language import Tree


class Moments(NamedTuple):
    """Each has the structure of a row. Where nothing was counted, the other two are NaN."""

    count: Tree
    mean: Tree
    variance: Tree


@fx.federated_computation
def count(values: Tree) -> Tree:
    """The number of rows. For that of the values that are not missing, see `moments`."""
    return fx.federated_sum(fx.federated_map(lambda x: x.length if isinstance(x, fx.Sequence) else 1, values))


@fx.federated_computation(static_argnames=("of", "ddof"))
def moments(values: Tree, *, of: RowFunction = None, ddof: int = 0) -> Tree:
    """The count, mean and variance together. The variance divides by the count minus `ddof`."""
    columns = Columns("fx.analytics.moments", values, of)

    def report(states: list[_Summary]) -> Moments:
        means = [jnp.where(x.count > 0, x.mean[0] + x.mean[1], jnp.nan) for x in states]
        variances = [jnp.where(x.count > ddof, sum(x.squares) / (x.count - ddof), jnp.nan) for x in states]
        return Moments(*map(columns.shaped, ([x.count for x in states], means, variances)))

    pairs = [(np.zeros(width, dtype),) * 2 for width, dtype in zip(columns.widths, columns.dtypes, strict=True)]
    zeros = list(map(_Summary, columns.counters(), pairs, pairs))
    return fx.federated_map(report, columns.fold(zeros, lambda state, table: _merge(state, _summary(table)), _merge))


def mean(values: Tree, *, of: RowFunction = None) -> Tree:
    """The mean over all rows, so that a client counts by its size."""
    return moments(values, of=of).mean


def variance(values: Tree, *, of: RowFunction = None, ddof: int = 0) -> Tree:
    """The variance over all rows. It divides by their number minus `ddof`."""
    return moments(values, of=of, ddof=ddof).variance


Pair = tuple[Any, Any]
"""A number as the sum of a large and a small part, which has twice the digits."""


class _Summary(NamedTuple):
    count: Any
    mean: Pair
    squares: Pair
    """Of the differences from the mean."""


def _summary(table: jax.Array) -> _Summary:
    is_given = ~jnp.isnan(table)
    counts = is_given.sum(0, dtype=jnp.int32)
    divisor = jnp.maximum(counts, 1)
    rough = jnp.where(is_given, table / divisor, 0).sum(0)
    differences = jnp.where(is_given, table - rough, 0)
    rest = differences.sum(0) / divisor
    squares = jnp.where(is_given, (differences - rest) ** 2, 0).sum(0)
    return _Summary(counts, (rough, rest), (squares, jnp.zeros_like(squares)))


def _merge(a: _Summary, b: _Summary) -> _Summary:
    counts = add_counts(a.count, b.count)
    share = b.count.astype(a.mean[0].dtype) / jnp.maximum(counts, 1)
    gap = (b.mean[0] - a.mean[0]) + (b.mean[1] - a.mean[1])
    squares = _plus(a.squares, b.squares[0] + b.squares[1] + (gap * share) * (gap * a.count))
    means = jax.tree.map(lambda own, moved: jnp.where(a.count == 0, own, moved), b.mean, _plus(a.mean, gap * share))
    return _Summary(counts, means, squares)


def _plus(pair: Pair, addend: jax.Array) -> Pair:
    small = pair[1] + addend
    large = pair[0] + small
    return large, small - (large - pair[0])
