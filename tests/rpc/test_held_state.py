"""Client state that stays on the workers that hold the data."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedexec as fx
from fedexec import learning
from tests.regression import DATA, PARAMS, SITES, SIZES, held, site, squared_error
from tests.rpc.training import traffic
from tests.support import assert_close, eventually
from tests.workers import Workers, addresses

SCAFFOLD = learning.scaffold(squared_error, optax.sgd(0.05), population=6, batch_size=3, personal=["b"])


def train(data, rounds, directory=None, algorithm=SCAFFOLD, **options):
    options = {"checkpoint_every": 1, "progress": False} | options
    return learning.train(algorithm, algorithm.init(PARAMS), data, rounds, 3, directory, **options)


@fx.federated_computation
def add_rows(states, cohort):
    return fx.federated_map(lambda x, rows: {"rows": x["rows"] + rows.length, "calls": x["calls"] + 1}, states, cohort)


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """The second may neither collect nor save."""
    folder = tmp_path_factory.mktemp("strict")
    with Workers() as start:
        allowed = "--allow-collect", "--state-dir", folder / "state"
        yield (
            start(*site(folder, "west"), *allowed),
            start(*site(folder, "east"), "--audit-log", folder / "log"),
            folder,
        )


def test_a_store_mixes_held_local_and_unseen_clients(holders):
    store = fx.ClientStore({"rows": np.zeros(40_000, "f4"), "calls": 0})
    store = store.set(fx.at_clients([{"rows": np.full(40_000, 100, "f4"), "calls": 10}], ids=["e"]))
    with fx.remote(addresses(*holders)) as runtime:
        data, versions = held(runtime), []
        for ids in (["a"], ["d", "b", "a"], ["f", "e", "d", "a"], ["c"]):
            before = runtime.stats()["bytes_received"]
            versions.append(store := store.set(add_rows(store.get(ids), data.select(ids))))
            assert runtime.stats()["bytes_received"] - before < 1000
        everyone = store.get([*SIZES, "nobody"])
        assert everyone.stacked()["calls"].tolist() == [3, 1, 1, 2, 11, 1, 0]
        assert everyone.stacked()["rows"][:, -1].tolist() == [21, 1, 0, 24, 104, 9, 0]
        assert fx.federated_computation(fx.federated_sum)(everyone)["calls"] == 19
        assert versions[0].set(everyone).get(["e", "nobody"]).stacked()["calls"].tolist() == [11, 0]
        assert versions[0].get(["a", "d"]).stacked()["calls"].tolist() == [1, 0]
        del everyone
        eventually(lambda: runtime.stats()["live_ids"] == 0)


@pytest.mark.slow
def test_it_trains_without_leaving_and_old_versions_are_freed(strict):
    with fx.remote(addresses(*strict[:2])) as runtime:
        data = held(runtime)
        state, _ = train(data, 12)
        assert_close(state.params, fx.local().run(train, DATA, 12)[0].params, rtol=1e-4)
        with pytest.raises(fx.WorkerError, match="--allow-collect"):
            state.client_state.get(["d"])[0]
        ledgers = [slot.current._ledger for slot in data.all().columns[0].pieces[0].place.fleet.slots]
        sizes = [len(ledger.kept) - len(ledger.dead) for ledger in ledgers]
        for _ in range(10):
            state, _ = SCAFFOLD.step(state, data.all())
        assert all(len(x.kept) - len(x.dead) <= size + 4 for x, size in zip(ledgers, sizes, strict=True))
    assert "store" in {json.loads(line)["action"] for line in (strict[2] / "log").read_text().splitlines()}


@pytest.mark.parametrize("flag", ["--state-dir", "--allow-collect"])
@pytest.mark.slow
def test_what_a_worker_lacks_is_found_before_round_1(strict, tmp_path, flag):
    robust = learning.fed_avg(squared_error, optax.sgd(0.1), batch_size=3, aggregator=fx.aggregators.median())
    algorithm = SCAFFOLD if flag == "--state-dir" else robust
    with fx.remote(addresses(*strict[:2])) as runtime, pytest.raises(fx.WorkerError, match=f"'east'.*{flag}"):
        learning.train(algorithm, algorithm.init(PARAMS), held(runtime), 5, directory=tmp_path, sampler=pytest.fail)
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.slow
@pytest.mark.parametrize("relayed", [False, True])
def test_a_run_resumes_after_its_workers_restart(start, tmp_path, relayed):
    shared = "--state-dir", tmp_path / "state"
    workers = [start(*site(tmp_path, name), *shared) for name in SITES]
    if relayed:
        workers.append(start(*[part for address in addresses(*workers) for part in ("--child", address)], *shared))
    targets = addresses(*(workers[-1:] if relayed else workers))

    def restart(state, metrics):
        if metrics["round"] == 5:
            for worker in workers:
                worker.kill()
                assert worker.start().address

    with fx.remote(targets) as runtime:
        expected, history = train(held(runtime), 9)
        with pytest.raises(fx.WorkerError, match="lost"):
            train(held(runtime), 9, tmp_path / "run", checkpoint_every=2, callbacks=[restart])
    with fx.remote(targets) as runtime:
        data = held(runtime)
        state, lines = train(data, 9, tmp_path / "run")
        assert_close((state.params, state.method_state), (expected.params, expected.method_state), rtol=0, atol=0)
        assert json.dumps(lines) == json.dumps(history)
        with pytest.raises(fx.WorkerError, match="--allow-collect"):
            state.personal.get(["a"])[0]

        saved = list((tmp_path / "state").glob("*/*"))
        assert {path.name.split("-")[1] for path in saved} == {"8", "9"}
        next(path for path in saved if path.name.startswith("round-9")).write_text("damaged")
        with pytest.warns(learning.CheckpointWarning, match="Using the earlier round-00000008"):
            assert_close(train(data, 9, tmp_path / "run")[0].params, expected.params, rtol=0, atol=0)
        shutil.rmtree(saved[0].parent)
        with pytest.raises(fx.DataError, match="Cannot resume"):
            train(data, 10, tmp_path / "run")
    with pytest.raises(fx.DataError, match="saved on a worker"):
        train(DATA, 10, tmp_path / "run")


@pytest.mark.parametrize("run", ["../outside", "/tmp", ""])
def test_a_run_cannot_name_a_path(holders, run):
    with fx.remote(addresses(*holders)) as runtime, pytest.raises(fx.WorkerError, match="lower-case letters"):
        fx.ClientStore.keep_only(run, [], held(runtime).all())


@pytest.mark.slow
def test_frozen_parameters_cross_once(holders):
    def loss(params, rows, key):
        return squared_error(params[0], rows) + sum(leaf.sum() for leaf in params[1])

    algorithm = learning.fed_avg(loss, optax.sgd(0.05), batch_size=3)
    frozen = [jnp.ones(100_000), *[jnp.full(256, float(index)) for index in range(20)]]
    with fx.remote(addresses(*holders)) as runtime:
        cohort = held(runtime).all()
        state, _ = algorithm.step(algorithm.init(PARAMS, frozen=frozen), cohort)
        moved = traffic(runtime, lambda: algorithm.step(state, cohort))
    assert moved["bytes_sent"] + moved["bytes_received"] < 6000
