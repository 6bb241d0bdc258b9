"""CSV, Parquet, JSON and data frames as columns of cells. DuckDB does the parsing."""

import csv
import glob
import mmap
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedexec.data._extras import imported
from fedexec.data.readers._cells import Cells, Table, Text, is_blank, magnitude
from fedexec.data.readers._csv_head import Head, is_gzipped, opened
from fedexec.data.readers._spellings import MISSING
from fedexec.language._errors import DataError

Choose = Callable[[list[str]], dict[str, tuple[str, bool]]]
"""From a table's column names: for each that is wanted, its new name and whether it must be read as text."""

_CSV_OPTIONS = "auto_detect=false, header=false, quote='\"', escape='\"', compression='none', hive_partitioning=false"
_GROUPED_DIGITS = re.compile(rb"_(?<=\d_)\d")
_MARKERS = ", ".join(f"'{marker}'" for marker in MISSING)
_NOT_UTF_8 = "is not UTF-8 text.\nSave it as UTF-8, or as 'CSV UTF-8' in Excel."
_MOST_FETCHED_AS_STRINGS = 20_000  # rows. Of more, DuckDB finds the distinct values.
_NUMBER_TYPES = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)")


@contextmanager
def reader() -> Iterator["Reader"]:
    duckdb = imported("duckdb", "tables", "Reading tables")
    with tempfile.TemporaryDirectory(prefix="fedexec-") as scratch:
        settings = {"autoinstall_known_extensions": False, "temp_directory": scratch}
        with duckdb.connect(config=settings) as connection:
            # A pandas column of objects would otherwise get the type of a sample, and the rest be cast to that.
            connection.execute(f"SET pandas_analyze_sample = {2**40}")
            connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            yield Reader(connection, Path(scratch), duckdb.Error)


class Reader:
    """Names and paths never enter a query as text: columns go by position, and the rest are parameters."""

    def __init__(self, connection: Any, scratch: Path, failure: type[Exception]) -> None:
        self._run, self._register = connection.execute, connection.register
        self._relation = connection.sql  # it fetches on all threads, unlike `execute`
        self._scratch, self._failure = scratch, failure
        self._separators: dict[str, str] = {}

    def read(self, source: Any, kind: str, choose: Choose) -> Table:
        try:
            return self._delimited(source, choose) if kind == "csv" else self._typed(source, kind, choose)
        except UnicodeDecodeError:
            raise DataError(f"{source} {_NOT_UTF_8}") from None
        except (self._failure, OSError, EOFError, csv.Error) as error:
            name = "the table" if kind == "frame" else source
            raise DataError(f"Cannot read {name}: {' '.join(str(error).split(chr(10) * 2)[0].split())[:400]}") from None

    def _delimited(self, path: Path, choose: Choose) -> Table:
        file = self._with_one_line_end(path)
        separator = self._separator(file)
        head = Head(path, separator)
        chosen, positions = choose(head.names), {name: index for index, name in enumerate(head.names)}
        wanted = {
            positions[name]: not is_text and head.is_plain(positions[name]) for name, (_, is_text) in chosen.items()
        }
        parameters = {"file": _literal(file), "separator": separator}
        # DuckDB reads 1_2 as 12.
        found = None if _has_digits_around_underscore(file) else self._read_clean(head, parameters, wanted)
        exact = [positions[name] for name, (_, is_text) in chosen.items() if is_text]
        if found is None or any("" in getattr(found[index], "values", ()) for index in exact):  # it may have been NA
            found = self._read_any(head, parameters, wanted)
            self._require_no_rejects(path, separator, len(positions))
        table = {}
        for name, (new_name, _) in chosen.items():
            column = found[positions[name]]
            if name not in head.unnamed or not is_blank(column):
                table[new_name] = (
                    replace(column, may_group_with_points=head.may_group_with_points)
                    if isinstance(column, Text)
                    else column
                )
        return Table(table, head.where)

    def _read_clean(self, head: Head, parameters: Any, is_numeric: dict[int, bool]) -> dict[int, Cells] | None:
        """Lets the reader parse the numbers, which is faster. Gives None unless all went well and no row is blank."""
        if len(head.names) == 1:  # it could not tell an empty line from a missing value
            return None
        numeric = [index for index, as_number in is_numeric.items() if as_number]
        filled = f"c{numeric[0]} IS NOT NULL" if numeric else "false"
        source = _csv_source(head, set(numeric), f"nullstr=[{_MARKERS}]")
        source += f" WHERE CASE WHEN {filled} THEN true WHEN {_is_filled(head)} THEN true ELSE error('blank') END"
        with suppress(self._failure):
            found = self._fetched(source, parameters, is_numeric, "coalesce({0}, 'nan')")
            return None if _doubtful(found) else found
        return None

    def _read_any(self, head: Head, parameters: Any, is_numeric: dict[int, bool]) -> dict[int, Cells]:
        # In a file of one column, a quoted blank is a missing value. Any other row of blanks is no row.
        source = _csv_source(head, set(), "allow_quoted_nulls=false, store_rejects=true")
        source += f" WHERE c0 >= '!' OR {_is_filled(head)}" + " OR c0 = ''" * (len(head.names) == 1)
        unread = f"CASE WHEN coalesce({{0}}, '') IN ({_MARKERS}) THEN 'nan' ELSE 'inf' END::DOUBLE"
        self._run("DROP TABLE IF EXISTS reject_errors; DROP TABLE IF EXISTS reject_scans")
        return self._cells(
            source, parameters, is_numeric, f"coalesce(try_cast(replace({{0}}, '_', '?') AS DOUBLE), {unread})"
        )

    def _require_no_rejects(self, path: Path, separator: str, width: int) -> None:
        query = (
            "SELECT line, error_type, csv_line FROM reject_errors WHERE trim(csv_line, ?) != '' ORDER BY line LIMIT 1"
        )
        for line, kind, text in self._run(query, [f" \t\n{separator}"]).fetchall():
            if kind in ("INVALID ENCODING", "INVALID UNICODE"):
                raise DataError(f"{path}, line {line} {_NOT_UTF_8}")
            problem = kind.lower().replace("unquoted value", "an unclosed quote")
            raise DataError(
                f"{path}, line {line}: {problem}, where the header has {width} columns: {text.strip()[:100]!r}.\n"
                f"Correct or remove that line. Name every column, and quote a value with {separator!r} in it."
            )

    def _typed(self, table: Any, kind: str, choose: Choose) -> Table:
        parameters: dict[str, Any] = {} if kind == "frame" else {"file": _literal(table)}
        source = {
            "frame": "frame",
            "parquet": "read_parquet($file, hive_partitioning=false)",
            "json": "read_json($file, sample_size=-1, map_inference_threshold=-1, hive_partitioning=false)",
        }[kind]
        if kind == "frame":
            self._register("frame", table)
        types = {name: sql for name, sql, *_ in self._run(f"DESCRIBE FROM {source}", parameters).fetchall()}
        if kind == "json":  # text stays as it was typed, whatever it looks like
            types = {
                name: x if _NUMBER_TYPES.match(x) or x.endswith(("]", ")")) else "VARCHAR" for name, x in types.items()
            }
            source, parameters = (
                "read_json($file, columns=$types, hive_partitioning=false)",
                parameters | {"types": types},
            )
        source += f" AS given({', '.join(f'c{index}' for index in range(len(types)))})"
        chosen, names, label = choose(list(types)), list(types), "the table" if kind == "frame" else table

        def where(row: int) -> str:
            return f"{label}, {'record' if kind == 'json' else 'row'} {row + 1}"

        found, scalars = dict[int, Cells](), {}
        for name in chosen:
            index, sql = names.index(name), types[name]
            if _NUMBER_TYPES.match(sql.replace("BOOLEAN", "INTEGER")) and (
                sql.endswith("]") or sql == "FLOAT" or (chosen[name][1] and "INT" in sql and "HUGE" not in sql)
            ):
                found[index] = _stacked(self._run(f"SELECT c{index} FROM {source}", parameters), name, where)
            elif sql.endswith("]") or sql.startswith(("STRUCT", "MAP", "UNION", "BLOB", "INTERVAL")):
                raise DataError(
                    f"Column {name!r} of {label} holds {sql[:80]}.\n"
                    "Flatten it into numbers, or leave it out with `columns`."
                )
            else:
                scalars[index] = bool(_NUMBER_TYPES.fullmatch(sql))
        found |= self._cells(source, parameters, scalars, "coalesce({0}::DOUBLE, 'nan')") if scalars else {}
        for name in chosen if kind == "json" else ():  # DuckDB renames the second of two such keys, and then misses it
            first = re.sub(r"_\d+$", "", name)
            if first != name and first.casefold() in map(str.casefold, names) and is_blank(found[names.index(name)]):
                raise DataError(f"{label} has keys that differ only in case, such as {first!r}.\nSpell them alike.")
        return Table({chosen[name][0]: found[names.index(name)] for name in chosen}, where)

    def _cells(self, source: str, parameters: Any, is_numeric: dict[int, bool], number: str) -> dict[int, Cells]:
        """A column that turns out not to be of plain numbers, each exact as a float, is read again as text."""
        found = self._fetched(source, parameters, is_numeric, number)
        again = dict.fromkeys(_doubtful(found), False)
        return found | (self._fetched(source, parameters, again, number) if again else {})

    def _fetched(self, source: str, parameters: Any, is_numeric: dict[int, bool], number: str) -> dict[int, Cells]:
        """`number` is the expression for a numeric cell `{0}`."""
        forms = {True: number, False: "coalesce({0}::VARCHAR, '')"}
        cells = ", ".join(f"{forms[as_number].format(f'c{i}')} AS c{i}" for i, as_number in is_numeric.items())
        self._run(f"CREATE OR REPLACE TEMP TABLE cells AS SELECT {cells} FROM {source}", parameters)
        is_long, coded = self._run("SELECT count(*) FROM cells").fetchall()[0][0] > _MOST_FETCHED_AS_STRINGS, {}
        for index in [index for index, as_number in is_numeric.items() if is_long and not as_number]:
            self._run(f"CREATE OR REPLACE TYPE e{index} AS ENUM (SELECT DISTINCT c{index} FROM cells)")
            coded[index] = self._run(f"SELECT enum_range(NULL::e{index})").fetchall()[0][0]
        cells = ", ".join(f"enum_code(c{i}::e{i}) AS c{i}" if i in coded else f"c{i}" for i in is_numeric)
        arrays = dict(zip(is_numeric, self._relation(f"SELECT {cells} FROM cells").fetchnumpy().values(), strict=True))
        self._run("DROP TABLE cells")
        return {
            index: array if is_numeric[index] else Text(array, coded[index]) if is_long else Text.of(array)
            for index, array in arrays.items()
        }

    def _with_one_line_end(self, path: Path) -> Path:
        """DuckDB's strict mode, which no damaged line gets past, takes no mixture of them."""
        if not path.stat().st_size:
            raise DataError(f"{path} is empty.")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if not is_gzipped(path) and data.find(b"\r") < 0:
                return path
        copy = self._scratch / "table.csv"
        with opened(path) as text, copy.open("w", encoding="utf-8", newline="") as plain:
            shutil.copyfileobj(text, plain, 1 << 22)
        return copy

    def _separator(self, file: Path) -> str:
        """Sniffed strictly, a damaged line makes a file one column. Sniffed leniently, a title does."""
        with opened(file) as text:
            first = text.readline(1 << 20)
        if first not in self._separators:  # sniffing takes most of the time of a small file
            (width, lenient), (strict_width, strict) = self._sniffed(file, True), self._sniffed(file, False)
            plain = max(",;\t", key=first.count)
            self._separators[first] = strict if strict_width >= 2 * width else lenient if width > 1 else plain
        return self._separators[first]

    def _sniffed(self, file: Path, lenient: bool) -> tuple[int, str]:
        options = "all_varchar=true, sample_size=1000, quote='\"', escape='\"', compression='none'"
        query = f"SELECT len(Columns), Delimiter FROM sniff_csv(?, ignore_errors=?, {options})"
        with suppress(self._failure):  # reading it will name the line
            width, separator = self._run(query, [_literal(file), lenient]).fetchall()[0]
            return width, separator
        return 1, ","


def _csv_source(head: Head, numeric: set[int], options: str) -> str:
    columns = ", ".join(f"c{i}: '{'DOUBLE' if i in numeric else 'VARCHAR'}'" for i in range(len(head.names)))
    return f"read_csv($file, delim=$separator, skip={head.skipped}, columns={{{columns}}}, {_CSV_OPTIONS}, {options})"


def _is_filled(head: Head) -> str:
    return f"trim(concat({', '.join(f'c{index}' for index in range(len(head.names)))})) != ''"


def _doubtful(found: dict[int, Cells]) -> list[int]:
    return [index for index, cells in found.items() if not isinstance(cells, Text) and magnitude(cells) >= 2**53]


def _has_digits_around_underscore(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        first = data.find(b"_", max(data.find(b"\n"), 0))
        return first >= 0 and _GROUPED_DIGITS.search(data, first) is not None


def _literal(path: Path) -> str:
    return glob.escape(str(path.absolute()))


def _stacked(result: Any, name: str, where: Callable[[int], str]) -> Any:
    """A column of lists of numbers, which must all have one shape."""

    def plain(value: Any) -> Any:
        if getattr(value, "dtype", None) == object and value.size:  # noqa: E721
            return np.stack(list(map(plain, value)))
        return (
            value.astype(np.result_type(value, np.float32)).filled(np.nan)
            if np.ma.is_masked(value)
            else np.asarray(value)
        )

    (column,) = result.fetchnumpy().values()
    try:
        return plain(column)
    except (ValueError, TypeError, AttributeError):
        shapes = [np.shape(cell) for cell in column]
        row = next((row for row, shape in enumerate(shapes) if shape != shapes[0]), 0)
        raise DataError(f"{where(row)}: the lists in column {name!r} differ in length.\nPad them to one.") from None
