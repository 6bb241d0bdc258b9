"""`sequence_map`, `sequence_reduce` and `sequence_sum`, on local, placed and concrete sequences alike."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedexec.language._arrays import Tree
from fedexec.language._check import check
from fedexec.language._errors import mismatch
from fedexec.language._exact import add_counting_wraps, overflow_message, summing_dtype
from fedexec.language._intrinsics import apply_local, federated_value
from fedexec.language._local import adopt_dtypes, as_jax, inside_local_function, require_same_type, tracing_local
from fedexec.language._loop import Body, loop
from fedexec.language._sequence import Mapped, Sequence, Stored, is_sequence
from fedexec.language._settings import interpreting
from fedexec.language._types import MemberType
from fedexec.language._value import Value, describe, has_traced

_FIRST = np.int32(0)


def sequence_map(fn: Callable[[Tree], Tree], sequence: Any) -> Any:
    """The sequence of `fn(row)`."""
    if _is_placed("sequence_map", sequence):
        return apply_local("sequence_map", "fn", lambda rows: sequence_map(fn, rows), (sequence,))
    if interpreting() and _is_concrete(sequence.length) and len(sequence):
        results = [fn(sequence.element(index)) for index in range(len(sequence))]
        return Stored(sequence.length, sequence.bound, jax.tree.map(lambda *rows: jnp.stack(rows), *results), 0)
    row = _row(sequence)
    with tracing_local("sequence_map", "fn", fn, (MemberType.of(row),)):
        function, closure = Body.trace(lambda one: jax.tree.map(as_jax, fn(one)), row)
    mapped = Mapped(sequence.length, sequence.bound, sequence, closure, function)
    if not function.jaxpr.effects:
        return mapped
    # A check must see every row once, whatever is read later.
    with jax.disable_jit(interpreting() or (not inside_local_function.get() and _is_concrete(sequence, closure))):
        return mapped.stored()


def sequence_reduce(sequence: Any, start: Tree, op: Callable[[Tree, Tree], Tree]) -> Any:
    """Folds `op(accumulator, row)` over the rows, first to last. `jax.grad` works through it."""
    name = "sequence_reduce"
    if _is_placed(name, sequence):
        if not has_traced(start):
            return apply_local(name, "op", lambda rows: sequence_reduce(rows, start, op), (sequence,))
        placement = sequence.type.placement
        placed = jax.tree.map(lambda x: x if isinstance(x, Value) else federated_value(x, placement), start)
        return apply_local(name, "op", lambda rows, first: sequence_reduce(rows, first, op), (sequence, placed))
    start = jax.tree.map(as_jax, start)
    if interpreting() and _is_concrete(sequence.length) and len(sequence):
        return _fold_in_python(sequence, start, op)

    def step(accumulator: Tree, index: jax.Array) -> Tree:
        return jax.tree.map(as_jax, op(accumulator, sequence.element(index)))

    with tracing_local(name, "op", op, (MemberType.of(start), MemberType.of(_row(sequence)))):
        body, closure = Body.trace(step, start, _FIRST)
        if any(getattr(leaf, "weak_type", False) for leaf in jax.tree.leaves(start)):
            start = adopt_dtypes(start, body.result)
            body, closure = Body.trace(step, start, _FIRST)
    require_same_type(name, "op", "start", MemberType.of(start), MemberType.of(body.result))
    if body.jaxpr.effects and not inside_local_function.get() and _is_concrete(sequence, start, closure):
        with jax.disable_jit():  # so that a failed check is raised as it is
            return _fold_in_python(sequence, start, op)
    return loop(body, sequence.bound, jnp.asarray(sequence.length, jnp.int32), closure, start)


def sequence_sum(sequence: Any) -> Any:
    """The total of the rows. As with `federated_sum`, integers are exact and floats lose next to nothing."""
    if _is_placed("sequence_sum", sequence):
        return apply_local("sequence_sum", "sequence", sequence_sum, (sequence,))
    row = _row(sequence)
    leaves, structure = jax.tree.flatten(row)
    if not all(jnp.issubdtype(leaf.dtype, jnp.number) for leaf in leaves):
        raise mismatch(
            "sequence_sum needs numbers",
            expected="a sequence of integers or floats",
            got=f"{MemberType.of(row)}*",
            argument="sequence",
            fix="Cast the rows first, with fx.sequence_map.",
        )
    if not inside_local_function.get() and _is_concrete(sequence):
        sequence = jax.tree.map(as_jax, sequence)
    zeros = [jnp.zeros(leaf.shape, summing_dtype(leaf.dtype)) for leaf in leaves]
    start = [(zero, jnp.zeros_like(zero, jnp.int32 if _is_integer(zero) else None)) for zero in zeros]
    totals = sequence_reduce(sequence, start, lambda sums, one: list(map(_add, sums, jax.tree.leaves(one))))
    for total, wraps in totals:
        if _is_integer(total):
            check(wraps == 0, overflow_message("sequence_sum", total.dtype))
    narrowed = [total.astype(leaf.dtype) for (total, _), leaf in zip(totals, leaves, strict=True)]
    return jax.tree.unflatten(structure, narrowed)


def _add(running: tuple[jax.Array, jax.Array], value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Adds to a total and its excess: the wraps of an integer, or the rounding error of a float (Kahan's sum)."""
    total, excess = running
    if _is_integer(total):
        total, wraps = add_counting_wraps(total, value)
        return total, excess + wraps
    corrected = value.astype(total.dtype) - excess
    new_total = total + corrected
    return new_total, jax.lax.stop_gradient(jnp.where(jnp.isfinite(new_total), (new_total - total) - corrected, 0))


def _fold_in_python(sequence: Sequence, start: Tree, op: Callable[[Tree, Tree], Tree]) -> Tree:
    sequence, accumulator = jax.tree.map(as_jax, sequence), start
    for index in range(len(sequence)):
        accumulator = jax.tree.map(as_jax, op(accumulator, sequence.element(index)))
    return adopt_dtypes(accumulator, accumulator)


def _is_placed(intrinsic: str, sequence: Any) -> bool:
    if is_sequence(sequence):
        return False
    if isinstance(sequence, Value):
        member = sequence.type.member
        if jax.tree_util.treedef_is_leaf(member.structure) and member.atoms and not member.tensors:
            return True
    raise mismatch(
        f"{intrinsic} needs a sequence",
        expected="T*, placed or not",
        got=describe(sequence),
        argument="sequence",
        fix="Wrap the rows in fx.sequence(rows), and check the order of the arguments.",
    )


def _row(sequence: Sequence) -> Tree:
    with jax.disable_jit(False):
        return jax.eval_shape(lambda index: sequence.element(index), _FIRST)


def _is_concrete(*values: Tree) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _is_integer(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)
