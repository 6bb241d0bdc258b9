"""What the library needs to know of a model, and how its per-row results add up."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedexec import language as fx
from fedexec.language import Tree
from fedexec.learning._algorithm import ids_of

Loss = Callable[[Tree, Tree, jax.Array], jax.Array]
"""`loss(params, rows, key)`, with one result for each row."""

COUNTS = ("examples", "clients", "dropped_clients")


class Output(NamedTuple):
    """What a model makes of one batch.

    Attributes:
        loss: One value for each row.
        model_state: The new model state, or None to keep it.
        metrics: A dict of arrays with one entry for each row. They are averaged as the loss is.
        weight: How much each row counts (its tokens, say). The default is 1.
    """

    loss: jax.Array
    model_state: Tree = None
    metrics: Mapping[str, jax.Array] | None = None
    weight: jax.Array | None = None


@dataclass(frozen=True)
class Model:
    """Wraps `apply(params, model_state, batch, key, *, training) -> Output`.

    `batch.rows` holds the data, and `batch.mask` is false on padding. With frozen parameters, `params` is the pair
    `(trainable, frozen)`. `derive(means)` is an optional JAX function that gives more metrics from the mean loss and
    metrics, for those that are not means themselves, such as perplexity or F1.
    """

    apply: Callable[..., Output]
    derive: Callable[[dict[str, jax.Array]], Mapping[str, jax.Array]] | None = None

    def report(self, totals: "Totals") -> dict[str, jax.Array]:
        means = totals.means()
        return means | (_own_metrics(self.derive(dict(means))) if self.derive else {})


class Totals(NamedTuple):
    """Weighted sums over rows, from which means follow."""

    sums: dict[str, jax.Array]
    """Of the loss and of each metric."""
    weight: jax.Array
    examples: jax.Array
    """The number of rows, as a float so that it cannot overflow."""

    def plus(self, other: "Totals") -> "Totals":
        added: Totals = jax.tree.map(jnp.add, self, other)
        return added

    def means(self) -> dict[str, jax.Array]:
        """Over no rows, each is NaN."""
        return {name: total / self.weight for name, total in self.sums.items()} | {"examples": self.examples}


def as_model(loss: Loss | Model) -> Model:
    if isinstance(loss, Model):
        return loss
    try:
        inspect.signature(loss).bind("params", "rows", "key")
    except TypeError as error:
        raise fx.FederatedTypeError(
            f"Expected a loss function or an fx.learning.Model, but got {loss!r:.80}: {error}.\n"
            "Pass loss(params, rows, key), which returns one loss for each row."
        ) from None
    return Model(lambda params, model_state, batch, key, *, training: Output(loss(params, batch.rows, key)))


def score(
    model: Model, params: Tree, frozen: Tree, model_state: Tree, batch: fx.Batch, key: jax.Array, *, training: bool
) -> tuple[Totals, Tree]:
    """The totals of the batch's real rows, and the new model state."""
    output = model.apply(params if frozen is None else (params, frozen), model_state, batch, key, training=training)
    if not isinstance(output, Output):
        raise fx.FederatedTypeError(
            f"A Model's apply returned a {type(output).__name__}.\nReturn fx.learning.Output(loss, ...)."
        )
    metrics = _own_metrics(output.metrics or {})
    rows = batch.mask.astype(jnp.float32)
    weights = rows if output.weight is None else jnp.where(batch.mask, _per_row("weight", output.weight, batch), 0)

    def weighted_sum(values: jax.Array) -> jax.Array:
        scale = weights.reshape(-1, *[1] * (values.ndim - 1))
        return jnp.where(scale != 0, values * scale, 0).sum(0)

    sums = {"loss": weighted_sum(_per_row("loss", output.loss, batch))}
    sums |= {name: weighted_sum(_per_row(name, values, batch, any_rank=True)) for name, values in metrics.items()}
    return Totals(sums, weights.sum(), rows.sum()), model_state if output.model_state is None else output.model_state


def to_python(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Scalars as Python numbers, which print and serialise well."""
    converted = jax.tree.map(lambda x: x.item() if x.ndim == 0 else x, jax.tree.map(np.asarray, dict(metrics)))
    return {name: int(value) if name in COUNTS else value for name, value in converted.items()}


def by_id(metrics: fx.ClientValues) -> dict[Any, dict[str, Any]]:
    """Each client's dict, by its id or, if it has none, by its position."""
    stacked = {name: column.astype(int) if name in COUNTS else column for name, column in metrics.stacked().items()}
    rows = zip(*[column.tolist() if column.ndim == 1 else column for column in stacked.values()], strict=True)
    return {client: dict(zip(stacked, row, strict=True)) for client, row in zip(ids_of(metrics), rows, strict=True)}


def _own_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    if taken := metrics.keys() & {"loss", "round", "epsilon", "by_client", *COUNTS}:
        raise fx.FederatedTypeError(f"The library reports {sorted(taken)} itself.\nGive your metrics other names.")
    return dict(metrics)


def _per_row(name: str, values: Any, batch: fx.Batch, any_rank: bool = False) -> Any:
    values = jnp.asarray(values)
    if (values.shape[:1] if any_rank else values.shape) != batch.mask.shape:
        raise fx.FederatedTypeError(
            f"The model's `{name}` needs one value for each row.\n"
            f"  expected: shape {batch.mask.shape}\n  got:      shape {values.shape}\n"
            "Do not average over the batch: the library does that, and leaves out the padding."
        )
    return values if values.dtype == jnp.float64 else values.astype(jnp.float32)
