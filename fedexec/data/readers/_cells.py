"""Turns the cells of one column into numbers. Text is looked at once for each distinct value."""

import datetime
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from fedexec.data._schema import DTYPES, Column, folded, tidy
from fedexec.language._arrays import HostArray
from fedexec.language._errors import DataError

MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "#N/A")

_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT64 = 2**24, 2**53
_MOST_FOLDED_CATEGORIES = 1000
_BOOLEANS = {"true": 1.0, "false": 0.0}
_SPELLINGS = {
    point: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{point}]\d*)?([eE][+-]?\d+)?")
    for point, group in (".,", ",.")
}
_NUMBER_WITH_SYMBOLS = re.compile(r"[^\w\s<>=]{0,2} ?\d[\d., ]*[^\w\s+]{0,2}")
_DATE_SHAPE = re.compile(r"(\d{1,4}[-/. ]+(\d{1,2}|[A-Za-z]{3,9})|[A-Za-z]{3,9} \d{1,2})[-/., ]+\d{1,4}([ T]\d.*)?")
_DAYS = "%Y/%m/%d %Y-%m-%d %Y.%m.%d %d.%m.%Y %d/%m/%Y %m/%d/%Y %d-%m-%Y %m-%d-%Y %d-%b-%Y".split()  # noqa: SIM905
_DATE_FORMATS = [
    day + time
    for day in [*_DAYS, "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"]
    for time in ("", " %H:%M", " %H:%M:%S")
]
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


@dataclass(frozen=True)
class Text:
    """Each row's index into the distinct `values`."""

    codes: HostArray
    values: list[str]
    may_group_with_points: bool = False
    """Whether the file is of a kind in which 1.234 can mean 1234."""

    @classmethod
    def of(cls, cells: Any, may_group_with_points: bool = False) -> "Text":
        index: dict[str, int] = {}
        codes = np.fromiter((index.setdefault(cell, len(index)) for cell in cells), np.int32, len(cells))
        return cls(codes, list(index), may_group_with_points)


Cells = Text | HostArray


def joined(parts: list[Cells]) -> Cells:
    if len(parts) == 1:
        return parts[0]
    if not any(isinstance(part, Text) for part in parts):
        return np.concatenate(parts)  # type: ignore[arg-type]
    texts = list(map(as_text, parts))
    distinct = Text.of([value for text in texts for value in text.values])
    own = np.split(distinct.codes, np.cumsum([len(text.values) for text in texts]))
    codes = np.concatenate([mapping[text.codes] for mapping, text in zip(own, texts, strict=False)])
    return Text(codes, distinct.values, any(text.may_group_with_points for text in texts))


def as_text(cells: Cells) -> Text:
    if isinstance(cells, Text):
        return cells
    values, codes = np.unique(cells, return_inverse=True)
    return Text(codes, [str(value).removesuffix(".0") for value in values.tolist()])


class Conversion:
    """`where(row)` names a row's place in its file. `column` is what the schema says, and gains what is found."""

    def __init__(self, name: str, cells: Cells, column: Column, where: Callable[[int], str]) -> None:
        self.column, self._name, self._where = dict(column), name, where
        self._markers = {*MISSING, *[tidy(str(x)) for x in column.get("missing", ())]} - {*column.get("categories", ())}
        self._cells = as_text(cells) if column.get("type") in ("category", "boolean", "date") else cells

    def array(self) -> HostArray:
        if not isinstance(self._cells, Text):
            return self._numbers(self._cells)
        values = [tidy(value) for value in self._cells.values]
        self._codes, self._values = self._cells.codes, values
        self._counts = np.bincount(self._codes, minlength=len(values))
        given = {
            index: value for index, value in enumerate(values) if value not in self._markers and self._counts[index]
        }
        kind = self.column.get("type") or self._kind(given)
        if kind not in ("boolean", "date", "category"):
            return self._from_spelling(given)
        self.column["type"] = kind
        convert = {"boolean": self._booleans, "date": self._dates, "category": self._categories}[kind]
        table = np.full(len(values), np.nan)
        table[list(given)] = convert(given)
        return table[self._codes]

    def _kind(self, given: dict[int, str]) -> str:
        def most_are(test: Callable[[str], Any]) -> bool:
            return bool(
                2 * self._counts[[i for i, x in given.items() if test(x)]].sum() > self._counts[list(given)].sum()
            )

        if not given:
            return "number"
        if most_are(lambda value: value.casefold() in _BOOLEANS):
            return "boolean" if all(x.casefold() in _BOOLEANS for x in given.values()) else "category"
        if "format" in self.column or most_are(_DATE_SHAPE.fullmatch):
            return "date"
        is_numeric = most_are(lambda value: _number(value, ".") is not None or _NUMBER_WITH_SYMBOLS.fullmatch(value))
        return "number" if is_numeric or "decimal" in self.column else "category"

    def _from_spelling(self, given: dict[int, str]) -> HostArray:
        assert isinstance(self._cells, Text)
        points = [self.column["decimal"]] if "decimal" in self.column else [".", ","]
        readings = {point: [_number(value, point) for value in given.values()] for point in points}
        point = min(points, key=lambda point: readings[point].count(None))
        numbers: list[Any] = readings[point]
        if None in numbers:
            unread = [index for index, number in zip(given, numbers, strict=True) if number is None]
            self._refuse(
                unread,
                "is not a number",
                'Correct it, or list it in the schema\'s "missing", or give the column the type "category"',
            )
        if len(points) == 2 and None not in readings[","] and None not in readings["."]:
            differing = [index for index, a, b in zip(given, *readings.values(), strict=True) if a != b and a == a]
            if differing and (self._cells.may_group_with_points or any("," in given[index] for index in differing)):
                self._refuse(
                    differing, "could have decimals or thousands", 'Give the column "decimal": "." or "," in the schema'
                )
        huge = [index for index, x in zip(given, numbers, strict=True) if type(x) is int and abs(x) > _EXACT_IN_FLOAT64]
        if huge and not self.column.get("type", "").startswith("float"):
            if any(type(x) is not int or not -(2**63) <= x < 2**63 for x in numbers) or len(given) < np.count_nonzero(
                self._counts
            ):
                self._refuse(huge, "would be rounded", _ACCEPT_ROUNDING)
            table = np.zeros(len(self._values), np.int64)
        else:
            table = np.full(len(self._values), np.nan)
        table[list(given)] = numbers
        return self._numbers(table[self._codes])

    def _numbers(self, array: HostArray) -> HostArray:
        if markers := [x for x in (_number(marker, ".") for marker in self._markers) if x is not None and x == x]:
            array = np.where(is_marked, np.nan, array) if (is_marked := np.isin(array, markers)).any() else array
        if "type" not in self.column:
            largest = max(np.fmax.reduce(array, None, initial=0), -np.fmin.reduce(array, None, initial=0))
            is_large = _EXACT_IN_FLOAT32 < largest < 2**63 and array.dtype != np.float32
            if is_large and not np.any(array % 1 > 0):
                self._refuse_where(
                    np.isnan(array), "is missing from a column of large whole numbers", _ACCEPT_ROUNDING, array
                )
                self.column["type"] = "int64"
            else:
                self.column["type"] = "float32" if array.dtype == np.float32 else "float64"
                self.column |= {"blank": True} if not largest and np.isnan(array).all() else {}
        dtype = np.dtype(DTYPES[self.column["type"]])
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(dtype, copy=False)
        if dtype.kind == "i":
            self._refuse_where(
                converted != array, f"does not fit {dtype}", "Correct it, or give the column a float type", array
            )
        return converted

    def _booleans(self, given: dict[int, str]) -> list[float]:
        known = _BOOLEANS | {"1": 1.0, "0": 0.0}
        if unknown := [index for index, value in given.items() if value.casefold() not in known]:
            self._refuse(unknown, "is neither true nor false", 'Correct it, or list it in the schema\'s "missing"')
        return [known[value.casefold()] for value in given.values()]

    def _dates(self, given: dict[int, str]) -> list[Any]:
        first = next(iter(given.values()), "")
        formats = (
            [self.column["format"]]
            if "format" in self.column
            else [x for x in _DATE_FORMATS if _days(first, x) is not None]
        )
        if "format" not in self.column and (not formats or _days(first, None) is not None):
            formats = [None]
        readings = sorted(
            ([_days(x, one) for x in given.values()] for one in formats), key=lambda days: days.count(None)
        )
        fix = 'Write dates as 2024-01-31, or give the column a "format" such as "%d/%m/%Y" in the schema'
        if None in readings[0]:
            self._refuse(
                [index for index, days in zip(given, readings[0], strict=True) if days is None],
                "is not a date like the others",
                fix,
            )
        if len(readings) > 1 and None not in readings[1] and readings[0] != readings[1]:
            self._refuse(
                [i for i, a, b in zip(given, *readings[:2], strict=True) if a != b],
                "could have the day or the month first",
                fix,
            )
        return readings[0]

    def _categories(self, given: dict[int, str]) -> list[int]:
        if "categories" not in self.column:
            self.column["categories"] = self._found_categories(given)
        exact = {category: code for code, category in enumerate(self.column["categories"])}
        alike = Text.of(list(map(folded, exact)))
        is_alone = np.bincount(alike.codes) == 1
        loose = {alike.values[group]: code for code, group in enumerate(alike.codes) if is_alone[group]}
        codes = [exact[value] if value in exact else loose.get(folded(value), -1) for value in given.values()]
        if -1 in codes:
            unknown = [index for index, code in zip(given, codes, strict=True) if code < 0]
            self._refuse(
                unknown, "is not among the schema's categories", 'Add it to "categories" or "missing", at every site'
            )
        return codes

    def _found_categories(self, given: dict[int, str]) -> list[str]:
        """Words that differ only in case or a final period are one, in their commonest spelling."""
        if len(given) > _MOST_FOLDED_CATEGORIES:
            return sorted(set(given.values()))
        spellings: dict[str, str] = {}
        for index in sorted(given, key=lambda index: -self._counts[index]):
            key = folded(value := given[index])
            if spellings.setdefault(key, value) != value and len(key) < 3:  # such as the genotypes aa, Aa and AA
                self._refuse(
                    [index], f"may or may not be {spellings[key]!r}", 'List the column\'s "categories" in a schema'
                )
        return [spellings[key] for key in sorted(spellings)]

    def _refuse(self, indices: list[int], problem: str, fix: str) -> NoReturn:
        row = int(np.isin(self._codes, indices).argmax())
        raise DataError(
            f"{self._where(row)}: {self._values[self._codes[row]][:80]!r} in column {self._name!r} {problem}.\n{fix}."
        )

    def _refuse_where(self, is_bad: HostArray, problem: str, fix: str, array: HostArray) -> None:
        if is_bad.any():
            first = np.unravel_index(is_bad.argmax(), is_bad.shape)
            shown = "a value" if np.isnan(array[first]) else str(array[first])
            raise DataError(f"{self._where(int(first[0]))}: {shown} in column {self._name!r} {problem}.\n{fix}.")


_ACCEPT_ROUNDING = 'Leave the column out, or give it the type "float64" in a schema, which may round it'


def _number(text: str, point: str) -> float | int | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    if _SPELLINGS[point].fullmatch(text):
        text = re.sub(r"[ ']", "", text.replace("," if point == "." else ".", "")).replace(",", ".")
    elif text.lstrip("+-").casefold() not in ("inf", "infinity", "nan"):
        return None
    with suppress(ValueError):
        number = float(text)
        is_huge = _EXACT_IN_FLOAT64 <= abs(number) < math.inf or number.is_integer()
        return int(text) if is_huge and text.lstrip("+-").isdigit() else number
    return None


def _days(text: str, spelling: str | None) -> float | None:
    """Since 1970 began. A time with no zone counts as UTC."""
    try:
        moment = datetime.datetime.strptime(text, spelling) if spelling else datetime.datetime.fromisoformat(text)
    except ValueError:
        return None
    return (moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH) / datetime.timedelta(days=1)
