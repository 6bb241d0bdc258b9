"""The JAX settings that change results. They are per thread, so each call carries its caller's along."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import jax

_SWITCHES: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)


@dataclass(frozen=True)
class Settings:
    values: tuple[object, ...]

    @classmethod
    def current(cls) -> "Settings":
        return cls(tuple([switch.value for switch in _SWITCHES]))

    @property
    def x64(self) -> bool:
        return bool(self.values[0])

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for switch, value in zip(_SWITCHES, self.values, strict=True):
                if switch.value != value:
                    stack.enter_context(switch(value))
            yield


def interpreting() -> bool:
    """Whether JAX runs control flow in Python, on real values."""
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined, unused-ignore]
