import copy
import gzip
import struct

import jax
import numpy as np
import pytest

import fedexec as fx

DATA = fx.data.FederatedDataset({"a": {"x": [1, 2, 3]}, 7: {"x": []}, "c": {"x": np.arange(10, 17)}})


def contents(data, field="x"):
    return {client: data[client][field].tolist() for client in data.client_ids}


def test_a_dataset_describes_and_selects_its_clients():
    assert (len(DATA), DATA.client_ids, DATA.row_counts.tolist()) == (3, ["a", 7, "c"], [3, 0, 7])
    assert (str(DATA.row_type), DATA["a"]["x"].tolist(), DATA[7]["x"].shape) == ("{'x': int32}", [1, 2, 3], (0,))
    assert [len(rows) for rows in DATA.select(["c", "a"])] == [7, 3]
    assert DATA.all().ids == DATA.client_ids


def test_sampling_is_seeded_and_without_replacement():
    assert DATA.sample(2, seed=1).ids == DATA.sample(2, seed=1).ids
    assert len({tuple(DATA.sample(2, seed).ids) for seed in range(100)}) == 6


def test_map_and_filter_apply_to_each_row():
    shifted = DATA.map(lambda row, shift: {"y": row["x"] + shift}, 100)
    assert contents(shifted.filter(lambda row: row["y"] % 10 == 0), "y") == {"a": [], 7: [], "c": [110]}
    many = fx.data.FederatedDataset({0: {"x": np.arange(10_000)}}).map(lambda row: {"x": -row["x"]})
    assert contents(many) == {0: list(range(0, -10_000, -1))}
    assert contents(DATA.filter(lambda row: row["x"] < 0).map(lambda row: row)) == {"a": [], 7: [], "c": []}


def test_a_split_keeps_every_row_once():
    train, test = map(contents, DATA.split(0.3, seed=1))
    assert {client: sorted(train[client] + test[client]) for client in train} == contents(DATA)
    assert [len(rows) for rows in test.values()] == [1, 0, 2]
    train, test = map(contents, DATA.split(0.3, by="clients"))
    assert (train | test, len(train), len(test)) == (contents(DATA), 2, 1)


TABLE = {"x": np.arange(2000), "y": np.arange(2000) // 200}


@pytest.mark.parametrize("alpha", [0.001, 0.01, 0.5, 10_000])
def test_a_dirichlet_split_assigns_each_row_once_and_follows_its_seed(alpha):
    split = contents(fx.data.split_dirichlet(TABLE, "y", 20, alpha, seed=1))
    assert sorted(row for rows in split.values() for row in rows) == list(range(2000))
    assert split == contents(fx.data.split_dirichlet(TABLE, TABLE["y"], 20, alpha, seed=1))
    assert split != contents(fx.data.split_dirichlet(TABLE, "y", 20, alpha, seed=2))


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_dirichlet_shares_have_the_distributions_variance(alpha):
    labels, clients = np.arange(200_000) // 1000, 10
    data = fx.data.split_dirichlet({"y": labels}, labels, clients, alpha)
    shares = np.array([np.bincount(data[client]["y"], minlength=200) for client in data]) / 1000
    assert shares.var() == pytest.approx(0.1 * 0.9 / (clients * alpha + 1), rel=0.15)


def test_an_iid_split_is_even_and_mixed():
    data = fx.data.split_iid(TABLE, 7)
    assert sorted(row for rows in contents(data).values() for row in rows) == list(range(2000))
    assert set(data.row_counts) == {285, 286}
    assert all(len(set(labels[:60])) > 7 for labels in contents(data, "y").values())


def test_synthetic_data_follows_its_recipe():
    data = fx.data.synthetic(1, 1, seed=3)
    assert (len(data), str(data.row_type), data.row_counts.min() >= 50) == (30, "{'x': float32[60], 'y': int32}", True)
    assert contents(data, "y") == contents(fx.data.synthetic(1, 1, seed=3), "y")
    centred = np.concatenate([data[client]["x"] - data[client]["x"].mean(0) for client in data])
    np.testing.assert_allclose(centred.var(0), np.arange(1, 61) ** -1.2, rtol=0.1)
    for beta, spread in [(0, 60**-0.5), (3, 3)]:
        data = fx.data.synthetic(0, beta, clients=200)
        assert np.std([data[client]["x"].mean() for client in data]) == pytest.approx(spread, rel=0.2)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fx.data.FederatedDataset({}), "at least one client"),
        (lambda: fx.data.FederatedDataset({"a": {"x": [1], "y": [1, 2]}}), "Client 'a'.*row axis"),
        (lambda: fx.data.FederatedDataset({"a": np.ones((1, 2)), "b": np.ones((1, 3))}), "client 'b' differs"),
        (lambda: DATA["7"], "no client '7'"),
        (lambda: DATA.sample(4), "4 of 3"),
        (lambda: DATA.split(1.5), "between 0 and 1"),
        (lambda: DATA.filter(lambda row: row["x"]), "boolean"),
        (lambda: DATA.map(lambda row: row["z"]), "KeyError"),
        (lambda: fx.data.split_iid(TABLE, 2001), "1 to 2000"),
        (lambda: fx.data.split_dirichlet(TABLE, "y", 5, 0), "positive"),
        (lambda: fx.data.split_dirichlet(TABLE, "z", 5, 1), r"\['x', 'y'\]"),
        (lambda: fx.data.split_dirichlet(TABLE, [1, 2], 5, 1), "one label for each row"),
    ],
)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises(fx.Error, match=message):
        attempt()


def idx(code, array):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(("code", "dtype"), [(8, "u1"), (9, "i1"), (11, "i2"), (12, "i4"), (13, "f4"), (14, "f8")])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_files_read_whatever_their_name(tmp_path, code, dtype, pack):
    array = (np.arange(24).reshape(2, 3, 4) - 5).astype(dtype)
    (tmp_path / "array.gz").write_bytes(pack(idx(code, array.astype(f">{dtype}"))))
    np.testing.assert_array_equal(fx.data.read_idx(tmp_path / "array.gz"), array, strict=True)


WHOLE = idx(8, np.arange(200, dtype="u1"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "inside its header"),
        (b"<html>Not found</html>", "IDX header"),
        (WHOLE[:-1], "only 199"),
        (WHOLE + b"\0", "holds more"),
        (gzip.compress(WHOLE)[:-20], "ended before"),
        (b"\0\0\x08\x02" + b"\xff" * 8, "limit"),
    ],
)
def test_a_damaged_idx_file_is_named_with_its_fault(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.idx").write_bytes(content)
    with pytest.raises(fx.DataError, match=f"bad.idx.*{message}"):
        fx.data.read_idx(tmp_path / "bad.idx")


def test_a_dataset_is_not_mistaken_for_its_ids():
    with pytest.raises(fx.FederatedTypeError, match=r"data\.all\(\)"):
        fx.federated_computation(lambda data: data)(fx.data.split_iid(np.ones(12), 4))


def test_a_used_dataset_can_be_copied_and_sampled_by_jax_seeds():
    data = fx.data.split_iid(np.ones(12, "f4"), 4)
    totals = fx.federated_computation(fx.sequence_sum)
    assert list(totals(data.all())) == list(totals(copy.deepcopy(data).all())) == [3] * 4
    assert data.sample(2, jax.numpy.int32(7)).ids == data.sample(2, 7).ids
    assert data.sample(2, jax.random.key(1)).ids == data.sample(2, jax.random.key(1)).ids


def test_a_failed_check_in_a_row_function_is_our_error():
    with pytest.raises(fx.ExecutionError, match="too large"):
        fx.data.split_iid(np.ones(4), 2).map(lambda x: fx.check(x < 1, "too large") or x)


def test_loading_an_npz_file(tmp_path):
    path = tmp_path / "visits.npz"
    np.savez(path, who=["b", "007", "b", "7"], x=np.arange(8.0).reshape(4, 2), y=[1, 2, 3, 4], note=[None] * 4)
    data = fx.data.load(path, "who", ["x", "y"])
    assert (data.client_ids, data["b"]["y"].tolist(), data["7"]["x"].tolist()) == (["b", "007", "7"], [1, 3], [[6, 7]])
    assert fx.data.load(path, columns=["y"]).client_ids == ["visits"]
    assert fx.data.load(path, columns=["who"]).schema["columns"]["who"]["categories"] == ["007", "7", "b"]
    (tmp_path / "cut.npz").write_bytes(path.read_bytes()[:100])
    for arguments, message in [
        ((path, "who"), "column 'note'.*\n.*never loaded"),
        ((path, "whom", ["x"]), "no column 'whom'.*'who', 'x'"),
        ((path, "x", ["y"]), "a string or an integer in every row"),
        ((tmp_path / "absent.npz",), "Cannot read"),
        ((tmp_path / "cut.npz",), "not an .npz"),
    ]:
        with pytest.raises(fx.DataError, match=message):
            fx.data.load(*arguments)
