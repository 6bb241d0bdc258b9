"""Scores a model on the clients' rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedexec import language as fx
from fedexec.aggregators._aggregator import require_count
from fedexec.language import Tree
from fedexec.learning import _personal
from fedexec.learning._algorithm import State, require_cohort, require_optimizer, stored_for
from fedexec.learning._local_train import local_train
from fedexec.learning._model import Loss, Model, Totals, as_model, by_id, score, to_python
from fedexec.learning._pytrees import Arrays


def evaluate(
    loss: Loss | Model, state: Tree, cohort: fx.ClientValues, by_client: bool = False, *, batch_size: int = 64
) -> dict[Any, Any]:
    """The mean loss and metrics over all rows of `cohort`, and their number as `examples`.

    Args:
        loss: `loss(params, rows, key)` with one result for each row, or a `Model`.
        state: An algorithm's state, or bare parameters. Each client uses its personal parameters, if it has any.
        cohort: A sequence of rows for each client, such as `data.all()`.
        by_client: Return one such dict for each client instead, by id (or by position, if they have none).
        batch_size: Rows scored at once.
    """
    return _scores(_Settings(_Static(loss), bool(by_client), batch_size), state, cohort, None, 0)


def evaluate_fine_tuned(
    loss: Loss | Model,
    state: Tree,
    train: fx.ClientValues,
    test: fx.ClientValues,
    optimizer: optax.GradientTransformation,
    *,
    batch_size: int,
    epochs: int = 1,
    max_steps: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    by_client: bool = False,
) -> dict[Any, Any]:
    """As `evaluate` on `test`, after each client has trained a copy of the model on its rows in `train`."""
    require_cohort("evaluate_fine_tuned", train)
    require_optimizer("optimizer", optimizer)
    require_count("epochs", epochs)
    require_count("max_steps", 1 if max_steps is None else max_steps)
    tuning = ("optimizer", optimizer), ("epochs", epochs), ("max_steps", max_steps), ("shuffle", shuffle)
    return _scores(_Settings(_Static(loss), bool(by_client), batch_size, tuning), state, test, train, seed)


@dataclass(frozen=True)
class _Static:
    """Lets a loss that cannot be hashed be a static argument."""

    loss: Loss | Model

    def __hash__(self) -> int:
        try:
            return hash(self.loss)
        except TypeError:
            return id(self.loss)


@dataclass(frozen=True)
class _Settings:
    model: _Static
    by_client: bool
    batch_size: int
    tuning: tuple[tuple[str, Any], ...] = ()
    """Keywords of `local_train`."""


def _scores(settings: _Settings, state: Tree, test: fx.ClientValues, train: Any, seed: int) -> dict[Any, Any]:
    require_cohort("evaluate", test)
    require_count("batch_size", settings.batch_size)
    parts, personal = (state, None, None), None
    if isinstance(state, State):
        parts, personal = (state.params, state.frozen, state.model_state), stored_for(state.personal, test)
    means = _evaluation(Arrays.of(parts), jax.random.key(seed), test, train, personal, settings=settings)
    return by_id(means) if settings.by_client else to_python(means)


@fx.federated_computation(static_argnames="settings")
def _evaluation(parts: Tree, key: Tree, test: Tree, train: Tree, personal: Tree, *, settings: _Settings) -> Tree:
    model, batch_size = as_model(settings.model.loss), settings.batch_size

    def score_client(parts: Arrays, key: jax.Array, test: fx.Sequence, own: Tree) -> Totals:
        (params, frozen, state), (train, personal) = parts.tree, own
        params = _personal.replaced(params, personal)
        if train is not None:
            options: Any = dict(settings.tuning, batch_size=batch_size, model_state=state, frozen=frozen)
            params, state, *_ = local_train(model, params, train, key, **options)

        def score_batch(batch: fx.Batch, index: jax.Array) -> Totals:
            return score(model, params, frozen, state, batch, jax.random.fold_in(key, index), training=False)[0]

        return _added_up(jax.jit(score_batch), test.batches(batch_size))

    keys = fx.federated_keys(key)
    totals = fx.federated_map(score_client, fx.federated_broadcast(parts), keys, test, (train, personal))
    return fx.federated_map(model.report, totals if settings.by_client else fx.federated_sum(totals))


def _added_up(score_batch: Callable[[fx.Batch, jax.Array], Totals], batches: fx.Sequence) -> Totals:
    def add(carry: tuple[Totals, jax.Array], batch: fx.Batch) -> tuple[Totals, jax.Array]:
        totals, index = carry
        return totals.plus(score_batch(batch, index)), index + 1

    first = jnp.int32(0)
    with jax.disable_jit(False):
        zero = jax.eval_shape(score_batch, jax.eval_shape(batches.element, first), first)
    totals: Totals = fx.sequence_reduce(batches, (jax.tree.map(jnp.zeros_like, zero), first), add)[0]
    return totals
