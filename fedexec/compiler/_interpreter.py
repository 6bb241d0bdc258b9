"""Re-traces a jaxpr, replacing some primitives and turning checks into flags, at any depth of calls and loops.

It runs after all differentiation, so a call with a custom derivative is only a call.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, Primitive, jaxprs_in_params

from fedexec.language._check import Check, check_p, checks_in
from fedexec.language._errors import misuse

Rule = Callable[..., Any]
"""Takes a primitive's operands and parameters, and returns what the primitive would."""

Flags = list[Any]

_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "remat2": "jaxpr",
}


class Interpreter:
    def __init__(self, rules: Mapping[Primitive, Rule], checks: Iterable[Check] = ()) -> None:
        self._rules = rules
        self._slots = {check: slot for slot, check in enumerate(checks)}
        self._worth_entering: dict[Any, bool] = {}

    def run(self, jaxpr: Any, constants: Iterable[Any], arguments: Iterable[Any]) -> tuple[list[Any], Flags]:
        """The results, and for each check whether it failed."""
        return self._evaluate(jaxpr, constants, arguments, [jnp.asarray(False)] * len(self._slots))

    def _evaluate(
        self, jaxpr: Any, constants: Iterable[Any], arguments: Iterable[Any], flags: Flags
    ) -> tuple[list[Any], Flags]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atoms: Iterable[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            with equation.ctx.manager:
                results, flags = self._apply(equation, read(equation.invars), flags)
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars), flags

    def _call(self, callee: Any, arguments: Iterable[Any], flags: Flags) -> tuple[list[Any], Flags]:
        # Some primitives hold a closed jaxpr, and some a bare one.
        return self._evaluate(getattr(callee, "jaxpr", callee), getattr(callee, "consts", ()), arguments, flags)

    def _apply(self, equation: Any, operands: list[Any], flags: Flags) -> tuple[list[Any], Flags]:
        primitive, params = equation.primitive, equation.params
        if primitive is check_p and self._slots:
            slot = self._slots[params["check"]]
            return [], [*flags[:slot], flags[slot] | jnp.logical_not(operands[0]), *flags[slot + 1 :]]
        if any(map(self._has_work, jaxprs_in_params(params))):
            if primitive.name in _CALLS:
                if params.get("differentiated") and params.get("prevent_cse"):  # keep a recomputation one
                    operands = lax.optimization_barrier(operands)
                return self._call(params[_CALLS[primitive.name]], operands, flags)
            loops = {"scan": self._scan, "while": self._while, "cond": self._cond}
            if primitive.name in loops:
                return loops[primitive.name](equation, operands, flags)
            if self._slots and any(map(checks_in, jaxprs_in_params(params))):
                raise misuse(f"fx.check cannot be used inside {primitive.name}", "Check its inputs or its results.")
        if primitive in self._rules:
            results = self._rules[primitive](*operands, **params)
        else:
            results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return (results if primitive.multiple_results else [results]), flags

    def _has_work(self, jaxpr: Any) -> bool:
        # Inlining a call that holds constants lifts them to the top, where large ones become arguments.
        if jaxpr not in self._worth_entering:
            self._worth_entering[jaxpr] = bool(jaxpr.constvars) or any(
                equation.primitive in self._rules
                or (equation.primitive is check_p and bool(self._slots))
                or any(map(self._has_work, jaxprs_in_params(equation.params)))
                for equation in jaxpr.eqns
            )
        return self._worth_entering[jaxpr]

    def _scan(self, equation: Any, operands: list[Any], flags: Flags) -> tuple[list[Any], Flags]:
        # JAX versions describe the groups of operands differently, but only scanned ones have an extra axis.
        params, body = equation.params, equation.params["jaxpr"]
        carried = sum(a.aval.ndim == b.ndim for a, b in zip(equation.outvars, body.out_avals, strict=True))
        whole = sum(a.aval.ndim == b.ndim for a, b in zip(equation.invars, body.in_avals, strict=True))
        constants, start, scanned = operands[: whole - carried], operands[whole - carried : whole], operands[whole:]

        def step(state: tuple[list[Any], Flags], row: list[Any]) -> tuple[tuple[list[Any], Flags], list[Any]]:
            results, flags = self._call(body, [*constants, *state[0], *row], state[1])
            return (results[:carried], flags), results[carried:]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        (final, flags), stacked = lax.scan(step, (start, flags), scanned, **options)
        return [*final, *stacked], flags

    def _while(self, equation: Any, operands: list[Any], flags: Flags) -> tuple[list[Any], Flags]:
        params = equation.params
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def tested(carry: list[Any], flags: Flags) -> tuple[Any, list[Any], Flags]:
            (goes_on,), flags = self._call(params["cond_jaxpr"], [*operands[:split], *carry], flags)
            return goes_on, carry, flags

        def step(state: tuple[Any, list[Any], Flags]) -> tuple[Any, list[Any], Flags]:
            goes_on, old, flags = state
            new, flags = self._call(params["body_jaxpr"], [*operands[split:end], *old], flags)
            if goes_on.ndim:  # under vmap, the lanes that have ended keep their values
                lanes = tuple(range(goes_on.ndim))
                new = [
                    lax.select(lax.broadcast_in_dim(goes_on, b.shape, lanes), a, b)
                    for a, b in zip(new, old, strict=True)
                ]
            return tested(new, flags)

        _, final, flags = lax.while_loop(lambda state: jnp.any(state[0]), step, tested(operands[end:], flags))
        return final, flags

    def _cond(self, equation: Any, operands: list[Any], flags: Flags) -> tuple[list[Any], Flags]:
        branches = [partial(self._call, branch) for branch in equation.params["branches"]]
        if equation.params.get("branches_platforms"):  # the index is a placeholder that only lowering can resolve
            platforms = zip(equation.params["branches_platforms"], branches, strict=True)
            choices = {name: branch for names, branch in platforms for name in names or ["default"]}
            results, flags = lax.platform_dependent(operands[1:], flags, **choices)
        else:
            results, flags = lax.switch(operands[0], branches, operands[1:], flags)
        return results, flags
