"""Data that stays on the workers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedexec as fx
from tests.conftest import leaking_nothing
from tests.rpc.training import ALGORITHM, as_dataset, holding, initial_state, table, total, traffic
from tests.support import assert_close, run
from tests.workers import Workers, addresses, fedexec

NORTH, SOUTH = table(["a", "b", "c"], [5, 1, 9]), table(["d", "e"], [700, 4], seed=1)
LOCAL = as_dataset(NORTH, SOUTH)
MIXED = ["d", "a", "e", "c"]

own_totals = fx.federated_computation(lambda data: fx.sequence_sum(data)["y"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sites")


@pytest.fixture(scope="module")
def sites(folder):
    """North lets clients' values be read, and south does not."""
    secret = {"secret": np.full(704, None)}  # it cannot even be loaded
    with Workers() as start:
        north = start(*holding(folder, "north", NORTH), "--allow-collect")
        south = start(*holding(folder, "south", SOUTH | secret), "--columns", "x,y", "--audit-log", folder / "audit")
        yield north, south, start("--child", north.address, "--child", south.address)


@pytest.fixture(params=["direct", "relayed", pytest.param("mixed", marks=pytest.mark.slow)])
def held(request, sites):
    north, south, relay = addresses(*sites)
    stacks = {
        "direct": lambda: fx.remote([north, south]),
        "relayed": lambda: fx.remote([relay]),
        "mixed": lambda: fx.compose([fx.remote([north]), fx.local(children=0), fx.remote([south])]),
    }
    with leaking_nothing(stacks[request.param]) as runtime:
        yield runtime


def locally(computation, *arguments):
    with fx.local():
        return computation(*arguments)


def test_it_trains_as_if_the_data_were_here(held):
    data = held.dataset("visits")
    assert (data.client_ids, data.row_type) == (LOCAL.client_ids, LOCAL.row_type)
    assert data.row_counts.tolist() == LOCAL.row_counts.tolist()
    for choose in (
        lambda d: d.select(MIXED),
        lambda d: d.sample(3, 1),
        lambda d: d.select(["b"]),
        lambda d: d.select([]),
    ):
        state, metrics = ALGORITHM.step(initial_state(), choose(data))
        assert_close((state, metrics), locally(ALGORITHM.step, initial_state(), choose(LOCAL)), atol=1e-5)


def test_other_arguments_follow_their_clients_and_aggregates_go_worker_by_worker(held):
    def digits(data, own):
        return fx.federated_aggregate(
            own, (0, 1), lambda a, v: (10 * a[0] + v, 10 * a[1]), lambda a, b: (a[0] * b[1] + b[0], a[1] * b[1]), list
        )[0], fx.federated_collect(fx.federated_map(lambda v, rows: v, own, data))

    order, collected = run(digits, held.dataset("visits").select(MIXED), fx.at_clients([1, 2, 3, 4]))
    assert (order, collected.tolist()) == (2413, [1, 2, 3, 4])


def test_results_stay_on_the_workers_and_serve_later_calls(held):
    @fx.federated_computation
    def summarise(data, own):
        return own_totals(data), fx.sequence_map(lambda row: row["y"] + 1, data), fx.federated_map(jnp.negative, own)

    sums, rows, unrelated = summarise(held.dataset("visits").select(MIXED), fx.at_clients([1, 2, 3, 4]))
    expected = locally(own_totals, LOCAL.select(MIXED))
    assert (sums.ids, "on workers" in repr(sums), list(unrelated)) == (MIXED, True, [-1, -2, -3, -4])
    assert total(sums) == sum(expected)
    assert total(sums.select(["e", "c"])) == expected[2] + expected[3]
    assert run(lambda r: fx.federated_sum(fx.sequence_sum(r)), rows) == sum(expected) + 718
    assert held.stats()["live_ids"] > 0

    assert_close(sums.select(["c", "a"]), expected.select(["c", "a"]))
    assert_close(rows.select(["a"])[0].rows, LOCAL["a"]["y"].astype("i4") + 1)
    with pytest.raises(fx.DataError, match="another runtime"):
        locally(total, sums)


def select_by_data(data):
    keys = fx.federated_map(lambda rows: rows.take(1).padded(1).rows["y"], data)
    return fx.federated_select(keys, 2, fx.federated_value(np.arange(3), fx.SERVER), lambda rows, key: rows[key])


@pytest.mark.parametrize(
    "read",
    [
        lambda cohort: cohort[0].rows,
        lambda cohort: own_totals(cohort).stacked(),
        lambda cohort: run(lambda x: fx.federated_map(jnp.negative, x), own_totals(cohort))[0],
        lambda cohort: run(lambda data: fx.federated_collect(own_totals(data)), cohort),
        lambda cohort: run(lambda data: fx.federated_collect(data), own_totals(cohort)),
        lambda cohort: run(select_by_data, cohort),
    ],
)
def test_reading_needs_the_workers_consent(held, read):
    data = held.dataset("visits")
    with pytest.raises(fx.WorkerError, match=r"'south'.*--allow-collect"):
        read(data.select(["a", "d"]))
    assert_close(read(data.select(["c", "a"])), locally(read, LOCAL.select(["c", "a"])), rtol=0, atol=0)


def derive(data):
    centred = data.map(lambda row, mean: {"x": row["x"] - mean, "y": row["y"], "z": (row["y"] * 2,)}, 0.5)
    train, _ = centred.filter(lambda row: row["x"][0] > -1).split(0.3, seed=3)
    return train.split(0.2, seed=1, by="clients")[0]


def summary(data):
    sums = run(lambda rows: fx.federated_sum(fx.sequence_sum(rows)), data.all())
    return sums, data.row_counts


def test_derived_datasets_equal_local_ones_and_stay_as_private(held):
    derived, expected = derive(held.dataset("visits")), derive(LOCAL)
    assert (derived.client_ids, derived.row_type) == (expected.client_ids, expected.row_type)
    assert_close(summary(derived), locally(summary, expected))
    with pytest.raises(fx.WorkerError, match="--allow-collect"):
        held.dataset("visits").map(lambda row: row["y"])["d"]


def test_a_failed_check_names_the_client_and_no_value(held):
    def checked(rows):
        fx.check(rows.length < 100, "too many rows")
        return rows.length

    with pytest.raises(fx.ExecutionError, match=r"too many rows \(at client 'd',") as raised:
        run(lambda data: fx.federated_map(checked, data), held.dataset("visits").select(["a", "d"]))
    assert "700" not in str(raised.value)


def test_the_audit_log_says_who_ran_what_and_what_left(sites, folder):
    with fx.remote(addresses(sites[1])) as runtime:
        data = runtime.dataset("visits")
        run(lambda rows: fx.federated_sum(own_totals(rows)), data.all())
        with pytest.raises(fx.WorkerError):
            data["d"]
    opened, summed, refused = map(json.loads, (folder / "audit").read_text().splitlines()[-3:])
    assert [entry["action"] for entry in (opened, summed, refused)] == ["describe", "aggregate", "read"]
    assert (summed["who"], summed["datasets"], summed["clients"], summed["error"]) == ("local", ["visits"], 2, None)
    assert "test_held_data.py" in summed["functions"][0]["origin"]
    assert "int32" in summed["left"]
    assert (refused["left"], refused["bytes"], "--allow-collect" in refused["error"]) == ([], 0, True)


@pytest.mark.slow
def test_status_shows_the_datasets_and_the_children(sites):
    shown = fedexec("status", sites[1].address).stdout
    assert all(
        part in shown for part in ("south", fx.__version__, jax.__version__, "cpu", "visits: 2 clients, 704 rows")
    )
    assert "MiB" in shown
    assert fedexec("status", sites[2].address).stdout.count("connected") == 2


@pytest.mark.slow
def test_sizes_ids_types_and_restarts(sites, start, tmp_path):
    north, larger = sites[0], table(["a", "b", "c"], [500, 100, 900])
    np.savez(tmp_path / "odd.npz", who=["z"], x=[1.0])
    large = start(*holding(tmp_path, "large", larger))
    odd = start("--name", "odd", "--data", f"visits={tmp_path / 'odd.npz'}", "--client-column", "who")

    def steady_round(worker):
        with fx.remote(addresses(worker)) as runtime:
            data = runtime.dataset("visits")
            state, _ = ALGORITHM.step(initial_state(), data.all())
            return traffic(runtime, lambda: ALGORITHM.step(state, data.all()))

    assert steady_round(north) == steady_round(large)
    assert steady_round(north)["round_trips"] == 1

    for other, name, message in [
        (large, "visits", "Client 'a'.*duplicate.*'north'.*'large'"),
        (odd, "visits", r"differ in type.*'north'.*float32\[8\].*'odd'"),
        (odd, "visit", "No worker.*'visit'"),
    ]:
        with fx.remote(addresses(north, other)) as runtime, pytest.raises(fx.DataError, match=message):
            runtime.dataset(name)

    with fx.remote(addresses(large)) as runtime:
        derived = derive(runtime.dataset("visits"))
        before, kept = summary(derived), own_totals(derived.all())
        large.kill()
        assert large.start().address
        assert_close(summary(derived), before, rtol=0, atol=0)
        with pytest.raises(fx.WorkerError, match=r"'large'.*lost with its connection"):
            total(kept)
        large.kill()
        holding(tmp_path, "large", NORTH)
        assert large.start().address
        with pytest.raises(fx.DataError, match="has changed"):
            summary(derived)
        assert runtime.dataset("visits").row_counts.tolist() == [5, 1, 9]
