"""Federated averaging."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedexec import aggregators
from fedexec import language as fx
from fedexec.language import Tree
from fedexec.learning._algorithm import Algorithm, State, require_cohort, require_count
from fedexec.learning._local_train import local_train
from fedexec.learning._model import Loss, Model, as_model, to_python
from fedexec.learning._pytrees import Arrays, trainable, with_trainable


def fed_avg(
    loss: Loss | Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
    batch_size: int,
    epochs: int = 1,
    shuffle: bool = True,
    aggregator: aggregators.Aggregator | None = None,
) -> Algorithm:
    """Each client trains from the server's model, and the server's optimiser applies their aggregated update.

    A client weighs as much as its rows. One with no rows or a non-finite update is left out, and counted in
    `metrics["dropped_clients"]`. The model's state is averaged, and bypasses the server's optimiser.

    Args:
        loss: `loss(params, rows, key)` with one result for each row, or a `Model`.
        client_optimizer: An Optax optimiser. Its state starts afresh for each client and round.
        server_optimizer: It takes minus the update as its gradient. The default is `optax.sgd(1.0)`.
        batch_size: Rows in each step. An epoch's last batch may have fewer.
        epochs: Passes over a client's rows in each round.
        shuffle: Whether to shuffle a client's rows in each epoch.
        aggregator: The default is `fx.aggregators.mean()`.
    """
    require_count("batch_size", batch_size)
    require_count("epochs", epochs)
    model = as_model(loss)
    server = optax.sgd(1.0) if server_optimizer is None else server_optimizer
    aggregate = aggregators.mean() if aggregator is None else aggregator
    if not isinstance(aggregate, aggregators.Aggregator):
        raise fx.FederatedTypeError(f"`aggregator` must be an Aggregator, such as fx.aggregators.mean(): {aggregate!r}")
    for name, optimizer in (("client_optimizer", client_optimizer), ("server_optimizer", server)):
        if not hasattr(optimizer, "update"):
            raise fx.FederatedTypeError(f"`{name}` must be an Optax optimiser, such as optax.sgd(0.1): {optimizer!r}")

    def init(params: Tree, seed: int = 0, model_state: Tree = None, frozen: Tree = None) -> State:
        params, model_state, frozen = jax.tree.map(_copied, (params, model_state, frozen))
        floats = trainable(params)
        if not jax.tree.leaves(floats):
            raise fx.FederatedTypeError(
                "`params` has no float array to train.\nPython numbers are static: write jnp.asarray(0.0)."
            )
        states = server.init(floats), aggregate.init(floats)
        return State(params, model_state, frozen, *states, jax.random.key(seed), jnp.int32(0))

    def train_client(start: tuple[Arrays, Arrays, Arrays], data: fx.Sequence, key: jax.Array) -> Tree:
        params, model_state, frozen = (part.tree for part in start)
        result = local_train(
            model,
            params,
            data,
            key,
            optimizer=client_optimizer,
            batch_size=batch_size,
            epochs=epochs,
            shuffle=shuffle,
            model_state=model_state,
            frozen=frozen,
        )
        update = jax.tree.map(jnp.subtract, trainable(result.params), trainable(params))
        change = _state_change(start[1], Arrays.of(result.model_state))
        trained, finite = result.totals.weight != 0, _is_finite((update, change))
        fx.check(finite | ~trained, "A client's update is not finite, so the round leaves it out", warn=True)
        kept = trained & finite
        update, change, totals = jax.tree.map(lambda x: jnp.where(kept, x, 0), (update, change, result.totals))
        counts = jnp.stack([kept, ~kept, trained]).astype(jnp.int32)
        return update, totals.weight / epochs, (jax.tree.map(lambda x: x * totals.weight, change), totals, counts)

    def update_server(state: State, update: Tree, aggregator_state: Tree, key: jax.Array, summary: Tree) -> Tree:
        change, totals, (kept, dropped, trained) = summary
        message = "Every client that trained has a non-finite update. Lower the rate, or look for NaN in the data"
        fx.check((kept > 0) | (trained == 0), message)
        params = state.params.tree
        floats = trainable(params)
        steps, optimizer_state = server.update(jax.tree.map(jnp.negative, update), state.optimizer_state, floats)
        moved = (
            Arrays.of(with_trainable(params, optax.apply_updates(floats, steps))),
            _changed_state(state.model_state, jax.tree.map(lambda x: x / totals.weight, change)),
            optimizer_state,
        )
        unmoved = state.params, state.model_state, state.optimizer_state
        params, model_state, optimizer_state = jax.tree.map(lambda a, b: _choose(kept > 0, a, b), moved, unmoved)
        new_state = State(params, model_state, None, optimizer_state, aggregator_state, key, state.round + 1)
        return new_state, totals.means() | {"clients": kept, "dropped_clients": dropped}

    @fx.federated_computation
    def fed_avg_round(state: Tree, frozen: Tree, cohort: Tree, **drawn: Tree) -> Tree:
        next_key, client_key, aggregator_key = fx.federated_map(lambda key: tuple(jax.random.split(key, 3)), state.key)
        start = fx.federated_broadcast((state.params, state.model_state, frozen))
        updates, weights, summaries = fx.federated_map(train_client, start, cohort, fx.federated_keys(client_key))
        aggregator_state, update, metrics = aggregate.step(
            state.aggregator_state, updates, weights, aggregator_key, **drawn
        )
        summary = fx.federated_sum(summaries)
        return *fx.federated_map(update_server, state, update, aggregator_state, next_key, summary), metrics

    def step(state: State, cohort: fx.ClientValues) -> tuple[State, dict[str, Any]]:
        require_cohort("fed_avg's step", cohort)
        if not isinstance(state, State):
            raise fx.FederatedTypeError(f"step got a {type(state).__name__} as its state.\nMake one with init(params).")
        drawn = {"drawn": aggregate.draw(trainable(state.params))} if aggregate.draw else {}
        # Frozen parameters never come back, so the new state holds the very same arrays.
        packed = state.packed()
        new_state, metrics, aggregated = fed_avg_round(replace(packed, frozen=None), packed.frozen, cohort, **drawn)
        return replace(new_state, frozen=packed.frozen).unpacked(), to_python(aggregated | metrics)

    return Algorithm(init, step)


def _copied(leaf: Any) -> Any:
    return jnp.array(leaf) if hasattr(leaf, "dtype") else leaf


def _is_finite(tree: Tree) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _choose(condition: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jax.lax.select(condition, new.astype(old.dtype), old)


def _state_change(old: Arrays, new: Arrays) -> list[jax.Array | None]:
    """New minus old as floats, for each array of a model's state. Keys stay as the server has them."""

    def difference(before: jax.Array, after: jax.Array) -> jax.Array | None:
        if before.dtype == bool:
            return after.astype(jnp.float32) - before.astype(jnp.float32)
        if not jnp.issubdtype(before.dtype, jnp.number):
            return None
        dtype = jnp.result_type(before, jnp.float32)
        return jnp.where(after < before, -(before - after).astype(dtype), (after - before).astype(dtype))

    return list(map(difference, old.arrays, new.arrays))


def _changed_state(state: Arrays, changes: list[jax.Array | None]) -> Arrays:
    def add(leaf: jax.Array, change: jax.Array | None) -> jax.Array:
        if change is None:
            return leaf
        if leaf.dtype == bool:  # by weighted majority
            return leaf.astype(change.dtype) + change > 0.5
        is_integer = jnp.issubdtype(leaf.dtype, jnp.integer)
        return leaf + (jnp.round(change).astype(jnp.int32) if is_integer else change).astype(leaf.dtype)

    return replace(state, arrays=list(map(add, state.arrays, changes)))
