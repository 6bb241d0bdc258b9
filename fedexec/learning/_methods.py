"""The algorithms that differ from FedAvg by a `Method`. Each takes `fed_avg`'s keywords."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from fedexec import language as fx
from fedexec.aggregators._aggregator import require_count, require_number
from fedexec.aggregators._mean import divide
from fedexec.aggregators._updates import cast_like, widened
from fedexec.language import Tree
from fedexec.learning._algorithm import Algorithm
from fedexec.learning._fed_avg import ClientOptimizer, fed_avg
from fedexec.learning._method import Client, Contribution, Method
from fedexec.learning._model import Loss, Model
from fedexec.learning._reach import reach_of

Optimizer: TypeAlias = optax.GradientTransformation


def fed_sgd(loss: Loss | Model, server_optimizer: Optimizer, *, batch_size: int = 64, **options: Any) -> Algorithm:
    """Each client's update is minus the gradient of its mean loss, which it works out `batch_size` rows at a time."""
    if options.get("personal"):
        raise fx.FederatedTypeError(
            "fed_sgd takes no step at the clients, so `personal` would never train.\nUse fed_avg."
        )
    options = {"shuffle": False} | options
    return fed_avg(loss, _SUMMING, server_optimizer, batch_size=batch_size, method=FedSgd(), **options)


def fed_prox(
    loss: Loss | Model,
    client_optimizer: ClientOptimizer,
    server_optimizer: Optimizer | None = None,
    *,
    mu: float,
    **options: Any,
) -> Algorithm:
    """Clients also descend `mu / 2` times their squared distance from the server's model. `loss` leaves that out."""
    require_number("mu", mu, "a number of at least 0", lambda x: x >= 0)
    return fed_avg(loss, client_optimizer, server_optimizer, method=FedProx(float(mu)), **options)


def fed_nova(
    loss: Loss | Model, client_optimizer: ClientOptimizer, server_optimizer: Optimizer | None = None, **options: Any
) -> Algorithm:
    """Divides each update by the client's effective number of steps, so that those who take more count no more.

    `client_optimizer` is SGD, with any momentum and weight decay.
    """
    return fed_avg(loss, client_optimizer, server_optimizer, method=FedNova(), **options)


def scaffold(
    loss: Loss | Model,
    client_optimizer: ClientOptimizer,
    server_optimizer: Optimizer | None = None,
    *,
    population: int,
    **options: Any,
) -> Algorithm:
    """Corrects each client's drift with control variates. `population` counts all clients, sampled or not.

    `client_optimizer` is SGD, with any momentum and weight decay.
    """
    require_count("population", population)
    algorithm = fed_avg(loss, client_optimizer, server_optimizer, method=Scaffold(int(population)), **options)
    return replace(algorithm, population=int(population))


class FedSgd(Method):
    def at_client(self, client: Client) -> Contribution:
        trained = client.train()
        gradient = divide(trained.local.optimizer_state, trained.local.totals.weight)
        return trained._replace(update=jax.tree.map(jnp.negative, gradient))


def _add_gradients(gradients: Tree, totals: Tree, params: Tree = None, *, weight: jax.Array) -> tuple[Tree, Tree]:
    return optax.tree.zeros_like(gradients), jax.tree.map(lambda x, g: x + weight * g, totals, gradients)


_SUMMING = optax.GradientTransformationExtraArgs(lambda x: widened(optax.tree.zeros_like(x)), _add_gradients)


@dataclass(frozen=True)
class FedProx(Method):
    mu: float

    def at_client(self, client: Client) -> Contribution:
        def pulled(gradients: Tree, params: Tree) -> Tree:
            return jax.tree.map(lambda g, now, start: g + self.mu * (now - start), gradients, params, client.params)

        return client.train(gradient_hook=pulled)


class FedNova(Method):
    message = "step counts"
    needs_sgd = True

    def at_client(self, client: Client) -> Contribution:
        trained = client.train()
        reach = reach_of(client.optimizer, client.params, trained.local.steps)
        message = optax.tree.scale(trained.weight, reach), trained.weight
        return trained._replace(update=jax.tree.map(divide, widened(trained.update), reach), message=message)

    def at_server(self, state: Tree, update: Tree, messages: Tree) -> tuple[Tree, Tree]:
        return state, jax.tree.map(jnp.multiply, update, divide(*messages))


@dataclass(frozen=True)
class Scaffold(Method):
    population: int
    message = "control variates"
    needs_sgd = True

    def init(self, params: Tree) -> tuple[Tree, Tree]:
        zeros = widened(optax.tree.zeros_like(params))
        return zeros, zeros

    def at_client(self, client: Client) -> Contribution:
        correction = cast_like(optax.tree.sub(client.server_state, client.state), client.params)
        trained = client.train(gradient_hook=lambda gradients, params: optax.tree.add(gradients, correction))

        def change(control: jax.Array, update: jax.Array, reach: jax.Array) -> jax.Array:
            return jnp.where(reach != 0, -control - update * (1 / reach), 0)

        reach = reach_of(client.optimizer, client.params, trained.local.steps)
        changes = jax.tree.map(change, client.server_state, trained.update, reach)
        return trained._replace(state=optax.tree.add(client.state, changes), message=(changes, jnp.int32(1)))

    def at_server(self, state: Tree, update: Tree, messages: Tree) -> tuple[Tree, Tree]:
        changes, clients = messages
        fx.check(clients <= self.population, "A round has more clients than scaffold's `population`. Pass len(data)")
        return jax.tree.map(lambda control, change: control + change / self.population, state, changes), update
