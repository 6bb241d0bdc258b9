"""Federated averaging: its settings, its state, and the host's side of each round."""

import inspect
import zlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedexec import aggregators
from fedexec import language as fx
from fedexec.aggregators._aggregator import require_aggregator, require_count
from fedexec.language import Tree
from fedexec.learning import _personal
from fedexec.learning._algorithm import Algorithm, State, ids_of, require_cohort, require_optimizer, stored_for
from fedexec.learning._method import Method
from fedexec.learning._model import Loss, Model, as_model, by_id, to_python
from fedexec.learning._pytrees import Arrays, trainable
from fedexec.learning._reach import require_sgd
from fedexec.learning._round import Round

ClientOptimizer: TypeAlias = optax.GradientTransformation | Callable[[jax.Array], optax.GradientTransformation]


def fed_avg(
    loss: Loss | Model,
    client_optimizer: ClientOptimizer,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
    batch_size: int,
    epochs: int | Callable[[Any, int], int] = 1,
    max_steps: int | None = None,
    shuffle: bool = True,
    aggregator: aggregators.Aggregator | None = None,
    personal: Iterable[str] = (),
    by_client: bool = False,
    method: Method | None = None,
) -> Algorithm:
    """Each client trains from the server's model, and the server's optimiser applies their aggregated update.

    A client weighs as much as its rows. One with no rows or a non-finite update is left out, and counted in
    `metrics["dropped_clients"]`. The model's state is averaged, and bypasses the server's optimiser.

    Args:
        loss: `loss(params, rows, key)` with one result for each row, or a `Model`.
        client_optimizer: An Optax optimiser, or a function from the traced round number (from 0) to one. Its state
            starts afresh for each client and round.
        server_optimizer: It takes minus the update as its gradient. The default is `optax.sgd(1.0)`.
        batch_size: Rows in each step. An epoch's last batch may have fewer.
        epochs: Passes over a client's rows in each round, or a Python function `epochs(client_id, round)`.
        max_steps: The most steps that a client takes in a round.
        shuffle: Whether to shuffle a client's rows in each epoch.
        aggregator: The default is `fx.aggregators.mean()`.
        personal: Paths of parameters that stay with each client, such as `"head"` or `"layers/*/bias"`.
        by_client: Also report each client's metrics, by id, as `metrics["by_client"]`.
        method: Makes another algorithm of it.
    """
    require_count("batch_size", batch_size)
    require_count("epochs", 1 if callable(epochs) else epochs)
    require_count("max_steps", 1 if max_steps is None else max_steps)
    patterns = [personal] if isinstance(personal, str) else list(personal)
    each_round = Round(
        as_model(loss),
        client_optimizer if callable(client_optimizer) else lambda round: client_optimizer,
        optax.sgd(1.0) if server_optimizer is None else server_optimizer,
        aggregators.mean() if aggregator is None else aggregator,
        Method() if method is None else method,
        {"batch_size": batch_size, "epochs": epochs, "max_steps": max_steps, "shuffle": shuffle},
        bool(by_client),
    )
    _require_sound(each_round)
    run, aggregate = fx.federated_computation(each_round.fed_avg_round), each_round.aggregator
    own_forms: set[Hashable] = set()

    def init(params: Tree, seed: int = 0, model_state: Tree = None, frozen: Tree = None) -> State:
        params, model_state, frozen = jax.tree.map(_copied, (params, model_state, frozen))
        if not jax.tree.leaves(trainable(params)):
            raise fx.FederatedTypeError(
                "`params` has no float array to train.\nPython numbers are static: write jnp.asarray(0.0)."
            )
        if aggregate.privacy and jax.tree.leaves(trainable(model_state)):
            raise fx.FederatedTypeError(
                "`model_state` holds statistics, and averaging them would void differential privacy.\n"
                "Use GroupNorm or LayerNorm in place of BatchNorm, or pass fixed statistics as `frozen`."
            )
        own = _personal.chosen(params, patterns)
        shared = _personal.shared(params, own)
        if each_round.method.needs_sgd:
            require_sgd(type(each_round.method).__name__, each_round.client_optimizer, shared)
        method_state, client_state = each_round.method.init(shared)
        states = each_round.server_optimizer.init(shared), aggregate.init(shared), method_state
        stores = [fx.ClientStore(default) if jax.tree.leaves(default) else None for default in (client_state, own)]
        state = State(params, model_state, frozen, *states, jax.random.key(seed), jnp.int32(0), *stores)
        own_forms.add(_form(state))
        return state

    def arguments(state: State, cohort: fx.ClientValues, **noise: float) -> tuple[Any, ...]:
        require_cohort("An algorithm's step", cohort)
        if not isinstance(state, State):
            raise fx.FederatedTypeError(f"step got a {type(state).__name__} as its state.\nMake one with init(params).")
        if (form := _form(state)) not in own_forms and form != _form(init(state.params)):
            raise fx.FederatedTypeError(
                "This state was made by an algorithm with another server optimiser, aggregator, method or `personal`.\n"
                "Start from its model instead, with algorithm.init(state.params)."
            )
        if aggregate.privacy and aggregate.privacy.seed is not None:
            noise["round"] = int(state.round)
        names = _personal_names(state)
        drawn = {"drawn": aggregate.draw(_personal.shared(state.params, names), **noise)} if aggregate.draw else {}
        own = stored_for(state.client_state, cohort), stored_for(state.personal, cohort)
        return state.packed(), Arrays.of(state.frozen), cohort, own, drawn

    def step(state: State, cohort: fx.ClientValues, **noise: float) -> tuple[State, dict[str, Any]]:
        given = arguments(state, cohort, **noise)
        counts = _epochs_of(epochs, cohort, int(state.round)) if callable(epochs) else None
        new, metrics, own, reports = run(*given, counts)
        client_state, personal = [
            None if store is None else store.set(values)
            for store, values in zip((state.client_state, state.personal), own, strict=True)
        ]
        # Frozen parameters never come back, so the new state holds the very same arrays.
        models = {"params": new.params.tree, "model_state": new.model_state.tree, "frozen": state.frozen}
        new = replace(new, **models, client_state=client_state, personal=personal)
        return new, to_python(metrics) | ({"by_client": by_id(reports)} if by_client else {})

    def describe(state: State, row_type: Any) -> dict[str, Any]:
        row = jax.tree.map(lambda leaf: jnp.zeros((1, *leaf.shape), leaf.dtype), row_type.abstract())
        count = 1000 if aggregate.collects else 1  # a program that collects shows its settings only on enough clients
        cohort, fresh = fx.at_clients([fx.sequence(row)] * count, ids=range(count)), _without_clients(state)
        zeros = optax.tree.zeros_like(_personal.shared(state.params, _personal_names(state)))
        initial = jax.tree.leaves((each_round.server_optimizer.init(zeros), aggregate.init(zeros)))
        given = arguments(fresh, cohort, **({"noise_multiplier": 1.0} if aggregate.privacy else {}))
        return {name: None if callable(x) else int(x or 0) for name, x in each_round.training.items()} | {
            "algorithm": type(each_round.method).__name__.replace("Method", "FedAvg"),
            "model seed": np.asarray(jax.random.key_data(state.key)).tolist(),
            "frozen parameters": _checksum(Arrays.of(state.frozen).arrays),
            "program": run.trace(*given, fx.at_clients([1] * count) if callable(epochs) else None).digest()
            + _checksum(initial),
        }

    return Algorithm(init, step, aggregate.privacy, aggregate.collects or bool(by_client), describe)


def _require_sound(parts: Round) -> None:
    aggregator, method = parts.aggregator, parts.method
    require_aggregator("aggregator", aggregator)
    require_optimizer("server_optimizer", parts.server_optimizer)
    try:
        optimizer: object = parts.client_optimizer(jnp.int32(0))
    except TypeError as error:
        optimizer = error
    require_optimizer("client_optimizer", optimizer)
    if "learning_rate" in inspect.signature(parts.client_optimizer).parameters:
        raise fx.FederatedTypeError("`client_optimizer` has not been given its rate.\nCall it, as in optax.sgd(0.1).")
    if not isinstance(method, Method):
        raise fx.FederatedTypeError(f"`method` must be an instance of fx.learning.Method: {method!r}")
    if method.message and (aggregator.privacy or aggregator.robust):
        promise = "differential privacy" if aggregator.privacy else "robustness"
        raise fx.FederatedTypeError(
            f"{type(method).__name__} sums its {method.message} plainly, which would void the aggregator's {promise}.\n"
            "Use fed_avg, fed_prox or fed_sgd with this aggregator."
        )
    if parts.by_client and not parts.reports_metrics:
        raise fx.FederatedTypeError("`by_client` would void differential privacy.\nLeave it out.")


def _epochs_of(epochs: Callable[[Any, int], int], cohort: fx.ClientValues, number: int) -> fx.ClientValues:
    counts = [epochs(client, number) for client in ids_of(cohort)]
    for count in counts:
        require_count("epochs(client_id, round)", count, 0)
    return fx.at_clients(stacked=np.array(counts, np.int64))


def _without_clients(state: State) -> State:
    return jax.tree.map(lambda x: fx.ClientStore(x.default) if isinstance(x, fx.ClientStore) else x, state)  # type: ignore[no-any-return]


def _personal_names(state: State) -> list[str]:
    return [] if state.personal is None else list(state.personal.default)


def _form(state: State) -> Hashable:
    kept = state.optimizer_state, state.method_state, state.client_state
    sizes = [len(jax.tree.leaves(part)) for part in (*kept, state.aggregator_state)]
    return *sizes, *_personal_names(state)


def _checksum(leaves: list[Any]) -> str:
    value = 0
    for leaf in leaves:
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        value = zlib.crc32(np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes(), value)
    return f"{value:08x}"


def _copied(leaf: Any) -> Any:
    return jnp.array(leaf) if hasattr(leaf, "dtype") and not isinstance(leaf, type) else leaf
