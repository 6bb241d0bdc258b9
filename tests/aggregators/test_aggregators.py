"""Each aggregator against NumPy, written from its definition."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedexec as fx
from fedexec import aggregators
from tests.regression import CLIENTS, SIZES
from tests.rpc.training import traffic
from tests.support import seeds

close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def stepper(aggregator, like):
    """A function that runs one round on updates and weights, and keeps the state."""
    state, step, keys = aggregator.init(like), fx.federated_computation(aggregator.step), iter(range(10**6))

    def run(updates, weights):
        nonlocal state
        drawn = {"drawn": aggregator.draw(like)} if aggregator.draw else {}
        state, update, metrics = step(state, updates, weights, jax.random.key(next(keys)), **drawn)
        return update, metrics

    return run


def aggregate(aggregator, table, weights=None):
    weights = np.ones(len(table), "f4") if weights is None else weights
    return stepper(aggregator, table[0])(fx.at_clients(stacked=table), fx.at_clients(stacked=weights))[0]


def clip(table, limit):
    return table * np.minimum(1, limit / np.linalg.norm(table, axis=1, keepdims=True))


def trimmed(table, cut):
    return np.sort(table, 0)[cut : len(table) - cut].mean(0)


def krum(table, hostile, chosen=1):
    distances = np.sort(((table[:, None].astype(float) - table) ** 2).sum(-1), 1)
    return table[np.argsort(distances[:, 1 : len(table) - hostile - 1].sum(1), kind="stable")[:chosen]].mean(0)


@fx.federated_computation
def updates_from(cohort):
    """Each client's mean row, which is NaN if it has none, and its number of rows."""

    def mean_row(rows):
        return jax.tree.map(lambda total: total / rows.length, fx.sequence_sum(rows)), rows.length

    return tuple(fx.federated_map(mean_row, cohort))


FILLED = [client for client in SIZES if SIZES[client]]
TABLE = np.array([np.append(CLIENTS[client]["x"].mean(0), CLIENTS[client]["y"].mean()) for client in FILLED])
WEIGHTS = [SIZES[client] for client in FILLED]
LIKE = {"x": np.zeros(3, "f4"), "y": np.float32(0)}
DEFINITIONS = {
    "mean": (aggregators.mean(), np.average(TABLE, 0, WEIGHTS)),
    "uniform mean": (aggregators.mean(weighted=False), TABLE.mean(0)),
    "clipped": (aggregators.clipped(aggregators.mean(), 3), np.average(clip(TABLE, 3), 0, WEIGHTS)),
    "median": (aggregators.median(), np.median(TABLE, 0)),
    "clipped median": (aggregators.clipped(aggregators.median(), 1), np.median(clip(TABLE, 1), 0)),
    "trimmed mean": (aggregators.trimmed_mean(0.2), trimmed(TABLE, 1)),
    "krum": (aggregators.krum(1), krum(TABLE, 1)),
    "multi-krum": (aggregators.krum(chosen=3), krum(TABLE, 1, 3)),
    "dp_mean": (aggregators.dp_mean(noise_multiplier=0, clip_norm=3, expected_clients=8), clip(TABLE, 3).sum(0) / 8),
}


def flat(update):
    return np.append(update["x"], update["y"])


@pytest.mark.parametrize("name", DEFINITIONS)
def test_it_matches_its_definition(data, name):
    aggregator, expected = DEFINITIONS[name]
    close(flat(stepper(aggregator, LIKE)(*updates_from(data.all()))[0]), expected)


@pytest.mark.parametrize("name", ["mean", "clipped median", "multi-krum", "quantized"])
def test_with_nobody_present_the_update_is_zero(name):
    aggregator = DEFINITIONS[name][0] if name in DEFINITIONS else aggregators.quantized(aggregators.mean())
    step, cohort = stepper(aggregator, LIKE), fx.data.FederatedDataset(CLIENTS)
    for ids in (["c"], []):
        assert not flat(step(*updates_from(cohort.select(ids)))[0]).any()


@pytest.mark.parametrize("private", [False, True])
def test_adaptive_clipping_follows_its_rule(data, private):
    options = {"quantile": 0.7, "rate": 0.5}
    aggregator = (
        aggregators.dp_mean(noise_multiplier=0, clip_norm=1, expected_clients=5, adaptive=True, **options)
        if private
        else aggregators.adaptively_clipped(aggregators.mean(weighted=False), 1, **options)
    )
    step, limit, arguments = stepper(aggregator, LIKE), 1.0, updates_from(data.all())
    for _ in range(8):
        update, metrics = step(*arguments)
        close(metrics["clip_norm"], limit)
        close(flat(update), clip(TABLE, limit).mean(0))
        limit *= np.exp(-0.5 * (np.mean(np.linalg.norm(TABLE, axis=1) <= limit) - 0.7))
    assert limit > 3


def test_quantisation_is_unbiased_and_on_the_shared_grid(data):
    step, arguments = stepper(aggregators.quantized(aggregators.mean(), bits=3), LIKE), updates_from(data.all())
    results = np.array([flat(step(*arguments)[0]) for _ in range(150)])
    weighted = TABLE * np.array(WEIGHTS)[:, None]
    grid = np.repeat([abs(weighted[:, :3]).max(), abs(weighted[:, 3]).max()], [3, 1]) / 3 / sum(WEIGHTS)
    exact = weighted / sum(WEIGHTS) / grid
    close(results / grid, np.round(results / grid), atol=1e-4)
    assert np.all((results / grid > np.floor(exact).sum(0) - 1e-3) & (results / grid < np.ceil(exact).sum(0) + 1e-3))
    deviation = np.sqrt((exact % 1 * (1 - exact % 1)).sum(0))
    assert np.all(abs(results.mean(0) / grid - exact.sum(0)) < 4 * deviation / np.sqrt(150))
    close(results.std(0) / grid, deviation, rtol=0.25)


@pytest.mark.parametrize(("bits", "clients", "bytes_each"), [(8, 2, 1), (4, 30, 1), (8, 30, 2)])
def test_quantisation_shrinks_the_upload(remote, bits, clients, bytes_each):
    table = np.random.default_rng(0).uniform(-1, 1, (clients, 20_000)).astype("f4")
    plain, small = (
        traffic(remote, partial(aggregate, aggregator, table))["bytes_received"]
        for aggregator in (aggregators.mean(), aggregators.quantized(aggregators.mean(), bits))
    )
    assert small / plain == pytest.approx(bytes_each / 4, abs=0.01)


@pytest.mark.parametrize("seed", seeds(3, 25))
def test_robust_aggregators_on_random_cohorts(seed):
    random = np.random.default_rng(seed)
    count, width = random.integers(6, 70), random.integers(1, 1500)
    table = (random.normal(1000 * (seed % 2), 0.1, (count, width))).astype("f4")
    table[0], table[1, 0] = 3e38, np.nan
    weights = np.append([1, 1, 1, 1, 1, 1], random.integers(0, 3, count - 6))
    present = table[(weights != 0) & np.isfinite(table).all(1)]
    close(aggregate(aggregators.median(), table, weights), np.median(present, 0), rtol=1e-6)
    close(aggregate(aggregators.trimmed_mean(0.3), table, weights), trimmed(present, len(present) * 3 // 10), rtol=1e-6)
    close(aggregate(aggregators.krum(1), table, weights), krum(present, 1), rtol=0, atol=0)


def test_clipping_keeps_the_dtype_and_survives_overflowing_squares():
    clipping = aggregators.clipped(aggregators.mean(), 5)
    close(aggregate(clipping, np.float32([[3e30, 4e30]])), [3, 4])
    result = aggregate(clipping, np.float16([[3e4, 4e4], [0, 0]]))
    assert (result.dtype, result.tolist()) == (jnp.float16, [1.5, 2])


def test_krum_refuses_a_round_that_is_too_small():
    with pytest.raises(fx.ExecutionError, match="needs 7 clients"):
        aggregate(aggregators.krum(2), TABLE)


PRIVATE = aggregators.dp_mean(noise_multiplier=1, clip_norm=1, expected_clients=2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: aggregators.adaptively_clipped(aggregators.clipped(PRIVATE, 1)), "void the privacy"),
        (lambda: aggregators.quantized(PRIVATE), "void the privacy"),
        (lambda: aggregators.quantized(aggregators.median()), "plain sum"),
        (lambda: aggregators.quantized(aggregators.clipped(aggregators.mean(), 1)), "clipping outside"),
        (lambda: aggregators.quantized(aggregators.mean(), 1), "2 to 16"),
        (lambda: aggregators.clipped(aggregators.mean, 1), "must be an Aggregator"),
        (lambda: aggregators.clipped(aggregators.mean(), np.nan), "positive"),
        (lambda: aggregators.trimmed_mean(0.5), "below 0.5"),
        (lambda: aggregators.dp_mean(noise_multiplier=-1, clip_norm=1, expected_clients=1), "at least 0"),
    ],
)
def test_refused_when_built(build, message):
    with pytest.raises(fx.Error, match=message):
        build()
