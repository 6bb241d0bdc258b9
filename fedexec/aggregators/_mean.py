"""The weighted and the uniform mean."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from fedexec import language as fx
from fedexec.aggregators._aggregator import Aggregator, no_state
from fedexec.aggregators._updates import cast_like, member_like, widened, zero_unless
from fedexec.language import Tree


def mean(weighted: bool = True) -> Aggregator:
    """The mean of the updates by weight, or of all that are present alike. If none is, the update is zero."""
    return Aggregator(no_state, Mean(bool(weighted)), weighted=bool(weighted))


@dataclass(frozen=True)
class Mean:
    """The step. `federated_mean` would refuse a round in which every client is absent."""

    weighted: bool

    def __call__(self, state: Tree, updates: Tree, weights: Tree, key: Tree) -> tuple[Tree, Tree, Tree]:
        like = member_like(updates)
        totals, weight = fx.federated_sum(fx.federated_map(self.weigh, updates, weights))
        return state, fx.federated_map(lambda *sums: cast_like(divide(*sums), like), totals, weight), {}

    def weigh(self, update: Tree, weight: jax.Array) -> tuple[Tree, jax.Array]:
        weight = widened(weight if self.weighted else weight != 0)
        return zero_unless(weight != 0, jax.tree.map(lambda leaf: weight * leaf, update)), weight


def divide(totals: Tree, weight: jax.Array) -> Tree:
    return jax.tree.map(lambda total: total / jnp.where(weight != 0, weight, 1), totals)
