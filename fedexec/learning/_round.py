"""The federated program of one round, which all algorithms share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedexec import aggregators
from fedexec import language as fx
from fedexec.aggregators._updates import is_finite, zero_unless
from fedexec.language import Tree
from fedexec.learning import _personal
from fedexec.learning._algorithm import State
from fedexec.learning._local_train import local_train
from fedexec.learning._method import Client, Contribution, Method
from fedexec.learning._model import Model, Totals
from fedexec.learning._model_state import changed_state, state_change
from fedexec.learning._pytrees import Arrays, overlaid


class _Start(NamedTuple):
    """What every client is sent."""

    params: Arrays
    model_state: Arrays
    frozen: Arrays
    method_state: Tree
    round: jax.Array


class _Summary(NamedTuple):
    totals: Totals
    counts: jax.Array
    """Of clients that are kept, dropped, and that trained."""


class _Outcome(NamedTuple):
    """Of one client. If it is dropped, all is zero but its state and its counts."""

    update: Tree
    weight: jax.Array
    model_change: Tree
    message: Tree
    summary: _Summary
    own: tuple[Tree, Tree]
    """The method's state, and the personal parameters."""


@dataclass(frozen=True, eq=False)
class Round:
    model: Model
    client_optimizer: Callable[[jax.Array], optax.GradientTransformation]
    server_optimizer: optax.GradientTransformation
    aggregator: aggregators.Aggregator
    method: Method
    training: dict[str, Any]
    """Keywords of `local_train`."""
    by_client: bool

    @property
    def reports_metrics(self) -> bool:
        return self.aggregator.privacy is None or self.aggregator.privacy.exact_metrics

    def fed_avg_round(self, state: Tree, frozen: Tree, cohort: Tree, own: Tree, drawn: Tree, epochs: Tree) -> Tree:
        """Returns the state, the metrics, what the clients keep, and their own metrics."""
        client_key, aggregator_key = fx.federated_map(_round_keys, state.key, state.round)
        start = fx.federated_broadcast(_Start(state.params, state.model_state, frozen, state.method_state, state.round))
        own = tuple(own)
        outcome = fx.federated_map(self._at_client, start, cohort, fx.federated_keys(client_key), (own, epochs))
        aggregator_state, update, metrics = self.aggregator.step(
            state.aggregator_state, outcome.update, outcome.weight, aggregator_key, **drawn
        )
        change = None
        if not self.aggregator.privacy and outcome.model_change.type.member.atoms:
            averaging = aggregators.median() if self.aggregator.robust else aggregators.mean()
            change = averaging.step((), outcome.model_change, outcome.weight, aggregator_key)[1]
        messages, summary = fx.federated_sum((outcome.message, outcome.summary if self.reports_metrics else None))
        state, report = fx.federated_map(self._at_server, state, aggregator_state, update, (change, messages, summary))
        reports = fx.federated_map(self.model.report, outcome.summary.totals) if self.by_client else None
        return state, {**metrics, **report}, tuple(outcome.own), reports

    def _at_client(self, start: _Start, data: fx.Sequence, key: jax.Array, extras: Tree) -> _Outcome:
        (method_state, personal), epochs = extras
        params = _personal.replaced(start.params.tree, personal)
        shared, default = _personal.shared(params, personal), self.client_optimizer(start.round)

        def train(gradient_hook: Any = None, optimizer: Any = None) -> Contribution:
            def on_shared(gradients: Tree, floats: Tree) -> Tree:
                return overlaid(gradients, gradient_hook(*[_personal.shared(x, personal) for x in (gradients, floats)]))

            local = local_train(
                self.model,
                params,
                data,
                key,
                optimizer=default if optimizer is None else optimizer,
                model_state=start.model_state.tree,
                frozen=start.frozen.tree,
                gradient_hook=gradient_hook and on_shared,
                **self.training | ({} if epochs is None else {"epochs": epochs}),
            )
            update = jax.tree.map(jnp.subtract, _personal.shared(local.params, personal), shared)
            # It is the same however many passes the client makes, or if it stops early.
            weight = local.totals.weight / jnp.maximum(local.totals.examples, 1) * data.length
            return Contribution(update, weight if self.aggregator.weighted else jnp.sign(weight), local, method_state)

        made = self.method.at_client(Client(shared, method_state, start.method_state, default, train))
        if jax.tree.leaves(made.message) and not self.method.message:
            raise fx.FederatedTypeError(
                f"{type(self.method).__name__} sends a message, but does not declare it.\n"
                'Say what it holds in the class attribute `message`, as in message = "control variates".'
            )
        change = state_change(start.model_state, Arrays.of(made.local.model_state))
        own = made.state, personal and _personal.picked(made.local.params, personal)
        trained, finite = made.weight != 0, is_finite((made.update, made.weight, made.message, change, own))
        if not self.aggregator.privacy:
            fx.check(finite | ~trained, "A client's update is not finite, so the round leaves it out", warn=True)
        kept = trained & finite
        *sent, totals = zero_unless(kept, (made.update, made.weight, change, made.message, made.local.totals))
        summary = _Summary(totals, jnp.stack([kept, ~kept, trained]).astype(jnp.int32))
        return _Outcome(*sent, summary, _choose(kept, own, (method_state, personal)))  # type: ignore[call-arg]

    def _at_server(self, state: State, aggregator_state: Tree, update: Tree, sums: Tree) -> tuple[State, Tree]:
        change, messages, summary = sums
        method_state, update = self.method.at_server(state.method_state, update, messages)
        params = state.params.tree
        shared = jax.tree.map(lambda x, leaf: x if x is None else leaf, update, params, is_leaf=lambda x: x is None)
        gradients = jax.tree.map(lambda x, leaf: -x.astype(leaf.dtype), update, shared)
        steps, optimizer_state = self.server_optimizer.update(gradients, state.optimizer_state, shared)
        moved = replace(
            state,
            params=Arrays.of(overlaid(params, optax.apply_updates(shared, steps))),
            model_state=state.model_state if change is None else changed_state(state.model_state, change),
            optimizer_state=optimizer_state,
            method_state=method_state,
        )
        report, has_moved = {}, jnp.asarray(True)
        if summary is not None:
            kept, dropped, trained = summary.counts
            report = self.model.report(summary.totals) | {"clients": kept, "dropped_clients": dropped}
        if not self.aggregator.privacy:
            message = "Every client that trained has a non-finite update. Lower the rate, or look for NaN in the data"
            fx.check((kept > 0) | (trained == 0), message)
            has_moved = kept > 0
        return replace(
            _choose(has_moved, moved, state), aggregator_state=aggregator_state, round=state.round + 1
        ), report


def _round_keys(key: jax.Array, number: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(jax.random.fold_in(key, number)))


def _choose(condition: jax.Array, new: Tree, old: Tree) -> Tree:
    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        return b if a is b else jax.lax.select(condition, jnp.asarray(a, b.dtype), b)

    return jax.tree.map(choose, new, old)
