import warnings

import jax
import numpy as np
import pytest

import fedexec as fx
from fedexec import analytics
from tests.regression import CLIENTS, DATA
from tests.support import assert_close

POOLED = {name: np.concatenate([rows[name] for rows in CLIENTS.values()]) for name in "xy"}


def test_each_statistic_matches_numpy(data):
    cohort, edges = data.all(), [-np.inf, -1, 0.5, 2]
    assert analytics.count(cohort) == 33
    assert_close(analytics.mean(cohort), jax.tree.map(lambda x: x.mean(0), POOLED))
    assert_close(analytics.variance(cohort, ddof=1), jax.tree.map(lambda x: x.var(0, ddof=1), POOLED))
    assert analytics.histogram(cohort, edges)["x"].tolist() == [
        np.histogram(x, edges)[0].tolist() for x in POOLED["x"].T
    ]
    expected = jax.tree.map(lambda x: np.quantile(x, [0.9, 0, 0.5, 1, 0.51], 0).T.astype("f4"), POOLED)
    assert_close(analytics.quantiles(cohort, [0.9, 0, 0.5, 1, 0.51]), expected, atol=1e-5)


@pytest.mark.slow
def test_they_nest_and_take_one_row_for_each_client(runtime):
    @fx.federated_computation
    def summary(values):
        centred = fx.federated_map(lambda x, mean: x - mean, values, fx.federated_broadcast(analytics.mean(values)))
        return analytics.count(values), analytics.quantiles(centred, 0.5), analytics.histogram(values, 2, (0, 10))

    assert jax.tree.map(lambda x: x.tolist(), summary(fx.at_clients([1, 2, 3, 10]))) == (4, -1.5, [3, 1])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_random_tables_with_gaps_ties_and_offsets(seed):
    random, levels = np.random.default_rng(seed), np.linspace(0, 1, [5, 41][seed % 2])
    count = int(random.integers(20, 30_000))
    columns = [
        random.normal(1e6, 3, count),
        random.integers(-2, 3, count),
        random.standard_cauchy(count),
        [np.nan] * count,
    ]
    table = np.where(random.random((count, 4)) < 0.2, np.nan, np.transpose(columns)).astype("f4")
    cohort, exact = fx.data.split_dirichlet(table, np.zeros(count), 20, 0.2, seed).all(), table.astype(float)
    counts, means, variances = analytics.moments(cohort)
    with warnings.catch_warnings(action="ignore"):
        assert counts.tolist() == (~np.isnan(table)).sum(0).tolist()
        np.testing.assert_allclose(means, np.nanmean(exact, 0), rtol=2e-7, atol=1e-5)
        np.testing.assert_allclose(variances, np.nanvar(exact, 0), rtol=1e-5)
        low, high = (np.nanquantile(exact, np.clip(levels + slack, 0, 1), 0).T[:3] for slack in (-(2**-22), 2**-22))
    found = analytics.quantiles(cohort, levels)
    assert np.all((found[:3] >= low - 3e-7 * abs(low)) & (found[:3] <= high + 3e-7 * abs(high)))
    assert np.isnan(found[3]).all()
    expected = np.histogram(table[:, 1], 100, (-2, 2))[0]
    assert analytics.histogram(cohort, 100, (-2, 2), of=lambda row: row[1]).tolist() == expected.tolist()


@pytest.mark.slow
def test_no_rows_and_wide_numbers():
    assert np.isnan([analytics.mean(DATA.select([]))["y"], analytics.quantiles(DATA.select(["c"]), 0.5)["y"]]).all()
    with pytest.warns(fx.CheckWarning, match="rounded"):
        analytics.mean(fx.at_clients([2**24 + 1]))
    with jax.enable_x64(True):
        assert analytics.quantiles(fx.at_clients([2**40 + 1, 2**40 + 4]), 0.5) == 2**40 + 2.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analytics.histogram(DATA.all(), 10), "needs range"),
        (lambda: analytics.histogram(DATA.all(), [1, 0]), "rising"),
        (lambda: analytics.histogram(DATA.all(), 4, (1e9, 1e9 + 4)), "equal in float32"),
        (lambda: analytics.quantiles(DATA.all(), 50), "from 0 to 1"),
        (lambda: analytics.quantiles(fx.at_clients([np.zeros(10**6)]), 0.5), "over the limit"),
        (lambda: analytics.mean(DATA), "data.all"),
        (lambda: analytics.mean(np.ones(3)), "at each client"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(fx.Error, match=message):
        call()
