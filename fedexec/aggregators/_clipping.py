"""Bounds the norm of each client's update before another aggregator sees it."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from fedexec import language as fx
from fedexec.aggregators._aggregator import Aggregator, require_aggregator, require_number
from fedexec.aggregators._mean import divide
from fedexec.aggregators._updates import cast_like, clip
from fedexec.language import Tree


def clipped(inner: Aggregator, max_norm: float) -> Aggregator:
    """Scales each update down to a Euclidean norm of at most `max_norm`. Reports `clipped_fraction`."""
    require_aggregator("inner", inner)
    require_number("max_norm", max_norm)

    def step(state: Tree, updates: Tree, weights: Tree, key: Tree, **extra: Tree) -> tuple[Tree, Tree, Tree]:
        bounded, counts = fx.federated_map(partial(_clip_client, limit=float(max_norm)), updates, weights)
        state, update, metrics = inner.step(state, bounded, weights, key, **extra)
        if inner.privacy:
            return state, update, metrics
        return state, update, {**metrics, "clipped_fraction": fx.federated_map(divide, *fx.federated_sum(counts))}

    return replace(inner, step=step)


def adaptively_clipped(
    inner: Aggregator, initial_norm: float = 1.0, *, quantile: float = 0.5, rate: float = 0.2
) -> Aggregator:
    """Clips to a limit that follows a `quantile` of the norms. Reports `clip_norm` and `clipped_fraction`.

    After each round, the limit is multiplied by `exp(rate * (quantile - the fraction that was within it))`.
    """
    require_aggregator("inner", inner)
    require_number("initial_norm", initial_norm)
    require_adaptation(quantile, rate)
    if inner.privacy:
        raise fx.FederatedTypeError(
            "adaptively_clipped learns its limit from exact counts, which would void the privacy of what it wraps.\n"
            "Use dp_mean(..., adaptive=True), which adds noise to those counts."
        )

    def adapt(limit: jax.Array, over: jax.Array, present: jax.Array) -> tuple[jax.Array, jax.Array]:
        fraction = divide(over, present)
        return jnp.where(present > 0, adapted(limit, 1 - fraction, quantile, rate), limit), fraction

    def step(state: Tree, updates: Tree, weights: Tree, key: Tree, **extra: Tree) -> tuple[Tree, Tree, Tree]:
        limit, inner_state = state
        bounded, counts = fx.federated_map(_clip_client, updates, weights, fx.federated_broadcast(limit))
        inner_state, update, metrics = inner.step(inner_state, bounded, weights, key, **extra)
        new_limit, fraction = fx.federated_map(adapt, limit, *fx.federated_sum(counts))
        return (new_limit, inner_state), update, {**metrics, "clip_norm": limit, "clipped_fraction": fraction}

    return replace(inner, init=lambda like: (jnp.float32(initial_norm), inner.init(like)), step=step)


def adapted(limit: jax.Array, within: jax.Array, quantile: float, rate: float) -> jax.Array:
    # From zero or infinity, it could never come back.
    return jnp.clip(limit * jnp.exp(rate * (quantile - within)), 1e-12, 1e18).astype(limit.dtype)


def require_adaptation(quantile: float, rate: float) -> None:
    require_number("quantile", quantile, "between 0 and 1", lambda x: 0 < x < 1)
    require_number("rate", rate)


def _clip_client(update: Tree, weight: jax.Array, limit: jax.Array | float) -> tuple[Tree, Tree]:
    bounded, size = clip(update, limit)
    present = weight != 0
    return cast_like(bounded, update), (jnp.float32(present & (size > limit)), jnp.float32(present))
