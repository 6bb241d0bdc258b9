"""Checks as data: flags that local functions return, tallies that travel with the partials, and their verdict.

A tally is an int32 array with a column for each check: the first failing client's position, and the failures' count.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedexec.compiler._interpreter import Interpreter
from fedexec.compiler._program import Atoms, Fold, Watch
from fedexec.language._check import Check, collecting_failures
from fedexec.language._cohort import Cohort
from fedexec.language._local import TracedFunction
from fedexec.language._settings import interpreting
from fedexec.language._types import SequenceType, atom_type, flatten

NOBODY = np.int32(np.iinfo(np.int32).max)


@dataclass(frozen=True)
class Flagging:
    """A function of atoms that also returns a flag for each of its checks."""

    call: Callable[[Atoms], tuple[Atoms, list[Any]]]
    checks: tuple[Check, ...] = ()

    @classmethod
    def plain(cls, function: Callable[[Atoms], Iterable[Any]]) -> "Flagging":
        return cls(lambda atoms: (tuple(function(atoms)), []))

    @classmethod
    def of(cls, function: TracedFunction) -> "Flagging":
        types = [atom for parameter in function.parameters for atom in parameter.atoms]
        structure = jax.tree.structure(function.result.abstract())

        def call(atoms: Atoms) -> tuple[Atoms, list[Any]]:
            # A sequence that an earlier step wrote comes in a buffer whose size tracing could not know.
            atoms = tuple(
                atom.stored(expected.capacity)
                if isinstance(expected, SequenceType) and atom_type(atom) != expected
                else atom
                for atom, expected in zip(atoms, types, strict=True)
            )
            if interpreting():
                with collecting_failures() as failures:
                    return tuple(function.call_python(atoms)), _flags_of(failures, function.checks)
            interpreter = Interpreter({}, function.checks)
            leaves, flags = interpreter.run(function.jaxpr, function.constants, jax.tree.leaves(atoms))
            return tuple(flatten(jax.tree.unflatten(structure, map(jnp.asarray, leaves)))[0]), flags

        return cls(call, function.checks)


def tally(flags: list[Any], position: Any = NOBODY) -> jax.Array:
    failed = jnp.stack(flags)
    return jnp.stack([jnp.where(failed, position, NOBODY), failed.astype(jnp.int32)])


def no_failures(checks: int) -> Any:
    return np.array([[NOBODY] * checks, [0] * checks], np.int32)


def merge_tallies(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.stack([jnp.minimum(a[0], b[0]), a[1] + b[1]])


def tallying_fold(zero: Atoms, accumulate: Flagging, merge: Flagging) -> Fold:
    """A fold that, if either function has checks, ends its state with a tally and its values with a position."""
    if not accumulate.checks and not merge.checks:
        return Fold(zero, lambda state, values: accumulate.call(state + values)[0], lambda a, b: merge.call(a + b)[0])

    def accumulating(state: Atoms, values: Atoms) -> Atoms:
        result, flags = accumulate.call(state[:-1] + values[:-1])
        return (*result, merge_tallies(state[-1], tally(flags + [False] * len(merge.checks), values[-1])))

    def merging(a: Atoms, b: Atoms) -> Atoms:
        result, flags = merge.call(a[:-1] + b[:-1])
        return (*result, merge_tallies(merge_tallies(a[-1], b[-1]), tally([False] * len(accumulate.checks) + flags)))

    return Fold((*zero, no_failures(len(accumulate.checks + merge.checks))), accumulating, merging)


def report_failures(watches: Iterable[Watch], tallies: Iterable[Any], cohort: Cohort | None) -> None:
    """Raises the first failed check in program order or, if only warnings failed, warns of each."""
    failures = []
    for watch, counts in zip(watches, tallies, strict=True):
        for check, first, count in zip(watch.checks, *np.asarray(counts).tolist(), strict=True):
            if count:
                who = "the server" if first == NOBODY or cohort is None else cohort.name(first)
                others = f" and {count - 1} more" if count > 1 and first != NOBODY else ""
                failures.append((check, f"at {who}{others}, in {watch.origin}"))
    for check, circumstances in sorted(failures, key=lambda failure: failure[0].warn):
        check.report(circumstances)


def _flags_of(failures: list[Check], checks: tuple[Check, ...]) -> list[Any]:
    # A message that quotes a value reads differently on real values than it did while tracing.
    reworded = {failure.site for failure in failures if failure not in checks}
    return [check in failures or check.site in reworded for check in checks]
