"""Tables to a dataset: picks the columns, converts their cells, and groups the rows by client."""

import unicodedata
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fedexec.data._dataset import FederatedDataset
from fedexec.data._schema import Column, matching, schema_of
from fedexec.data.readers._cells import Cells, Conversion, Text, joined
from fedexec.data.readers._duckdb import Table, reader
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
            name, like = (
                label if kind == "frame" else source,
                [x for x in tables[0].columns if x != _OWNER] if tables else None,
            )
            tables.append(opened.read(source, kind, lambda names: request.choose(names, name, like)))  # noqa: B023
    lengths = np.array([_count(next(iter(table.columns.values()))) for table in tables])
    starts = np.cumsum(lengths) - lengths

    def where(row: int) -> str:
        index = int(np.searchsorted(starts, row, "right")) - 1
        return tables[index].where(row - int(starts[index]))

    try:
        cells = {name: joined([table.columns.pop(name) for table in tables]) for name in list(tables[0].columns)}
    except ValueError as error:
        raise DataError(f"The files in {label} differ in the shapes of their columns: {error}.") from None
    return _dataset(cells, request, where, label, list(sources), lengths, False)


def from_arrays(arrays: Mapping[str, Any], request: Request, label: object, client_id: ClientId) -> FederatedDataset:
    """Arrays of numbers keep their dtypes, unless the schema names them. Only the chosen ones are read."""
    cells: dict[str, Cells] = {}
    for name, (new_name, _) in request.choose(list(arrays), label).items():
        try:
            array = np.asarray(arrays[name])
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
    if len(counts := {_count(column) for column in cells.values()}) > 1:
        sizes = {name.replace(_OWNER, str(request.client_column)): _count(column) for name, column in cells.items()}
        raise DataError(f"The columns of {label} must have one entry for each row, but their lengths are {sizes}.")
    return _dataset(
        cells, request, lambda row: f"{label}, row {row + 1}", label, [client_id], np.array([*counts]), True
    )


def _dataset(
    cells: dict[str, Cells],
    request: Request,
    where: Callable[[int], str],
    label: object,
    ids: list[ClientId],
    lengths: HostArray,
    keeps_arrays: bool,
) -> FederatedDataset:
    if not lengths.sum():
        raise DataError(f"{label} has no rows of data.")
    order, fields, columns = None, {}, {}
    if _OWNER in cells:
        ids, lengths, order = _grouped(cells.pop(_OWNER), str(request.client_column), where)
    for name in list(cells):
        column, declared = cells.pop(name), request.column(name) if request.schema else {}
        if declared or isinstance(column, Text) or (not keeps_arrays and column.ndim == 1):
            conversion = Conversion(name, column, declared, where)
            column, columns[name] = conversion.array(), conversion.column
        columns.setdefault(name, {})
        fields[name] = Stacked(column)
    leaves, structure = jax.tree.flatten(fields)
    dataset = FederatedDataset._packed(structure, leaves, lengths, ids, order)
    dataset.schema = schema_of(columns) if any(columns.values()) or not keeps_arrays else None
    return dataset


def _grouped(
    owners: Cells, name: str, where: Callable[[int], str]
) -> tuple[list[ClientId], HostArray, HostArray | None]:
    """The clients in the order of their first rows, their numbers of rows, and the rows' order unless it stays."""
    values: list[Any]
    if isinstance(owners, Text):
        ids = Text.of([x.strip() if x.isascii() else unicodedata.normalize("NFC", x).strip() for x in owners.values])
        codes, values = ids.codes[owners.codes], ids.values
        is_bad = codes == (values.index("") if "" in values else -1)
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
    firsts = np.full(len(values), len(codes))
    firsts[codes[::-1]] = np.arange(len(codes) - 1, -1, -1)
    clients = np.argsort(firsts)[: np.count_nonzero(firsts < len(codes))]
    lengths = np.bincount(codes, minlength=len(values))[clients]
    if lengths[-1] == 1 and firsts[clients[-1]] == len(codes) - 1 and str(values[clients[-1]]).casefold() in _TOTALS:
        raise DataError(f"{where(len(codes) - 1)}: this looks like a row of totals, and not like a client.\nRemove it.")
    order = None
    if np.count_nonzero(codes[1:] != codes[:-1]) >= len(clients):
        # One sort of distinct keys is several times as fast as a stable argsort.
        order = np.sort(firsts[codes] << 32 | np.arange(len(codes))) & 0xFFFFFFFF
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
        return "" if value is None or value == "NaT" else str(value)

    return Text.of(list(map(cell, (array.astype(str) if array.dtype.kind == "M" else array).tolist())))


def _count(cells: Cells) -> int:
    return len(cells.codes if isinstance(cells, Text) else cells)
