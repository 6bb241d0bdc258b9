"""Keeps what a function's variables held when it was traced, for the eager stack, which calls it later.

Without this, every `lambda x: x + step` made in a loop would see the last `step`.
"""

import contextlib
import dis
import functools
from types import CellType, CodeType, FunctionType
from typing import Any

import jax
import numpy as np


def snapshot(function: Any, seen: dict[int, Any] | None = None) -> Any:
    """A copy of `function` that no later assignment affects, nor any in the functions that it closes over."""
    seen = {} if seen is None else seen
    if isinstance(function, functools.partial):
        keywords = {name: snapshot(value, seen) for name, value in function.keywords.items()}
        arguments = [snapshot(argument, seen) for argument in function.args]
        return functools.partial(snapshot(function.func, seen), *arguments, **keywords)
    if isinstance(function, np.ndarray) and function.flags.writeable:
        return function.copy()
    if isinstance(function, _JITTED):  # the eager stack ignores jit
        return snapshot(function.__wrapped__, seen)
    if not isinstance(function, FunctionType) or not function.__closure__:
        return function
    if id(function) not in seen:
        code, cells = function.__code__, function.__closure__
        # A variable that the function assigns itself, with `nonlocal`, stays shared.
        copies = [c if name in _assigned(code) else CellType() for name, c in zip(code.co_freevars, cells, strict=True)]
        copy = seen[id(function)] = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(copies))
        copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        for new, old in zip(copies, cells, strict=True):
            if new is not old:
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    new.cell_contents = snapshot(old.cell_contents, seen)
    return seen[id(function)]


_JITTED: Any = type(jax.jit(abs))


@functools.lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> frozenset[str]:
    return frozenset(op.argval for op in dis.get_instructions(code) if op.opname == "STORE_DEREF")
