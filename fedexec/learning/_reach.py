"""How far an optimiser moves for a given gradient, found by running it on one number for each leaf."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedexec import language as fx
from fedexec.aggregators._updates import cast_like
from fedexec.language import Tree

_PROBED_ROUNDS = (0, 1, 2, 5, 10, 30, 100, 1000)  # a schedule may start or end at zero


def reach_of(optimizer: optax.GradientTransformation, params: Tree, steps: Any, gradient: Any = 1.0) -> Tree:
    """How far each leaf moves in `steps` steps against a constant gradient. For plain SGD, that is steps times rate."""
    origin = jax.tree.map(lambda leaf: jnp.zeros((1,) * leaf.ndim, jnp.float32), params)

    def advance(index: jax.Array, carry: Tree) -> Tree:
        moved, state = carry
        move, state = optimizer.update(optax.tree.full_like(origin, gradient), state, origin)
        return cast_like(optax.tree.sub(moved, move), origin), state

    return jax.tree.map(jnp.sum, jax.lax.fori_loop(0, steps, advance, (origin, optimizer.init(origin)))[0])


def require_sgd(name: str, optimizer_at: Callable[[jax.Array], optax.GradientTransformation], params: Tree) -> None:
    def probe(case: tuple[jax.Array, jax.Array]) -> jax.Array:
        number, gradient = case
        return jnp.stack(jax.tree.leaves(reach_of(optimizer_at(number), params, 3, gradient))) / gradient

    cases = (
        np.array(_PROBED_ROUNDS * 2, np.int32),
        np.repeat(np.array([2**-20, 2**20], np.float32), len(_PROBED_ROUNDS)),
    )
    small, large = np.split(np.asarray(jax.lax.map(probe, cases)), 2)
    if not np.allclose(small, large, rtol=1e-3, atol=0):
        raise fx.FederatedTypeError(
            f"{name} reads gradients off the clients' updates, so their steps must be proportional to them.\n"
            "Give the clients optax.sgd, with any momentum and weight decay. Adam and the like can go to the server."
        )
