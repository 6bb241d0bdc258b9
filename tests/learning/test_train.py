import json
import shutil
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import fedexec as fx
from fedexec import learning
from tests.regression import CLIENTS, DATA, PARAMS, squared_error
from tests.support import assert_close


def scaffold(loss=squared_error, rate=0.05, **options):
    options = {"batch_size": 3, "population": 6} | options
    return learning.scaffold(loss, optax.sgd(rate), optax.adam(0.1), **options)


SCAFFOLD = scaffold()
same = partial(assert_close, rtol=0, atol=0)


def train(rounds, directory=None, algorithm=SCAFFOLD, data=DATA, state=None, **options):
    options = {"clients_per_round": 3, "checkpoint_every": 2, "progress": False} | options
    return learning.train(algorithm, state or algorithm.init(PARAMS), data, rounds, directory=directory, **options)


def whole(state):
    return state.replace(client_state=state.client_state.get(list(CLIENTS)))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken():
    return train(7)


@pytest.fixture(scope="module")
def _five_rounds(tmp_path_factory):
    train(5, folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.fixture
def run(_five_rounds, tmp_path):
    """It has checkpoints of rounds 4 and 5."""
    return shutil.copytree(_five_rounds, tmp_path / "run")


def test_it_is_the_plain_loop(unbroken):
    state, history = SCAFFOLD.init(PARAMS), []
    for number in range(7):
        state, metrics = SCAFFOLD.step(state, DATA.sample(3, seed=[0, number]))
        history.append({"round": number + 1} | metrics)
    same(whole(unbroken[0]), whole(state))
    assert unbroken[1] == history
    same(whole(train(7, state=train(3)[0])[0]), whole(state))


def test_resuming_ends_as_an_unbroken_run(run, unbroken):
    for _ in range(2):
        state, history = train(7, run)
        same(whole(state), whole(unbroken[0]))
        assert history == unbroken[1] == learning.load_history(run)
    assert sorted(path.name for path in run.glob("checkpoints/*")) == [f"round-0000000{n}.safetensors" for n in (6, 7)]
    same(learning.load_params(run), state.params)
    with pytest.raises(fx.DataError, match="7 have run already"):
        train(6, run)


def flip_a_bit(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda data: data[:-4], lambda data: b"", lambda data: data.replace(b"seed", b"sead")]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, unbroken, damage):
    newest = run / "checkpoints" / "round-00000005.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(learning.CheckpointWarning, match="round-00000005.*Using the earlier round-00000004"):
        state, _ = train(7, run)
    same(whole(state), whole(unbroken[0]))
    assert learning.load_history(run) == unbroken[1]


@pytest.mark.parametrize("lost", ["checkpoints/*", "metrics.jsonl"])
@pytest.mark.parametrize("action", [Path.unlink, lambda path: path.write_text("spoiled")])
def test_what_cannot_be_restored_is_an_error(run, lost, action):
    list(map(action, run.glob(lost)))
    before = contents(run)
    with pytest.raises(fx.DataError, match="Cannot resume"):
        train(7, run)
    assert contents(run) == before


def test_a_newer_format_is_named(run):
    safetensors.numpy.save_file({}, run / "checkpoints" / "round-00000005.safetensors", {"fedexec": "2"})
    with pytest.raises(fx.DataError, match="has format 2"):
        train(7, run)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": scaffold(rate=0.051)}, "optimisers"),
        ({"algorithm": scaffold(lambda *args: jnp.sqrt(squared_error(*args)))}, "its loss"),
        ({"algorithm": scaffold(batch_size=4)}, "batch_size is 3 there, and 4 here"),
        (
            {"algorithm": learning.fed_avg(squared_error, optax.sgd(0.05), optax.adam(0.1), batch_size=3)},
            "method_state",
        ),
        ({"state": SCAFFOLD.init(PARAMS | {"b": np.zeros(1, "f4")})}, r"params/b is float32\[\] there"),
        ({"state": SCAFFOLD.init(PARAMS, seed=1)}, "model seed"),
        ({"clients_per_round": 4}, "clients_per_round is 3"),
        ({"data": fx.data.FederatedDataset(CLIENTS | {"a": CLIENTS["b"]})}, "the data"),
    ],
)
def test_another_configuration_is_refused_and_left_untouched(run, changes, message):
    before = contents(run)
    with pytest.raises(fx.DataError, match=message):
        train(7, run, **changes)
    assert contents(run) == before


@pytest.mark.parametrize(
    "aggregators",
    [
        [fx.aggregators.median(), fx.aggregators.trimmed_mean(0.3)],
        [fx.aggregators.adaptively_clipped(fx.aggregators.mean(), norm) for norm in (1, 2)],
    ],
)
def test_an_aggregators_settings_count_once_a_round_has_run(tmp_path, aggregators):
    first, second = (learning.fed_avg(squared_error, optax.sgd(0.05), batch_size=3, aggregator=x) for x in aggregators)
    train(0, tmp_path, second)
    train(1, tmp_path, first)
    with pytest.raises(fx.DataError, match="aggregator"):
        train(2, tmp_path, second)


def test_after_an_upgrade_a_program_that_traces_differently_still_resumes(run, monkeypatch):
    monkeypatch.setattr(optax, "__version__", "99")
    with pytest.warns(learning.CheckpointWarning, match="another optax"):
        assert train(6, run, scaffold(lambda *args: squared_error(*args) + 0.0))[0].round == 6


def test_a_directory_in_use_is_refused_and_metrics_are_flushed_each_round(run):
    def intrude(state, metrics):
        before = contents(run)
        assert json.loads(before[run / "metrics.jsonl"].splitlines()[-1]) == metrics
        with pytest.raises(fx.DataError, match="in use"):
            train(9, run)
        assert contents(run) == before
        seen.append(int(state.round))

    seen = []
    train(7, run, callbacks=[intrude])
    assert seen == [6, 7]


def counting(state, cohort):
    """An algorithm of the user's own, with a state of every kind of leaf."""
    seen = state["seen"].set(fx.at_clients([fx.sequence(rows.rows["y"]) for rows in cohort], ids=cohort.ids))
    new = {"count": state["count"] + 1, "key": jax.random.split(state["key"])[0], "seen": seen}
    return state | new | {"sums": [leaf + 1 for leaf in state["sums"]]}, {
        "loss": [5, 3, 4, 2, 2, np.nan, 2.5, 1][state["count"]]
    }


def counting_state():
    sums = [np.int64(2**60), np.zeros((0, 2)), jnp.zeros(2, jnp.bfloat16), np.complex64(1j), 0.1]
    store = fx.ClientStore(fx.sequence(np.zeros(0, "f4")))
    return {"count": 0, "key": jax.random.key(3, impl="rbg"), "seen": store, "sums": sums, "code": jnp.tanh, "no": None}


COUNTING = learning.Algorithm(counting_state, counting)


def test_any_algorithm_resumes_and_stops_early_at_the_same_round(tmp_path):
    options = {"algorithm": COUNTING, "early_stopping": learning.EarlyStopping("loss", patience=3)}
    expected, history = train(8, state=counting_state(), **options)
    for rounds in (2, 6, 8, 8):
        state, lines = train(rounds, tmp_path, state=counting_state(), **options)
    assert (len(history), json.dumps(lines), state.pop("code")) == (7, json.dumps(history), expected.pop("code"))
    same(*[one | {"seen": one["seen"].get(list(CLIENTS))} for one in (state, expected)])
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[5]) == {"round": 6, "loss": None}


def test_a_state_that_could_not_be_restored_is_refused_early(tmp_path):
    with pytest.raises(fx.DataError, match=r"cannot hold state/random, which is a Generator"):
        train(1, tmp_path, COUNTING, state={"random": np.random.default_rng()})
    growing = learning.Algorithm(dict, lambda state, cohort: ({"seen": [*state["seen"], 1]}, {}))
    with pytest.raises(fx.DataError, match="changed its form"):
        train(2, tmp_path, growing, state={"seen": []})


def test_a_sampler_periodic_evaluation_and_the_bar(capsys):
    def evaluate(state):
        return learning.evaluate(squared_error, state, DATA.all())

    sampler = lambda data, number: data.select(["ad"[number % 2]])  # noqa: E731
    options = {"clients_per_round": None, "evaluate_every": 2, "progress": True}
    state, history = train(5, sampler=sampler, evaluate=evaluate, **options)
    assert [line["examples"] for line in history] == [7, 12, 7, 12, 7]
    assert [line["round"] for line in history if "eval_loss" in line] == [2, 4, 5]
    assert history[-1]["eval_loss"] == evaluate(state)["loss"]
    assert "5/5 [00:0" in capsys.readouterr().err


def test_parameters_load_with_and_without_their_classes(tmp_path):
    model = eqx.nn.MLP(3, "scalar", 4, 1, key=jax.random.key(0))
    algorithm = learning.fed_avg(lambda f, rows, key: jax.vmap(f)(rows["x"]) ** 2, optax.sgd(0.1), batch_size=3)
    state, _ = train(1, tmp_path, algorithm, state=algorithm.init(model))
    assert eqx.tree_equal(learning.load_params(tmp_path, like=model), state.params)
    same(learning.load_params(tmp_path)["layers"][1]["weight"], state.params.layers[1].weight)
    with pytest.raises(fx.DataError, match="another model than `like`"):
        learning.load_params(tmp_path, like=PARAMS)
    with pytest.raises(fx.DataError, match="no usable checkpoint"):
        learning.load_params(tmp_path / "absent")


def test_a_run_in_format_1_still_opens(tmp_path):
    """The fixture was written by `train(3, folder, COUNTING, state=counting_state())`, and must never be rewritten."""
    run = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "run")
    state, history = train(4, run, COUNTING, state=counting_state())
    assert (state["count"], state["sums"][0], [line["loss"] for line in history]) == (4, 2**60 + 4, [5, 3, 4, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients_per_round": 7}, "only 6 clients"),
        ({"sampler": print}, "`sampler` draws"),
        ({"evaluate": DATA}, "`evaluate` takes a function"),
        ({"data": DATA.all()}, "needs an Algorithm and a FederatedDataset"),
        ({"evaluate": lambda state: 0.5}, "must return a dict"),
        ({"callbacks": print}, "takes a list"),
        ({"algorithm": scaffold(population=3)}, "there are 6 clients"),
        ({"delta": 1e-5}, "no dp_mean"),
        ({"early_stopping": learning.EarlyStopping("accuracy")}, "watches 'accuracy'"),
        ({"directory": __file__}, "Cannot use"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(fx.Error, match=message):
        train(2, **options)
