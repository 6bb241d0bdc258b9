"""Replacements for operations that XLA:CPU runs slowly, or unsafely, inside loops. They compute the same values.

Unsafely: a partitioned kernel or a grouped convolution leaves a spent task in the thread pool's queue. While busy
children keep the queue from draining, those fill it. Eigen's tasks then run inline and overwrite one another's
blocks, which gives wrong convolutions (JAX 0.10.2 and 0.12.2). So neither kind of operation may reach XLA.
"""

import itertools
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives

from fedexec.language._exact import summing_dtype

CPU_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}

_LARGEST_UNROLLED_WINDOW = 64
_NARROW = 32


def channels_last_convolution(lhs: jax.Array, rhs: jax.Array, **params: Any) -> Any:
    """The convolution in NHWC/HWIO, the only layout that XLA:CPU gives to its fast routines inside a loop.

    Gradients make other layouts. The barriers keep XLA from folding the transposes back in.
    """
    (batch, feature, *space), (outputs, inputs, *window), result = params["dimension_numbers"]
    rank = lhs.ndim
    activations = (0, rank - 1, *range(1, rank - 1))
    wanted = lax.ConvDimensionNumbers(activations, (rank - 1, rank - 2, *range(rank - 2)), activations)
    convolve = _grouped_convolution if params["feature_group_count"] > 1 else primitives.conv_general_dilated_p.bind
    if params["dimension_numbers"] == wanted:
        return convolve(lhs, rhs, **params)
    lhs, rhs = lax.optimization_barrier(
        (lhs.transpose(batch, *space, feature), rhs.transpose(*window, inputs, outputs))
    )
    convolved = lax.optimization_barrier(convolve(lhs, rhs, **params | {"dimension_numbers": wanted}))
    return convolved.transpose(np.argsort([result[0], *result[2:], result[1]]))


def _grouped_convolution(lhs: jax.Array, rhs: jax.Array, **params: Any) -> Any:
    """Takes NHWC/HWIO. A depthwise one is a sum of shifted products, and any other runs group by group."""
    groups, (*window, inputs, _) = params["feature_group_count"], rhs.shape
    result = jax.eval_shape(partial(primitives.conv_general_dilated_p.bind, **params), lhs, rhs)
    if not (lhs.size and rhs.size and result.size):
        return jnp.zeros(result.shape, result.dtype)
    if inputs > 1 or math.prod(window) > _LARGEST_UNROLLED_WINDOW:
        convolve = partial(primitives.conv_general_dilated_p.bind, **params | {"feature_group_count": 1})
        by_group = [jnp.moveaxis(operand.reshape(*operand.shape[:-1], groups, -1), -2, 0) for operand in (lhs, rhs)]
        return jnp.moveaxis(lax.map(lambda pair: convolve(*pair), by_group), 0, -2).reshape(result.shape)

    edges = [(*sides, step - 1) for sides, step in zip(params["padding"], params["lhs_dilation"], strict=True)]
    padded = lax.optimization_barrier(lax.pad(lhs, np.zeros((), lhs.dtype), [(0, 0, 0), *edges, (0, 0, 0)]))
    dtype = summing_dtype(result.dtype)
    total = jnp.zeros((*result.shape[:-1], groups, result.shape[-1] // groups), dtype)
    for tap in itertools.product(*map(range, window)):
        starts = np.multiply(tap, params["rhs_dilation"])
        stops = starts + (np.array(result.shape[1:-1]) - 1) * params["window_strides"] + 1
        shifted = lax.slice(padded, (0, *starts, 0), (len(lhs), *stops, groups), (1, *params["window_strides"], 1))
        weights = jnp.broadcast_to(rhs[tap].reshape(groups, -1), total.shape)
        total += shifted[..., None].astype(dtype) * weights.astype(dtype)
    return total.reshape(result.shape).astype(result.dtype)


def pooling_gradient(source: jax.Array, operand: jax.Array, **params: Any) -> Any:
    """Gives each window's `source` to its extreme element, by reshapes and compares, if windows do not overlap."""
    window, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    keeps = params["select_prim"].bind
    overlaps = any(
        size > stride and count > 1 for size, stride, count in zip(window, strides, source.shape, strict=True)
    )
    if overlaps or not source.size or math.prod(window) > _LARGEST_UNROLLED_WINDOW:
        return primitives.select_and_scatter_add_p.bind(source, operand, **params)

    # Pad or cut the operand to whole cells, each with its window first, and split each axis into (cell, within).
    cells = [max(size, stride) for size, stride in zip(window, strides, strict=True)]
    edges = [
        (low, count * cell - low - size, 0)
        for (low, _), count, cell, size in zip(padding, source.shape, cells, operand.shape, strict=True)
    ]
    never_chosen = -np.inf if params["select_prim"] is primitives.ge_p else np.inf
    split = [size for pair in zip(source.shape, cells, strict=True) for size in pair]
    tiles = lax.pad(operand, np.asarray(never_chosen, operand.dtype), edges).reshape(split)

    # As XLA does: walk the window in order, and move on unless the choice so far holds. The first of equals wins.
    best = chosen = None
    for within in itertools.product(*map(range, window)):
        candidate = tiles[tuple(part for index in within for part in (slice(None), slice(index, index + 1)))]
        place = jnp.full(candidate.shape, np.ravel_multi_index(within, cells), jnp.int32)
        if best is None or chosen is None:
            best, chosen = candidate, place
        else:
            holds = keeps(best, candidate)
            best, chosen = lax.select(holds, best, candidate), lax.select(holds, chosen, place)

    places = np.arange(math.prod(cells), dtype=np.int32).reshape([size for cell in cells for size in (1, cell)])
    routed = jnp.where(chosen == places, source.reshape([size for count in source.shape for size in (count, 1)]), 0)
    whole = routed.reshape([count * cell for count, cell in zip(source.shape, cells, strict=True)])
    return lax.pad(whole, np.zeros((), source.dtype), [(-low, -high, 0) for low, high, _ in edges])


def narrow_weight_gradient(lhs: jax.Array, rhs: jax.Array, **params: Any) -> Any:
    """`lhs.T @ rhs` with its long side innermost, if the other is too short to fill a vector register.

    That is the weight gradient of a dense layer with few outputs, and this form is up to twice as fast.
    """
    multiply = primitives.dot_general_p.bind
    if lhs.ndim == rhs.ndim == 2 and params["dimension_numbers"] == (((0,), (0,)), ((), ())):
        narrow, wide = sorted((lhs, rhs), key=lambda operand: operand.shape[1])
        is_plain = lhs.dtype == rhs.dtype and params["precision"] is None
        if is_plain and 2 <= narrow.shape[1] <= min(_NARROW, wide.shape[1] // 4):
            by_rows = params | {"dimension_numbers": (((1,), (0,)), ((), ()))}
            product = lax.optimization_barrier(multiply(lax.optimization_barrier(narrow.T), wide, **by_rows))
            return product if narrow is lhs else product.T
    return multiply(lhs, rhs, **params)


CPU_RULES: dict[Primitive, Any] = {
    primitives.conv_general_dilated_p: channels_last_convolution,
    primitives.select_and_scatter_add_p: pooling_gradient,
    primitives.dot_general_p: narrow_weight_gradient,
}
