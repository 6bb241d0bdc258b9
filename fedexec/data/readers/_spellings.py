"""How one cell may spell a number or a date."""

import datetime
import re
from contextlib import suppress

MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "#N/A")

PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
DATE_SHAPE = re.compile(r"(\d{1,4}[-/. ]+(\d{1,2}|[A-Za-z]{3,9})|[A-Za-z]{3,9} \d{1,2})[-/., ]+\d{1,4}([ T]\d.*)?")

_NUMBERS = {
    point: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{point}]\d*)?([eE][+-]?\d+)?")
    for point, group in (".,", ",.")
}
_NUMBER_WITH_SYMBOLS = re.compile(r"[^\w\s<>=]{0,2} ?\d[\d., ]*[^\w\s+]{0,2}")
_DAYS = "%Y/%m/%d|%Y-%m-%d|%Y.%m.%d|%d.%m.%Y|%d/%m/%Y|%m/%d/%Y|%d-%m-%Y|%m-%d-%Y|%d-%b-%Y|%d %b %Y|%d %B %Y"
_DATE_FORMATS = [
    day + time
    for day in f"{_DAYS}|%b %d, %Y|%B %d, %Y|%d/%m/%y|%m/%d/%y|%d.%m.%y|%d-%b-%y".split("|")
    for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def number(text: str, point: str) -> float | int | None:
    """With `point` as the decimal sign, and the other one between thousands. Digits alone give an exact int."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if _NUMBERS[point].fullmatch(text):
        text = re.sub(r"[ ']", "", text.replace("," if point == "." else ".", "")).replace(",", ".")
    elif text.lstrip("+-").casefold() not in ("inf", "infinity", "nan"):
        return None
    with suppress(ValueError):
        return int(text) if text.lstrip("+-").isdigit() and len(text) < 300 else float(text)
    return None


def looks_numeric(text: str) -> bool:
    return bool(_NUMBER_WITH_SYMBOLS.fullmatch(text)) or any(number(text, point) is not None for point in ".,")


def date_formats(text: str) -> list[str | None]:
    """Those that can read it. None stands for ISO 8601."""
    found = [] if days(text, None) is not None else [x for x in _DATE_FORMATS if days(text, x) is not None]
    return [*found] or [None]


def days(text: str, spelling: str | None) -> float | None:
    """Since 1970 began. A time with no zone counts as UTC."""
    try:
        moment = datetime.datetime.strptime(text, spelling) if spelling else datetime.datetime.fromisoformat(text)
    except (ValueError, re.error):
        return None
    return (moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH) / datetime.timedelta(days=1)
