"""What an algorithm is, and the server's state between rounds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from fedexec import language as fx
from fedexec.language import Tree
from fedexec.learning._pytrees import Arrays


@dataclass(frozen=True)
class Algorithm:
    """A way to train.

    Attributes:
        init: `init(params, seed=0, model_state=None, frozen=None) -> state`.
        step: `step(state, cohort) -> (state, metrics)` runs one round, and leaves the old state as it was.
    """

    init: Callable[..., Any]
    step: Callable[[Any, fx.ClientValues], tuple[Any, dict[str, Any]]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    """All that the server keeps between rounds. It is a pytree."""

    params: Tree
    model_state: Tree
    frozen: Tree
    optimizer_state: Tree
    aggregator_state: Tree
    key: jax.Array
    round: jax.Array
    """How many rounds have run."""

    def packed(self) -> "State":
        """With its static leaves hidden, so that a computation can take it."""
        hidden: dict[str, Any] = {name: Arrays.of(getattr(self, name)) for name in _MODEL_FIELDS}
        return replace(self, **hidden)

    def unpacked(self) -> "State":
        return replace(self, **{name: getattr(self, name).tree for name in _MODEL_FIELDS})


_MODEL_FIELDS = ("params", "model_state", "frozen")


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise fx.DataError(f"`{name}` must be a positive integer, but is {value!r}.")


def require_cohort(subject: str, cohort: object) -> None:
    if not isinstance(cohort, fx.ClientValues) or not isinstance(cohort.type.member.abstract(), fx.Sequence):
        raise fx.FederatedTypeError(
            f"{subject} needs a sequence of rows for each client.\n  expected: {{rows*}}@CLIENTS\n"
            f"  got:      {cohort.type if isinstance(cohort, fx.ClientValues) else type(cohort).__name__}\n"
            "Pass data.select(ids), data.sample(n) or data.all(), or fx.at_clients([fx.sequence(rows), ...])."
        )
