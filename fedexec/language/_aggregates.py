"""The intrinsics that combine the clients' values at the server. Their arithmetic is in the compiler's lowering."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedexec.language._arrays import Tree
from fedexec.language._check import collecting_failures
from fedexec.language._columns import Stacked
from fedexec.language._errors import mismatch, misuse
from fedexec.language._local import TracedFunction, adopt_dtypes, as_jax, require_same_type
from fedexec.language._sequence import is_sequence
from fedexec.language._types import CLIENTS, SERVER, FederatedType, MemberType, TensorType
from fedexec.language._value import Value, current_trace, enter_atom, require_constant

_CAST = "Cast it in fx.federated_map, with x.astype(...). Reduce a sequence there first, with fx.sequence_sum, say."


def federated_aggregate(
    value: Tree,
    zero: Tree,
    accumulate: Callable[[Tree, Tree], Tree],
    merge: Callable[[Tree, Tree], Tree],
    report: Callable[[Tree], Tree],
) -> Value:
    """Folds groups of clients from `zero` with `accumulate`, joins the groups with `merge`, and applies `report`.

    Client order is kept, but the grouping depends on the stack. So `merge` must be associative, and the constant
    `zero` neutral.
    """
    name = "federated_aggregate"
    trace = current_trace(name)
    operand = trace.operand(name, "value", value, CLIENTS)
    start = jax.tree.map(_zero_leaf, require_constant(name, "zero", zero), is_leaf=is_sequence)
    if any(getattr(leaf, "weak_type", False) for leaf in jax.tree.leaves(start)):
        probe = TracedFunction.trace_on(name, "accumulate", accumulate, start, operand.type.member.abstract())
        start = adopt_dtypes(start, probe.result.abstract())
    state = MemberType.of(start)
    accumulating = TracedFunction.trace(name, "accumulate", accumulate, state, operand.type.member)
    require_same_type(name, "accumulate", "zero", state, accumulating.result)
    merging = TracedFunction.trace(name, "merge", merge, state, state)
    require_same_type(name, "merge", "zero", state, merging.result)
    reporting = TracedFunction.trace(name, "report", report, state)
    zeros = tuple(jax.tree.leaves(start))
    _require_neutral(merging, zeros)
    return trace.emit(name, (operand,), reporting.result, SERVER, (accumulating, merging, reporting), zeros)


def federated_sum(value: Tree) -> Value:
    """The clients' total, in the same dtype. An integer total is exact, or an error if it does not fit."""
    return _builtin("federated_sum", _numeric("federated_sum", value, "numbers", jnp.number))


def federated_mean(value: Tree, weight: Tree = None) -> Value:
    """The clients' mean, optionally weighted by one integer or float each. A client of weight 0 adds nothing."""
    name = "federated_mean"
    operand = _numeric(name, value, "floats", jnp.inexact)
    if weight is None:
        return _builtin(name, operand)
    weights = _numeric(name, weight, "one integer or float as a weight", jnp.integer, jnp.floating, argument="weight")
    if [atom.shape for atom in weights.type.member.tensors] != [()]:
        raise mismatch(
            f"{name} needs one number as each client's weight",
            expected="{float32}@CLIENTS or {int32}@CLIENTS",
            got=weights.type,
            argument="weight",
            fix="Reduce it to a scalar in fx.federated_map.",
        )
    return _builtin(name, operand, weights)


def federated_min(value: Tree) -> Value:
    """The elementwise minimum over the clients. NaN spreads."""
    return _builtin("federated_min", _numeric("federated_min", value, "real numbers", jnp.integer, jnp.floating))


def federated_max(value: Tree) -> Value:
    """The elementwise maximum over the clients. NaN spreads."""
    return _builtin("federated_max", _numeric("federated_max", value, "real numbers", jnp.integer, jnp.floating))


def federated_secure_sum(value: Tree, max_input: Tree) -> Value:
    """The exact total of integers in `[0, max_input]`. The bound is one constant, or a tree like `value`."""
    return _secure("federated_secure_sum", value, "max_input", max_input, smallest=0)


def federated_secure_sum_bitwidth(value: Tree, bitwidth: Tree) -> Value:
    """The exact total of integers in `[0, 2**bitwidth - 1]`. The bound limits each input, not the total."""
    return _secure("federated_secure_sum_bitwidth", value, "bitwidth", bitwidth, smallest=0)


def federated_secure_modular_sum(value: Tree, modulus: Tree) -> Value:
    """The total of any integers, modulo `modulus`."""
    return _secure("federated_secure_modular_sum", value, "modulus", modulus, smallest=1)


def _builtin(name: str, operand: Value, *more: Value, data: Any = None) -> Value:
    return current_trace(name).emit(name, (operand, *more), operand.type.member, SERVER, data=data)


def _numeric(name: str, value: Tree, what: str, *kinds: Any, argument: str = "value") -> Value:
    operand = current_trace(name).operand(name, argument, value, CLIENTS)
    member = operand.type.member

    def accepted(atom: Any) -> TensorType:
        if isinstance(atom, TensorType) and any(jnp.issubdtype(atom.dtype, kind) for kind in kinds):
            return atom
        return TensorType(getattr(atom, "shape", ()), np.dtype("float32" if kinds == (jnp.inexact,) else "int32"))

    expected = FederatedType(MemberType(member.structure, tuple(map(accepted, member.atoms))), CLIENTS)
    if expected != operand.type:
        raise mismatch(f"{name} needs {what}", expected=expected, got=operand.type, argument=argument, fix=_CAST)
    return operand


def _secure(name: str, value: Tree, argument: str, bound: Tree, smallest: int) -> Value:
    operand = _numeric(name, value, "integers", jnp.integer)
    member = operand.type.member
    leaves, structure = jax.tree.flatten(require_constant(name, argument, bound))
    if jax.tree_util.treedef_is_leaf(structure) and leaves:
        leaves, structure = leaves * len(member.atoms), member.structure
    is_integer = [type(x) is int or (np.ndim(x) == 0 and np.asarray(x).dtype.kind in "iu") for x in leaves]
    if structure != member.structure or not all(is_integer) or any(int(leaf) < smallest for leaf in leaves):
        raise mismatch(
            f"{name} needs integers of at least {smallest} as `{argument}`",
            expected=f"one integer, or one for each array of {member}",
            got=repr(bound),
            argument=argument,
            fix="Pass a Python integer, or a pytree of them with the structure of the value.",
        )
    bounds = tuple(map(int, leaves))
    for atom, limit in zip(member.tensors, bounds, strict=True):
        if argument == "modulus" and limit - 1 > np.iinfo(atom.dtype).max:
            raise misuse(
                f"{name} returns values below the modulus {limit}, which {atom.dtype} cannot hold",
                "Use a smaller modulus, or cast the value to a wider or unsigned dtype.",
            )
    return _builtin(name, operand, data=bounds)


def _zero_leaf(leaf: Any) -> jax.Array:
    if is_sequence(leaf):
        raise misuse("federated_aggregate cannot accumulate into a sequence", "Use arrays of fixed shape as `zero`.")
    entered = enter_atom(leaf, "`zero` of federated_aggregate")
    return as_jax(leaf if type(leaf) in (int, float, complex) else entered)


def _require_neutral(merge: TracedFunction, zero: tuple[jax.Array, ...]) -> None:
    with collecting_failures(), jax.disable_jit():
        merged = jax.core.eval_jaxpr(merge.jaxpr, merge.constants, *zero, *zero)
    for before, after in zip(zero, merged, strict=True):
        a, b = Stacked.of(before).data, Stacked.of(after).data
        if not np.all((a == b) | ((a != a) & (b != b))):
            raise mismatch(
                "federated_aggregate needs a neutral `zero`, since each group of clients starts from it",
                expected=f"merge(zero, zero) == zero, which holds {np.array2string(a, threshold=6)}",
                got=np.array2string(b, threshold=6),
                argument="zero",
                fix="Start from merge's neutral element, and add any offset in `report`.",
            )
