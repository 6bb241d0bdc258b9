"""What many tests share."""

import time

import jax
import numpy as np
import pytest

import fedexec as fx

STACKS = {
    "eager": lambda: fx.local(eager=True),
    "flat": lambda: fx.local(children=0),
    "one child": lambda: fx.local(children=1),
    "two children": lambda: fx.local(children=2),
    "five children": lambda: fx.local(children=5),
    "tree": lambda: fx.compose([fx.local(children=2), fx.local(children=0), fx.local(children=3)]),
}


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


def seeds(quick, in_all):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(in_all)]


def run(function, *args):
    return fx.federated_computation(function)(*args)


def ragged(*rows, dtype=np.float32, ids=None):
    return fx.at_clients([fx.sequence(np.asarray(one, dtype)) for one in rows], ids=ids)


def plain(value):
    """`value` as NumPy arrays in plain containers."""

    def convert(leaf):
        if isinstance(leaf, fx.ClientValues):
            return {"clients": [plain(member) for member in leaf]}
        if isinstance(leaf, fx.Sequence):
            return {"rows": plain(leaf.rows)}
        is_key = hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return jax.tree.map(convert, value, is_leaf=lambda node: isinstance(node, fx.Sequence))


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    """Structure, shapes, dtypes and integers must match exactly."""
    (actual, structure), (expected, wanted) = jax.tree.flatten(plain(actual)), jax.tree.flatten(plain(expected))
    assert structure == wanted
    for a, b in zip(actual, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if a.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        else:
            np.testing.assert_allclose(a.astype(np.complex128), b.astype(np.complex128), rtol=rtol, atol=atol)
