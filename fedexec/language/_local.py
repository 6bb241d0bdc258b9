"""Local functions: plain JAX functions, traced once on the types of one member."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedexec.language._arrays import Tree, as_array, is_key, narrow
from fedexec.language._check import Check, checks_in
from fedexec.language._closures import snapshot
from fedexec.language._errors import Error, FederatedTypeError, mismatch, user_source
from fedexec.language._sequence import USE_ROWS, is_sequence
from fedexec.language._types import AtomType, MemberType, SequenceType, flatten

inside_local_function: ContextVar[bool] = ContextVar("inside a local function", default=False)


@dataclass(frozen=True, eq=False)
class TracedFunction:
    """A local function, as its Python callable and as a jaxpr."""

    name: str
    python: Callable[..., Tree]
    parameters: tuple[MemberType, ...]
    result: MemberType
    jaxpr: Any
    constants: list[Any]
    checks: tuple[Check, ...]

    @classmethod
    def trace(
        cls, intrinsic: str, argument: str, function: Callable[..., Tree], *parameters: MemberType
    ) -> "TracedFunction":
        """Traces `function`, which `intrinsic` got as `argument`."""
        return cls.trace_on(intrinsic, argument, function, *[parameter.abstract() for parameter in parameters])

    @classmethod
    def trace_on(
        cls, intrinsic: str, argument: str, function: Callable[..., Tree], *examples: Tree
    ) -> "TracedFunction":
        parameters = tuple(map(MemberType.of, examples))
        with tracing_local(intrinsic, argument, function, parameters):
            closed, result = jax.make_jaxpr(lambda *xs: as_result(function(*xs)), return_shape=True)(*examples)
        constants = [as_array(constant, f"`{argument}` of {intrinsic}") for constant in closed.consts]
        constants = [constant if isinstance(constant, jax.Array) else np.array(constant) for constant in constants]
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        result_type = MemberType.of(result)
        return cls(name, snapshot(function), parameters, result_type, closed.jaxpr, constants, checks_in(closed.jaxpr))

    def call_python(self, atoms: tuple[Any, ...]) -> list[Any]:
        """Runs the Python callable on real values, from atoms to atoms."""
        arguments = jax.tree.unflatten(jax.tree_util.treedef_tuple([p.structure for p in self.parameters]), atoms)
        results, _ = flatten(as_result(self.python(*jax.tree.map(_strong, arguments))))
        return list(map(_conform, results, self.result.atoms))


@contextmanager
def tracing_local(intrinsic: str, argument: str, function: Any, parameters: tuple[object, ...]) -> Iterator[None]:
    """Marks that `function` is being traced, and chains any failure to a `FederatedTypeError`."""
    types = f"({', '.join(map(str, parameters))})"
    if not callable(function):
        raise mismatch(
            f"{intrinsic} needs a plain JAX function",
            expected=f"a function of {types}",
            got=getattr(function, "type", type(function).__name__),
            argument=argument,
            fix="Check the order of the arguments.",
        )
    token = inside_local_function.set(True)
    try:
        with jax.disable_jit(False):
            yield
    except Error:
        raise
    except Exception as error:
        if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerArrayConversionError):
            fix = "Its arguments are traced, as under jax.jit: use jax.numpy, and jnp.where or lax.cond for `if`."
        elif "Stored" in str(error):
            fix = f"A sequence is not an array. {USE_ROWS}"
        else:
            fix = f"Make `{argument}` a JAX function that takes {len(parameters)} argument(s), of these types."
        reason = str(error).strip().partition("\n")[0].replace("fedexec.language._sequence.Stored", "fx.Sequence")
        raise FederatedTypeError(
            f"{intrinsic} could not trace `{argument}` on {types} ({user_source()}).\n"
            f"  {type(error).__name__}: {reason}\n{fix}"
        ) from error
    finally:
        inside_local_function.reset(token)


def as_result(value: Tree) -> Tree:
    """What a local function returned, with each atom in the one form that its type describes."""
    return jax.tree.map(lambda atom: atom.stored() if is_sequence(atom) else _strong(atom), value, is_leaf=is_sequence)


def as_jax(leaf: Any) -> jax.Array:
    return jnp.asarray(narrow(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf)


def _conform(atom: Any, expected: AtomType) -> Any:
    # Real values may differ from traced ones in a sequence's bound, and where a loop never ran to fix a dtype.
    if isinstance(expected, SequenceType):
        return dataclasses.replace(atom, bound=expected.bound).stored()
    return atom if atom.dtype == expected.dtype else atom.astype(expected.dtype)


def _strong(leaf: Any) -> jax.Array:
    array = as_jax(leaf)
    return array if is_key(array) or not array.weak_type else lax.convert_element_type(array, array.dtype)


def adopt_dtypes(start: Tree, result: Tree) -> Tree:
    """`start`, with each Python number in the dtype that a fold makes of it, as `lax.scan` has it."""
    if flatten(start)[1] != flatten(result)[1]:
        return jax.tree.map(_strong, start)

    def adopt(leaf: Any, target: Any) -> jax.Array:
        array = as_jax(leaf)
        if is_key(array) or is_key(target) or not array.weak_type or jnp.result_type(array, target) != target.dtype:
            return _strong(array)
        return lax.convert_element_type(array, target.dtype)

    return jax.tree.map(adopt, start, result)


def require_same_type(intrinsic: str, argument: str, start: str, expected: MemberType, got: MemberType) -> None:
    if got != expected:
        raise mismatch(
            f"{intrinsic} needs `{argument}` to return the type of `{start}`",
            expected=expected,
            got=got,
            argument=argument,
            fix=f"Give `{start}` the structure, shapes and dtypes of the result, or cast the result to match.",
        )
