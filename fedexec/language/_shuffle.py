"""A keyed bijection on `[0, length)`: a shuffle that needs no static length and no memory.

It is a Feistel network on the next even power of two, repeated until the result is in range. Fewer rounds, or XOR in
place of modular addition, fail uniformity tests on short lengths.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_ROUNDS = 8
_FEWEST_HALF_BITS = 2


def round_keys(key: jax.Array) -> jax.Array:
    return jax.random.bits(key, (_ROUNDS,), jnp.uint32)


def shuffled(positions: jax.Array, length: jax.Array, keys: jax.Array, epoch: jax.Array) -> jax.Array:
    """Where `positions` go in the shuffle of `epoch`. They must lie below `length`, or the walk may never end."""
    limit = length.astype(jnp.uint32)
    half = jnp.maximum((33 - lax.clz(limit - 1)) // 2, _FEWEST_HALF_BITS)
    low_bits = (1 << half) - 1
    keys = _scramble(keys + epoch.astype(jnp.uint32) * np.uint32(0x9E3779B9))

    def encrypt(values: jax.Array) -> jax.Array:
        left, right = values >> half, values & low_bits
        for index in range(_ROUNDS):
            left, right = right, (left + _scramble(right ^ keys[index])) & low_bits
        return (left << half) | right

    return lax.while_loop(
        lambda values: jnp.any(values >= limit),
        lambda values: jnp.where(values >= limit, encrypt(values), values),
        encrypt(positions.astype(jnp.uint32)),
    ).astype(jnp.int32)


def _scramble(x: jax.Array) -> jax.Array:
    # The constants are those of MurmurHash3's finaliser.
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
