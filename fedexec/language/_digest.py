"""A digest of what a graph computes. Names, source lines and memory addresses play no part in it."""

import enum
import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from fedexec.language._columns import Stacked


def digest_of(nodes: Iterable[Any]) -> str:
    known: dict[Any, str] = {}

    def of_jaxpr(jaxpr: Any) -> str:
        numbers = {variable: index for index, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def operands(atoms: Iterable[Any]) -> list[Any]:
            return [plain(np.asarray(atom.val)) if isinstance(atom, Literal) else numbers[atom] for atom in atoms]

        lines = []
        for equation in jaxpr.eqns:
            params = [(name, plain(value)) for name, value in sorted(equation.params.items()) if name != "name"]
            lines.append((equation.primitive.name, params, operands(equation.invars)))
            for variable in equation.outvars:
                numbers[variable] = len(numbers)
        return _hashed((lines, operands(jaxpr.outvars)))

    def plain(value: Any) -> Any:
        if hasattr(value, "eqns"):
            if value not in known:
                known[value] = of_jaxpr(getattr(value, "jaxpr", value))
            return known[value], plain(getattr(value, "consts", ()))
        if isinstance(value, tuple | list):
            return list(map(plain, value))
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            data = Stacked.of(value).data
            return data.dtype.name, data.shape, hashlib.sha256(data.tobytes()).hexdigest()
        return repr(value) if isinstance(value, str | int | float | enum.Enum | np.dtype) else None

    return _hashed(
        [
            (node.op, plain(node.inputs), plain(node.data), [plain((f.jaxpr, f.constants)) for f in node.functions])
            for node in nodes
        ]
    )


def _hashed(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()
