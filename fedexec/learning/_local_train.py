"""The one loop in which a client trains."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedexec import language as fx
from fedexec.language import Tree
from fedexec.learning._model import Loss, Model, Totals, as_model, score
from fedexec.learning._pytrees import Arrays, overlaid, trainable


class LocalResult(NamedTuple):
    """What a client ends with.

    Attributes:
        params: The trained parameters.
        model_state: The model's state after the last step.
        steps: How many steps were taken.
        totals: Sums over all rows trained on. `totals.means()` gives the loss and the metrics.
        optimizer_state: The optimiser's state after the last step.
    """

    params: Tree
    model_state: Tree
    steps: jax.Array
    totals: Totals
    optimizer_state: Tree


def local_train(
    loss: Loss | Model,
    params: Tree,
    data: fx.Sequence,
    key: jax.Array,
    *,
    optimizer: optax.GradientTransformation,
    batch_size: int,
    epochs: Any = 1,
    shuffle: bool = True,
    max_steps: Any = None,
    model_state: Tree = None,
    frozen: Tree = None,
    gradient_hook: Callable[[Tree, Tree], Tree] | None = None,
) -> LocalResult:
    """Trains on one client's `data`, from a fresh optimiser state. For use inside a local function.

    Each step descends the weighted mean loss of a batch's real rows. `epochs` and `max_steps` may be traced.
    `gradient_hook(gradients, params)` returns the gradients to use instead; it sees the float arrays only.
    An optimiser that takes extra arguments gets the batch's total `weight`.
    """
    model, optimizer = as_model(loss), optax.with_extra_args_support(optimizer)
    shuffle_key, model_key = jax.random.split(key)
    batches = data.batches(batch_size, shuffle_key if shuffle else None, epochs, max_steps)

    def objective(floats: Tree, state: Arrays, batch: fx.Batch, step: Any) -> tuple[jax.Array, tuple[Totals, Arrays]]:
        whole, step_key = overlaid(params, floats), jax.random.fold_in(model_key, step)
        totals, new_state = score(model, whole, frozen, state.tree, batch, step_key, training=True)
        _require_same_state(state, Arrays.of(new_state))
        return totals.sums["loss"] / jnp.where(totals.weight != 0, totals.weight, 1), (totals, Arrays.of(new_state))

    # As one jitted function, the model is traced once for both its types and the loop.
    differentiate = jax.jit(jax.grad(objective, has_aux=True))

    def train_step(carry: Tree, batch: fx.Batch) -> Tree:
        floats, optimizer_state, state, totals, step = carry
        gradients, (batch_totals, state) = differentiate(floats, state, batch, step)
        gradients = jax.tree.map(jnp.conj, gradients)  # descent for complex parameters
        if gradient_hook:
            gradients = gradient_hook(gradients, floats)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, floats, weight=batch_totals.weight)
        return optax.apply_updates(floats, updates), optimizer_state, state, totals.plus(batch_totals), step + 1

    floats, state, first = trainable(params), Arrays.of(model_state), jnp.int32(0)
    with jax.disable_jit(False):
        _, (totals, _) = jax.eval_shape(differentiate, floats, state, jax.eval_shape(batches.element, first), first)
    start = (floats, optimizer.init(floats), state, jax.tree.map(jnp.zeros_like, totals), first)
    floats, optimizer_state, state, totals, steps = fx.sequence_reduce(batches, start, train_step)
    return LocalResult(overlaid(params, floats), state.tree, steps, totals, optimizer_state)


def _require_same_state(old: Arrays, new: Arrays) -> None:
    if (old.structure, list(map(jnp.shape, old.arrays))) != (new.structure, list(map(jnp.shape, new.arrays))):
        shapes = [jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), state.tree) for state in (old, new)]
        raise fx.FederatedTypeError(
            f"The model must return its state in the form that it got it.\n  expected: {shapes[0]}\n"
            f"  got:      {shapes[1]}\nPass the initial state as init(params, model_state=...)."
        )
