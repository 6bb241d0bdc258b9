"""Turns the cells of one column into numbers. Text is looked at once for each distinct value."""

import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from fedexec.data._schema import DTYPES, Column, folded, tidy
from fedexec.data.readers import _spellings
from fedexec.data.readers._cells import Cells, Text, Where, across, is_blank, joined_as_text, magnitude
from fedexec.language._arrays import HostArray
from fedexec.language._errors import DataError

_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT64 = 2**24, 2**53
_MOST_FOLDED_CATEGORIES = 1000
_BOOLEANS = {"true": 1.0, "false": 0.0}
_LIKELY_MARKER = re.compile(r"\W+|none|unknown|missing", re.IGNORECASE)

_LIST_AS_MISSING = 'Correct it, or list it in the schema\'s "missing"'
_ACCEPT_ROUNDING = 'Leave the column out, or give it the type "float64" in a schema, which may round it'
_NAME_THE_FORMAT = 'Write dates as 2024-01-31, or give the column a "format" such as "%d/%m/%Y" in the schema'


def converted(name: str, parts: list[Cells], wheres: list[Where], declared: Column) -> tuple[HostArray, Column]:
    """The values, and what the schema says with what was found. Each file settles its own decimals and dates."""
    where = across(parts, wheres)
    own = [_Values(name, x, declared, at) if isinstance(x, Text) else x for x, at in zip(parts, wheres, strict=True)]

    def pooled() -> _Values:
        return (
            own[0]
            if len(own) == 1 and isinstance(own[0], _Values)
            else _Values(name, joined_as_text(parts), declared, where)
        )

    if (kind := declared.get("type")) is None:
        kinds = {
            x.kind() if isinstance(x, _Values) else "number" if len(own) == 1 or not is_blank(x) else None for x in own
        } - {None}
        kind = pooled().kind() if len(kinds) > 1 else next(iter(kinds), "number")
    if kind == "category":
        categories = declared.get("categories") or pooled().found_categories()
        return pooled().codes(categories), declared | {"type": kind, "categories": categories}
    if kind == "boolean":
        return pooled().booleans(), declared | {"type": kind}
    if kind == "date":
        texts = [
            x if isinstance(x, _Values) else _Values(name, joined_as_text([x]), declared, at)
            for x, at in zip(own, wheres, strict=True)
        ]
        return np.concatenate([text.dates() for text in texts]), declared | {"type": kind}
    return _Numbers(name, declared, where).of([x.numbers() if isinstance(x, _Values) else x for x in own])


class _Numbers:
    def __init__(self, name: str, declared: Column, where: Where) -> None:
        self._name, self._declared, self._where = name, declared, where

    def of(self, parts: list[HostArray]) -> tuple[HostArray, Column]:
        parts = list(map(self._without_markers, parts))
        largest = max(map(magnitude, parts))
        is_huge = any(
            x.dtype.kind in "iu" and np.any((x > _EXACT_IN_FLOAT64) | (x < -_EXACT_IN_FLOAT64)) for x in parts
        )
        is_narrow = all(part.dtype == np.float32 for part in parts)
        found: Column = {"type": "int64" if is_huge else "float32" if is_narrow else "float64"}
        if not self._declared.get("type") and not largest and all(map(is_blank, parts)):
            found["blank"] = True
        column, first, results = found | self._declared, 0, []
        for part in parts:
            results.append(self._cast(part, np.dtype(DTYPES[column["type"]]), first))
            first += len(part)
        array = results[0] if len(results) == 1 else np.concatenate(results)
        if (
            "type" not in self._declared
            and column["type"] == "float64"
            and _EXACT_IN_FLOAT32 < largest < _EXACT_IN_FLOAT64
        ):
            self._warn_of_rounding(array)
        return array, column

    def _without_markers(self, array: HostArray) -> HostArray:
        numbers = [_spellings.number(tidy(str(marker)), ".") for marker in self._declared.get("missing", ())]
        markers = np.array([x for x in numbers if x is not None], array.dtype if array.dtype.kind == "f" else None)
        return (
            np.where(is_marked, np.nan, array)
            if markers.size and (is_marked := np.isin(array, markers)).any()
            else array
        )

    def _cast(self, array: HostArray, dtype: Any, first: int) -> HostArray:
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(dtype, copy=False)
        if dtype.kind == "i" and (is_bad := cast != array).any():
            place = np.unravel_index(is_bad.argmax(), is_bad.shape)
            raise DataError(
                f"{self._where(first + int(place[0]))}: {array[place]} in column {self._name!r} does not fit {dtype}.\n"
                "Correct it, or give the column a float type in a schema."
            )
        return cast

    def _warn_of_rounding(self, array: HostArray) -> None:
        changed = array[np.abs(array.astype(np.float32) - array) > 0]
        if changed.size and not np.any(array % 1 > 0):
            warnings.warn(
                f"Column {self._name!r} has whole numbers such as {changed[0]:.0f}, which computations round to "
                'float32 unless x64 mode is on. Give it the type "int32", "int64" or "float32" in a schema.',
                stacklevel=2,
            )


class _Values:
    """The distinct values of some text. Those that are `_given` are not missing, and go by their codes."""

    def __init__(self, name: str, text: Text, declared: Column, where: Where) -> None:
        self._name, self._text, self._declared, self._where = name, text, declared, where
        markers = {*_spellings.MISSING, *[tidy(str(marker)) for marker in declared.get("missing", ())]}
        markers -= {*declared.get("categories", ())}
        self._counts = np.bincount(text.codes, minlength=len(text.values))
        tidied = zip(map(tidy, text.values), self._counts.tolist(), strict=True)
        self._given = {code: value for code, (value, count) in enumerate(tidied) if count and value not in markers}

    def kind(self) -> str | None:
        """None if all is missing. A few cells that do not fit leave it as it is, so that they are reported."""
        words = {code: x for code, x in self._given.items() if not _LIKELY_MARKER.fullmatch(x)}

        def most_are(test: Callable[[str], Any]) -> bool:
            return bool(
                2 * self._counts[[i for i, x in words.items() if test(x)]].sum() > self._counts[list(words)].sum()
            )

        if not self._given:
            return None
        if words and all(value.casefold() in _BOOLEANS for value in words.values()):
            return "boolean"
        if "format" in self._declared or most_are(_spellings.DATE_SHAPE.fullmatch):
            return "date"
        return "number" if "decimal" in self._declared or most_are(_spellings.looks_numeric) else "category"

    def numbers(self) -> HostArray:
        points, given = self._declared.get("decimal", ".,"), self._given
        readings = [[_spellings.number(value, point) for value in given.values()] for point in points]
        numbers = self._best(readings, "is not a number", f'{_LIST_AS_MISSING}, or give the column the type "category"')
        if self._text.may_group_with_points or any("," in value for value in given.values()):
            self._require_one(
                readings, "could have decimals or thousands", 'Give the column "decimal": "." or "," in the schema'
            )
        huge = [code for code, x in zip(given, numbers, strict=True) if type(x) is int and abs(x) > _EXACT_IN_FLOAT64]
        if not huge or self._declared.get("type", "").startswith("float"):
            return self._spread(numbers)
        if len(given) < np.count_nonzero(self._counts) or not all(type(x) is int and abs(x) < 2**63 for x in numbers):
            self._refuse(huge, "would be rounded", _ACCEPT_ROUNDING)
        return self._spread(numbers, np.int64(0))

    def booleans(self) -> HostArray:
        known = _BOOLEANS | {"1": 1.0, "0": 0.0}
        reading = [known.get(value.casefold()) for value in self._given.values()]
        return self._spread(self._best([reading], "is neither true nor false", _LIST_AS_MISSING))

    def dates(self) -> HostArray:
        values = list(self._given.values())
        formats = (
            [self._declared["format"]]
            if "format" in self._declared
            else _spellings.date_formats(next(iter(values), ""))
        )
        readings = [[_spellings.days(value, spelling) for value in values] for spelling in formats]
        self._require_one(readings, "could have the day or the month first", _NAME_THE_FORMAT)
        return self._spread(self._best(readings, "is not a date in the column's spelling", _NAME_THE_FORMAT))

    def codes(self, categories: list[str]) -> HostArray:
        exact = {category: code for code, category in enumerate(categories)}
        loose: dict[str, int | None] = {}
        for code, key in enumerate(map(folded, categories)):
            loose[key] = None if key in loose else code
        reading = [exact[value] if value in exact else loose.get(folded(value)) for value in self._given.values()]
        fix = 'Add it to "categories" or "missing", at every site'
        return self._spread(self._best([reading], "is not among the schema's categories", fix))

    def found_categories(self) -> list[str]:
        """Words that differ only in case or a final period are one, in their commonest spelling."""
        if len(self._given) > _MOST_FOLDED_CATEGORIES:
            return sorted(set(self._given.values()))
        spellings: dict[str, str] = {}
        for code in sorted(self._given, key=lambda code: -self._counts[code]):
            key = folded(value := self._given[code])
            if spellings.setdefault(key, value) != value and len(key) < 3 and key.isalpha():  # such as the genotype Aa
                self._refuse(
                    [code], f"may or may not be {spellings[key]!r}", 'List the column\'s "categories" in a schema'
                )
        return [spellings[key] for key in sorted(spellings)]

    def _best(self, readings: list[list[Any]], problem: str, fix: str) -> list[Any]:
        """Each reading has None for the values that it cannot read."""
        best = min(readings, key=lambda reading: reading.count(None))
        if None in best:
            self._refuse([code for code, value in zip(self._given, best, strict=True) if value is None], problem, fix)
        return best

    def _require_one(self, readings: list[list[Any]], problem: str, fix: str) -> None:
        whole = [reading for reading in readings if None not in reading][:2]
        if len(whole) == 2 and (codes := [i for i, a, b in zip(self._given, *whole, strict=True) if a != b and a == a]):
            self._refuse(codes, problem, fix)

    def _spread(self, values: list[Any], missing: Any = np.nan) -> HostArray:
        table: HostArray = np.full(len(self._counts), missing)
        table[list(self._given)] = values
        return table[self._text.codes]

    def _refuse(self, codes: Iterable[int], problem: str, fix: str) -> NoReturn:
        row = int(np.isin(self._text.codes, list(codes)).argmax())
        value = self._given[int(self._text.codes[row])]
        raise DataError(f"{self._where(row)}: {value[:80]!r} in column {self._name!r} {problem}.\n{fix}.")
