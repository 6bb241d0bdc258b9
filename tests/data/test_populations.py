"""Splits, sampling and saved datasets."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import fedexec as fx
from fedexec.data import load, save, split_dirichlet, split_iid, split_labels, split_quantity, split_shards
from tests.regression import DATA
from tests.rpc.training import ALGORITHM, as_dataset, initial_state, table
from tests.support import assert_close, seeds

ROWS = {"number": np.arange(1003), "label": np.minimum(np.arange(1003) // 90, 9)}
SPLITS = {
    "iid": lambda alpha, seed: split_iid(ROWS, 17, seed),
    "dirichlet": lambda alpha, seed: split_dirichlet(ROWS, "label", 17, alpha, seed),
    "quantity": lambda alpha, seed: split_quantity(ROWS, 17, alpha, seed),
    "labels": lambda alpha, seed: split_labels(ROWS, "label", 17, 3, seed),
    "shards": lambda alpha, seed: split_shards(ROWS, "label", 17, 2, seed),
}


@pytest.mark.parametrize("name", SPLITS)
def test_each_row_is_given_out_once_and_the_seed_fixes_how(name):
    for alpha in (0.01, 0.5, 10_000):
        first, again, other = (
            [x["number"].tolist() for x in map(d.__getitem__, d)] for d in (SPLITS[name](alpha, s) for s in (1, 1, 2))
        )
        assert (sorted(sum(first, [])), len(first)) == (list(range(1003)), 17)  # noqa: RUF017
        assert first == again != other


def test_quantity_and_shards_have_their_skew():
    assert np.ptp(split_quantity(ROWS, 10, 10_000).row_counts) < 8
    skewed = split_quantity(ROWS, 10, 0.01, min_rows=5).row_counts
    assert (skewed.min(), skewed.max() > 500) == (5, True)
    shards = split_shards(load({"label": np.arange(1000) % 10}), "label", 10)
    assert {(len(set(shards[client]["label"])) <= 2, len(shards[client]["label"])) for client in shards} == {
        (True, 100)
    }


@pytest.mark.parametrize("seed", seeds(10, 100))
def test_each_client_has_exactly_k_labels(seed):
    random = np.random.default_rng(seed)
    kinds, clients = random.integers(1, 12), random.integers(1, 30)
    k = random.integers(-(-kinds // clients), kinds + 1)
    labels = np.repeat(np.arange(kinds), random.integers(30, 60, kinds))
    data = split_labels(labels, labels, clients, k, seed)
    assert {len(set(data[client])) for client in data} == {k}
    assert np.ptp(np.bincount([label for client in data for label in set(data[client])])) <= 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split_labels(ROWS, "label", 3, 2), "from 4 to 10"),
        (lambda: split_labels(ROWS, "label", 1000, 2), "too few rows"),
        (lambda: split_shards(ROWS, "label", 600), "from 1 to 1"),
        (lambda: split_quantity(ROWS, 10, 1.0, min_rows=101), "from 0 to 100"),
        (lambda: DATA.sample(6, weights=DATA.row_counts), "6 of 5"),
        (lambda: DATA.sample(1, weights=[1, 2]), "Pass 6 finite"),
        (lambda: DATA.sample_poisson(2), "probability"),
    ],
)
def test_an_impossible_request_fails(call, message):
    with pytest.raises(fx.DataError, match=message):
        call()


def test_weighted_and_poisson_sampling():
    drawn = [DATA.sample(1, seed, weights=DATA.row_counts).ids[0] for seed in range(3000)]
    np.testing.assert_allclose([drawn.count(client) / 3000 for client in DATA], DATA.row_counts / 33, atol=0.03)
    cohorts = [DATA.sample_poisson(0.3, seed).ids for seed in range(3000)]
    taken = np.array([[client in cohort for client in DATA] for cohort in cohorts])
    np.testing.assert_allclose(taken.T @ taken.astype(float) / 3000, 0.09 + 0.21 * np.eye(6), atol=0.03)


SMALL = fx.data.FederatedDataset(
    {
        client: ({"x": np.arange(2 * n).reshape(n, 2)}, [jnp.ones(n, jnp.bfloat16), np.ones(n, bool)])
        for client, n in {"007": 2, 7: 0, "é": 1}.items()
    }
)


def test_a_saved_dataset_opens_whole_also_from_format_1(tmp_path):
    """The fixture is `SMALL` as format 1 wrote it, and must never be rewritten."""
    SMALL.save(tmp_path / "new")
    for data in (load(tmp_path / "new"), load(Path(__file__).parent / "fixtures" / "format-1")):
        assert data.client_ids == SMALL.client_ids
        assert_close(data.all(), SMALL.all(), rtol=0, atol=0)
    with pytest.raises(fx.DataError, match="exists already"):
        SMALL.save(tmp_path / "new")
    (tmp_path / "new" / "0.bin").write_bytes(b"cut")
    with pytest.raises(fx.DataError, match="is damaged"):
        load(tmp_path / "new")
    (tmp_path / "new" / "dataset.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(fx.DataError, match="has format 2"):
        load(tmp_path / "new")


def test_parts_are_saved_in_turn_or_not_at_all(tmp_path):
    def part(client, word):
        return load({"word": [word], "n": [1]}, client_id=client)

    save(tmp_path / "good", (part(client, "yes") for client in "ab"))
    data = load(tmp_path / "good", columns=["Word"])
    assert (data.client_ids, data.schema["columns"]) == (
        ["a", "b"],
        {"Word": {"type": "category", "categories": ["yes"]}},
    )
    for other, message in [(part("a", "yes"), "listed twice"), (part("b", "no"), "column 'word'"), (SMALL, "unlike")]:
        with pytest.raises(fx.DataError, match=message):
            save(tmp_path / "bad", [part("a", "yes"), other])
    assert [path.name for path in tmp_path.iterdir()] == ["good"]


@pytest.mark.slow
def test_a_saved_population_trains_alike_locally_and_on_a_worker(tmp_path, start):
    (original := as_dataset(table(list("abcd"), [5, 1, 30, 9]))).save(tmp_path / "saved")
    worker = start("--data", f"visits={tmp_path / 'saved'}")

    def trained(data):
        halves = data.map(lambda row: row | {"x": row["x"] / 2}).split(0.3)[0]
        return [ALGORITHM.step(initial_state(), one.select(["d", "a"]))[0].params for one in (data, halves)]

    assert_close(trained(load(tmp_path / "saved")), trained(original), rtol=0, atol=0)
    with fx.remote([worker.address]) as runtime:
        found = trained(runtime.dataset("visits")), trained(load(tmp_path / "saved"))
    assert_close(found, (trained(original),) * 2)


@pytest.mark.slow
def test_only_the_cohort_is_resident(tmp_path):
    save(tmp_path / "large", (load({"x": np.ones((50, 50_000), "f4")}, client_id=index) for index in range(30)))
    data, total = load(tmp_path / "large"), fx.federated_computation(lambda x: fx.federated_sum(fx.sequence_sum(x)))
    sizes = []
    for client in range(0, 30, 6):
        assert total(data.select([client]))["x"][-1] == 50
        sizes.append(sum(x.rss for x in psutil.Process().memory_maps() if x.path.startswith(str(tmp_path))))
    assert max(sizes) < 1e6
