import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant
from scipy import stats

import fedexec as fx
from fedexec import learning
from fedexec.aggregators import clipped, dp_mean
from tests.regression import CLIENTS, DATA, PARAMS, squared_error
from tests.support import assert_close

WIDE = {"a": jnp.zeros(20_000), "b": jnp.zeros((100, 200), jnp.bfloat16), "index": jnp.arange(3)}


def private(loss=squared_error, **options):
    options = {"noise_multiplier": 1.0, "clip_norm": 0.5, "expected_clients": 2} | options
    return learning.fed_avg(loss, optax.sgd(0.05), batch_size=3, aggregator=dp_mean(**options))


STILL = private(lambda params, rows, key: rows["y"] * 0, noise_multiplier=3.0, expected_clients=10)
train = lambda *args, **options: learning.train(*args, progress=False, **options)  # noqa: E731


def assert_noise(state, deviation):
    """The bounds are six standard errors wide, since nothing here can have a seed."""
    for name in "ab":
        noise = np.asarray(state.params[name], float).ravel()
        assert noise.std() == pytest.approx(deviation, rel=0.03)
        assert abs(noise.mean()) < 0.043 * deviation
    assert stats.kstest(np.asarray(state.params["a"]) / deviation, "norm").pvalue > 1e-8
    assert state.params["index"].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_the_noise_has_its_deviation_on_every_local_stack(every_runtime):
    assert_noise(STILL.step(STILL.init(WIDE), DATA.select(["a", "b", "c"]))[0], 3 * 0.5 / 10)


def test_the_noise_has_its_deviation_on_workers_and_is_never_sent(remote):
    for ids in (list(CLIENTS), []):
        assert_noise(STILL.step(STILL.init(WIDE), DATA.select(ids))[0], 0.15)
    state = STILL.init(WIDE)
    STILL.step(state, DATA.all())
    before = remote.stats()["bytes_sent"]
    STILL.step(state, DATA.all())
    zeros_of_the_sum = 2 * 4 * 40_000
    assert remote.stats()["bytes_sent"] - before < zeros_of_the_sum / 20


def test_the_noise_is_fresh_whatever_the_state_and_the_cohort(data):
    state = STILL.init(WIDE)
    results = [STILL.step(state, data.select(ids))[0] for ids in (list(CLIENTS), list(CLIENTS), [])]
    for result in results:
        assert_noise(result, 0.15)
        assert_close(result.replace(params=None), results[0].replace(params=None), rtol=0, atol=0)
    assert abs(np.corrcoef([result.params["a"] for result in results]) - np.eye(3)).max() < 0.05


def test_adaptive_clipping_divides_the_noise_between_the_sum_and_the_count():
    aggregator = dp_mean(noise_multiplier=2.0, clip_norm=1, expected_clients=10, adaptive=True, seed=0)
    draws = [aggregator.draw(np.zeros(100, "f4")) for _ in range(4000)]
    of_sum, of_count = (np.std([draw[part] for draw in draws]) for part in (0, 1))
    assert of_sum > 2.05
    assert (1 / of_sum) ** 2 + (0.5 / of_count) ** 2 == pytest.approx(1 / 2.0**2, rel=0.01)


def test_nothing_else_is_released_and_a_bad_client_adds_zero():
    spoiled = fx.data.FederatedDataset(CLIENTS | {"b": jax.tree.map(lambda x: x * np.nan, CLIENTS["b"])})
    aggregator = clipped(dp_mean(noise_multiplier=0, clip_norm=0.5, expected_clients=2), 9.0)
    algorithm = learning.fed_avg(squared_error, optax.sgd(0.05), batch_size=3, aggregator=aggregator)
    start = algorithm.init(PARAMS, model_state={"steps": jnp.int32(0)})
    state, metrics = algorithm.step(start, spoiled.select(["a", "b", "c"]))
    assert metrics == {}
    assert_close(state, algorithm.step(start, spoiled.select(["a"]))[0])
    assert_close(algorithm.step(start, spoiled.select(["b"]))[0].params, PARAMS)
    with pytest.raises(fx.FederatedTypeError, match="BatchNorm"):
        algorithm.init(PARAMS, model_state={"mean": jnp.zeros(3)})
    debugging = private(exact_metrics=True)
    assert debugging.step(debugging.init(PARAMS), DATA.all())[1]["clients"] == 5


def independent(releases, delta=1e-5):
    """Bounds from the PRV accountant, for a count of each (noise multiplier, sampling rate)."""
    mechanisms = [PoissonSubsampledGaussianMechanism(rate, multiplier) for multiplier, rate in releases]
    counts = list(releases.values())
    low, _, high = PRVAccountant(mechanisms, 0.01, delta / 1000, counts).compute_epsilon(delta, counts)
    return low, high


@pytest.mark.parametrize(
    ("multiplier", "rate", "rounds"),
    [
        (1.0, 0.1, 100),
        (5.0, 1.0, 10),
        *[
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(0.6, 0.01, 2000), (4, 1e-3, 10_000), (1, 1e-4, 50)]
        ],
    ],
)
def test_epsilon_agrees_with_a_second_accountant(multiplier, rate, rounds):
    low, high = independent({(multiplier, rate): rounds})
    assert low <= learning.epsilon(noise_multiplier=multiplier, sampling_rate=rate, rounds=rounds, delta=1e-5) <= high


def test_train_samples_as_the_accountant_assumes():
    cohorts, algorithm = [], private(expected_clients=1.5)

    def step(state, cohort, noise_multiplier):
        cohorts.append(cohort.ids)
        return state, {}

    _, history = train(dataclasses.replace(algorithm, step=step), algorithm.init(PARAMS), DATA, 600, delta=1e-3)
    taken = np.array([[client in cohort for client in CLIENTS] for cohort in cohorts])
    assert abs(taken.mean(0) - 0.25).max() < 0.11
    assert taken.sum(1).var() == pytest.approx(6 * 0.25 * 0.75, rel=0.4)
    assert history[0].keys() == {"round", "epsilon", "delta", "noise_multiplier"}
    for rounds in (1, 600):
        expected = learning.epsilon(noise_multiplier=1, sampling_rate=0.25, rounds=rounds, delta=1e-3)
        assert history[rounds - 1]["epsilon"] == pytest.approx(expected, rel=1e-6)
    train(dataclasses.replace(algorithm, step=step), algorithm.init(PARAMS), DATA, 50)
    assert cohorts[600:] != cohorts[:50]


class Crash(Exception):
    pass


@pytest.mark.parametrize("target", [None, 4.0])
def test_a_round_that_is_redone_counts_again(tmp_path, target):
    algorithm = private(noise_multiplier=None if target else 1.0)

    def crashing(state, cohort, **noise):
        assert len((tmp_path / "releases.jsonl").read_text().splitlines()) == state.round + 1
        if state.round == 3:
            raise Crash
        return algorithm.step(state, cohort, **noise)

    options = {"rounds": 16, "directory": tmp_path, "target_epsilon": target}
    with pytest.raises(Crash):
        train(dataclasses.replace(algorithm, step=crashing), algorithm.init(PARAMS), DATA, **options)
    _, history = train(algorithm, algorithm.init(PARAMS), DATA, **options)
    releases = [tuple(json.loads(line).values()) for line in (tmp_path / "releases.jsonl").read_text().splitlines()]
    assert (len(history), len(releases)) == (16, 17)
    low, high = independent({release: releases.count(release) for release in releases})
    assert low <= history[-1]["epsilon"] <= high
    assert target is None or 0.99 * target < history[-1]["epsilon"] <= target
    (tmp_path / "releases.jsonl").unlink()
    with pytest.raises(fx.DataError, match="privacy spent so far is unknown"):
        train(algorithm, algorithm.init(PARAMS), DATA, **options | {"rounds": 17})


def test_a_spent_target_ends_the_run_instead_of_drowning_it_in_noise(tmp_path):
    algorithm, options = private(noise_multiplier=None), {"directory": tmp_path, "target_epsilon": 4.0}
    state, history = train(algorithm, algorithm.init(PARAMS), DATA, 5, **options)
    with pytest.warns(UserWarning, match="ends after 0 of its 5 more rounds"):
        later, lines = train(algorithm, algorithm.init(PARAMS), DATA, 10, **options)
    assert_close(later, state, rtol=0, atol=0)
    assert lines == history


def test_too_little_noise_is_an_infinite_epsilon(tmp_path):
    algorithm = private(noise_multiplier=0.01)
    _, history = train(algorithm, algorithm.init(PARAMS), DATA, 1, directory=tmp_path)
    assert history[0]["epsilon"] == learning.load_history(tmp_path)[0]["epsilon"] == np.inf


def test_no_epsilon_unless_train_did_all_the_sampling(tmp_path):
    algorithm = private()
    state = algorithm.init(PARAMS)
    with pytest.warns(UserWarning, match="`sampler` draws"):
        later, history = train(algorithm, state, DATA, 1, sampler=lambda data, number: data.all())
    with pytest.warns(UserWarning, match="did not sample"):
        history += train(algorithm, later, DATA, 2)[1]
    seeded = private(seed=1)
    train(seeded, state, DATA, 1, directory=tmp_path)
    (first, lines), (second, _) = (train(seeded, state, DATA, 3, directory=where) for where in (None, tmp_path))
    assert_close(first, second, rtol=0, atol=0)
    assert [set(line) for line in history + lines] == [{"round"}] * 5


@pytest.mark.parametrize(
    ("noise", "options", "message"),
    [
        ({}, {"target_epsilon": 1.0}, "not both"),
        ({"noise_multiplier": None}, {}, "Give either"),
        ({"noise_multiplier": None, "seed": 0}, {"target_epsilon": 1.0}, "has a seed"),
        ({}, {"clients_per_round": 3}, "expects 2 clients"),
        ({"expected_clients": 7}, {}, "within the population"),
        ({}, {"delta": 0}, "`delta` must be"),
    ],
)
def test_settings_that_cannot_hold(noise, options, message):
    algorithm = private(**noise)
    with pytest.raises(fx.DataError, match=message):
        train(algorithm, algorithm.init(PARAMS), DATA, 1, **options)


def test_a_missing_accountant_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting.pld.privacy_loss_distribution", None)
    with pytest.raises(fx.Error, match=r"fedexec\[privacy\]"):
        learning.calibrate_noise(target_epsilon=1, sampling_rate=0.1, rounds=10, delta=1e-5)
