"""Tables to a dataset: picks the columns, converts their cells, and groups the rows by client."""

import unicodedata
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from fedexec.data._dataset import FederatedDataset
from fedexec.data._schema import Column, matching, schema_of
from fedexec.data.readers._cells import Cells, Table, Text, across, joined_as_text
from fedexec.data.readers._conversion import converted
from fedexec.data.readers._duckdb import reader
from fedexec.language._arrays import HostArray
from fedexec.language._cohort import ClientId
from fedexec.language._columns import Stacked
from fedexec.language._errors import DataError

_OWNER = "\0client"
_TOTALS = ("total", "totals", "total:", "grand total", "sum")


@dataclass(frozen=True)
class Request:
    client_column: str | None
    columns: list[str] | None
    schema: dict[str, Column]

    def choose(self, names: list[str], source: object, like: list[str] | None = None) -> dict[str, tuple[str, bool]]:
        """A column takes the name by which it was asked for, or that it has in the table `like`."""
        owner = {} if self.client_column is None else {matching(self.client_column, names, source): (_OWNER, True)}
        wanted = self.columns or like or list(self.schema) or [name for name in names if name not in owner]
        chosen = {matching(name, names, source): (name, self._is_text(name)) for name in wanted}
        if like and not (self.columns or self.schema) and (extra := set(names).difference(chosen, owner)):
            raise DataError(
                f"{source} has a column {min(extra)!r} that the files before it lack.\nChoose with `columns`."
            )
        if not chosen.keys() - owner.keys():
            raise DataError(f"{source} has no column of data to load.")
        return chosen | owner

    def column(self, name: str) -> Column:
        try:
            return self.schema[matching(name, self.schema, "")]
        except DataError:
            return {}

    def _is_text(self, name: str) -> bool:
        column = self.column(name) if self.schema else {}
        return column.get("type") in ("category", "date") or column.get("decimal") == "," or "format" in column


def from_tables(sources: Mapping[Any, tuple[Any, str]], request: Request, label: object) -> FederatedDataset:
    """`sources` has a table and its kind for each id, which counts only if there is no client column."""
    tables: list[Table] = []
    with reader() as opened:
        for source, kind in sources.values():
            like = [name for name in tables[0].columns if name != _OWNER] if tables else None
            choose = partial(request.choose, source=label if kind == "frame" else source, like=like)
            tables.append(opened.read(source, kind, choose))
    return _dataset(tables, request, label, list(sources), keeps_arrays=False)


def from_arrays(arrays: Mapping[str, Any], request: Request, label: object, client_id: ClientId) -> FederatedDataset:
    """Arrays of numbers keep their dtypes, unless the schema names them. Only the chosen ones are read."""
    cells: dict[str, Cells] = {}
    for name, (new_name, _) in request.choose(list(arrays), label).items():
        try:
            given = arrays[name]
            array = np.asarray(given.astype(float).filled(np.nan) if np.ma.is_masked(given) else given)
        except ValueError as error:
            raise DataError(
                f"Cannot read column {name!r} of {label}: {error}.\n"
                "Give it one shape, and numbers or text. Pickled objects are never loaded."
            ) from error
        if not array.ndim or (array.dtype.kind in "OSUTM" and array.ndim > 1):
            raise DataError(
                f"Column {name!r} of {label} must have one entry for each row, but has the shape {array.shape}."
            )
        is_text = array.dtype.kind in "OSUTM"
        cells[new_name] = _text(array) if is_text else array.astype(array.dtype.newbyteorder("="), copy=False)
    if len(set(map(len, cells.values()))) > 1:
        sizes = {name.replace(_OWNER, str(request.client_column)): len(column) for name, column in cells.items()}
        raise DataError(f"The columns of {label} must have one entry for each row, but their lengths are {sizes}.")
    return _dataset(
        [Table(cells, lambda row: f"{label}, row {row + 1}")], request, label, [client_id], keeps_arrays=True
    )


def _dataset(
    tables: list[Table], request: Request, label: object, ids: list[ClientId], keeps_arrays: bool
) -> FederatedDataset:
    lengths = counts = np.array([len(next(iter(table.columns.values()), ())) for table in tables])
    if not lengths.sum():
        raise DataError(f"{label} has no rows of data.")
    wheres, order, fields, columns = [table.where for table in tables], None, {}, {}
    for name in sorted(tables[0].columns, key=lambda name: name != _OWNER):
        parts: list[Any] = [
            table.columns.pop(name, np.broadcast_to(np.nan, count)) for table, count in zip(tables, counts, strict=True)
        ]
        shapes = {getattr(part, "shape", ())[1:] for part in parts}
        if len(shapes) > 1:
            raise DataError(f"The files in {label} differ in the shape of column {name!r}: {sorted(shapes)}.")
        if name == _OWNER:
            owners = parts[0] if len(parts) == 1 else _joined_ids(parts)
            ids, lengths, order = _grouped(owners, str(request.client_column), across(parts, wheres))
            continue
        declared = request.column(name) if request.schema else {}
        if declared or isinstance(parts[0], Text) or not (keeps_arrays or shapes != {()}):
            array, columns[name] = converted(name, parts, wheres, declared)
        else:
            array, columns[name] = parts[0] if len(parts) == 1 else np.concatenate(parts), {}
        fields[name] = Stacked(array)
    leaves, structure = jax.tree.flatten(fields)
    dataset = FederatedDataset._packed(structure, leaves, lengths, ids, order)
    dataset.schema = schema_of(columns) if any(columns.values()) or not keeps_arrays else None
    return dataset


def _joined_ids(parts: list[Any]) -> Cells:
    """Integers of unlike types would meet as floats, and large ones be rounded."""
    is_alike = not any(isinstance(part, Text) for part in parts) and len({part.dtype.kind for part in parts}) == 1
    return np.concatenate(parts) if is_alike else joined_as_text(parts)


def _grouped(
    owners: Cells, name: str, where: Callable[[int], str]
) -> tuple[list[ClientId], HostArray, HostArray | None]:
    """The clients in the order of their first rows, their numbers of rows, and the rows' order unless it stays."""
    values: list[Any]
    if isinstance(owners, Text):
        ids = Text.of([x.strip() if x.isascii() else unicodedata.normalize("NFC", x).strip() for x in owners.values])
        codes, values = ids.codes[owners.codes], ids.values
        is_bad = codes == (values.index("") if "" in values else -1)
        if name in values and np.count_nonzero(is_header := codes == values.index(name)) < len(codes):
            raise DataError(f"{where(int(is_header.argmax()))}: this repeats the header.\nRemove it.")
        _warn_of_lookalikes(values, name)
    else:
        is_whole = owners.ndim == 1 and owners.dtype.kind in "iuf"
        is_bad = owners % 1 != 0 if is_whole else np.ones(len(owners), bool)
        distinct, codes = np.unique(owners, return_inverse=True)
        values = [] if is_bad.any() else list(map(int, distinct.tolist()))
    if is_bad.any():
        raise DataError(
            f"{where(int(is_bad.argmax()))}: the client column {name!r} needs a string or an integer in every row.\n"
            "Fill it in, or remove that row."
        )
    firsts, rows = np.full(len(values), len(codes)), np.arange(len(codes))
    np.minimum.at(firsts, codes, rows)
    clients = np.argsort(firsts)[: np.count_nonzero(firsts < len(codes))]
    lengths = np.bincount(codes, minlength=len(values))[clients]
    if lengths[-1] == 1 and firsts[clients[-1]] == len(codes) - 1 and str(values[clients[-1]]).casefold() in _TOTALS:
        raise DataError(f"{where(len(codes) - 1)}: this looks like a row of totals, and not like a client.\nRemove it.")
    order = None
    if np.count_nonzero(codes[1:] != codes[:-1]) >= len(clients):
        # One sort of distinct keys is several times as fast as a stable argsort.
        order = (firsts << 32)[codes]
        order |= rows
        order.sort()
        order &= 0xFFFFFFFF
    return [values[client] for client in clients.tolist()], lengths, order


def _warn_of_lookalikes(ids: list[str], name: str) -> None:
    seen: dict[str, str] = {}
    for client in ids if len(ids) <= 1000 else ():  # among many ids, such as random ones, that is no slip
        if (other := seen.setdefault(client.casefold(), client)) != client:
            warnings.warn(
                f"{other!r} and {client!r} in {name!r} differ only in case, and are two clients.", stacklevel=6
            )


def _text(array: HostArray) -> Text:
    def cell(value: Any) -> str:
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        is_missing = not isinstance(value, str) and str(value) in ("None", "nan", "NaT", "<NA>")
        return "" if is_missing or (array.dtype.kind == "M" and value == "NaT") else str(value)

    return Text.of(list(map(cell, (array.astype(str) if array.dtype.kind == "M" else array).tolist())))
