"""The built-in aggregates, each as the zero, accumulate, merge and report of a `federated_aggregate`.

The functions work on flat tuples of arrays. An executor folds in blocks, which is what keeps float sums accurate.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedexec.compiler._program import Atoms
from fedexec.language._check import check
from fedexec.language._exact import add_counting_wraps, overflow_message, summing_dtype
from fedexec.language._types import TensorType

_COUNT = TensorType((), np.dtype("int32"))


@dataclass(frozen=True)
class Monoid:
    """Accumulating is `merge(state, lift(values))`."""

    zero: Atoms
    lift: Callable[[Atoms], Atoms]
    merge: Callable[[Atoms, Atoms], Atoms]
    report: Callable[[Atoms], Atoms]


def total(name: str, types: tuple[TensorType, ...]) -> Monoid:
    """The state is each array's sum, and then the wraps of each integer one."""
    dtypes = [summing_dtype(atom.dtype) for atom in types]
    integers = [index for index, atom in enumerate(types) if jnp.issubdtype(atom.dtype, jnp.integer)]
    no_wraps = tuple(_full(types[index].shape, 0, np.int32) for index in integers)

    def lift(values: Atoms) -> Atoms:
        wraps = [jnp.zeros(zero.shape, zero.dtype) for zero in no_wraps]
        return (*[value.astype(dtype) for value, dtype in zip(values, dtypes, strict=True)], *wraps)

    def merge(a: Atoms, b: Atoms) -> Atoms:
        merged = [x + y for x, y in zip(a, b, strict=True)]
        for slot, index in enumerate(integers, len(types)):
            merged[slot] += add_counting_wraps(a[index], b[index])[1]
        return tuple(merged)

    def report(state: Atoms) -> Atoms:
        for slot, index in enumerate(integers, len(types)):
            check(state[slot] == 0, overflow_message(name, types[index].dtype))
        return tuple(value.astype(atom.dtype) for value, atom in zip(state, types, strict=False))

    zeros = tuple(_full(atom.shape, 0, dtype) for atom, dtype in zip(types, dtypes, strict=True))
    return Monoid(zeros + no_wraps, lift, merge, report)


def mean(types: tuple[TensorType, ...], weight: TensorType | None) -> Monoid:
    weight_type = weight or _COUNT
    is_counted = jnp.issubdtype(weight_type.dtype, jnp.integer)
    least = np.dtype("float32") if is_counted else summing_dtype(weight_type.dtype)
    dtypes = [np.promote_types(summing_dtype(atom.dtype), least) for atom in types]
    scaled = tuple(TensorType(atom.shape, dtype) for atom, dtype in zip(types, dtypes, strict=True))
    sums = total("federated_mean", (*scaled, weight_type))

    def lift(values: Atoms) -> Atoms:
        if weight is None:
            return sums.lift((*values, jnp.ones((), jnp.int32)))
        *arrays, scale = values
        products = [x.astype(dtype) * scale.astype(dtype) for x, dtype in zip(arrays, dtypes, strict=True)]
        return sums.lift((*[jnp.where(scale != 0, product, 0) for product in products], scale))

    def report(state: Atoms) -> Atoms:
        def divisor(dtype: Any) -> Any:
            wrapped = state[len(types)].astype(dtype)
            return (
                wrapped + state[-1].astype(dtype) * 2.0 ** np.iinfo(weight_type.dtype).bits if is_counted else wrapped
            )

        if weight is None:
            check(divisor(least) != 0, _no_clients("federated_mean"))
        else:
            check(
                divisor(least) != 0,
                "The total weight of federated_mean is zero, or it has no clients. Give some client a weight",
            )
        return tuple((x / divisor(x.dtype)).astype(atom.dtype) for x, atom in zip(state, types, strict=False))

    return replace(sums, lift=lift, report=report)


def extreme(name: str, types: tuple[TensorType, ...]) -> Monoid:
    """The state ends with whether any client was seen."""
    is_min = name == "federated_min"
    choose = jnp.minimum if is_min else jnp.maximum

    def neutral(dtype: Any) -> Any:
        if jnp.issubdtype(dtype, jnp.integer):
            return np.iinfo(dtype).max if is_min else np.iinfo(dtype).min
        return np.inf if is_min else -np.inf

    def report(state: Atoms) -> Atoms:
        check(state[-1], _no_clients(name))
        return state[:-1]

    return Monoid(
        (*[_full(atom.shape, neutral(atom.dtype), atom.dtype) for atom in types], np.False_),
        lambda values: (*values, jnp.asarray(True)),
        lambda a, b: (*map(choose, a[:-1], b[:-1]), a[-1] | b[-1]),
        report,
    )


def bounded_total(name: str, types: tuple[TensorType, ...], bounds: tuple[int, ...]) -> Monoid:
    sums = total(name, types)

    def lift(values: Atoms) -> Atoms:
        for value, bound in zip(values, bounds, strict=True):
            limit = np.asarray(min(bound, np.iinfo(value.dtype).max), value.dtype)
            message = f"An input of {name} is outside its bounds, [0, {bound}]. Clip the inputs, or raise the bound"
            check((value >= 0) & (value <= limit), message)
        return sums.lift(values)

    return replace(sums, lift=lift)


def modular_total(types: tuple[TensorType, ...], moduli: tuple[int, ...]) -> Monoid:
    largest = [np.asarray(modulus - 1, atom.dtype) for atom, modulus in zip(types, moduli, strict=True)]

    def reduce(value: Any, top: Any) -> Any:
        # A modulus just past the dtype's range is a power of two.
        return value & top if top == np.iinfo(top.dtype).max else value % (top + top.dtype.type(1))

    def add(a: Any, b: Any, top: Any) -> Any:
        room = top - b
        return jnp.where(a > room, a - room - 1, a + b)

    return Monoid(
        tuple(_full(atom.shape, 0, atom.dtype) for atom in types),
        lambda values: tuple(map(reduce, values, largest)),
        lambda a, b: tuple(map(add, a, b, largest)),
        lambda state: state,
    )


def _full(shape: tuple[int, ...], value: Any, dtype: Any) -> Any:
    return np.broadcast_to(np.asarray(value, dtype), shape)


def _no_clients(name: str) -> str:
    return f"{name} over no clients has no value. Pass at least one client"
