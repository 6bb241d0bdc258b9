"""Every way to spell a seed."""

from typing import Any

import jax
import numpy as np

from fedexec.language._columns import Stacked


def generator(seed: Any) -> np.random.Generator:
    """From whatever NumPy takes, or from a JAX integer or key."""
    return np.random.default_rng(Stacked.of(seed).data.tolist() if isinstance(seed, jax.Array) else seed)
