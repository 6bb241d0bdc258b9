import dataclasses
import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedexec as fx
from tests.support import assert_close, ragged, run

FLOATS = fx.at_clients([1.0, 2.0, 4.0])


def test_a_computation_is_traced_once_for_each_type():
    traces = []

    @fx.federated_computation
    def total(values):
        traces.append(str(values.type))
        return fx.federated_sum(values)

    assert total(FLOATS) == 7
    assert total(fx.at_clients([5.0] * 20)) == 100
    assert total(fx.at_clients(stacked=np.ones((2, 10), np.float32))).shape == (10,)
    assert traces == ["{float32}@CLIENTS", "{float32[10]}@CLIENTS"]


def test_static_arguments_stay_python_values():
    @fx.federated_computation(static_argnames="power")
    def powers(values, power, offset=1):
        return fx.federated_sum(fx.federated_map(lambda x: x**power + offset, values)) if power else 0

    assert (powers(FLOATS, 2), powers(FLOATS, power=1), powers(values=FLOATS, power=0)) == (24, 10, 0)
    with pytest.raises(fx.FederatedTypeError, match=r"`power`.*not hashable"):
        powers(FLOATS, [2])
    with pytest.raises(fx.FederatedTypeError, match="does not take"):
        fx.federated_computation(lambda x: x, static_argnames="y")


def test_the_graph_prints_without_running():
    @fx.federated_computation
    def scaled(scale, values):
        def multiply(a, b):
            fx.check(False, "it ran")
            return a * b

        return fx.federated_mean(fx.federated_map(multiply, fx.federated_broadcast(scale), values))

    lines = [line.partition("  #")[0].strip() for line in str(scaled.trace(2.0, FLOATS)).splitlines()]
    assert lines == [
        "computation scaled -> float32@SERVER",
        "v0: float32@SERVER = argument(scale)",
        "v1: {float32}@CLIENTS = argument(values)",
        "v2: {float32}@CLIENTS = federated_broadcast(v0)",
        "v3: {float32}@CLIENTS = federated_map(multiply, v2, v1)",
        "v4: float32@SERVER = federated_mean(v3)",
        "return v4",
    ]


class Pair(NamedTuple):
    left: jax.Array
    right: dict


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Labelled:
    pair: Pair
    label: str = dataclasses.field(metadata={"static": True})


def test_values_index_and_unpack_like_their_pytrees(runtime):
    def body(state):
        left, right = state.pair
        assert (state.label, len(state.pair), list(right)) == ("a", 2, ["x", "y"])
        assert str(right.type) == "{'x': int32, 'y': float32[2]}@SERVER"
        return state.pair._replace(left=right["x"], right=dict(right.items())), state.pair[-2], left

    right = {"x": np.int32(2), "y": np.ones(2, np.float32)}
    result = run(body, Labelled(Pair(1.0, right), "a"))
    assert_close(result, (Pair(np.int32(2), right), np.float32(1), np.float32(1)))


def test_an_argument_may_mix_placements_and_hold_none(runtime):
    def body(arguments, weight):
        offset = fx.federated_broadcast(arguments["offset"])
        return fx.federated_mean(fx.federated_map(jnp.add, arguments["values"], offset), weight)

    assert run(body, {"offset": 1.0, "values": fx.at_clients([1.0, 3.0])}, None) == 3


def test_computations_call_one_another(runtime):
    @fx.federated_computation
    def shifted_total(shift, pair):
        assert str(pair.type) == "{(float32, float32)}@CLIENTS"
        return fx.federated_sum(fx.federated_map(lambda s, p: s + p[0] * p[1], fx.federated_broadcast(shift), pair))

    assert run(lambda x: shifted_total(shifted_total(1.0, (x, x)), (x, x)), FLOATS) == 24 * 3 + 21


def test_functions_made_in_a_loop_keep_their_own_variables(runtime):
    def body(values):
        for step in (1, 10, 100):

            def shift(x):
                return x + step  # noqa: B023

            values = fx.federated_map(jax.jit(lambda x: shift(x)), values)
        return values

    assert list(run(body, FLOATS)) == [112, 113, 115]


def test_a_type_error_names_the_intrinsic_both_types_the_line_and_the_fix():
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(TypeError) as caught:
        run(lambda x: fx.federated_mean(x), np.ones(10, np.float32))
    assert isinstance(caught.value, fx.FederatedTypeError)
    assert str(caught.value).splitlines()[:3] == [
        "federated_mean needs a value placed at the clients.",
        "  expected: {float32[10]}@CLIENTS",
        f"  got:      float32[10]@SERVER   (argument `value`, test_tracing.py:{line})",
    ]
    assert "federated_map" in str(caught.value).splitlines()[3]


total = fx.federated_computation(fx.federated_sum)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda s, c: c + 1, "Arithmetic.*federated_map"),
        (lambda s, c: np.ones(2) * s, "federated_map"),
        (lambda s, c: s == 1, "Arithmetic"),
        (lambda s, c: jnp.sin(c), "federated_map"),
        (lambda s, c: jnp.mean(c), "federated_map"),
        (lambda s, c: c.astype("int32"), "no `.astype`.*federated_map"),
        (lambda s, c: c[0], "Indexing.*federated_map"),
        (lambda s, c: fx.federated_zip({"a": c})["b"], "no element 'b'"),
        (lambda s, c: s if s else c, "`if`"),
        (lambda s, c: fx.federated_map(jnp.add, s, c), "share one placement.*federated_broadcast"),
        (lambda s, c: fx.federated_map(jnp.add, c, 1.0), "federated_value"),
        (lambda s, c: fx.federated_map(c, jnp.sin), "order of the arguments"),
        (lambda s, c: fx.federated_map(jnp.sin), "federated_eval"),
        (lambda s, c: fx.federated_map(lambda x: x + s, c), "one more argument"),
        (lambda s, c: fx.federated_map(lambda x: c, c), "one more argument"),
        (lambda s, c: fx.federated_map(lambda x: fx.federated_sum(x), c), "inside a local function"),
        (lambda s, c: fx.federated_map(total, c), "inside a local function"),
        (lambda s, c: fx.federated_map(lambda x: x if x > 0 else -x, c), "could not trace `fn`.*lax.cond"),
        (lambda s, c: fx.federated_map(lambda x: "text", c), "could not trace"),
        (lambda s, c: fx.federated_broadcast(c), "at the server.*Aggregate"),
        (lambda s, c: fx.federated_sum(FLOATS), "as an argument"),
        (lambda s, c: fx.federated_value(1, "CLIENTS"), "fx.CLIENTS"),
        (lambda s, c: fx.federated_keys(s), "random key"),
        (lambda s, c: fx.federated_aggregate(c, s, jnp.add, jnp.add, abs), "constant.*zeros_like"),
        (lambda s, c: fx.sequence_sum(c), "needs a sequence"),
        (lambda s, c: "text", "numbers"),
    ],
)
def test_mistakes_are_explained_while_tracing(body, message):
    with pytest.raises(fx.FederatedTypeError, match=f"(?s){message}") as caught:
        fx.federated_computation(body).trace(1.0, FLOATS)
    assert "test_tracing.py:" in str(caught.value)


def test_a_failure_in_a_local_function_is_chained():
    with pytest.raises(fx.FederatedTypeError, match=r"federated_map.*\(float32\)") as caught:
        run(lambda x: fx.federated_map(lambda v: {}["missing"], x), FLOATS)
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_value_cannot_leave_its_trace():
    escaped = []
    run(lambda x: escaped.append(x), FLOATS)
    for use in (total, fx.federated_sum, bool, lambda value: run(lambda x: value, 1.0), lambda value: value + 1):
        with pytest.raises(fx.FederatedTypeError, match=r"outside (the|any) trace"):
            use(escaped[0])


def test_a_computation_cannot_run_under_a_jax_transformation():
    with pytest.raises(fx.FederatedTypeError, match=r"outside jax\.jit"):
        jax.grad(lambda x: run(lambda y: y, x))(1.0)


@pytest.mark.parametrize(
    "intrinsic", [fx.federated_broadcast, lambda x: fx.federated_collect(fx.federated_broadcast(x))]
)
def test_a_call_that_needs_clients_must_have_some(intrinsic):
    with pytest.raises(fx.FederatedTypeError, match="no client argument"):
        run(intrinsic, 1.0)


def test_sequences_print_with_a_star():
    assert str(ragged([[1, 2]], [[3, 4], [5, 6]]).type) == "{float32[2]*}@CLIENTS"


@pytest.mark.parametrize(
    "change", [lambda s: s.update(a=s["b"]), lambda s: s.__setitem__("a", s["b"]), lambda s: setattr(s, "a", s["b"])]
)
def test_a_traced_value_cannot_be_changed_in_place(change):
    with pytest.raises(fx.FederatedTypeError, match="in place"):
        fx.federated_computation(change)({"a": 1.0, "b": 2.0})


def test_a_traced_dict_can_be_extended():
    assert fx.federated_computation(lambda s: s | {"a": s["b"]})({"a": 1.0, "b": 2.0}) == {"a": 2, "b": 2}


def test_a_first_call_under_jit_caches_no_tracer():
    total = fx.federated_computation(lambda x: fx.federated_aggregate(x, 0.0, jnp.add, jnp.add, jnp.abs))
    values = fx.at_clients([1.0, 2.0])
    assert (jax.jit(lambda w: w * total(values))(2.0), total(values)) == (6, 3)
