"""What sets one algorithm apart from another: a few local functions, which the common round calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import optax

from fedexec.language import Tree
from fedexec.learning._local_train import LocalResult


class Contribution(NamedTuple):
    """What one client makes of a round. A method changes it with `_replace`."""

    update: Tree
    """For the aggregator. At first, new minus old."""
    weight: jax.Array
    """For the aggregator: that of the client's rows, or 1 if the aggregator ignores weights."""
    local: LocalResult
    state: Tree
    """What the client keeps. At first, what it had."""
    message: Tree = None
    """Anything else for the server, which gets the plain sum over the clients."""


@dataclass(frozen=True)
class Client:
    """One client at the start of a round. Its parameters and gradients have None for all but shared float arrays."""

    params: Tree
    state: Tree
    server_state: Tree
    optimizer: optax.GradientTransformation
    train: Callable[..., Contribution]
    """`train(gradient_hook=None, optimizer=None)` runs `local_train` with the algorithm's settings."""


class Method:
    """FedAvg. Override parts of it, and pass an instance as `fed_avg(..., method=)`.

    Each part sees only the float arrays that clients share. A client that is dropped keeps its state, and adds nothing.
    """

    message: str | None = None
    """What its messages hold, if it has any. They bypass the aggregator, so a private or robust one is refused."""
    needs_sgd = False
    """Whether it reads gradients off updates, so that the clients' steps must be proportional to them."""

    def init(self, params: Tree) -> tuple[Tree, Tree]:
        """The server's state, which clients see, and the state that each client starts with. Either may be None."""
        return None, None

    def at_client(self, client: Client) -> Contribution:
        return client.train()

    def at_server(self, state: Tree, update: Tree, messages: Tree) -> tuple[Tree, Tree]:
        """The server's new state, and the update for its optimiser."""
        return state, update
