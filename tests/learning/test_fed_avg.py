import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedexec as fx
from tests.support import STACKS, assert_close


def make_rows(count, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 3)).astype("f4")
    return {"x": x, "y": x @ np.float32([1, -2, 3]) + 0.5}


CLIENTS = {
    name: make_rows(count, seed) for seed, (name, count) in enumerate(zip("abcde", [7, 1, 0, 12, 4], strict=True))
}
DATA = fx.data.FederatedDataset(CLIENTS | {"nan": jax.tree.map(lambda x: x * np.nan, make_rows(2))})
PARAMS = {"w": np.float32([0.1, 0.2, 0.3]), "b": np.float32(0)}


def squared_error(params, rows, key=None):
    return (rows["x"] @ params["w"] + params["b"] - rows["y"]) ** 2


def reference_round(params, server_state, clients, client_optimizer, server_optimizer, batch_size, epochs):
    """FedAvg from its definition."""
    updates, sizes, losses = [], [], []
    for rows in [rows for rows in clients if len(rows["y"])]:
        local, state = params, client_optimizer.init(params)
        for start in [*range(0, len(rows["y"]), batch_size)] * epochs:
            batch = {name: column[start : start + batch_size] for name, column in rows.items()}
            losses += squared_error(local, batch).tolist()
            steps, state = client_optimizer.update(
                jax.grad(lambda p, b: squared_error(p, b).mean())(local, batch), state, local
            )
            local = optax.apply_updates(local, steps)
        updates.append(jax.tree.map(jnp.subtract, params, local))
        sizes.append(len(rows["y"]))
    gradient = jax.tree.map(lambda *u: jnp.average(jnp.stack(u), 0, jnp.array(sizes)), *updates)
    steps, server_state = server_optimizer.update(gradient, server_state, params)
    return optax.apply_updates(params, steps), server_state, np.mean(losses)


def sgd_fed_avg(loss=squared_error, **options):
    return fx.learning.fed_avg(loss, optax.sgd(0.05), **{"batch_size": 3} | options)


@pytest.mark.parametrize(
    ("client", "server", "epochs"),
    [(optax.sgd(0.05), optax.sgd(1.0), 1), (optax.adamw(0.05), optax.yogi(optax.linear_schedule(0.1, 0.01, 3)), 2)],
    ids=["sgd", "adamw and yogi"],
)
@pytest.mark.slow
def test_it_matches_a_plain_loop_on_uneven_clients(runtime, client, server, epochs):
    algorithm = fx.learning.fed_avg(squared_error, client, server, batch_size=3, epochs=epochs, shuffle=False)
    state, params, server_state = algorithm.init(PARAMS), PARAMS, server.init(PARAMS)
    for ids in ("abcde", "eca"):
        state, metrics = algorithm.step(state, DATA.select(list(ids)))
        params, server_state, loss = reference_round(
            params, server_state, map(CLIENTS.get, ids), client, server, 3, epochs
        )
        assert_close(state.params, params, rtol=1e-4)
        examples = epochs * sum(len(CLIENTS[name]["y"]) for name in ids)
        expected = {
            "loss": pytest.approx(loss, 1e-4),
            "examples": examples,
            "clients": len(ids) - 1,
            "dropped_clients": 1,
        }
        assert metrics == expected
    assert state.round == 2


def test_shuffling_and_dropout_follow_the_seed_alone():
    algorithm = sgd_fed_avg(
        lambda p, rows, key: squared_error(p, rows) * jax.random.bernoulli(key, 0.7, (3,)), epochs=2
    )

    def trained(stack, seed=0, ids="abde"):
        with STACKS[stack]():
            return algorithm.step(algorithm.init(PARAMS, seed), DATA.select(list(ids)))[0]

    first = trained("tree")
    assert_close(trained("tree"), first, rtol=0, atol=0)
    for same in (trained("eager"), trained("flat"), trained("tree", ids="edba")):
        assert_close(same, first, rtol=1e-4)
    next_round = algorithm.step(dataclasses.replace(first, params=PARAMS), DATA.select(list("abde")))[0]
    for other in (trained("tree", seed=1), next_round):
        assert not np.allclose(other.params["w"], first.params["w"])


def test_a_non_finite_client_is_left_out_with_a_warning(runtime):
    algorithm = sgd_fed_avg()
    state = algorithm.init(PARAMS)
    expected, clean = algorithm.step(state, DATA.select(["a", "d"]))
    with pytest.warns(fx.CheckWarning, match="not finite.*client 'nan'"):
        new_state, metrics = algorithm.step(state, DATA.select(["a", "nan", "d"]))
    assert_close(new_state, expected)
    assert metrics == pytest.approx(clean | {"dropped_clients": 1})
    with pytest.raises(fx.ExecutionError, match="Every client that trained has a non-finite update"):
        algorithm.step(state, DATA.select(["c", "nan"]))


@pytest.mark.parametrize("ids", [["c"], []])
def test_with_no_rows_the_model_and_its_momentum_stay(ids):
    algorithm = sgd_fed_avg(server_optimizer=optax.adam(0.1))
    state, _ = algorithm.step(algorithm.init(PARAMS), DATA.select(["a"]))
    after, metrics = algorithm.step(state, DATA.select(ids))
    assert_close((after.params, after.optimizer_state), (state.params, state.optimizer_state), rtol=0, atol=0)
    assert (metrics["examples"], metrics["dropped_clients"], np.isnan(metrics["loss"])) == (0, len(ids), True)


def test_a_model_has_state_frozen_parameters_metrics_and_weights(runtime):
    def apply(params, model_state, batch, key, *, training):
        (trainable, frozen), x = params, batch.rows
        new_state = {"last": (x * batch.mask).max(), "steps": model_state["steps"] + 1} if training else None
        metrics = {"pair": jnp.stack([x, x + model_state["last"]], 1)}
        return fx.learning.Output((trainable["w"] * frozen - x) ** 2, new_state, metrics, weight=x)

    model, cohort = fx.learning.Model(apply), fx.data.FederatedDataset({"a": [1.0, 1.0, 1.0], "b": [9.0]}).all()
    algorithm = fx.learning.fed_avg(model, optax.sgd(0.125), batch_size=2)
    params = {"w": np.float32(0), "index": np.int8(3), "name": "static"}
    start = algorithm.init(params, model_state={"last": np.float32(0), "steps": np.uint8(0)}, frozen=np.float32(2))
    state, metrics = algorithm.step(start, cohort)
    # One step lands on x / 2. The clients weigh 3 and 9.
    assert (state.params.pop("name"), state.frozen is start.frozen) == ("static", True)
    assert_close(state.params, {"w": np.float32(3.5), "index": np.int8(3)})
    assert_close(state.model_state, {"last": np.float32(7), "steps": np.uint8(1)})
    assert (metrics["loss"], metrics["examples"]) == (pytest.approx((2 + 9 * 81) / 12), 4)
    assert fx.learning.evaluate(model, state, cohort)["pair"].tolist() == [7, 14]


@pytest.mark.slow
def test_an_equinox_model_trains():
    def loss(model, rows, key):
        return (jax.vmap(model)(rows["x"]) - rows["y"]) ** 2

    algorithm, cohort = sgd_fed_avg(loss), DATA.select(list("abde"))
    state = algorithm.init(eqx.nn.MLP(3, "scalar", 8, 1, activation=jnp.tanh, key=jax.random.key(0)))
    before = fx.learning.evaluate(loss, state, cohort)["loss"]
    for _ in range(20):
        state, _ = algorithm.step(state, cohort)
    assert state.params.activation is jnp.tanh
    assert fx.learning.evaluate(loss, state.params, cohort)["loss"] < before / 5


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_parameters_keep_their_dtype(dtype):
    with jax.enable_x64(dtype == "float64"):
        algorithm = sgd_fed_avg()
        state, _ = algorithm.step(
            algorithm.init(jax.tree.map(lambda x: jnp.asarray(x, dtype), PARAMS)), DATA.select(["a"])
        )
        assert (state.params["w"].dtype, state.params["b"] != 0) == (dtype, True)


def test_an_aggregator_has_state_metrics_and_a_draw_on_the_host():
    draws, mean = iter([1.0, 10.0]), fx.aggregators.mean()

    def step(state, updates, weights, key, drawn):
        _, update, _ = mean.step((), updates, weights, key)
        total = fx.federated_map(jnp.add, state, drawn)
        shifted = fx.federated_map(lambda u, d: jax.tree.map(lambda x: 0 * x + d, u), update, drawn)
        return total, shifted, {"total": total, "heaviest": fx.federated_max(weights)}

    algorithm = sgd_fed_avg(aggregator=fx.aggregators.Aggregator(lambda like: 0.0, step, lambda like: next(draws)))
    state, _ = algorithm.step(algorithm.init(PARAMS), DATA.select(["a"]))
    state, metrics = algorithm.step(state, DATA.select(["a", "d"]))
    assert (state.params["b"], metrics["total"], metrics["heaviest"]) == (11, 11, 12)


def test_local_train_has_a_gradient_hook_and_a_cap_on_steps():
    result = fx.learning.local_train(
        squared_error,
        PARAMS,
        fx.sequence(CLIENTS["d"]),
        jax.random.key(0),
        optimizer=optax.sgd(1.0),
        batch_size=5,
        epochs=9,
        max_steps=4,
        gradient_hook=lambda gradients, params: jax.tree.map(jnp.ones_like, gradients),
    )
    assert (result.steps, result.params["b"], result.totals.means()["examples"]) == (4, -4, 17)


def test_evaluate_pools_rows_or_reports_each_client(runtime):
    cohort = DATA.select(list("abcd"))
    losses = {name: squared_error(PARAMS, CLIENTS[name]) for name in "abd"}
    pooled = fx.learning.evaluate(squared_error, PARAMS, cohort, batch_size=5)
    assert pooled == {"loss": pytest.approx(np.concatenate([*losses.values()]).mean(), 1e-5), "examples": 20}
    each = fx.learning.evaluate(squared_error, PARAMS, cohort, by_client=True)
    assert each.pop("c")["examples"] == 0
    assert each == {name: {"loss": pytest.approx(x.mean(), 1e-5), "examples": len(x)} for name, x in losses.items()}


def test_changing_cohorts_and_lengths_rarely_compile():
    algorithm, random = sgd_fed_avg(), np.random.default_rng(0)

    def cohort(most_clients, most_rows):
        sizes = random.integers(1, most_rows, random.integers(1, most_clients))
        return fx.at_clients([fx.sequence(make_rows(size)) for size in sizes])

    with fx.local(children=2) as runtime:
        state, _ = algorithm.step(algorithm.init(PARAMS), cohort(5, 10))
        warm = runtime.stats()["compilations"]
        for index in range(100):
            state, _ = algorithm.step(state, cohort(3 + index, 3 + 3 * index))
        assert runtime.stats()["compilations"] - warm <= 5


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: sgd_fed_avg(batch_size=0), "batch_size"),
        (lambda: sgd_fed_avg(epochs=1.5), "epochs"),
        (lambda: sgd_fed_avg(loss=3), "loss function"),
        (lambda: sgd_fed_avg(server_optimizer=optax.sgd), "Optax optimiser"),
        (lambda: sgd_fed_avg().init({"w": 0.0}), "no float array"),
        (lambda: sgd_fed_avg().step(PARAMS, DATA.all()), "init"),
        (lambda: sgd_fed_avg().step(sgd_fed_avg().init(PARAMS), DATA), r"data\.all\(\)"),
        (lambda: fx.learning.evaluate(squared_error, PARAMS, fx.at_clients([1.0])), "sequence of rows"),
        (
            lambda: fx.learning.evaluate(lambda p, r, k: squared_error(p, r).mean(), PARAMS, DATA.all()),
            "Do not average",
        ),
    ],
)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises(fx.Error, match=message):
        attempt()


ONES = fx.data.FederatedDataset({"a": np.ones(3, "f4"), "b": np.ones(1, "f4")})


def test_a_flag_in_the_model_state_goes_by_majority():
    def apply(params, state, batch, key, *, training):
        rows = batch.mask.sum()
        return fx.learning.Output(batch.rows * params, {"first": rows < 0, "large": rows > 2, "small": rows < 2})

    algorithm = fx.learning.fed_avg(fx.learning.Model(apply), optax.sgd(0.1), batch_size=4)
    flags = {"first": np.True_, "large": np.False_, "small": np.False_}
    state, _ = algorithm.step(algorithm.init(jnp.ones(()), model_state=flags), ONES.all())
    assert state.model_state == {"first": False, "large": True, "small": False}
    with pytest.raises(fx.FederatedTypeError, match=r"model_state=\.\.\."):
        algorithm.step(algorithm.init(jnp.ones(())), ONES.all())


def test_complex_parameters_descend():
    algorithm = fx.learning.fed_avg(lambda p, rows, key: abs(p - 1j * rows) ** 2, optax.sgd(0.1), batch_size=4)
    assert algorithm.step(algorithm.init(jnp.complex64(0)), ONES.all())[0].params == pytest.approx(0.2j)


def test_slips_in_the_arguments_are_named():
    with pytest.raises(fx.FederatedTypeError, match=r"loss\(params, rows, key\)"):
        fx.learning.fed_avg(lambda params, rows: rows, optax.sgd(0.1), batch_size=1)
    with pytest.raises(fx.FederatedTypeError, match=r"aggregators\.mean\(\)"):
        fx.learning.fed_avg(lambda *_: 0, optax.sgd(0.1), batch_size=1, aggregator=fx.aggregators.mean)


def test_a_loss_need_not_be_hashable():
    @dataclasses.dataclass
    class Scaled:
        factor: float

        def __call__(self, params, rows, key):
            return self.factor * params * rows

    assert [fx.learning.evaluate(Scaled(factor), jnp.ones(()), ONES.all())["loss"] for factor in (2, 3)] == [2, 3]
