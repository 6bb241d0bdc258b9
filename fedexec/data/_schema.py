"""A schema: the columns of a table, and how the cells of each become numbers."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedexec.language._errors import DataError

Column = dict[str, Any]
Schema = dict[str, Any]
"""`{"format": 1, "columns": {name: column}}`."""

FORMAT = 1
DTYPES = {name: name for name in ("float32", "float64", "int32", "int64")} | dict.fromkeys(
    ("boolean", "date", "category"), "float64"
)
_FIELDS: dict[str, Any] = {
    "type": str,
    "categories": list,
    "missing": list,
    "decimal": str,
    "format": str,
    "blank": bool,
}
_RAISED = re.compile("[\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u209f]")  # NFKC would make 102 of ten squared


def schema_of(columns: Mapping[str, Column]) -> Schema:
    return {"format": FORMAT, "columns": dict(columns)}


def read_schema(source: Mapping[str, Any] | str | os.PathLike[str]) -> dict[str, Column]:
    """The columns of a schema, of its JSON file, or of a bare `{name: type or column}`."""
    try:
        schema = source if isinstance(source, Mapping) else json.loads(Path(source).expanduser().read_bytes())
        is_whole = isinstance(schema.get("columns"), Mapping) and set(schema) <= {"format", "columns"}
        if is_whole and schema.get("format", FORMAT) != FORMAT:
            raise ValueError(f"it has format {schema['format']!r}, and this fedexec reads {FORMAT}")
        return {str(name): _checked(name, one) for name, one in (schema["columns"] if is_whole else schema).items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        name = "the schema" if isinstance(source, Mapping) else f"the schema {source}"
        raise DataError(f"Cannot use {name}: {error}.\n`fedexec inspect DATA --save-schema FILE` writes one.") from None


def _checked(name: str, given: Any) -> Column:
    column = {"type": given} if isinstance(given, str) else dict(given)
    for field, value in column.items():
        if not isinstance(value, _FIELDS.get(field, ())):
            raise ValueError(f"column {name!r} has {field}={value!r:.60}, but takes {', '.join(list(_FIELDS)[:-1])}")
    if "categories" in column:
        column = {"type": "category"} | column | {"categories": [tidy(str(x)) for x in column["categories"]]}
        if len(set(column["categories"])) < len(column["categories"]) or column["type"] != "category":
            raise ValueError(f"column {name!r} must be a category, and list each once")
    if column.get("type", "date") not in DTYPES or column.get("decimal", ".") not in (".", ","):
        raise ValueError(f'column {name!r} needs a type among {", ".join(DTYPES)}, and "." or "," as decimal')
    return {} if column.pop("blank", False) and column == {"type": "float64"} else column


def tidy(cell: str) -> str:
    """Without the differences that a reader cannot see."""
    if cell.isascii():
        return cell.strip()
    return unicodedata.normalize("NFC" if _RAISED.search(cell) else "NFKC", cell).strip()


def folded(category: str) -> str:
    """pandas writes the code 1 as 1.0 if its column has a blank."""
    return " ".join(re.sub(r"^(-?\d+)\.0$", r"\1", category).casefold().rstrip(".").split())


def matching(name: str, names: Iterable[str], source: object) -> str:
    """The column that `name` means: the very same, or else the one that differs in letter case and spacing alone."""
    known = list(names)
    alike = [other for other in known if other == name] or [other for other in known if _key(other) == _key(name)]
    if len(alike) != 1:
        listed = ", ".join(repr(other[:60]) for other in known[:60]) + ", ..." * (len(known) > 60)
        raise DataError(f"{source} has no column {name!r}. Its columns are {listed}.")
    return alike[0]


def _key(name: str) -> str:
    return re.sub(r"[\s_]", "", tidy(str(name)).casefold())


def public(schema: Schema, disclosed: Iterable[str]) -> Schema:
    """As a worker tells it: with a digest of each column's categories, and their names only if `disclosed`."""
    columns, named = {}, set(disclosed)
    for name, column in schema["columns"].items():
        columns[name] = dict(column)
        if (categories := column.get("categories")) is not None:
            columns[name]["digest"] = hashlib.sha256(json.dumps(list(map(folded, categories))).encode()).hexdigest()
            columns[name]["categories"] = categories if name in named else [None] * len(categories)
    return schema_of(columns)


def agreed(schemas: Mapping[str, Schema], dataset: str) -> Schema:
    """The one schema of several workers. A column that is all blank on a worker agrees with any."""
    columns: dict[str, tuple[str, Column]] = {}
    for worker, schema in schemas.items():
        for name, column in schema["columns"].items():
            first, known = columns.setdefault(name, (worker, column))
            if known.get("blank"):
                columns[name] = worker, column
            elif not column.get("blank") and any(known.get(x) != column.get(x) for x in ("type", "digest")):
                kinds = [
                    f"{len(x['categories'])} categories" if "digest" in x else x.get("type", "numbers")
                    for x in (known, column)
                ]
                raise DataError(
                    f"The codes or the type of column {name!r} of {dataset!r} disagree: {first} has {kinds[0]}, and "
                    f"{worker} has {'other ones' if kinds[0] == kinds[1] else kinds[1]}.\nStart all workers with one "
                    "--schema FILE. `fedexec inspect DATA --save-schema FILE` writes one to add to."
                )
    return schema_of({name: column for name, (_, column) in columns.items()})
