"""The formats of LEAF, TensorFlow Federated and FedJAX. Each reader yields `(client id, {feature: rows})`."""

import itertools
import json
import lzma
import shutil
import sqlite3
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedexec.data._dataset import FederatedDataset
from fedexec.data._extras import imported
from fedexec.data._messages import message_class
from fedexec.data._schema import matching
from fedexec.data.text._strings import encode_strings
from fedexec.language._errors import DataError, Error

Clients = Iterator[tuple[Any, dict[str, Any]]]

_KNOWN_SHAPES = {("pixels", 784): (28, 28), ("image", 3072): (32, 32, 3)}
_LARGEST_CLIENT_BYTES = 8 << 30


def from_clients(read: Callable[[], Clients], path: Path, columns: list[str] | None) -> FederatedDataset:
    """A client that comes twice has the rows of both. Strings become bytes, padded with zeros to one length."""
    parts: dict[Any, list[dict[str, Any]]] = {}
    try:
        for client, features in read():
            names = {name: matching(name, features, path) for name in columns or features} if features else {}
            rows = {name: _array(features[own]) for name, own in names.items()}
            if len({len(array) for array in rows.values()}) > 1:
                raise ValueError(f"the features of client {client!r} differ in their numbers of rows")
            parts.setdefault(client, []).extend([rows] if any(map(len, rows.values())) else [])
        filled = [rows for own in parts.values() for rows in own]
        if not filled or any(rows.keys() != filled[0].keys() for rows in filled):
            raise ValueError("its clients differ in their features" if filled else "it has no rows")
        table = {name: np.concatenate([rows[name] for rows in filled]) for name in filled[0]}
        table = {name: encode_strings(x) if x.dtype == object else x for name, x in table.items()}
    except Error:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        KeyError,
        TypeError,
        IndexError,
        sqlite3.Error,
        zlib.error,
        lzma.LZMAError,
    ) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DataError(f"Cannot read {path}: {reason}.") from error
    lengths = [sum(len(next(iter(rows.values()))) for rows in own) for own in parts.values()]
    return FederatedDataset._from_table(table, np.array(lengths), parts)


def _array(values: Any) -> Any:
    first = values
    while isinstance(first, list) and first:
        first = first[0]
    array = np.array(values, object) if isinstance(first, str | bytes) else np.asarray(values)
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise ValueError("a feature mixes text and numbers, has gaps, or has rows of differing lengths")
    return array.astype(object) if array.dtype.kind in "SU" else array


def is_leaf(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n")
    keys = (b'"users"', b'"user_data"', b'"num_samples"', b'"hierarchies"')
    return head.startswith(b"{") and head[1:].lstrip().startswith(keys)


def leaf(files: Iterable[Path]) -> Clients:
    found = []
    for file in files:
        content = json.loads(file.read_bytes())
        if unlisted := set(map(str, content["users"])).symmetric_difference(content["user_data"]):
            raise ValueError(f"{file.name} has client {min(unlisted)!r} in only one of `users` and `user_data`")
        found += [
            (client, {name: _array(x) for name, x in rows.items()}) for client, rows in content["user_data"].items()
        ]
    # Labels are often written as 4.0.
    labels = [rows["y"] for _, rows in found if "y" in rows]
    if all(y.dtype.kind in "if" and np.all((y % 1 == 0) & (abs(y) < 2**31)) for y in labels):
        found = [(client, rows | {"y": rows["y"].astype(np.int32)} if "y" in rows else rows) for client, rows in found]
    yield from sorted(found, key=lambda pair: pair[0])


def hdf5(path: Path) -> Clients:
    with imported("h5py", "formats", "Reading HDF5").File(path, "r") as file:
        for client in sorted(file["examples"]):
            yield client, {name: rows[()] for name, rows in sorted(file["examples"][client].items())}


def sqlite(path: Path, split: str | None) -> Clients:
    with ExitStack() as stack:
        database = path
        if path.suffix.lower() in (".lzma", ".xz"):
            database = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedexec-"))) / "unpacked.sqlite"
            with lzma.open(path) as packed, database.open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked, 1 << 22)
        run = stack.enter_context(closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True))).execute
        tables = {name for (name,) in run("SELECT name FROM sqlite_master")}
        if "federated_data" in tables:
            chosen_split(path, split, [])
            yield from _fedjax(run)
        elif "examples" in tables:
            splits = sorted(name for (name,) in run("SELECT DISTINCT split_name FROM client_metadata"))
            yield from _tensorflow_federated(run, chosen_split(path, split, splits))
        else:
            raise ValueError("it has neither FedJAX's table `federated_data` nor TensorFlow Federated's `examples`")


def chosen_split(path: Path, split: str | None, splits: list[str]) -> Any:
    if split is None and len(splits) < 2:
        return splits[0] if splits else None
    if split not in splits:
        known = (
            f"has the splits {', '.join(splits)}.\nChoose one with `split`"
            if splits
            else "has no splits.\nLeave `split` out"
        )
        raise DataError(f"{path} {known}.")
    return split


def _fedjax(run: Callable[..., Any]) -> Clients:
    msgpack = imported("msgpack", "formats", "Reading FedJAX's SQLite")

    def extension(code: int, payload: bytes) -> Any:
        parts = msgpack.unpackb(payload, raw=True)
        if code == 2:
            return complex(*parts)
        if code == 4:
            return np.array(parts[1], object).reshape(parts[0])
        shape, dtype, data = parts
        return np.frombuffer(data, jnp.dtype(dtype.decode())).reshape(shape)

    for client, blob in run("SELECT client_id, data FROM federated_data ORDER BY rowid"):
        inflater = zlib.decompressobj()
        packed = inflater.decompress(blob, _LARGEST_CLIENT_BYTES)
        if not inflater.eof:
            raise ValueError(f"the data of client {client!r} is cut short, or over the limit of 8 GiB")
        name = client.decode(errors="surrogateescape") if isinstance(client, bytes) else client
        yield name, msgpack.unpackb(packed, ext_hook=extension)


def _tensorflow_federated(run: Callable[..., Any], split: str) -> Clients:
    from google.protobuf.message import DecodeError

    def values(name: str, feature: Any) -> Any:
        kind = next((kind for kind in ("floats", "integers") if feature.HasField(kind)), "strings")
        found = getattr(feature, kind).values
        array = np.array(found[:], {"floats": np.float32, "integers": np.int64, "strings": object}[kind])
        return array.reshape(() if len(array) == 1 else _KNOWN_SHAPES.get((name, len(array)), -1))

    listed = {client for (client,) in run("SELECT client_id FROM client_metadata WHERE split_name = ?", [split])}
    yield from ((client, {}) for client in sorted(listed))
    rows = run("SELECT client_id, serialized_example_proto FROM examples WHERE split_name = ? ORDER BY rowid", [split])
    for client, own in itertools.groupby(rows, key=lambda row: row[0]):
        try:
            messages = [_example_class().FromString(blob).features.entries for _, blob in own]
        except DecodeError as error:
            raise ValueError(f"an example of client {client!r} is damaged") from error
        examples = [{entry.name: values(entry.name, entry.feature) for entry in entries} for entries in messages]
        names = sorted({name for example in examples for name in example})
        yield client, {name: np.stack([example[name] for example in examples]) for name in names}


@cache
def _example_class() -> Any:
    """A message that reads the bytes of a `tf.train.Example`."""
    return message_class(
        {
            "Strings": {"values": (1, "bytes[]")},
            "Floats": {"values": (1, "float[]")},
            "Integers": {"values": (1, "int64[]")},
            "Feature": {"strings": (1, "Strings"), "floats": (2, "Floats"), "integers": (3, "Integers")},
            "Entry": {"name": (1, "string"), "feature": (2, "Feature")},
            "Features": {"entries": (1, "Entry[]")},
            "Example": {"features": (1, "Features")},
        }
    )
