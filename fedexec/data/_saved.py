"""A dataset in a folder, whose rows are mapped into memory so that only a cohort's are ever read.

Format 1: `dataset.json` has `format`, `rows`, `schema`, `structure` (the row's pytree, with each field's number at its
place, and `{"tuple": [...]}`, `{"list": [...]}` or `{"dict": [[key, part], ...]}` for containers) and `fields` (each
one's `dtype` and `shape`). `ids.json` lists the clients, `lengths.npy` has their numbers of rows, and `N.bin` has
field N of all rows, client by client, little-endian and in C order.
"""

import json
import math
import mmap
import os
import secrets
import shutil
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedexec.data._dataset import FederatedDataset
from fedexec.data._schema import agreed, matching, public, schema_of
from fedexec.data._tensor_files import sync
from fedexec.language._arrays import HostArray, Tree
from fedexec.language._cohort import ClientId, Cohort, client_ids
from fedexec.language._columns import MOST_ROWS, Ragged, Rows, Stacked
from fedexec.language._errors import DataError
from fedexec.language._pinned import fetched

MANIFEST, FORMAT = "dataset.json", 1

_WRITTEN_AT_ONCE = 64 << 20  # bytes


def save(path: str | os.PathLike[str], parts: FederatedDataset | Iterable[FederatedDataset]) -> None:
    """Writes a dataset to the new folder `path`, whole or not at all. `load` then maps it into memory.

    For a population that does not fit in memory, pass a generator of datasets, each with some of the clients.
    """
    target = Path(path).expanduser().absolute()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise DataError(f"{path} exists already.\nRemove it, or choose another name.")
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.mkdir(parents=True)
        _write(partial, [parts] if isinstance(parts, FederatedDataset) else parts)
        for file in [*partial.iterdir(), partial]:
            sync(file)
        partial.replace(target)
        sync(target.parent)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(folder: Path, parts: Iterable[FederatedDataset]) -> None:
    ids, lengths, schemas, form, rows = list[ClientId](), [], {}, None, 0
    with ExitStack() as stack:
        files: list[Any] = []
        for number, part in enumerate(parts, 1):
            if not isinstance(part, FederatedDataset):
                raise DataError(f"fx.data.save takes FederatedDatasets, but got {part!r:.60}.")
            column: Any = fetched(part.all().columns[0])
            if form is not None and form != _form(column.rows):
                raise DataError(f"Part {number} has rows of {part.row_type}, unlike those before it.\nCast them alike.")
            form = _form(column.rows)
            files = files or [stack.enter_context((folder / f"{i}.bin").open("wb")) for i in range(len(form["fields"]))]
            ids += part.client_ids
            lengths.append(part.row_counts)
            if (rows := rows + column.rows.count) > MOST_ROWS:
                raise DataError(f"A dataset holds at most {MOST_ROWS:,} rows.\nMake each row hold more values.")
            if part.schema:
                schemas[f"part {number}"] = public(part.schema, part.schema["columns"])
            for fields in _chunks(column):
                for file, field in zip(files, fields, strict=True):
                    file.write(np.ascontiguousarray(field.data).reshape(-1).view(np.uint8).data)
    if form is None:
        raise DataError("fx.data.save got no dataset.")
    columns = agreed(schemas, folder.name[1:].rsplit(".", 2)[0])["columns"]
    schema = schema_of({name: {k: v for k, v in one.items() if k != "digest"} for name, one in columns.items()})
    counts = np.concatenate(lengths).astype("<i4")
    np.save(folder / "lengths.npy", counts)
    (folder / "ids.json").write_text(json.dumps(client_ids(ids)))
    manifest = {"format": FORMAT, "rows": int(counts.sum()), "schema": schema if columns else None, **form}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def _chunks(column: Ragged) -> Iterator[list[Stacked]]:
    """A dataset's rows lie client by client, so a slice is a view."""
    step, count = max(_WRITTEN_AT_ONCE // max(column.rows.type.nbytes, 1), 1), column.rows.count
    return (column.rows.take(slice(start, min(start + step, count))) for start in range(0, count, step))


def _form(rows: Rows) -> dict[str, Any]:
    def described(node: Tree) -> Any:
        if type(node) is dict and all(type(key) in (str, int) for key in node):
            return {"dict": [[key, described(part)] for key, part in node.items()]}
        if type(node) in (list, tuple):
            return {type(node).__name__: list(map(described, node))}
        if node is None or (type(node) is int and rows.fields[node].key_dtype is None):
            return node
        raise DataError(
            f"Only dicts, lists and tuples of numbers can be saved, unlike {rows.type}.\nChange them with map."
        )

    fields = [{"dtype": field.data.dtype.name, "shape": list(field.data.shape[1:])} for field in rows.fields]
    return {"structure": described(rows.structure.unflatten(range(len(fields)))), "fields": fields}


@dataclass(frozen=True, eq=False)
class MappedRows(Rows):
    files: tuple["_File", ...] = ()

    @property
    def is_resident(self) -> bool:
        return False

    def take(self, positions: slice | HostArray) -> list[Stacked]:
        if isinstance(positions, slice) or not len(positions) or not hasattr(os, "preadv"):
            for file in self.files:
                file.forget_pages()
            return super().take(positions)
        starts = np.flatnonzero(np.diff(positions, prepend=-2) != 1)
        return [Stacked(file.read(positions[starts], np.diff(starts, append=len(positions)))) for file in self.files]


class _File:
    """One field. Reading a cohort's runs of rows costs far less than faulting their pages in, and keeps none."""

    def __init__(self, path: Path, count: int, dtype: str, shape: list[int]) -> None:
        self._row_bytes = math.prod(shape) * jnp.dtype(dtype).itemsize
        size, found = count * self._row_bytes, path.stat().st_size
        if found != size or not (jnp.issubdtype(dtype, jnp.number) or dtype == "bool"):
            raise ValueError(f"{path.name} has {found:,} bytes, and should have {size:,} of {dtype}")
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) if size else None
        self.rows: HostArray = (
            np.ndarray((count, *shape), jnp.dtype(dtype), self._map)
            if size
            else np.zeros((max(count, 1), *shape), dtype)
        )

    def read(self, firsts: HostArray, counts: HostArray) -> HostArray:
        rows = np.empty((counts.sum(), *self.rows.shape[1:]), self.rows.dtype)
        target, filled = rows.reshape(-1).view(np.uint8).data, 0
        offsets, ends = (x.astype(np.int64) * self._row_bytes for x in (firsts, np.cumsum(counts)))
        for offset, end in zip(offsets.tolist(), ends.tolist(), strict=True):
            while filled < end:
                if not (size := os.preadv(self._descriptor, [target[filled:end]], offset)):
                    raise DataError(f"{self._path} has been cut short since it was opened.")
                filled, offset = filled + size, offset + size
        return rows

    def forget_pages(self) -> None:
        """They stay in the system's cache, but not in this process."""
        if self._map and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)


def open_saved(folder: Path, columns: list[str] | None) -> FederatedDataset:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise DataError(f"{folder} has format {manifest['format']}, and this fedexec reads {FORMAT}.\nUpgrade it.")
        tree, count, schema = _tree(manifest["structure"]), manifest["rows"], manifest["schema"]
        if columns is not None:
            names = {name: matching(name, tree if isinstance(tree, dict) else (), folder) for name in columns}
            tree = {name: tree[own] for name, own in names.items()}
            schema = schema and schema_of(
                {x: schema["columns"][own] for x, own in names.items() if own in schema["columns"]}
            )
        numbers, structure = jax.tree.flatten(tree)
        files = tuple(_File(folder / f"{int(x)}.bin", count, **manifest["fields"][x]) for x in numbers)
        lengths, ids = np.load(folder / "lengths.npy"), json.loads((folder / "ids.json").read_bytes())
        if lengths.shape != (len(ids),) or lengths.sum() != count or lengths.min(initial=0) < 0:
            raise ValueError("its ids and row counts do not match")
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise DataError(f"The saved dataset {folder} is damaged: {error}.") from error
    rows = MappedRows(structure, tuple(Stacked(file.rows) for file in files), count, files=files)
    dataset = FederatedDataset.__new__(FederatedDataset)
    dataset._adopt(Ragged.over(rows, lengths), Cohort.of(len(ids), ids))
    dataset.schema = schema
    return dataset


def _tree(described: Any) -> Tree:
    if not isinstance(described, dict):
        return described
    ((kind, parts),) = described.items()
    if kind == "dict":
        return {key: _tree(part) for key, part in parts}
    return {"list": list, "tuple": tuple}[kind](map(_tree, parts))
