"""A loop with a run-time trip count that JAX can still differentiate, in both modes and to any order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from fedexec.language._arrays import Tree
from fedexec.language._check import check
from fedexec.language._errors import misuse


@dataclass(frozen=True, eq=False)
class Body:
    """A traced function that takes what it closed over as its first argument."""

    jaxpr: Any
    result: Tree
    """The shapes and dtypes that it returns."""

    @classmethod
    def trace(cls, function: Callable[..., Tree], *arguments: Tree) -> tuple["Body", list[Any]]:
        # JAX caches traces by function, but what `function` closes over may have changed: give it a new one.
        closed, result = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*arguments)
        return cls(closed.jaxpr, result), list(closed.consts)

    def __call__(self, closure: list[Any], *arguments: Tree) -> Tree:
        leaves = jax.core.eval_jaxpr(self.jaxpr, closure, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def loop(step: Body, bound: int | None, count: jax.Array, closure: list[Any], start: Tree) -> Tree:
    """Applies `step(closure, carry, index)` `count` times. `bound` is a static limit on `count`, for derivatives."""
    return lax.fori_loop(jnp.int32(0), count, lambda index, carry: step(closure, carry, index), start)


def _loop_jvp(step: Body, bound: int | None, primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    # JAX cannot reverse a while loop, so derivatives take a scan over the bound that skips its surplus steps.
    if bound is None:
        raise misuse(
            "A gradient through sequence_reduce needs a static limit on the sequence's length",
            "`epochs` is traced here, so also give `batches` a Python integer as `max_steps`.",
        )
    check(primals[0] <= bound, "A sequence is longer than its static bound, so its gradient would be wrong")
    leaves, structure = jax.tree.flatten(primals)
    directions = jax.tree.leaves(tangents)
    # The row buffer may be a whole dataset: it must not get a tangent of zeros.
    moving = [index for index, direction in enumerate(directions) if not isinstance(direction, SymbolicZero)]

    def scanned(*moved: jax.Array) -> Tree:
        replaced = dict(zip(moving, moved, strict=True))
        count, closure, start = jax.tree.unflatten(structure, [replaced.get(i, x) for i, x in enumerate(leaves)])

        def masked(carry: Tree, index: jax.Array) -> tuple[Tree, None]:
            return lax.cond(index < count, lambda: step(closure, carry, index), lambda: carry), None

        return lax.scan(jax.checkpoint(masked, prevent_cse=False), start, jnp.arange(bound, dtype=jnp.int32))[0]

    primal, tangent = jax.jvp(scanned, [leaves[i] for i in moving], [directions[i] for i in moving])
    return primal, tangent


loop.defjvp(_loop_jvp, symbolic_zeros=True)
