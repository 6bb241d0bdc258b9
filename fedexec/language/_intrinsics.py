"""The intrinsics that place, move and map values. Each checks its operands' types and records one node."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fedexec.language._arrays import Tree, is_key
from fedexec.language._errors import mismatch, misuse
from fedexec.language._local import TracedFunction
from fedexec.language._sequence import is_sequence
from fedexec.language._types import CLIENTS, SERVER, MemberType, Placement, SequenceType, TensorType
from fedexec.language._value import Value, current_trace, enter_atom, has_traced

_LEAF = jax.tree.structure(0)


def federated_broadcast(value: Tree) -> Value:
    """Gives every client the server's `value`: `T@SERVER -> {T}@CLIENTS`."""
    trace = current_trace("federated_broadcast")
    operand = trace.operand("federated_broadcast", "value", value, SERVER)
    return trace.emit("federated_broadcast", (operand,), operand.type.member, CLIENTS)


def federated_zip(tree: Tree) -> Value:
    """Makes one placed value of a pytree of values that share a placement."""
    return current_trace("federated_zip").operand("federated_zip", "tree", tree)


def federated_value(constant: Tree, placement: Placement) -> Value:
    """Places a constant at `fx.SERVER` or `fx.CLIENTS`."""
    value = current_trace("federated_value").constant("federated_value", "constant", constant)
    return value if _placement("federated_value", placement) is SERVER else federated_broadcast(value)


def federated_eval(fn: Callable[[], Tree], placement: Placement) -> Value:
    """Calls `fn()` at `fx.SERVER` or `fx.CLIENTS`."""
    trace = current_trace("federated_eval")
    function = TracedFunction.trace("federated_eval", "fn", fn)
    return trace.emit("federated_eval", (), function.result, _placement("federated_eval", placement), (function,))


def federated_map(fn: Callable[..., Tree], *values: Tree) -> Value:
    """Applies `fn` wherever `values` live, with one argument for each. They must share a placement."""
    return apply_local("federated_map", "fn", fn, values)


def apply_local(intrinsic: str, argument: str, function: Callable[..., Tree], values: tuple[Tree, ...]) -> Value:
    trace = current_trace(intrinsic)
    if not jax.tree.leaves(values):
        raise misuse(f"{intrinsic} got no placed value", "Pass one, or use fx.federated_eval(fn, placement).")
    if not callable(function) and has_traced(function):
        TracedFunction.trace(intrinsic, argument, function)
    placement = trace.operand(intrinsic, "values", values if len(values) > 1 else values[0]).type.placement
    operands = tuple(trace.operand(intrinsic, "values", value, placement) for value in values)
    traced = TracedFunction.trace(intrinsic, argument, function, *[operand.type.member for operand in operands])
    return trace.emit(intrinsic, operands, traced.result, placement, (traced,))


def federated_collect(value: Tree) -> Value:
    """All clients' values at the server, stacked on a new first axis. Each cohort size is traced anew."""
    trace = current_trace("federated_collect")
    operand = trace.operand("federated_collect", "value", value, CLIENTS)
    member = operand.type.member
    if len(member.tensors) < len(member.atoms):
        raise mismatch(
            "federated_collect cannot stack sequences, which differ in length",
            expected="{arrays}@CLIENTS",
            got=operand.type,
            argument="value",
            fix="Reduce or pad each sequence first, inside fx.federated_map.",
        )
    if trace.client_count is None:
        raise misuse("federated_collect needs clients, but the call has no client argument", NEEDS_CLIENTS)
    trace.depends_on_client_count = True
    stacked = MemberType(member.structure, tuple(atom.stacked(trace.client_count) for atom in member.tensors))
    return trace.emit("federated_collect", (operand,), stacked, SERVER)


NEEDS_CLIENTS = "Pass fx.at_clients(...) as an argument. It says who the clients are, even if it is never read."


def federated_keys(key: Tree) -> Value:
    """One random key for each client, from the server's `key` and the client's id, or its position if it has none."""
    trace = current_trace("federated_keys")
    operand = trace.operand("federated_keys", "key", key, SERVER)
    atom = _only_tensor(operand)
    if atom is None or not (atom.shape == () if is_key(atom) else (atom.shape, atom.dtype) == ((2,), np.uint32)):
        raise mismatch(
            "federated_keys needs one random key",
            expected="key<fry>@SERVER",
            got=operand.type,
            argument="key",
            fix="Pass jax.random.key(seed) as an argument of the computation.",
        )
    return trace.emit("federated_keys", (operand,), operand.type.member, CLIENTS)


def federated_select(keys: Tree, max_key: Tree, server_value: Tree, select_fn: Callable[[Tree, Tree], Tree]) -> Value:
    """Gives each client a sequence with the row `select_fn(server_value, key)` for each of its `keys`, in order.

    `max_key` is an integer, constant or at the server. A key outside `[0, max_key]` fails the call.
    """
    name = "federated_select"
    trace = current_trace(name)
    client_keys = trace.operand(name, "keys", keys, CLIENTS)
    limit = trace.operand(name, "max_key", max_key if has_traced(max_key) else federated_value(max_key, SERVER), SERVER)
    table = trace.operand(name, "server_value", server_value, SERVER)
    vector = _integers(client_keys, 1, "keys", "{int32[k]}@CLIENTS", "Give each client a vector of integer keys.")
    _integers(limit, 0, "max_key", "int32@SERVER", "Pass the largest valid key, as one integer.")
    one_key = MemberType(_LEAF, (TensorType((), vector.dtype),))
    function = TracedFunction.trace(name, "select_fn", select_fn, table.type.member, one_key)
    row, (count,) = function.result, vector.shape
    if not row.atoms or len(row.tensors) < len(row.atoms):
        raise mismatch(
            f"{name} needs `select_fn` to return arrays",
            expected="a pytree of arrays",
            got=row,
            argument="select_fn",
            fix="Return the one row that belongs to the key.",
        )
    selected = MemberType(_LEAF, (SequenceType(row, count, max(count, 1)),))
    return trace.emit(name, (client_keys, limit, table), selected, CLIENTS, (function,))


def zeros_like(value: Tree) -> Tree:
    """A constant zero with the type of one member of `value`, as `federated_aggregate` takes for `zero`."""

    def zero(atom: Tree) -> Tree:
        if isinstance(atom, Value):
            return jax.tree.map(zero, atom.type.member.abstract(), is_leaf=is_sequence)
        if is_sequence(atom):
            raise misuse("fx.zeros_like cannot make a zero sequence", "Reduce the sequence to arrays first.")
        example = atom if isinstance(atom, jax.ShapeDtypeStruct | jax.Array) else enter_atom(atom, "fx.zeros_like")
        return (jnp if is_key(example) else np).zeros(example.shape, example.dtype)

    return jax.tree.map(zero, value, is_leaf=is_sequence)


def _placement(intrinsic: str, placement: object) -> Placement:
    if not isinstance(placement, Placement):
        raise misuse(f"{intrinsic} needs a placement, but got {placement!r}", "Pass fx.SERVER or fx.CLIENTS.")
    return placement


def _only_tensor(value: Value) -> TensorType | None:
    member = value.type.member
    return member.tensors[0] if member.structure == _LEAF and member.tensors else None


def _integers(value: Value, rank: int, argument: str, expected: str, fix: str) -> TensorType:
    atom = _only_tensor(value)
    if atom is None or len(atom.shape) != rank or not jnp.issubdtype(atom.dtype, jnp.integer):
        problem = f"federated_select needs integers as `{argument}`"
        raise mismatch(problem, expected=expected, got=value.type, argument=argument, fix=fix)
    return atom
