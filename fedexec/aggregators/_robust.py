"""Aggregators that withstand hostile clients. They ignore weights, and take a non-finite update as absent."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

from fedexec import language as fx
from fedexec.aggregators._aggregator import Aggregator, no_state, require_count, require_number
from fedexec.aggregators._sorting import mean_of_ranks
from fedexec.aggregators._updates import cast_like, is_finite, member_like, widened
from fedexec.language import Tree


def median() -> Aggregator:
    """The median of each coordinate. It withstands fewer than half of the clients."""
    return _trimming(lambda count: max(count - 1, 0) // 2)


def trimmed_mean(fraction: float = 0.2) -> Aggregator:
    """The mean of each coordinate, without its smallest and largest `fraction` of the clients, rounded down."""
    require_number("fraction", fraction, "at least 0 and below 0.5", lambda x: 0 <= x < 0.5)
    return _trimming(lambda count: min(int(fraction * count + 1e-9), max(count - 1, 0) // 2))


def krum(hostile: int | None = None, chosen: int = 1) -> Aggregator:
    """The update whose squared distances to its `n - hostile - 2` nearest have the least sum.

    Args:
        hostile: How many clients it must withstand. A round of fewer than `2 * hostile + 3` is then an error. The
            default is the most that each round allows.
        chosen: Average so many of the best, but never more than `n - hostile`. That is Multi-Krum.
    """
    if hostile is not None:
        require_count("hostile", hostile, 0)
    require_count("chosen", chosen)

    def combine(tables: list[jax.Array], present: jax.Array) -> list[jax.Array]:
        count, places = present.sum(), jnp.arange(len(present))
        assumed = jnp.maximum(count - 3, 0) // 2 if hostile is None else hostile
        if hostile:
            message = f"krum(hostile={hostile}) needs {2 * hostile + 3} clients with an update. Sample more"
            fx.check((count == 0) | (count >= 2 * hostile + 3), message)
        tables = [jnp.where(present[:, None], table, 0) for table in tables]
        others = present & (places[:, None] != places)
        distances = jnp.sort(jnp.where(others, _squared_distances(tables, present), jnp.inf), 1)
        scores = jnp.where(places < count - assumed - 2, distances, 0).sum(1)
        ranks = jnp.argsort(jnp.lexsort((scores, ~present)))
        best = ranks < jnp.minimum(chosen, count - assumed)
        return [jnp.where(best[:, None], table / jnp.maximum(best.sum(), 1), 0).sum(0) for table in tables]

    return _collecting(combine)


def _trimming(cut: Callable[[int], int]) -> Aggregator:
    def combine(tables: list[jax.Array], present: jax.Array) -> list[jax.Array]:
        count = present.sum()
        first = jnp.asarray([cut(size) for size in range(len(present) + 1)])[count]
        return [mean_of_ranks(table, present, first, count - first) for table in tables]

    return _collecting(combine)


def _collecting(combine: Callable[[list[jax.Array], jax.Array], list[jax.Array]]) -> Aggregator:
    """`combine` takes one table for each leaf, with a row for each client, and which clients are present."""

    def step(state: Tree, updates: Tree, weights: Tree, key: Tree) -> tuple[Tree, Tree, Tree]:
        like = member_like(updates)
        shapes, structure = jax.tree.flatten(like)
        if any(map(jnp.iscomplexobj, shapes)):
            raise fx.FederatedTypeError("A robust aggregator needs real updates.\nKeep real and imaginary parts apart.")

        def at_server(stacked: Tree, present: jax.Array) -> Tree:
            if not len(present):
                return fx.zeros_like(like)
            rows = combine([leaf.reshape(len(present), -1) for leaf in jax.tree.leaves(widened(stacked))], present)
            leaves = [row.reshape(leaf.shape) for row, leaf in zip(rows, shapes, strict=True)]
            return cast_like(jax.tree.unflatten(structure, leaves), like)

        present = fx.federated_map(lambda update, weight: (weight != 0) & is_finite(update), updates, weights)
        return state, fx.federated_map(at_server, *fx.federated_collect((updates, present))), {}

    return Aggregator(no_state, step, weighted=False, collects=True, robust=True)


def _squared_distances(tables: list[jax.Array], present: jax.Array) -> jax.Array:
    # Products lose the differences between updates that are far from zero, so measure from one of typical size.
    sizes = reduce(jnp.add, [jnp.sum(table**2, 1) for table in tables])
    typical = jnp.lexsort((sizes, ~present))[present.sum() // 2]
    centred = [table - table[typical] for table in tables]
    products = reduce(jnp.add, [jnp.matmul(table, table.T, precision="highest") for table in centred])
    distances = jnp.diag(products)[:, None] + jnp.diag(products) - 2 * products
    return jnp.where(jnp.isfinite(distances), jnp.maximum(distances, 0), np.inf)
