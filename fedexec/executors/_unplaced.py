"""What every executor does with values that it holds in this process."""

from typing import Any

import jax
import numpy as np

from fedexec.compiler import ClientLoop, LocalFunction
from fedexec.executors._protocol import Index
from fedexec.language._arrays import own
from fedexec.language._clients import ClientValues
from fedexec.language._computation import Computation
from fedexec.language._errors import ExecutionError


def embed(value: Any) -> Any:
    """`value`, as a function that can be compiled or as data that its giver cannot change."""
    if isinstance(value, LocalFunction | ClientLoop):
        return value
    if isinstance(value, Computation):
        raise ExecutionError(f"{value!r} is not a local function. Run it on fx.Runtime(executor).")
    if callable(value):
        return LocalFunction(value, f"`{getattr(value, '__name__', value)}`")
    leaves, structure = jax.tree.flatten(value)
    # Nothing is narrowed here: this thread may not have the settings of the function that will read it.
    return jax.tree.unflatten(structure, [leaf if _is_fixed(leaf) else own(leaf, "create_value") for leaf in leaves])


def pick(source: Any, index: Index) -> Any:
    if isinstance(source, ClientValues):
        columns, structure = jax.tree.flatten(pick(source.structure.unflatten(source.columns), index))
        return ClientValues(structure, columns, source.cohort)
    if not isinstance(source, tuple | list | dict):
        raise ExecutionError(f"Only a struct has elements to select, but this is a {type(source).__name__}.")
    struct: Any = source
    try:
        return tuple([struct[position] for position in index]) if isinstance(index, tuple) else struct[index]
    except (LookupError, TypeError):
        known = list(source) if isinstance(source, dict) else f"{len(source)} elements"
        raise ExecutionError(f"There is no element {index!r} to select: the struct has {known}.") from None


def _is_fixed(leaf: Any) -> bool:
    return not leaf.flags.writeable if type(leaf) is np.ndarray else isinstance(leaf, ClientValues | jax.Array)
