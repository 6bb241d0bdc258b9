"""`load`: a federated dataset from a file, a folder or a table in memory."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedexec.data._dataset import FederatedDataset
from fedexec.data._saved import MANIFEST, open_saved
from fedexec.data._schema import read_schema
from fedexec.data.readers import _benchmarks
from fedexec.data.readers._idx import read_idx
from fedexec.data.readers._tables import Request, from_arrays, from_tables
from fedexec.language._cohort import ClientId
from fedexec.language._errors import DataError

_KINDS = {
    "csv": r"\.(csv|tsv|tab|txt)(\.gz)?",
    "json": r"\.(jsonl|ndjson|json)(\.gz)?",
    "parquet": r"\.(parquet|pq)",
    "npz": r"\.npz",
    "sqlite": r"\.(sqlite3?|db)(\.lzma|\.xz)?",
    "hdf5": r"\.(h5|hdf5)",
    "idx": r"[-.]images[-.]idx\d-\w+(\.gz)?",
}
_NO_DATA = re.compile(
    r"[.~_].*|(readme|licen[sc]e|schema).*|model(-\d+)?\.json|thumbs\.db|.*\.(md|pdf|docx?|png|jpg|svg|py|ipynb|r|ini)",
    re.IGNORECASE,
)
_TABLES = ("csv", "json", "parquet")
_FORMATS = (
    "It reads .csv, .tsv, .parquet, .jsonl, LEAF's .json, .sqlite, .h5, .npz, *-images-idx3-ubyte and saved datasets. "
    "Unpack an archive first, and export a spreadsheet as CSV"
)


def load(
    path: Any,
    client_column: str | None = None,
    columns: Iterable[str] | None = None,
    schema: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    split: str | None = None,
    client_id: ClientId | None = None,
) -> FederatedDataset:
    """Opens data in any supported format. A table's row is `{column: scalar}`.

    Args:
        path: A file, a folder of files, a dict of arrays, or a pandas or Arrow table.
        client_column: The column that says whose each row is. Clients come in the order of their first rows, and this
            column is not part of a row. Without it, each file of a table is one client, named as the file.
        columns: The only columns to read. The default is those of the schema, or else all.
        schema: Fixes types, categories and missing-value markers: a dict, or a file from `fedexec inspect`.
        split: Which part of a dataset that has several, such as `"train"`.
        client_id: The id for a table that is one client, in place of the file's name.
    """
    wanted = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
    if wanted == []:
        raise DataError("`columns` is empty.\nName some, or leave it out to read all.")
    request = Request(client_column, wanted, {} if schema is None else read_schema(schema))
    if isinstance(path, str | os.PathLike):
        try:
            return _from_path(Path(path).expanduser(), request, split, client_id)
        except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    client_id = 0 if client_id is None else client_id
    if isinstance(path, Mapping):
        return from_arrays(path, request, "the table", client_id)
    if not hasattr(path, "columns"):
        raise DataError(f"fx.data.load takes a path, a dict of arrays or a data frame, but got {path!r:.60}.")
    named_index = (
        [name for name in getattr(getattr(path, "index", None), "names", ()) if name not in (None, *path.columns)]
        if hasattr(path, "reset_index")
        else []
    )
    return from_tables(
        {client_id: (path.reset_index(named_index) if named_index else path, "frame")}, request, "the table"
    )


def _from_path(path: Path, request: Request, split: str | None, client_id: ClientId | None) -> FederatedDataset:
    path.stat()
    if (path / MANIFEST).exists():
        _require_plain(path, request, "a saved dataset")
        return open_saved(path, request.columns)
    files = _files_in(path) if path.is_dir() else {path: _kind_of(path)}
    if (
        not files
        and path.is_dir()
        and (splits := sorted(x.name for x in path.iterdir() if x.is_dir() and _files_in(x)))
    ):
        return _from_path(path / _benchmarks.chosen_split(path, split, splits), request, None, client_id)
    kinds = {kind for kind, _ in files.values()}
    if not kinds or kinds == {None}:
        raise DataError(f"{path} {'holds no file' if path.is_dir() else 'is not'} of a known format.\n{_FORMATS}.")
    if kinds == {"idx"}:
        by_split = {name.replace("t10k", "test"): file for file, (_, name) in files.items()}
        return _from_idx(by_split[_benchmarks.chosen_split(path, split, sorted(by_split))], request, client_id)
    first, (kind, _) = next(iter(files.items()))
    if kind != "sqlite":
        _benchmarks.chosen_split(path, split, [])
    if kinds == {"json"} and first.suffix.lower() == ".json" and _benchmarks.is_leaf(first):
        _require_plain(path, request, "LEAF data")
        return _benchmarks.from_clients(partial(_benchmarks.leaf, files), path, request.columns)
    if kinds.issubset(_TABLES):
        by_id = {
            name if client_id is None or path.is_dir() else client_id: (x, kind) for x, (kind, name) in files.items()
        }
        if len(by_id) < len(files):
            raise DataError(f"Two files in {path} have the same name but for their endings.\nKeep one of each.")
        return from_tables(by_id, request, path)
    if kinds == {"npz"}:
        return _from_npz(files, request, path, None if path.is_dir() else client_id)
    if len(files) > 1:
        raise DataError(f"{path} holds several datasets: {', '.join(x.name for x in list(files)[:5])}.\nName one file.")
    _require_plain(path, request, "this format")
    read = partial(_benchmarks.sqlite, first, split) if kind == "sqlite" else partial(_benchmarks.hdf5, first)
    return _benchmarks.from_clients(read, first, request.columns)


def _kind_of(file: Path) -> tuple[Any, str]:
    """Its format, and its name without that ending."""
    for kind, ending in _KINDS.items():
        if found := re.fullmatch(f"(.+?){ending}", file.name, re.IGNORECASE):
            return kind, found[1]
    return None, file.stem


def _files_in(folder: Path) -> dict[Path, tuple[Any, str]]:
    files = [file for file in sorted(folder.iterdir()) if file.is_file() and not _NO_DATA.fullmatch(file.name)]
    found = {file: kind for file in files if (kind := _kind_of(file))[0]}
    stems = {name for _, name in found.values()}
    unread = [file.name for file in files if file not in found and file.stem not in stems and "labels" not in file.name]
    if found and unread:
        raise DataError(f"{folder} has files of no known format: {', '.join(unread[:5])}.\nMove them. {_FORMATS}.")
    return found


def _from_npz(files: Mapping[Path, tuple[Any, str]], request: Request, path: Path, client_id: Any) -> FederatedDataset:
    def opened(file: Path) -> Any:
        if not zipfile.is_zipfile(file):
            raise DataError(f"{file} is not an .npz file. Save the columns with numpy.savez(path, name=array, ...).")
        return np.load(file, allow_pickle=False)

    if len(files) == 1:
        ((file, (_, name)),) = files.items()
        with opened(file) as archive:
            return from_arrays(archive, request, file, name if client_id is None else client_id)
    _require_plain(path, request, "a folder of .npz files")

    def clients() -> _benchmarks.Clients:
        for file, (_, name) in files.items():
            with opened(file) as archive:
                yield name, archive

    return _benchmarks.from_clients(clients, path, request.columns)


def _from_idx(images: Path, request: Request, client_id: ClientId | None) -> FederatedDataset:
    name = _kind_of(images)[1]
    labels = [
        file for file in images.parent.iterdir() if re.fullmatch(rf"{re.escape(name)}[-.]labels[-.]idx1-.*", file.name)
    ]
    arrays = {"image": read_idx(images)} | ({"label": read_idx(min(labels))} if labels else {})
    return from_arrays(arrays, request, images, name if client_id is None else client_id)


def _require_plain(path: Path, request: Request, what: str) -> None:
    if request.client_column is not None or request.schema:
        raise DataError(f"{path}: {what} has its own clients and types.\nLeave out the client column and the schema.")
