import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedexec as fx
from fedexec.language import _columns
from tests.support import assert_close, plain, ragged, run


def test_client_values_read_like_a_list():
    values = fx.at_clients([{"x": 1}, {"x": 2}, {"x": 3}], ids=["a", 7, "7"])
    assert (len(values), values.ids, values[-1], list(values[1:])) == (3, ["a", 7, "7"], {"x": 3}, [{"x": 2}, {"x": 3}])
    chosen = values.select(["7", "a"])
    assert (chosen.ids, chosen.stacked()["x"].tolist(), chosen.select(["a"])[0]) == (["7", "a"], [3, 1], {"x": 1})
    with pytest.raises(IndexError):
        values[3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fx.at_clients([np.ones(2), np.ones(3)]), "fx.sequence"),
        (lambda: fx.at_clients([np.ones(2, "f4"), np.ones(2, "i4")], ids=["a", "b"]), "'b'"),
        (lambda: fx.at_clients([np.uint8(1), 300]), "dtype"),
        (lambda: fx.at_clients([{"a": 1}, {"b": 1}]), "structure"),
        (lambda: fx.at_clients([fx.sequence([1]), np.ones(1)]), "a sequence"),
        (lambda: fx.at_clients([fx.sequence([1]), fx.sequence([[1.0]])]), "shape and dtype"),
        (lambda: fx.at_clients([]), "like="),
        (lambda: fx.at_clients(["a"]), "numbers"),
        (lambda: fx.at_clients([2**70]), "64 bits"),
        (lambda: fx.at_clients({"a": 1}), "ids=d"),
        (lambda: fx.at_clients([1], stacked=np.ones(1)), "exactly one"),
        (lambda: fx.at_clients(stacked=(np.ones(2), np.ones(3))), "leading client axis"),
        (lambda: fx.at_clients([1, 2], ids=["a"]), "2 clients but 1 ids"),
        (lambda: fx.at_clients([1, 2], ids=["a", "a"]), "twice"),
        (lambda: fx.at_clients([1], ids=[1.5]), "str or an int"),
        (lambda: fx.at_clients([1], ids=["a"]).select(["b"]), "no client 'b'"),
        (lambda: fx.at_clients([1], ids=["a"]).select("a"), "list of client ids"),
        (lambda: fx.at_clients([1]).select([0]), "no ids"),
        (lambda: ragged([1]).stacked(), "differ in length"),
        (lambda: fx.sequence({"x": np.ones(2), "y": np.ones(3)}), "leading row axis"),
    ],
)
def test_bad_values_are_refused(make, message):
    with pytest.raises(fx.Error, match=message):
        make()


def test_results_keep_the_ids_and_can_be_passed_on(runtime):
    doubled = run(
        lambda x, y: fx.federated_map(jnp.add, x, y), fx.at_clients([1, 2]), fx.at_clients([1, 2], ["a", "b"])
    )
    assert (doubled.ids, list(doubled), run(fx.federated_sum, doubled.select(["b"]))) == (["a", "b"], [2, 4], 4)


def test_client_arguments_must_agree_in_ids():
    with pytest.raises(fx.DataError, match="position 0 holds client 'a' in one and client 'b'"):
        run(lambda x, y: x, fx.at_clients([1, 2], ["a", "b"]), fx.at_clients([1, 2], ["b", "a"]))


def test_changing_an_input_afterwards_changes_nothing(runtime):
    array = np.ones((4, 64), np.float32)
    held = [fx.at_clients(array), fx.at_clients(stacked=array), fx.sequence(array), fx.ClientStore(array).get([0])]
    held += [fx.data.FederatedDataset({0: array}).all(), run(lambda x: x, array), run(lambda: array)]
    scaled = fx.federated_computation(lambda x: fx.federated_map(lambda v: v * array, x))
    held.append(scaled(1.0))
    array[:] = 2
    held.append(scaled(1.0))
    assert all((leaf == 1).all() for leaf in jax.tree.leaves(plain(held)))
    with pytest.raises(ValueError, match="read-only"):
        held[0][0][:] = 3


def test_no_input_is_donated(runtime):
    array = jnp.ones(1000)
    run(lambda x: fx.federated_map(jnp.negative, x), array)
    assert array.sum() == 1000


@pytest.mark.parametrize(
    "argument", [2**31, np.array([2**40]), fx.at_clients([1, -(2**31) - 1]), ragged([2**40], dtype=np.int64)]
)
def test_wide_integers_need_x64(argument):
    with pytest.raises(fx.DataError, match="x64"):
        run(lambda x: x, argument)
    with jax.enable_x64(True):
        assert_close(run(lambda x: x, argument), argument)


def test_typed_keys_are_values(runtime):
    keys = jax.random.split(jax.random.key(0), 3)

    def body(stacked, listed, rows):
        first = fx.federated_map(lambda sequence: sequence.take(1), rows)
        return fx.federated_collect(stacked), fx.federated_map(jax.random.split, listed), first

    result = run(body, fx.at_clients(stacked=keys), fx.at_clients(list(keys)), fx.at_clients([fx.sequence(keys)] * 3))
    split = fx.at_clients(stacked=jax.vmap(jax.random.split)(keys))
    assert_close(result, (keys, split, fx.at_clients([fx.sequence(keys[:1])] * 3)))


def test_a_large_row_buffer_is_gathered_for_each_call(runtime, monkeypatch):
    monkeypatch.setattr(_columns, "RESIDENT_BYTES", 100)
    data = fx.data.FederatedDataset({client: np.arange(client, dtype=np.float32) for client in range(20)})
    assert list(run(fx.sequence_sum, data.select([19, 0, 4]))) == [171, 0, 6]
    assert list(run(fx.sequence_sum, data.select([0]))) == [0]


def test_a_store_keeps_state_by_id_and_never_changes(runtime):
    empty = fx.ClientStore({"seen": 0})
    count = fx.federated_computation(lambda state: fx.federated_map(lambda s: {"seen": s["seen"] + 1}, state))
    once = empty.set(count(empty.get(["a", "b"])))
    twice = once.set(count(once.get(["b", 3])))
    seen = [store.get(["a", "b", 3, "z"]).stacked()["seen"].tolist() for store in (empty, once, twice)]
    assert seen == [[0, 0, 0, 0], [1, 1, 0, 0], [1, 2, 1, 0]]
    assert (len(twice), "z" in twice, len(twice.get([]))) == (3, False, 0)


def test_a_store_refuses_other_types_and_missing_ids():
    with pytest.raises(fx.FederatedTypeError, match="store's type"):
        fx.ClientStore(0).set(fx.at_clients([0.5], ids=["a"]))
    with pytest.raises(fx.DataError, match="ids"):
        fx.ClientStore(0).set(fx.at_clients([1]))
