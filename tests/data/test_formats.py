import json
import lzma
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest

import fedexec as fx
from fedexec.data import decode_strings, load
from tests.data.test_tables import contents


def leaf_file(path, clients):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"num_samples": [], "users": list(clients), "user_data": clients}))


def test_leaf_folders_are_merged(tmp_path):
    leaf_file(tmp_path / "train" / "0.json", {"b": {"x": [[1.5, 2]], "y": [4.0]}, "c": {"x": [], "y": []}})
    leaf_file(tmp_path / "train" / "1.json", {"a": {"x": [[3, 4]], "y": [0]}, "b": {"x": [[5, 6]], "y": [1]}})
    leaf_file(tmp_path / "test" / "0.json", {"a": {"x": ["to bé", "or"], "y": ["n", "o"]}})
    train = load(tmp_path, split="train")
    assert contents(train) == {
        "a": {"x": [[3, 4]], "y": [0]},
        "b": {"x": [[1.5, 2], [5, 6]], "y": [4, 1]},
        "c": {"x": [], "y": []},
    }
    assert (train.client_ids, train["a"]["y"].dtype) == (["a", "b", "c"], np.int32)
    assert decode_strings(load(tmp_path / "test" / "0.json")["a"]["x"]) == ["to bé", "or"]
    with pytest.raises(fx.DataError, match="has the splits test, train"):
        load(tmp_path)
    leaf_file(tmp_path / "test" / "0.json", {"a": {"x": [1, 2], "y": [1]}})
    with pytest.raises(fx.DataError, match="client 'a' differ in their numbers of rows"):
        load(tmp_path / "test")


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def example(label, packed):
    pixels = struct.pack("<784f", *range(784))
    floats = field(1, pixels) if packed else b"".join(b"\x0d" + pixels[at : at + 4] for at in range(0, len(pixels), 4))
    integers = field(1, varint(label)) if packed else b"\x08" + varint(label)
    features = {"pixels": field(2, floats), "label": field(3, integers), "note": field(1, field(1, b"hi"))}
    return field(1, b"".join(field(1, field(1, name.encode()) + field(2, x)) for name, x in features.items()))


def test_tensorflow_federateds_sqlite(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "emnist #1.sqlite")) as database, database:
        database.execute("CREATE TABLE examples (split_name TEXT, client_id TEXT, serialized_example_proto BLOB)")
        database.execute("CREATE TABLE client_metadata (client_id TEXT, split_name TEXT, num_examples INTEGER)")
        rows = [("train", "b", 1), ("train", "a", -2), ("test", "b", 3), ("train", "b", 2**40)]
        database.executemany("INSERT INTO examples VALUES (?, ?, ?)", [(*x[:2], example(x[2], x[2] > 0)) for x in rows])
        database.executemany(
            "INSERT INTO client_metadata VALUES (?, ?, 1)", {(client, split) for split, client, _ in rows}
        )
    (packed := tmp_path / "emnist.sqlite.lzma").write_bytes(lzma.compress(path.read_bytes(), lzma.FORMAT_ALONE))
    for source in (path, packed):
        data = load(source, split="train")
        assert [(client, data[client]["label"].tolist()) for client in data] == [("a", [-2]), ("b", [1, 2**40])]
        np.testing.assert_array_equal(data["a"]["pixels"], np.arange(784, dtype="f4").reshape(1, 28, 28), strict=True)
        assert decode_strings(data["b"]["note"]) == ["hi", "hi"]
    with pytest.raises(fx.DataError, match="has the splits test, train"):
        load(path, split="' OR 1 --")


def test_tensorflow_federateds_hdf5(tmp_path):
    with h5py.File(tmp_path / "train.h5", "w") as file:
        for client, labels in {"b": [1, 2], "007": [3]}.items():
            file[f"examples/{client}/label"] = np.int32(labels)
            file[f"examples/{client}/snippets"] = np.array(["é" * label for label in labels], h5py.string_dtype())
    assert contents(load(tmp_path / "train.h5", columns=["label"])) == {"007": {"label": [3]}, "b": {"label": [1, 2]}}
    assert decode_strings(load(tmp_path / "train.h5")["b"]["snippets"]) == ["é", "éé"]


def test_a_file_that_fedjax_wrote():
    """FedJAX 0.0.17's `SQLiteFederatedDataBuilder` wrote these values."""
    data = load(Path(__file__).parent / "fixtures" / "written_by_fedjax.sqlite")
    assert (data.client_ids, data["007"]["y"].tolist(), data["7"]["y"].dtype) == (["007", "7"], [1, 0, 1], np.int32)
    np.testing.assert_array_equal(data["007"]["x"], np.arange(6, dtype="f4").reshape(3, 2), strict=True)
    assert [decode_strings(data[client]["words"]) for client in data] == [["to", "be", "é"], ["or not"]]


def test_idx_and_a_folder_of_npz(tmp_path):
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">HBB3I2B", 0, 8, 3, 2, 1, 1, 5, len(part)))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">HBBI2B", 0, 8, 1, 2, 0, 1))
    assert contents(load(tmp_path, split="test")) == {"t10k": {"image": [[[5]], [[4]]], "label": [0, 1]}}
    (tmp_path / "sites").mkdir()
    for name in ("a", "bb"):
        np.savez(tmp_path / "sites" / name, x=np.arange(len(name)))
    assert contents(load(tmp_path / "sites")) == {"a": {"x": [0]}, "bb": {"x": [0, 1]}}


@pytest.mark.parametrize("name", ["a.sqlite", "a.sqlite.lzma", "a.h5", "a.json", "a.npz", "a-images-idx3-ubyte"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_text('{"users": [' + "no data " * 100)
    with pytest.raises(fx.DataError, match=name):
        load(tmp_path / name)
