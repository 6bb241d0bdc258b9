"""Each algorithm against a NumPy loop that is written from its definition."""

from collections import defaultdict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedexec as fx
from fedexec import aggregators, learning
from tests.regression import CLIENTS, DATA, PARAMS, SIZES, gradient, squared_error, vector
from tests.support import assert_close

COHORTS = ["abcdef", "eca", "c", "fdba"]
BATCH, RATE = 3, 0.05
OPTIONS = {"batch_size": BATCH, "shuffle": False}

close = partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5)


def descend(point, client, epochs=1, rate=RATE, momentum=0.0, extra=lambda point: 0, most=None):
    """The client's last point, and its number of steps."""
    starts, velocity = ([*range(0, SIZES[client], BATCH)] * epochs)[:most], 0
    for start in starts:
        velocity = momentum * velocity + gradient(point, client, slice(start, start + BATCH)) + extra(point)
        point = point - rate * velocity
    return point, len(starts)


def by_rows(values):
    return np.average(list(values.values()), 0, [SIZES[client] for client in values])


def follows(algorithm, data, reference):
    """`reference(point, clients, round)` gives the next point. A round of empty clients changes nothing."""
    state, point = algorithm.init(PARAMS), vector(PARAMS)
    for number, cohort in enumerate(COHORTS):
        state, metrics = algorithm.step(state, data.select(list(cohort)))
        if filled := [client for client in cohort if SIZES[client]]:
            point = reference(point, filled, number)
        close(vector(state.params), point)
    return state, metrics


def stored(store, client):
    return store.get([client])[0]


def second_moment_rule(name):
    return {
        "adagrad": lambda v, square: v + square,
        "adam": lambda v, square: 0.99 * v + 0.01 * square,
        "yogi": lambda v, square: v - 0.01 * square * np.sign(v - square),
    }[name]


@pytest.mark.parametrize("name", ["momentum", "adagrad", "adam", "yogi"])
def test_server_optimisers(data, name):
    optimizer = {
        "momentum": optax.sgd(1.0, momentum=0.9),
        "adagrad": optax.adagrad(0.1, initial_accumulator_value=1e-6, eps=0.0),
        "adam": optax.adam(0.1, 0.9, 0.99, eps=1e-3),
        "yogi": optax.yogi(0.1, 0.9, 0.99, eps=1e-3),
    }[name]
    first, second, steps = 1e-6 * (name == "yogi"), 1e-6 * (name != "adam"), 0

    def reference(point, clients, number):
        nonlocal first, second, steps
        update, steps = by_rows({client: descend(point, client)[0] - point for client in clients}), steps + 1
        if name == "momentum":
            first = 0.9 * first + update
            return point + first
        first, second = 0.9 * first + 0.1 * update, second_moment_rule(name)(second, update**2)
        if name == "adagrad":
            return point + 0.1 * update / np.sqrt(second)
        return point + 0.1 * first / (1 - 0.9**steps) / (np.sqrt(second / (1 - 0.99**steps)) + 1e-3)

    follows(learning.fed_avg(squared_error, optax.sgd(RATE), optimizer, **OPTIONS), data, reference)


def test_fed_sgd(data):
    def reference(point, clients, number):
        return point - 0.1 * by_rows({client: gradient(point, client) for client in clients})

    follows(learning.fed_sgd(squared_error, optax.sgd(0.1), batch_size=5), data, reference)


def test_fed_prox(data):
    def reference(point, clients, number):
        return by_rows({client: descend(point, client, 2, extra=lambda x: 3 * (x - point))[0] for client in clients})

    follows(learning.fed_prox(squared_error, optax.sgd(RATE), mu=3, epochs=2, **OPTIONS), data, reference)


@pytest.mark.parametrize("weighted", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_fed_nova(data, weighted):
    average = by_rows if weighted else lambda values: np.mean(list(values.values()), 0)

    def reference(point, clients, number):
        ends = {client: descend(point, client, 2, momentum=0.5) for client in clients}
        work = {client: (steps - 0.5 * (1 - 0.5**steps) / 0.5) / 0.5 for client, (_, steps) in ends.items()}
        return point + average(work) * average({client: (ends[client][0] - point) / work[client] for client in clients})

    options = OPTIONS | {"epochs": 2, "aggregator": aggregators.mean(weighted)}
    follows(learning.fed_nova(squared_error, optax.sgd(RATE, 0.5), **options), data, reference)


def test_scaffold_under_partial_participation_and_a_schedule(data):
    control, controls = np.zeros(4), defaultdict(lambda: np.zeros(4))

    def reference(point, clients, number):
        nonlocal control
        ends, changes, rate = {}, {}, RATE / (1 + number)
        for client in clients:
            ends[client], steps = descend(point, client, rate=rate, extra=lambda x, c=client: control - controls[c])
            changes[client] = (point - ends[client]) / (steps * rate) - control
            controls[client] += changes[client]
        control = control + sum(changes.values()) / len(SIZES)
        return by_rows(ends)

    algorithm = learning.scaffold(squared_error, lambda round: optax.sgd(RATE / (1 + round)), population=6, **OPTIONS)
    state, _ = follows(algorithm, data, reference)
    close(vector(state.method_state), control)
    for client in SIZES:
        close(vector(stored(state.client_state, client)), controls[client])


def test_personal_parameters_stay_with_their_clients(data):
    biases = defaultdict(float)

    def reference(point, clients, number):
        ends = {client: descend(np.append(point[:3], biases[client]), client)[0] for client in clients}
        biases.update({client: end[3] for client, end in ends.items()})
        return np.append(by_rows(ends)[:3], 0)

    state, _ = follows(learning.fed_avg(squared_error, optax.sgd(RATE), personal="b", **OPTIONS), data, reference)
    scores = learning.evaluate(squared_error, state, data.all(), by_client=True)
    for client in "abdef":
        close(stored(state.personal, client)["b"], biases[client])
        close(scores[client]["loss"], squared_error(state.params | {"b": biases[client]}, CLIENTS[client]).mean())


def test_stragglers_weigh_as_their_rows_and_metrics_come_by_client(data):
    def epochs(client, number):
        return ("abcdef".index(client) + number) % 4

    def reference(point, clients, number):
        working = [client for client in clients if epochs(client, number)]
        return by_rows({client: descend(point, client, epochs(client, number), most=5)[0] for client in working})

    algorithm = learning.fed_avg(squared_error, optax.sgd(RATE), epochs=epochs, max_steps=5, by_client=True, **OPTIONS)
    _, metrics = follows(algorithm, data, reference)
    assert {client: own["examples"] for client, own in metrics["by_client"].items()} == {
        "f": 0,
        "d": 15,
        "b": 0,
        "a": 13,
    }
    assert (metrics["dropped_clients"], metrics["examples"]) == (2, 28)


def test_evaluation_after_fine_tuning(data):
    scores = learning.evaluate_fine_tuned(
        squared_error, PARAMS, data.all(), data.all(), optax.sgd(RATE), epochs=2, by_client=True, **OPTIONS
    )
    for client in "abdef":
        end, _ = descend(vector(PARAMS), client, 2)
        close(scores[client]["loss"], squared_error({"w": end[:3], "b": end[3]}, CLIENTS[client]).mean())
    assert scores["c"]["examples"] == 0


def test_a_dropped_client_keeps_its_state_and_unseen_ones_cost_nothing():
    algorithm = learning.scaffold(squared_error, optax.sgd(RATE), population=10**9, personal=["b"], **OPTIONS)
    before, _ = algorithm.step(algorithm.init(PARAMS), DATA.select(["a", "d"]))
    spoiled = fx.data.FederatedDataset({"a": jax.tree.map(lambda x: x * np.nan, CLIENTS["a"]), "d": CLIENTS["d"]})
    with pytest.warns(fx.CheckWarning, match="client 'a'"):
        after, _ = algorithm.step(before, spoiled.all())
    for name in ("client_state", "personal"):
        old, new = getattr(before, name), getattr(after, name)
        assert_close(stored(new, "a"), stored(old, "a"), rtol=0, atol=0)
        assert not np.allclose(*[jax.tree.leaves(stored(store, "d"))[0] for store in (old, new)])
        assert len(new) == 2
    assert np.isfinite(after.method_state["w"]).all()


def test_derived_metrics_are_worked_out_after_pooling():
    model = learning.Model(
        lambda params, state, batch, key, training: learning.Output(squared_error(params, batch.rows)),
        derive=lambda means: {"rmse": jnp.sqrt(means["loss"])},
    )
    algorithm = learning.fed_avg(model, optax.sgd(RATE), **OPTIONS)
    for metrics in (
        algorithm.step(algorithm.init(PARAMS), DATA.all())[1],
        learning.evaluate(model, PARAMS, DATA.all()),
    ):
        assert metrics["rmse"] == pytest.approx(metrics["loss"] ** 0.5)


def test_under_a_robust_aggregator_one_client_cannot_poison_the_model_state():
    def apply(params, state, batch, key, *, training):
        return learning.Output(params * batch.rows, model_state=batch.rows.max())

    algorithm = learning.fed_avg(learning.Model(apply), optax.sgd(RATE), aggregator=aggregators.median(), **OPTIONS)
    cohort = fx.data.FederatedDataset({0: [1.0], 1: [2.0], 2: [1e9]}).all()
    assert algorithm.step(algorithm.init(jnp.zeros(()), model_state=jnp.zeros(())), cohort)[0].model_state == 2


def test_the_state_of_another_algorithm_and_an_uncalled_optimiser_are_refused():
    plain = learning.fed_avg(squared_error, optax.sgd(RATE), **OPTIONS).init(PARAMS)
    for options in ({"personal": ["b"]}, {"server_optimizer": optax.adam(0.1)}):
        with pytest.raises(fx.FederatedTypeError, match=r"init\(state.params\)"):
            learning.fed_avg(squared_error, optax.sgd(RATE), **OPTIONS | options).step(plain, DATA.all())
    with pytest.raises(fx.FederatedTypeError, match="Call it"):
        learning.fed_avg(squared_error, optax.sgd, **OPTIONS)


class Undeclared(learning.Method):
    def at_client(self, client):
        return client.train()._replace(message=jnp.ones(()))


PRIVATE = aggregators.dp_mean(noise_multiplier=1, clip_norm=1, expected_clients=2)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (learning.scaffold, {"population": 6, "aggregator": PRIVATE}, "control variates.*differential privacy"),
        (learning.scaffold, {"population": 6, "aggregator": aggregators.clipped(aggregators.krum(), 1)}, "robustness"),
        (learning.fed_nova, {"aggregator": PRIVATE}, "step counts"),
        (learning.fed_avg, {"by_client": True, "aggregator": PRIVATE}, "by_client"),
        (learning.fed_prox, {"mu": -1}, "`mu` must be"),
        (learning.fed_sgd, {"personal": ["b"]}, "never train"),
        (learning.fed_avg, {"max_steps": 0}, "max_steps"),
    ],
)
def test_refused_when_built(build, options, message):
    with pytest.raises(fx.Error, match=message):
        build(squared_error, optax.sgd(RATE), batch_size=3, **options)


@pytest.mark.parametrize(
    ("build", "optimizer", "options", "message"),
    [
        (learning.scaffold, optax.adam(0.1), {"population": 6}, "optax.sgd"),
        (learning.fed_nova, lambda round: optax.adam(0.01 * round), {}, "optax.sgd"),
        (learning.scaffold, optax.sgd(0.1), {"population": 2}, "more clients than"),
        (learning.fed_avg, optax.sgd(0.1), {"personal": ["head"]}, "matches no parameter.\nThey are: b, w"),
        (learning.fed_avg, optax.sgd(0.1), {"personal": ["*"]}, "nothing to share"),
        (learning.fed_avg, optax.sgd(0.1), {"epochs": lambda client, number: 1.5}, "integer"),
        (learning.fed_avg, optax.sgd(0.1), {"method": Undeclared(), "aggregator": PRIVATE}, "does not declare"),
    ],
)
def test_refused_by_the_first_round(build, optimizer, options, message):
    algorithm = build(squared_error, optimizer, batch_size=3, **options)
    with pytest.raises(fx.Error, match=message):
        algorithm.step(algorithm.init(PARAMS), DATA.all())
