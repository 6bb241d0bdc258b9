"""Scores a model on the clients' rows."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from fedexec import language as fx
from fedexec.language import Tree
from fedexec.learning._algorithm import State, require_cohort, require_count
from fedexec.learning._model import Loss, Model, Totals, as_model, score, to_python
from fedexec.learning._pytrees import Arrays


def evaluate(
    loss: Loss | Model, state: Tree, cohort: fx.ClientValues, by_client: bool = False, *, batch_size: int = 64
) -> dict[Any, Any]:
    """The mean loss and metrics over all rows of `cohort`, and their number as `examples`.

    Args:
        loss: `loss(params, rows, key)` with one result for each row, or a `Model`.
        state: An algorithm's state, or bare parameters.
        cohort: A sequence of rows for each client, such as `data.all()`.
        by_client: Return one such dict for each client instead, by id (or by position, if they have none).
        batch_size: Rows scored at once.
    """
    require_cohort("evaluate", cohort)
    require_count("batch_size", batch_size)
    parts = (state.params, state.frozen, state.model_state) if isinstance(state, State) else (state, None, None)
    means = _evaluation(Arrays.of(parts), cohort, loss=_Static(loss), by_client=bool(by_client), batch_size=batch_size)
    if by_client:
        return dict(zip(cohort.ids or range(len(cohort)), map(to_python, means), strict=True))
    return to_python(means)


@dataclass(frozen=True)
class _Static:
    """Lets a loss that cannot be hashed be a static argument."""

    loss: Loss | Model

    def __hash__(self) -> int:
        try:
            return hash(self.loss)
        except TypeError:
            return id(self.loss)


@fx.federated_computation(static_argnames=("loss", "by_client", "batch_size"))
def _evaluation(parts: Tree, cohort: Tree, *, loss: _Static, by_client: bool, batch_size: int) -> Tree:
    model = as_model(loss.loss)

    def score_client(parts: Arrays, data: fx.Sequence, key: jax.Array) -> Totals:
        @jax.jit
        def score_batch(batch: fx.Batch, index: jax.Array) -> Totals:
            params, frozen, model_state = parts.tree
            return score(model, params, frozen, model_state, batch, jax.random.fold_in(key, index), training=False)[0]

        def add(carry: tuple[Totals, jax.Array], batch: fx.Batch) -> tuple[Totals, jax.Array]:
            totals, index = carry
            return totals.plus(score_batch(batch, index)), index + 1

        batches, first = data.batches(batch_size), jnp.int32(0)
        with jax.disable_jit(False):
            zero = jax.eval_shape(score_batch, jax.eval_shape(batches.element, first), first)
        totals: Totals = fx.sequence_reduce(batches, (jax.tree.map(jnp.zeros_like, zero), first), add)[0]
        return totals

    keys = fx.federated_keys(fx.federated_value(jax.random.key(0), fx.SERVER))
    totals = fx.federated_map(score_client, fx.federated_broadcast(parts), cohort, keys)
    return fx.federated_map(Totals.means, totals if by_client else fx.federated_sum(totals))
