"""What an aggregator is, and what it needs and promises."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass

from fedexec import language as fx
from fedexec.language import Tree


@dataclass(frozen=True)
class Privacy:
    """The promise that each step is one Gaussian release of a sum to which no client adds more than a fixed norm."""

    noise_multiplier: float | None
    """None if `draw` must be given one, as its keyword `noise_multiplier`."""
    expected_clients: float
    seed: int | None = None
    """If there is one, there is no guarantee, and `draw` also takes the `round`."""
    exact_metrics: bool = False


@dataclass(frozen=True)
class Aggregator:
    """Turns the clients' updates (new minus old) into one. `dataclasses.replace` passes its promises to a wrapper.

    Attributes:
        init: `init(update_like) -> state`, on concrete values.
        step: `step(state, updates, weights, key) -> (state, update, metrics)`, called while a computation is traced.
            `updates` and `weights` are at the clients, and the rest at the server. Weight 0 means absent, and all
            clients may be absent. `metrics` is a dict.
        draw: Optionally `draw(update_like)`. It is called on the host in every round, and its result reaches `step`
            at the server, as the keyword `drawn`.
        weighted: Whether a weight says more than that its client is present.
        collects: Whether it needs each client's update at the server.
        robust: Whether it withstands hostile clients. Nothing else that steers training may then be a plain mean.
        privacy: If it is differentially private. Nothing else may then be released.
    """

    init: Callable[[Tree], Tree]
    step: Callable[..., tuple[Tree, Tree, Tree]]
    draw: Callable[..., Tree] | None = None
    weighted: bool = True
    collects: bool = False
    robust: bool = False
    privacy: Privacy | None = None


def no_state(update_like: Tree) -> Tree:
    return ()


def require_aggregator(name: str, value: object) -> None:
    if not isinstance(value, Aggregator):
        raise fx.FederatedTypeError(f"`{name}` must be an Aggregator, such as fx.aggregators.mean(): {value!r}")


def require_number(
    name: str, value: object, wanted: str = "a positive number", holds: Callable[[float], bool] = lambda x: x > 0
) -> None:
    number = value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value
    is_real = isinstance(number, numbers.Real) and not isinstance(number, bool) and math.isfinite(number)
    if not is_real or not holds(float(number)):  # type: ignore[arg-type]
        raise fx.DataError(f"`{name}` must be {wanted}, but is {value!r}.")


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        wanted = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise fx.DataError(f"`{name}` must be {wanted}, but is {value!r}.")
