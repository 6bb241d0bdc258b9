"""How a model's state, such as BatchNorm's, is averaged: as changes in floats, whatever its dtypes."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from fedexec.learning._pytrees import Arrays


def state_change(old: Arrays, new: Arrays) -> list[jax.Array | None]:
    """New minus old as floats, for each array of a model's state. Keys stay as the server has them."""

    def difference(before: jax.Array, after: jax.Array) -> jax.Array | None:
        if before.dtype == bool:
            return after.astype(jnp.float32) - before.astype(jnp.float32)
        if not jnp.issubdtype(before.dtype, jnp.number):
            return None
        dtype = jnp.result_type(before, jnp.float32)
        return jnp.where(after < before, -(before - after).astype(dtype), (after - before).astype(dtype))

    return list(map(difference, old.arrays, new.arrays))


def changed_state(state: Arrays, changes: list[jax.Array | None]) -> Arrays:
    def add(leaf: jax.Array, change: jax.Array | None) -> jax.Array:
        if change is None:
            return leaf
        if leaf.dtype == bool:  # by weighted majority
            return leaf.astype(change.dtype) + change > 0.5
        is_integer = jnp.issubdtype(leaf.dtype, jnp.integer)
        return leaf + (jnp.round(change).astype(jnp.int32) if is_integer else change).astype(leaf.dtype)

    return replace(state, arrays=list(map(add, state.arrays, changes)))
