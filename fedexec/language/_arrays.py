"""How arrays enter: copied, narrowed to the dtypes in force, and padded to a few capacities."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from fedexec.language._errors import bad_data, misuse

Tree = Any
"""Any pytree."""

HostArray = NDArray[Any]

_ALIGNMENT = 64  # XLA:CPU reads host memory in place only if it is aligned
_FREE_PADDING_BYTES = 128 << 10
_COARSE_BUCKET_BYTES = 64 << 20


def is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_number_list(node: Any) -> bool:
    """Whether `node` spells an array, where a leading axis is expected and a pytree of scalars makes no sense."""
    return isinstance(node, list) and all(isinstance(x, int | float | np.generic) or is_number_list(x) for x in node)


def as_array(leaf: Any, subject: str) -> Any:
    """`leaf` as a NumPy or JAX array of numbers. It may share memory with `leaf`."""
    if isinstance(leaf, jax.core.Tracer):
        raise misuse(
            f"{subject} got a value that JAX is tracing",
            "Call it outside jax.jit, jax.grad and jax.vmap. Those belong inside local functions.",
        )
    if isinstance(leaf, jax.Array):
        return leaf
    try:
        array = np.asarray(leaf)
    except ValueError as error:
        raise misuse(f"{subject} got rows of differing shapes", "Pad the rows to one shape.") from error
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind not in "biufc" and not jnp.issubdtype(array.dtype, jnp.number):
        kind = f"an array of {array.dtype}" if array.ndim else f"{leaf!r:.60}, of type {type(leaf).__name__}"
        raise misuse(
            f"{subject} takes numbers of up to 64 bits and arrays of them, but got {kind}",
            "Encode it as numbers. If it is a setting, close over it or name it in static_argnames.",
        )
    return array


def own(leaf: Any, subject: str) -> Any:
    """`leaf` as an array that its giver cannot change any more."""
    array = as_array(leaf, subject)
    return array if is_key(array) else read_only(np.array(array))


def enter(leaf: Any, subject: str) -> Any:
    """`leaf` as an argument or constant of a computation."""
    array = as_array(leaf, subject)
    return narrow(array if isinstance(array, jax.Array) else read_only(np.array(array)))


def narrow(array: Any) -> Any:
    """`array` in the dtype that JAX gives it now. Integers never wrap."""
    if array.dtype.itemsize < 8 or is_key(array):
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    wide = np.asarray(array)
    if dtype.kind in "iu" and wide.size:
        limits = np.iinfo(dtype)
        if wide.min() < limits.min or wide.max() > limits.max:
            raise bad_data(
                f"An {array.dtype} input does not fit {dtype}, and JAX's x64 mode is off",
                'Turn it on with jax.config.update("jax_enable_x64", True), or use smaller integers.',
            )
    return read_only(wide.astype(dtype))


def read_only(array: HostArray) -> HostArray:
    array.flags.writeable = False
    return array


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> HostArray:
    """Zeros that XLA:CPU reads without a copy. Large ones take no memory until they are written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.__array_interface__["data"][0] % _ALIGNMENT)


def bucket(count: int, item_bytes: int) -> int:
    """The capacity for `count` items. There are few, so that a new count rarely compiles."""
    item_bytes, capacity = max(item_bytes, 1), 1
    while capacity < count or 4 * capacity * item_bytes <= _FREE_PADDING_BYTES:
        capacity *= 4 if 4 * capacity * item_bytes <= _COARSE_BUCKET_BYTES else 2
    return capacity
