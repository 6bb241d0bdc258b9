import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedexec as fx
from fedexec.compiler import Kind, compile_graph
from fedexec.language._graph import Ref
from tests.support import ragged, run

FLOATS = fx.at_clients([1.0, 2.0, 4.0])


def variance(x):
    centred = fx.federated_map(jnp.subtract, x, fx.federated_broadcast(fx.federated_mean(x)))
    return fx.federated_mean(fx.federated_map(jnp.square, centred)), fx.federated_max(x)


def graph_of(function, *args):
    return fx.federated_computation(function).trace(*(args or [FLOATS]))


def calls(graph, eager=False):
    """The plan's intrinsic calls."""
    return [
        f"{step.kind.value.removeprefix('federated_')}@{step.placement}"
        for step in compile_graph(graph, eager=eager).instructions
        if step.kind.value.startswith("federated_")
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": (Ref(3, 0),)}, "cycle"),
        ({"inputs": (Ref(99, 0),)}, "unknown node v99"),
        ({"inputs": (Ref(0, 1),)}, r"unknown node v0\[1\]"),
        ({"op": "federated_magic"}, "unknown kind"),
        ({"id": 0}, "has the id of"),
        ({"functions": (fx.federated_computation(fx.federated_sum),)}, "not local"),
    ],
)
def test_an_invalid_graph_is_refused_with_the_node_and_its_line(changes, message):
    graph = graph_of(variance)
    nodes = tuple(dataclasses.replace(node, **changes) if node.id == 1 else node for node in graph.nodes)
    with pytest.raises(fx.FederatedTypeError, match=message) as caught:
        compile_graph(dataclasses.replace(graph, nodes=nodes))
    assert "at test_graphs.py:" in str(caught.value)


def test_the_order_does_not_depend_on_how_nodes_are_listed():
    graph = graph_of(variance)

    def origins(nodes):
        plan = compile_graph(dataclasses.replace(graph, nodes=tuple(nodes)), eager=True)
        return [function.origin for step in plan.instructions for function in step.functions]

    for seed in range(5):
        assert origins(random.Random(seed).sample(graph.nodes, len(graph.nodes))) == origins(graph.nodes)


def test_maps_fold_into_aggregates_and_independent_aggregates_join():
    assert calls(graph_of(variance)) == ["aggregate@SERVER"] * 2
    assert calls(graph_of(variance), eager=True).count("aggregate@SERVER") == 3
    assert calls(graph_of(variance), eager=True).count("map@CLIENTS") == 2


def test_a_chain_of_maps_is_one_map_even_if_it_is_also_aggregated():
    def body(x):
        y = fx.federated_map(jnp.sin, fx.federated_map(jnp.cos, x))
        return y, fx.federated_sum(fx.federated_map(jnp.exp, y))

    assert calls(graph_of(body)) == ["map@CLIENTS", "aggregate@SERVER"]


def test_a_secure_sum_is_never_joined():
    def body(x):
        return fx.federated_sum(x), fx.federated_secure_sum(x, 9), fx.federated_max(x)

    assert calls(graph_of(body, fx.at_clients([1]))) == ["aggregate@SERVER", "secure_sum@SERVER", "map@SERVER"]


def test_dead_nodes_are_dropped(runtime):
    def body(x):
        fx.federated_mean(fx.federated_map(jnp.sin, x))  # an error with no clients, if it ran
        return fx.federated_sum(x)

    assert run(body, fx.at_clients([], like=0.0)) == 0
    assert calls(graph_of(body), eager=True) == ["aggregate@SERVER"]


def test_a_fed_avg_round_is_one_aggregate():
    plans = []

    class Recording(fx.Runtime):
        def execute(self, prepare):
            plans.append(calls(prepare(())[0]))
            return super().execute(prepare)

    algorithm = fx.learning.fed_avg(lambda w, rows, key: (rows - w) ** 2, optax.sgd(0.1), batch_size=2)
    with Recording(fx.executors.FederatingExecutor()):
        algorithm.step(algorithm.init(jnp.zeros(())), ragged([1, 2]))
    assert plans == [["map@SERVER", "aggregate@SERVER", "map@SERVER"]]


def test_only_what_clients_read_is_broadcast():
    def body(state, x):
        return fx.federated_sum(fx.federated_map(jnp.add, fx.federated_broadcast(state)["b"], x))

    (aggregate,) = [
        step
        for step in compile_graph(graph_of(body, {"a": 1.0, "b": 2.0}, FLOATS)).instructions
        if step.kind is Kind.AGGREGATE
    ]
    assert [operand.atoms for operand in aggregate.operands if operand.broadcast] == [(1,)]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["bare", "jit"])
def test_large_constants_are_arguments_and_not_part_of_the_executable(wrap):
    def weighted(table):
        return run(lambda x: fx.federated_sum(fx.federated_map(wrap(lambda v: (table * v).sum()), x)), FLOATS)

    with fx.local(children=2) as runtime:
        assert weighted(np.ones(10_000, np.float32)) == 70_000
        compiled = runtime.stats()["compilations"]
        assert weighted(np.full(10_000, 2, np.float32)) == 140_000
        assert runtime.stats()["compilations"] == compiled


def test_functions_that_differ_only_in_a_small_constant_or_a_callback_stay_apart():
    def mapped(function):
        return list(run(lambda x: fx.federated_map(function, x), FLOATS))

    def calling(host):
        return lambda v: jax.pure_callback(host, jax.ShapeDtypeStruct((), np.float32), v)

    for scale in (2, 3):
        table = jnp.full(200, scale, np.float32)
        assert mapped(lambda v, table=table: table[v.astype(int)] * v) == [scale, 2 * scale, 4 * scale]
        assert mapped(calling(lambda v, scale=scale: np.asarray(v) + scale)) == [1 + scale, 2 + scale, 4 + scale]


def test_a_failure_at_run_time_names_the_node_and_its_line(runtime):
    def explode(value):
        raise OSError("the disk is on fire")

    def body(x):
        return fx.federated_sum(fx.federated_map(lambda v: jax.pure_callback(explode, v, v), x))

    with pytest.raises(fx.ExecutionError, match=r"(?s)federated_map v1 at test_graphs\.py:\d+.*on fire") as caught:
        run(body, FLOATS)
    assert caught.value.__cause__ is not None
