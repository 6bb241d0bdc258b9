"""Arithmetic on one whole update, which is a pytree of float arrays."""

from functools import reduce

import jax
import jax.numpy as jnp

from fedexec import language as fx
from fedexec.language import Tree


def widened(update: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32)), update)


def cast_like(update: Tree, like: Tree) -> Tree:
    return jax.tree.map(lambda leaf, model: leaf.astype(model.dtype), update, like)


def member_like(updates: Tree) -> Tree:
    """The shapes and dtypes of one client's update."""
    return fx.federated_zip(updates).type.member.abstract()


def zero_unless(keep: jax.Array, update: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.where(keep, leaf, 0), update)


def is_finite(update: Tree) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(update)], bool).all()


def norm(update: Tree) -> jax.Array:
    """The Euclidean norm over all leaves, even where their squares would overflow."""
    leaves = jax.tree.leaves(widened(update))

    def scaled_by(factor: float) -> jax.Array:
        return jnp.sqrt(reduce(jnp.add, [jnp.sum(jnp.abs(leaf * factor) ** 2) for leaf in leaves])) / factor

    plain = scaled_by(1.0)
    result: jax.Array = jax.lax.cond(jnp.isinf(plain), lambda: scaled_by(2.0**-80), lambda: plain)
    return result


def clip(update: Tree, limit: jax.Array | float) -> tuple[Tree, jax.Array]:
    """`update` in 32 bits or more, scaled down to a norm of `limit` if it is over, and its norm before."""
    size = norm(update)
    factor = jnp.where(size > limit, limit / size, 1)
    return jax.tree.map(lambda leaf: leaf * factor.astype(leaf.dtype), widened(update)), size
