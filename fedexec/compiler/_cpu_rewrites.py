"""Replacements for operations that XLA:CPU runs very slowly inside loops. They compute the same values."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives

from fedexec.compiler._interpreter import Rule

_LARGEST_UNROLLED_WINDOW = 64


def channels_last_convolution(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    """The convolution in NHWC/HWIO, the only layout that XLA:CPU gives to its fast routines inside a loop.

    Gradients make other layouts. The barriers keep XLA from folding the transposes back in.
    """
    (batch, feature, *space), (outputs, inputs, *window), result = params["dimension_numbers"]
    rank = lhs.ndim
    activations = (0, rank - 1, *range(1, rank - 1))
    wanted = lax.ConvDimensionNumbers(activations, (rank - 1, rank - 2, *range(rank - 2)), activations)
    convolve = primitives.conv_general_dilated_p.bind
    if params["dimension_numbers"] == wanted:
        return convolve(lhs, rhs, **params)
    lhs, rhs = lax.optimization_barrier(
        (lhs.transpose(batch, *space, feature), rhs.transpose(*window, inputs, outputs))
    )
    convolved = lax.optimization_barrier(convolve(lhs, rhs, **params | {"dimension_numbers": wanted}))
    return convolved.transpose(np.argsort([result[0], *result[2:], result[1]]))


def pooling_gradient(source: jax.Array, operand: jax.Array, **params: Any) -> jax.Array:
    """Gives each window's `source` to its extreme element, by reshapes and compares, if windows do not overlap."""
    window, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    keeps = params["select_prim"].bind
    overlaps = any(
        size > stride and count > 1 for size, stride, count in zip(window, strides, source.shape, strict=True)
    )
    if overlaps or not source.size or math.prod(window) > _LARGEST_UNROLLED_WINDOW:
        return primitives.select_and_scatter_add_p.bind(source, operand, **params)

    # Pad or cut the operand to whole cells, each with its window at the start. Then split each axis into (cell, within).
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


CPU_RULES: dict[Primitive, Rule] = {
    primitives.conv_general_dilated_p: channels_last_convolution,
    primitives.select_and_scatter_add_p: pooling_gradient,
}
