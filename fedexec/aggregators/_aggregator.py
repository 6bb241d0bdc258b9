"""What an aggregator is."""

from collections.abc import Callable
from dataclasses import dataclass

from fedexec.language import Tree


@dataclass(frozen=True)
class Aggregator:
    """Turns the clients' updates (new minus old) into one.

    Attributes:
        init: `init(update_like) -> state`, on concrete values.
        step: `step(state, updates, weights, key) -> (state, update, metrics)`, called while a computation is traced.
            `updates` and `weights` are at the clients, and the rest at the server. Weight 0 means absent, and all
            clients may be absent. `metrics` is a dict.
        draw: Optionally `draw(update_like)`. It is called on the host in every round, and its result reaches `step`
            at the server, as the keyword `drawn`.
    """

    init: Callable[[Tree], Tree]
    step: Callable[..., tuple[Tree, Tree, Tree]]
    draw: Callable[[Tree], Tree] | None = None
