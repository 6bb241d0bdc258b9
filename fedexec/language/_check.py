"""`fx.check`: an assertion that stays in a local function's jaxpr until the compiler turns it into a flag."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import batching, mlir

from fedexec.language import _errors
from fedexec.language._errors import ExecutionError, Source


@dataclass(frozen=True)
class Check:
    message: str
    warn: bool
    site: Source

    def report(self, circumstances: str = "") -> None:
        """Raises or warns, on the calling thread."""
        site = f"fx.check at {self.site}" if self.site.is_users else ""
        details = ", ".join(filter(None, [circumstances, site])) or _errors.user_source()
        if not self.warn:
            raise ExecutionError(f"{self.message} ({details})")
        _errors.warn(f"{self.message} ({details})")


def check(condition: Any, message: str, warn: bool = False) -> None:
    """Fails the call, or warns, unless every element of `condition` is true.

    For use inside a local function, at any depth. The failure is raised on the host with the client's id, before
    any result is returned. On concrete values it is raised at once.
    """
    condition = jnp.asarray(condition)
    if condition.dtype != bool or not isinstance(message, str):
        raise _errors.mismatch(
            "fx.check needs a boolean condition and a fixed message",
            expected="bool, str",
            got=f"{condition.dtype}, {type(message).__name__}",
            argument="condition",
            fix='Write a comparison, as in fx.check(x >= 0, "x is negative").',
        )
    check_p.bind(jnp.all(condition), check=Check(message, bool(warn), Source.of(sys._getframe(1))))


def checks_in(jaxpr: Any) -> tuple[Check, ...]:
    """The distinct checks of `jaxpr` and of all that it calls, in program order."""
    found: list[Check] = []
    for equation in jaxpr.eqns if jaxpr.effects else ():
        if equation.primitive is check_p:
            found.append(equation.params["check"])
        for inner in jaxprs_in_params(equation.params):
            found += checks_in(inner)
    return tuple(dict.fromkeys(found))


_failures: ContextVar[list[Check] | None] = ContextVar("failed checks", default=None)


@contextmanager
def collecting_failures() -> Iterator[list[Check]]:
    """Lists the checks that fail on concrete values, instead of raising them."""
    failures: list[Check] = []
    token = _failures.set(failures)
    try:
        yield failures
    finally:
        _failures.reset(token)


def _on_concrete(holds: Any, *, check: Check) -> list[Any]:
    if not holds:
        failures = _failures.get()
        if failures is None:
            check.report()
        else:
            failures.append(check)
    return []


def _under_plain_jit(holds: Any, *, check: Check) -> list[Any]:
    jax.debug.callback(lambda concrete: None if concrete else check.report(), holds)
    return []


def _under_vmap(arguments: Any, axes: Any, *, check: Check) -> tuple[list[Any], list[Any]]:
    return check_p.bind(jnp.all(arguments[0]), check=check), []


@cache
def _effects() -> Any:
    # A debug callback's effect survives dead-code elimination, and JAX allows it inside every kind of call.
    return jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


check_p = Primitive("fedexec_check")
check_p.multiple_results = True
check_p.def_impl(_on_concrete)
check_p.def_effectful_abstract_eval(lambda holds, *, check: ([], _effects()))
batching.primitive_batchers[check_p] = _under_vmap
mlir.register_lowering(check_p, mlir.lower_fun(_under_plain_jit, multiple_results=True), cacheable=False)
