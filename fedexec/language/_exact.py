"""Integer addition that notices overflow, in any dtype and without a wider one.

A total is a wrapped sum and the net number of times that it wrapped. The true total fits if that number is zero.
"""

from typing import Any

import jax
import jax.numpy as jnp


def add_counting_wraps(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`a + b` in their dtype, and 1 where that wrapped upward, -1 where downward."""
    total = a + b
    return total, ((b > 0) & (total < a)).astype(jnp.int32) - ((b < 0) & (total > a)).astype(jnp.int32)


def overflow_message(intrinsic: str, dtype: Any) -> str:
    return f"The total of {intrinsic} does not fit {dtype}: integer overflow. Cast the values to a wider dtype first"


def summing_dtype(dtype: Any) -> Any:
    """Floats add up in 32 bits at least."""
    return jnp.dtype("float32") if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype
