"""The weighted mean."""

import jax
import jax.numpy as jnp

from fedexec import language as fx
from fedexec.aggregators._aggregator import Aggregator
from fedexec.language import Tree


def mean() -> Aggregator:
    """The mean of the updates by weight. If every weight is zero, so is the update."""
    return Aggregator(lambda update_like: (), _step)


def _step(state: Tree, updates: Tree, weights: Tree, key: Tree) -> tuple[Tree, Tree, Tree]:
    # federated_mean would refuse a round in which every client is absent.
    like = fx.federated_zip(updates).type.member.abstract()

    def divide(totals: Tree, weight: jax.Array) -> Tree:
        divisor = jnp.where(weight != 0, weight, 1)
        return jax.tree.map(lambda total, leaf: (total / divisor).astype(leaf.dtype), totals, like)

    totals, weight = fx.federated_sum(fx.federated_map(_weigh, updates, weights))
    return state, fx.federated_map(divide, totals, weight), {}


def _weigh(update: Tree, weight: jax.Array) -> tuple[Tree, jax.Array]:
    weight = weight.astype(jnp.result_type(weight, jnp.float32))
    return jax.tree.map(lambda leaf: jnp.where(weight != 0, weight * leaf, 0), update), weight
