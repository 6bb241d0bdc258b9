"""A mean of updates that are rounded at random to integers, on a scale that all clients share."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from fedexec import language as fx
from fedexec.aggregators._aggregator import Aggregator, require_aggregator, require_number
from fedexec.aggregators._mean import Mean, divide
from fedexec.aggregators._updates import cast_like, member_like
from fedexec.language import Tree


def quantized(inner: Aggregator, bits: int = 8) -> Aggregator:
    """`inner`, a `mean()`, with each weighted update rounded without bias to signed integers of `bits` bits.

    A first pass finds each array's largest magnitude over all clients, so nothing is clipped.
    """
    require_aggregator("inner", inner)
    require_number("bits", bits, "an integer from 2 to 16", lambda x: x in range(2, 17))
    averaging, levels = inner.step, 2 ** (int(bits) - 1) - 1
    if not isinstance(averaging, Mean):
        reason = "its exact scale would void the privacy" if inner.privacy else "only a plain sum can add up integers"
        raise fx.FederatedTypeError(
            f"quantized wraps mean() and nothing else: {reason}.\n"
            "Put clipping outside: clipped(quantized(mean()), 1.0)."
        )

    def rounded(update: Tree, largest: Tree, key: jax.Array) -> Tree:
        def one(leaf: jax.Array, top: jax.Array, key: jax.Array) -> Tree:
            scaled = leaf / jnp.where(top > 0, top, 1) * levels
            below = jnp.floor(scaled)
            return (below + (jax.random.uniform(key, leaf.shape) < scaled - below)).astype(jnp.int32)

        leaves, structure = jax.tree.flatten(update)
        return jax.tree.map(one, update, largest, jax.tree.unflatten(structure, jax.random.split(key, len(leaves))))

    def step(state: Tree, updates: Tree, weights: Tree, key: Tree) -> tuple[Tree, Tree, Tree]:
        like = member_like(updates)
        if any(jnp.iscomplexobj(leaf) for leaf in jax.tree.leaves(like)):
            raise fx.FederatedTypeError("quantized needs real updates.\nKeep real and imaginary parts apart.")

        def restore(totals: Tree, largest: Tree, sums: tuple[jax.Array, jax.Array]) -> Tree:
            weight, count = sums
            fx.check(count <= (2**31 - 1) // levels, f"Too many clients to add up {bits}-bit values. Use fewer bits")
            return cast_like(divide(jax.tree.map(lambda x, top: x * (top / levels), totals, largest), weight), like)

        weighted, counted = fx.federated_map(averaging.weigh, updates, weights)
        sizes = fx.federated_map(lambda update: jax.tree.map(lambda x: jnp.abs(x).max(initial=0), update), weighted)
        largest = _folded(sizes, jnp.maximum)
        sums = fx.federated_sum(fx.federated_map(lambda weight: (weight, jnp.int32(weight != 0)), counted))
        integers = fx.federated_map(rounded, weighted, fx.federated_broadcast(largest), fx.federated_keys(key))
        # federated_sum would send a count of overflows beside every value.
        return state, fx.federated_map(restore, _folded(integers, jnp.add), largest, sums), {}

    return replace(inner, step=step)


def _folded(values: Tree, operation: Callable[..., jax.Array]) -> Tree:
    def combine(a: Tree, b: Tree) -> Tree:
        return jax.tree.map(operation, a, b)

    return fx.federated_aggregate(values, fx.zeros_like(values), combine, combine, lambda total: total)
