"""What an algorithm is, and the state between its rounds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax

from fedexec import language as fx
from fedexec.aggregators import Privacy
from fedexec.language import Tree
from fedexec.learning._pytrees import Arrays


@dataclass(frozen=True)
class Algorithm:
    """A way to train. `train` needs only the first two.

    Attributes:
        init: `init(params, seed=0, model_state=None, frozen=None) -> state`.
        step: `step(state, cohort) -> (state, metrics)` runs one round, and leaves the old state as it was.
        privacy: Its aggregator's, if nothing else is released. `step` then also takes `noise_multiplier=`.
        collects: Whether single clients' values come to the server.
        describe: `describe(state, row_type)` gives a dict for JSON, by which `train` knows its own directory.
        population: How many clients it takes there to be, if that matters to it.
    """

    init: Callable[..., Any]
    step: Callable[..., tuple[Any, dict[str, Any]]]
    privacy: Privacy | None = None
    collects: bool = False
    describe: Callable[[Any, Any], dict[str, Any]] | None = None
    population: int | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    """All that is kept between rounds. It is a pytree, in which each store is one leaf."""

    params: Tree
    model_state: Tree
    frozen: Tree
    optimizer_state: Tree
    aggregator_state: Tree
    method_state: Tree
    """What a `Method` keeps at the server."""
    key: jax.Array
    round: jax.Array
    """How many rounds have run."""
    client_state: fx.ClientStore | None = None
    """What a `Method` keeps at each client."""
    personal: fx.ClientStore | None = None
    """Each client's own parameters, by path. `params` keeps their initial values."""

    def replace(self, **fields: Any) -> "State":
        return replace(self, **fields)

    def packed(self) -> "State":
        """What changes at the server, with static leaves hidden so that a computation can take it."""
        params, model_state = Arrays.of(self.params), Arrays.of(self.model_state)
        return replace(self, params=params, model_state=model_state, frozen=None, client_state=None, personal=None)


def require_cohort(subject: str, cohort: object) -> None:
    if not isinstance(cohort, fx.ClientValues) or not isinstance(cohort.type.member.abstract(), fx.Sequence):
        raise fx.FederatedTypeError(
            f"{subject} needs a sequence of rows for each client.\n  expected: {{rows*}}@CLIENTS\n"
            f"  got:      {cohort.type if isinstance(cohort, fx.ClientValues) else type(cohort).__name__}\n"
            "Pass data.select(ids), data.sample(n) or data.all(), or fx.at_clients([fx.sequence(rows), ...])."
        )


def require_optimizer(name: str, optimizer: object) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise fx.FederatedTypeError(f"`{name}` must be an Optax optimiser, such as optax.sgd(0.1): {optimizer!r}")


def ids_of(cohort: fx.ClientValues) -> Any:
    """Clients without ids go by their positions."""
    return range(len(cohort)) if cohort.ids is None else cohort.ids


def stored_for(store: fx.ClientStore | None, cohort: fx.ClientValues) -> fx.ClientValues | None:
    if store is not None and cohort.ids is None:
        raise fx.DataError(
            "The clients keep state between rounds, so the cohort needs ids.\n"
            "Use a dataset, or fx.at_clients(..., ids=)."
        )
    return None if store is None else store.get(cohort.ids or [])
