"""Each CPU rewrite against plain JAX, on seeded random cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params

import fedexec as fx
from fedexec.compiler import _kernels
from fedexec.compiler._cpu_rewrites import CPU_RULES
from fedexec.compiler._interpreter import Interpreter
from tests.support import assert_close, run, seeds


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def rewritten(function, *args):
    """The results under the CPU rules, and every equation that computes them."""
    closed = jax.make_jaxpr(function)(*args)
    traced = jax.jit(lambda *xs: Interpreter(CPU_RULES).run(closed.jaxpr, closed.consts, xs)[0]).trace(*args)
    return traced.lower().compile()(*args), list(equations(traced.jaxpr.jaxpr))


def slow_operations(found):
    def is_slow(equation):
        if equation.primitive.name == "conv_general_dilated":
            lhs, rhs, out = equation.params["dimension_numbers"]
            rank = len(lhs)
            return equation.params["feature_group_count"] > 1 or (lhs, rhs, out) != (
                last := (0, rank - 1, *range(1, rank - 1)),
                (rank - 1, rank - 2, *range(rank - 2)),
                last,
            )
        return equation.primitive.name == "select_and_scatter_add"

    return [equation.primitive.name for equation in found if is_slow(equation)]


def with_gradients(function):
    def both(*args):
        result, pull_back = jax.vjp(function, *args)
        return [result, *pull_back(jnp.arange(1, result.size + 1, dtype=result.dtype).reshape(result.shape) % 7 + 1)]

    return both


@pytest.mark.parametrize("seed", seeds(10, 40))
def test_convolutions_and_their_gradients(seed):
    random = np.random.default_rng(seed)
    rank = int(random.integers(1, 4))
    space = "HWD"[:rank]

    def draw(low, high):
        return tuple(random.integers(low, high + 1, rank).tolist())

    feature_groups, batch_groups = [(1, 1), (2, 1), (4, 1), (1, 2)][random.integers(4)]
    layouts = ["".join(random.permutation(list(names + space))) for names in ("NC", "OI", "NC")]
    sizes = {"N": 2, "C": 4} | dict(zip(space, draw(6, 8), strict=True))
    kernel = {"O": 4, "I": 4 // feature_groups} | dict(zip(space, draw(1, 3), strict=True))
    options = (draw(1, 3), list(zip(draw(-1, 2), draw(0, 2), strict=True)), draw(1, 2), draw(1, 2))
    function = with_gradients(
        lambda x, w: lax.conv_general_dilated(x, w, *options, tuple(layouts), feature_groups, batch_groups)
    )
    x = random.integers(-3, 4, [sizes[name] for name in layouts[0]]).astype("f4")
    w = random.integers(-3, 4, [kernel[name] for name in layouts[1]]).astype("f4")

    results, found = rewritten(function, x, w)
    assert_close(results, jax.jit(function)(x, w), rtol=0, atol=0)
    assert slow_operations(found) == []


@pytest.mark.parametrize("seed", seeds(15, 60))
def test_pooling_gradients_with_ties(seed):
    random = np.random.default_rng(seed)
    rank = int(random.integers(1, 5))
    window = random.integers(1, 4 if rank < 4 else 3, rank)
    overlaps = seed % 6 == 0
    strides = np.maximum(window + (-1 if overlaps else random.integers(0, 3, rank)), 1)
    padding = ["VALID", "SAME", random.integers(0, 3, (rank, 2)).tolist()][random.integers(3)]
    start, operation = [(-np.inf, lax.max), (np.inf, lax.min)][random.integers(2)]
    pool = [0, 1, 2] if seed % 3 else [0, 1, np.nan, np.inf, -np.inf]
    x = jnp.asarray(random.choice(pool, random.integers(3, 8, rank)), ["float32", "float16"][seed % 5 == 0])
    function = with_gradients(
        lambda v: lax.reduce_window(v, start, operation, window.tolist(), strides.tolist(), padding)
    )

    results, found = rewritten(function, x)
    assert_close(results, jax.jit(function)(x), rtol=0, atol=0)
    assert overlaps or slow_operations(found) == []


@pytest.mark.parametrize("seed", seeds(3, 12))
def test_narrow_weight_gradients(seed):
    random = np.random.default_rng(seed)
    rows, narrow = int(random.integers(1, 20)), int(random.integers(2, 33))
    inputs, outputs = random.permutation([narrow, 4 * narrow + int(random.integers(50))])
    x, w = (random.integers(-3, 4, shape).astype("f4") for shape in [(rows, inputs), (inputs, outputs)])
    results, found = rewritten(with_gradients(jnp.matmul), x, w)
    assert_close(results, with_gradients(jnp.matmul)(x, w), rtol=0, atol=0)
    assert "optimization_barrier" in [equation.primitive.name for equation in found]


def slow(x):
    def loss(v):
        convolved = lax.conv(v, jnp.arange(8.0).reshape(2, 2, 1, 2) / 8, (1, 1), "SAME")
        return lax.reduce_window(convolved, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").sum()

    return x + jax.grad(loss)(x)


with_jvp = jax.custom_jvp(slow)
with_jvp.defjvp(lambda primals, tangents: (slow(*primals), tangents[0]))
with_vjp = jax.custom_vjp(slow)
with_vjp.defvjp(lambda x: (slow(x), None), lambda _, g: (slow(g),))


def uneven_loop(x):
    def repeat(times):
        return lax.while_loop(lambda c: c[0] < times, lambda c: (c[0] + 1, slow(c[1])), (0, x))[1]

    return jax.vmap(repeat)(jnp.arange(3))


NESTINGS = {
    "jit": jax.jit(jax.jit(slow)),
    "scan": lambda x: lax.scan(lambda c, s: (slow(c) * s + x, c), x, jnp.arange(3.0), reverse=True),
    "while": lambda x: lax.while_loop(
        lambda c: slow(c[1]).sum() * 0 + c[0] < 2, lambda c: (c[0] + 1, slow(c[1])), (0, x)
    ),
    "while under vmap": uneven_loop,
    "cond": lambda x: lax.cond(x.sum() > 0, slow, lambda v: slow(-v), x),
    "platform_dependent": lambda x: lax.platform_dependent(x, tpu=jnp.sin, cpu=slow, default=jnp.cos),
    "custom_jvp": with_jvp,
    "custom_vjp": lambda x: with_vjp(x) + jax.grad(lambda v: with_vjp(v).sum())(x),
    "checkpoint": jax.grad(lambda x: jnp.sin(jax.checkpoint(lambda v: jnp.sin(slow(v)))(x)).sum()),
    "sequence_reduce": lambda x: fx.sequence_reduce(fx.sequence(jnp.arange(2.0)), x, lambda c, s: slow(c) + s),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_rewrites_reach_nested_calls(nesting):
    function, x = NESTINGS[nesting], np.random.default_rng(0).integers(0, 3, (1, 2, 4, 4)).astype("f4")
    assert slow_operations(equations(jax.make_jaxpr(function)(x).jaxpr))
    results, found = rewritten(function, x)
    assert_close(results, jax.tree.leaves(jax.jit(function)(x)), atol=1e-5)
    assert slow_operations(found) == []


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the rewrites are for the CPU")
def test_the_stack_compiles_rewritten_functions(monkeypatch):
    modules, original = [], _kernels.Device._executable
    monkeypatch.setattr(
        _kernels.Device, "_executable", lambda s, m, text, t: modules.append(text) or original(s, m, text, t)
    )
    x = np.ones((1, 2, 4, 4), np.float32)
    assert_close(run(lambda v: fx.federated_sum(fx.federated_map(slow, v)), fx.at_clients([x])), slow(x))
    assert any("convolution" in text for text in modules)
    assert not any("select_and_scatter" in text for text in modules)


@pytest.mark.parametrize("groups", [1, 4])
def test_busy_children_get_right_convolutions_in_long_loops(groups):
    """Without the safeguards, every step from about the 250th on is wrong."""
    random = np.random.default_rng(0)
    shapes = (20, 11, 11, 64), (3, 3, 64, 32), (3, 3, 32 // groups, 32)
    x, first, second = (random.normal(size=shape).astype("f4") for shape in shapes)

    def convolve(x, kernel, groups=1):
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, (1, 1), [(2, 2)] * 2, None, None, layout, groups)

    def checksums(zero):
        def step(carried, _):
            y = rest = convolve(lax.optimization_barrier(x + carried * zero), first)
            for _ in range(4):
                rest = jnp.exp(jnp.tanh(rest)) if groups == 1 else convolve(rest[:2, :4, :4], second, groups)
                rest = lax.optimization_barrier(rest)
            return rest.ravel()[0] * zero, lax.bitcast_convert_type(y, jnp.uint32).sum()

        return lax.scan(step, zero, length=600)[1]

    with fx.local(children=2):
        sums = run(lambda zeros: fx.federated_map(checksums, zeros), fx.at_clients([0.0, 0.0]))
    assert len(np.unique(sums.stacked())) == 1
