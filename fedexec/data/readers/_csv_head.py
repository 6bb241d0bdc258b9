"""The first records of a delimited file: which one is the header, and which columns start with plain numbers.

DuckDB would guess the header too, but it takes a title for one, and skips rows that are narrower than later ones.
"""

import csv
import gzip
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from fedexec.data._schema import tidy
from fedexec.data.readers._spellings import MISSING, PLAIN_NUMBER
from fedexec.language._errors import DataError

_HEAD_RECORDS = 200
_MOST_COLUMNS = 20_000
_DECIMAL_COMMA = re.compile(r"-?\d+,\d\d?")
_LEADING_ZERO = re.compile(r"0\d")


class _Record(NamedTuple):
    number: int
    """From 1, with the blank ones counted, as DuckDB skips them."""
    line: int
    cells: list[str]


class Head:
    def __init__(self, path: Path, separator: str) -> None:
        self._path, self._separator = path, separator
        records = list(islice(self._records(), _HEAD_RECORDS))
        if not records:
            raise DataError(f"{path} is empty.")
        self._start = 1 + _header_among(records)
        header, self._rows = records[self._start - 1], [record.cells for record in records[self._start :]]
        self.skipped = header.number
        self.names = [tidy(cell) or f"column {position}" for position, cell in enumerate(header.cells, 1)]
        self.unnamed = {name for name, cell in zip(self.names, header.cells, strict=True) if not cell}
        self.may_group_with_points = separator == ";" or any(map(_DECIMAL_COMMA.fullmatch, self._cells()))
        self._require_names(header)

    def is_plain(self, column: int) -> bool:
        """Whether a cast to DOUBLE is likely to read it rightly."""
        cells = self._column(column).difference(MISSING)
        if self.may_group_with_points and not {len(cell.partition(".")[2]) for cell in cells} - {0, 3}:
            return False
        return all(PLAIN_NUMBER.fullmatch(cell) and not _LEADING_ZERO.match(cell) for cell in cells)

    def where(self, row: int) -> str:
        record = next(islice(self._records(), self._start + row, None), None)
        return f"{self._path}, line {record.line}" if record else f"{self._path}, row {row + 1}"

    def _records(self) -> Iterator[_Record]:
        with opened(self._path) as text:
            rows = csv.reader(text, delimiter=self._separator)
            for number, row in enumerate(rows, 1):
                if row == [""] or "".join(row).strip():
                    yield _Record(number, rows.line_num, [cell.strip() for cell in row])

    def _cells(self) -> Iterator[str]:
        return (cell for row in self._rows for cell in row)

    def _column(self, column: int) -> set[str]:
        return {row[column] for row in self._rows if column < len(row)}

    def _require_names(self, header: _Record) -> None:
        place, named = f"{self._path}, line {header.line}", [cell for cell in header.cells if cell]
        if len(self.names) > _MOST_COLUMNS:
            raise DataError(f"{place} has {len(self.names):,} columns, over the limit of {_MOST_COLUMNS:,}.")
        numbers = [float(cell) for cell in named if PLAIN_NUMBER.fullmatch(cell)]
        recurs = (x and not PLAIN_NUMBER.fullmatch(x) and x in self._column(i) for i, x in enumerate(header.cells))
        if numbers and (len(numbers) == len(named) or not _is_series(numbers) or any(recurs)):
            raise DataError(f"{place}: this looks like data, and not like column names.\nAdd a header that names each.")
        if (twice := Counter(self.names).most_common(1)[0])[1] > 1:
            raise DataError(
                f"{place}: two columns are named {twice[0]!r}.\nGive it one header line, of distinct names."
            )


def _header_among(records: list[_Record]) -> int:
    """A title fills at most half the cells that the table does. pandas leaves the names of an index blank."""
    filled = [sum(map(bool, record.cells)) for record in records[:50]]
    first = records[0].cells
    if not first[0] and first[-1] and sorted(map(bool, first)) == list(map(bool, first)):
        return 0
    return next((index for index, count in enumerate(filled) if 2 * count > max(filled)), 0)


def _is_series(numbers: list[float]) -> bool:
    """Whether they can be names: years, positions, or many wavelengths."""
    steps = {b - a for a, b in pairwise(numbers)}
    is_known = all(year in range(1800, 2200) for year in numbers) or steps == {1} or numbers == [0]
    return min(steps, default=1) > 0 and (is_known or len(numbers) >= 8)


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def opened(path: Path) -> Any:
    return (gzip.open if is_gzipped(path) else open)(path, "rt", encoding="utf-8-sig")
