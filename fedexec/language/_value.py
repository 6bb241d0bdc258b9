"""Traced values, and the trace that records what is done with them."""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NoReturn

import jax

from fedexec.language._arrays import Tree, as_array, enter, narrow
from fedexec.language._clients import ClientValues, enter_sequence
from fedexec.language._errors import FederatedTypeError, mismatch, misuse, user_source
from fedexec.language._graph import Node, Ref
from fedexec.language._local import TracedFunction, inside_local_function
from fedexec.language._sequence import is_sequence
from fedexec.language._types import CLIENTS, SERVER, FederatedType, MemberType, Placement, atom_type, flatten

_LEAF = jax.tree.structure(0)
_MUTATORS = {*dir(dict), *dir(list)} - {"copy", "count", "get", "index", "items", "keys", "values"}
USE_MAP = "Do it in a plain JAX function, and apply that with fx.federated_map(function, value)."

active_trace: ContextVar["Trace | None"] = ContextVar("active trace", default=None)


class _NoSuchAttribute(FederatedTypeError, AttributeError):
    pass


class Value:
    """A placed value inside a computation. It has a `.type`, and is indexed and unpacked like its pytree."""

    _trace: "Trace"
    type: FederatedType
    _refs: tuple[Ref, ...]

    def __init__(self, trace: "Trace", type: FederatedType, refs: tuple[Ref, ...]) -> None:
        vars(self).update(_trace=trace, type=type, _refs=refs)

    @cached_property
    def _tree(self) -> Tree:
        member, placement = self.type.member, self.type.placement
        if member.structure == _LEAF:
            self._refuse("Indexing or unpacking")
        return member.structure.unflatten(
            Value(self._trace, FederatedType(MemberType(_LEAF, (atom,)), placement), (ref,))
            for atom, ref in zip(member.atoms, self._refs, strict=True)
        )

    def _part(self, tree: Tree) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        if tree is None or not all(isinstance(leaf, Value) for leaf in leaves):
            return tree  # a static field or a method
        return _zipped(self._trace, structure, leaves, self.type.placement)

    def __getitem__(self, key: Any) -> Any:
        tree = self._tree
        try:
            return self._part(tree[key])
        except (LookupError, TypeError) as error:
            raise misuse(f"{self.type} has no element {key!r}", "Use one of the keys or positions shown.") from error

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("type", "_tree"):
            raise AttributeError(name)
        if self.type.member.structure == _LEAF or not hasattr(self._tree, name):
            raise _NoSuchAttribute(f"The traced value {self.type} has no `.{name}` ({user_source()}).\n{USE_MAP}")
        if isinstance(self._tree, dict | list) and name in _MUTATORS:
            self._refuse_change()
        return self._part(getattr(self._tree, name))

    def _refuse_change(self, *arguments: Any) -> NoReturn:
        raise misuse(
            f"The traced value {self.type} cannot be changed in place",
            'Build a new pytree from its parts, as in {**value, "name": new} or State(new, value.other).',
        )

    __setattr__ = __delattr__ = __setitem__ = __delitem__ = _refuse_change

    def __or__(self, other: Any) -> Any:
        is_dict = self.type.member.structure != _LEAF and isinstance(self._tree, dict)
        return {**self, **other} if is_dict else self._refuse("Arithmetic")

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tree) if isinstance(self._tree, Mapping) else map(self._part, self._tree)

    def __len__(self) -> int:
        return len(self._tree)

    def __bool__(self) -> NoReturn:
        self._require_live()
        raise misuse(
            f"The traced value {self.type} has no truth value, so it cannot steer an `if` or a `while`",
            "Branch inside fx.federated_map, with jnp.where or lax.cond, or name the argument in static_argnames.",
        )

    def __repr__(self) -> str:
        return f"<fedexec traced value {self.type}>"

    def _require_live(self) -> None:
        if inside_local_function.get():
            raise misuse(
                f"A local function uses the traced value {self.type} from the computation around it",
                "Pass it as one more argument of fx.federated_map, after fx.federated_broadcast if need be.",
            )
        if self._trace is not active_trace.get():
            raise misuse(
                f"The traced value {self.type} is used outside the trace of `{self._trace.name}`, which made it",
                "Return it from that computation, and use the result of the call.",
            )

    def _refuse(self, action: str) -> NoReturn:
        self._require_live()
        raise misuse(f"{action} is not defined on the traced value {self.type}", USE_MAP)


def _refusal(action: str) -> Any:
    return lambda self, *args, **kwargs: self._refuse(action)


for _name in "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Value, f"__{_name}__", vars(Value).get(f"__{_name}__", _refusal("Arithmetic")))
    setattr(Value, f"__r{_name}__", _refusal("Arithmetic"))
for _name in "neg pos abs invert round lt le gt ge eq ne".split():  # noqa: SIM905
    setattr(Value, f"__{_name}__", _refusal("Arithmetic"))
for _name in "array jax_array int float complex index".split():  # noqa: SIM905
    setattr(Value, f"__{_name}__", _refusal("Conversion to an array or a number"))


class Trace:
    """The nodes of one computation, as they are made."""

    def __init__(self, name: str, client_count: int | None) -> None:
        self.name = name
        self.nodes: list[Node] = []
        self.client_count = client_count
        self.depends_on_client_count = False

    def emit(
        self,
        op: str,
        operands: tuple[Value, ...],
        member: MemberType,
        placement: Placement,
        functions: tuple[TracedFunction, ...] = (),
        data: Any = None,
    ) -> Value:
        inputs = tuple(ref for operand in operands for ref in operand._refs)
        node = Node(len(self.nodes), op, inputs, FederatedType(member, placement), user_source(), functions, data)
        self.nodes.append(node)
        return Value(self, node.type, node.outputs)

    def constant(self, subject: str, argument: str, value: Tree) -> Value:
        """`value`, copied, at the server."""
        atoms, structure = flatten(require_constant(subject, argument, value))
        entered = tuple(enter_atom(atom, subject) for atom in atoms)
        return self.emit("constant", (), MemberType(structure, tuple(map(atom_type, entered))), SERVER, data=entered)

    def operand(self, intrinsic: str, argument: str, value: Tree, placement: Placement | None = None) -> Value:
        """`value`, zipped if it is a pytree. It must be at `placement`, or at any one placement if that is None."""
        leaves, structure = flatten(value)
        placements = {leaf.type.placement if isinstance(leaf, Value) else None for leaf in leaves}
        for leaf in leaves:
            if isinstance(leaf, Value):
                leaf._require_live()
        if len(placements) > 1 or None in placements or (placement and placements - {placement}):
            raise _misplaced(intrinsic, argument, value, placement, placements)
        return _zipped(self, structure, leaves, placement or next(iter(placements), None) or SERVER)


def current_trace(intrinsic: str) -> Trace:
    trace = active_trace.get()
    if inside_local_function.get():
        raise misuse(
            f"{intrinsic} is federated, so it cannot be called inside a local function",
            "A local function sees one member's value. Call it in the body of the computation instead.",
        )
    if trace is None:
        raise misuse(
            f"{intrinsic} was called outside any trace",
            "Call it, on traced values, inside a function that is decorated with @fx.federated_computation.",
        )
    return trace


def enter_atom(atom: Any, subject: str) -> Any:
    if isinstance(atom, Value):
        atom._require_live()
    return enter_sequence(atom) if is_sequence(atom) else enter(atom, subject)


def has_traced(value: Tree) -> bool:
    return any(isinstance(leaf, Value) for leaf in flatten(value)[0])


def require_constant(intrinsic: str, argument: str, value: Tree) -> Tree:
    if any(isinstance(leaf, Value | ClientValues) for leaf in flatten(value)[0]):
        raise mismatch(
            f"{intrinsic} needs a constant, with no placement",
            expected=describe(value, None),
            got=describe(value),
            argument=argument,
            fix="Pass plain arrays; fx.zeros_like(value) makes zeros. Client values enter as arguments of the "
            "computation, and fx.federated_broadcast moves a server value.",
        )
    return value


def describe(value: Tree, placement: Placement | str | None = "as it is") -> str:
    """The type of any pytree of traced values and constants, or the type it would have at `placement`."""

    def leaf_type(leaf: Any) -> object:
        if isinstance(leaf, Value | ClientValues):
            return leaf.type if isinstance(placement, str) else leaf.type.member
        try:
            return atom_type(leaf.stored() if is_sequence(leaf) else narrow(as_array(leaf, "")))
        except (FederatedTypeError, ValueError):
            return type(leaf)

    text = repr(jax.tree.map(leaf_type, value, is_leaf=is_sequence))
    return f"{{{text}}}@CLIENTS" if placement is CLIENTS else f"{text}@SERVER" if placement is SERVER else text


def _zipped(trace: Trace, structure: Any, values: list[Value], placement: Placement) -> Value:
    members = [value.type.member for value in values]
    combined = jax.tree.structure(structure.unflatten([m.structure.unflatten([0] * len(m.atoms)) for m in members]))
    member = MemberType(combined, tuple(atom for m in members for atom in m.atoms))
    return Value(trace, FederatedType(member, placement), tuple(ref for value in values for ref in value._refs))


def _misplaced(
    intrinsic: str, argument: str, value: Tree, wanted: Placement | None, found: set[Placement | None]
) -> FederatedTypeError:
    if any(isinstance(leaf, ClientValues) for leaf in flatten(value)[0]):
        fix = "Pass client values to the computation as an argument, instead of closing over them."
    elif None in found:
        fix = "Place a constant with fx.federated_value(constant, placement), or close over it in the local function."
    elif wanted is SERVER:
        fix = "Aggregate the clients' values first, with fx.federated_sum or fx.federated_mean, say."
    elif found == {SERVER}:
        fix = (
            "Pass the per-client result of federated_map. A server value is already a single value: use it as it is, "
            "or give each client a copy with fx.federated_broadcast."
        )
    else:
        fix = "Send the server's part to the clients with fx.federated_broadcast."
    where = f"a value placed at the {wanted.name.lower()}" if wanted else "values that share one placement"
    return mismatch(
        f"{intrinsic} needs {where}",
        expected=describe(value, wanted or (SERVER if SERVER in found and CLIENTS not in found else CLIENTS)),
        got=describe(value),
        argument=argument,
        fix=fix,
    )
