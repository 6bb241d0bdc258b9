"""The mean under client-level differential privacy."""

import itertools
import secrets
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedexec import language as fx
from fedexec.aggregators._aggregator import Aggregator, Privacy, require_count, require_number
from fedexec.aggregators._clipping import adapted, require_adaptation
from fedexec.aggregators._updates import cast_like, clip, member_like, zero_unless
from fedexec.language import Tree


def dp_mean(
    *,
    noise_multiplier: float | None = None,
    clip_norm: float,
    expected_clients: float,
    adaptive: bool = False,
    quantile: float = 0.5,
    rate: float = 0.2,
    exact_metrics: bool = False,
    seed: int | None = None,
) -> Aggregator:
    """Clips each update, adds Gaussian noise to their sum at the server, and divides by `expected_clients`.

    A client that is absent, or whose update is not finite, adds zero.

    Args:
        noise_multiplier: The noise's deviation, over `clip_norm`. Leave it out to have `train` calibrate it.
        clip_norm: The largest Euclidean norm of an update.
        expected_clients: The fixed denominator, and the mean size of the cohorts that `train` draws.
        adaptive: Let the norm follow a quantile, from `clip_norm` on. Part of the noise then goes to the count that
            steers it, and the update gets up to 3.3% more, so the guarantee stays that of `noise_multiplier`.
        quantile: As in `adaptively_clipped`.
        rate: As in `adaptively_clipped`.
        exact_metrics: Let algorithms report their loss and counts. The guarantee does not cover those.
        seed: Fixes the noise, for tests. It voids the guarantee.
    """
    if noise_multiplier is not None:
        require_number("noise_multiplier", noise_multiplier, "a number of at least 0", lambda x: x >= 0)
    require_number("clip_norm", clip_norm)
    require_number("expected_clients", expected_clients)
    require_adaptation(quantile, rate)
    if seed is not None:
        require_count("seed", seed, 0)
    multiplier = None if noise_multiplier is None else float(noise_multiplier)
    clients, draws = float(expected_clients), itertools.count()

    def draw(update_like: Tree, noise_multiplier: float | None = multiplier, round: int | None = None) -> Tree:
        """The noise of the sum in units of the norm, and that of the count."""
        if noise_multiplier is None:
            raise fx.DataError(
                "This dp_mean has no `noise_multiplier`.\nGive it one, or call train(..., target_epsilon=...)."
            )
        entropy = secrets.randbits(256) if seed is None else [seed, next(draws) if round is None else round]
        random = np.random.default_rng(entropy)
        of_sum, of_count = _divided(noise_multiplier, clients) if adaptive else (noise_multiplier, 0.0)
        return jax.tree.map(lambda leaf: _normal(random, of_sum, leaf), update_like), random.normal(0, of_count)

    def bound(update: Tree, weight: jax.Array, limit: jax.Array) -> Tree:
        bounded, size = clip(update, limit)
        vote = jnp.where(size <= limit, 0.5, -0.5).astype(jnp.float32) if adaptive else None
        return zero_unless((weight != 0) & jnp.isfinite(size), (bounded, vote))

    def step(limit: Tree, updates: Tree, weights: Tree, key: Tree, *, drawn: Tree = None) -> tuple[Tree, Tree, Tree]:
        if drawn is None:
            raise fx.FederatedTypeError(
                "dp_mean's step got no noise.\nPass it `drawn=`, from a fresh `draw(update_like)` in every round."
            )
        like = member_like(updates)

        def release(limit: jax.Array, sums: Tree, drawn: Tree) -> Tree:
            (totals, votes), (noise, count_noise) = sums, drawn
            update = cast_like(jax.tree.map(lambda x, z: (x + limit * z) / clients, totals, noise), like)
            return adapted(limit, (votes + count_noise) / clients + 0.5, quantile, rate) if adaptive else limit, update

        sums = fx.federated_sum(fx.federated_map(bound, updates, weights, fx.federated_broadcast(limit)))
        new_limit, update = fx.federated_map(release, limit, sums, drawn)
        return new_limit, update, {"clip_norm": limit} if adaptive else {}

    privacy = Privacy(multiplier, clients, None if seed is None else int(seed), bool(exact_metrics))
    return Aggregator(lambda like: jnp.float32(clip_norm), step, draw, weighted=False, privacy=privacy)


def _divided(multiplier: float, clients: float) -> tuple[float, float]:
    """Deviations for the sum and for the votes of 1/2 each, which together are one release at `multiplier`."""
    if not multiplier:
        return 0.0, 0.0
    of_count = max(clients / 20, 2 * multiplier)
    return (multiplier**-2 - (2 * of_count) ** -2) ** -0.5, of_count


def _normal(random: np.random.Generator, deviation: float, like: Any) -> Any:
    dtype = jnp.promote_types(jnp.result_type(like), jnp.float32)
    noise = random.normal(0, deviation, np.shape(like))
    return np.asarray(noise + 1j * random.normal(0, deviation, noise.shape) if dtype.kind == "c" else noise, dtype)
