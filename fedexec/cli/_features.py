"""Which columns a model uses, and how each becomes inputs. All figures are federated, from the training rows."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedexec as fx

Feature = dict[str, Any]
"""`column`, and either `categories` or the `mean` and `scale` of each of its values."""

_MOST_CATEGORIES = 200
_IDENTIFIER = re.compile(r"(.*[\W_])?(?i:id|uuid)|.*[a-z](Id|ID)|(?i:index|column 1|unnamed: 0|__index_level_\d+__)")


def chosen_features(
    train: fx.data.FederatedDataset, names: list[str], asked_for: bool
) -> tuple[list[Feature], dict[str, str]]:
    """The features, and for each column that is left out, why. Columns that were `asked_for` may be identifiers."""
    columns = train.schema["columns"] if train.schema else {}
    counts, means, variances = jax.device_get(
        fx.analytics.moments(train.all(), of=lambda row: {x: _finite(row[x]) for x in names})
    )
    features, left_out = [], {}
    for name in names:
        categories, deviation = (
            columns.get(name, {}).get("categories"),
            np.nan_to_num(np.sqrt(variances[name]), posinf=0),
        )
        if not asked_for and _IDENTIFIER.fullmatch(name):
            left_out[name] = "an identifier"
        elif not deviation.any():
            left_out[name] = "constant" if counts[name].any() else "empty"
        elif categories is not None and len(categories) > _MOST_CATEGORIES:
            left_out[name] = f"over {_MOST_CATEGORIES} categories"
        elif categories is not None:
            features.append({"column": name, "categories": categories})
        else:
            # One scale for a whole image keeps its rarely lit pixels from dominating.
            scale = np.full(deviation.shape, np.sqrt(np.mean(deviation**2))) if deviation.ndim > 1 else deviation
            mean, scale = np.nan_to_num(means[name]).ravel().tolist(), np.where(scale > 0, scale, 1).ravel().tolist()
            features.append({"column": name, "mean": mean, "scale": scale})
    return features, left_out


def width_of(features: list[Feature]) -> int:
    return sum(len(feature["categories" if "categories" in feature else "mean"]) for feature in features)


def inputs(features: list[Feature], rows: dict[str, jax.Array]) -> jax.Array:
    """A missing number becomes its mean, and a missing category has none of its inputs set."""

    def encoded(feature: Feature) -> jax.Array:
        values = _finite(rows[feature["column"]])
        values = values.reshape(len(values), math.prod(values.shape[1:]))
        if "categories" in feature:
            return (values == np.arange(len(feature["categories"]))).astype(jnp.float32)
        return jnp.nan_to_num((values - np.float32(feature["mean"])) / np.float32(feature["scale"]))

    return jnp.concatenate(list(map(encoded, features)), 1)


def _finite(values: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(values), values.astype(jnp.float32), jnp.nan)
