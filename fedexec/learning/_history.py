"""`metrics.jsonl`: one line of strict JSON for each round. NaN is null there, and infinity is 1e999."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedexec import language as fx

METRICS = "metrics.jsonl"

Metrics = dict[str, Any]


def load_history(directory: str | os.PathLike[str]) -> list[Metrics]:
    """The metrics of each round of a run, which may still be under way."""
    path = Path(directory) / METRICS
    try:
        if not path.exists() and (path.parent / "checkpoints").is_dir():
            return []
        return parsed(path.read_bytes())
    except OSError as error:
        raise fx.DataError(f"Cannot read {path}: {error.strerror}.\nName the directory of a run.") from error
    except ValueError as error:
        raise fx.DataError(f"{path} is damaged: {error}.") from error


def parsed(text: bytes) -> list[Metrics]:
    return [_with_nan(json.loads(line)) for line in text.split(b"\n")[:-1]]


def as_line(metrics: Mapping[str, Any]) -> bytes:
    return re.sub(r'"\\u0000(-?)inf"', r"\g<1>1e999", json.dumps(_strict(metrics))).encode() + b"\n"


def _strict(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    if hasattr(value, "tolist"):
        return _strict(value.tolist())
    if value is not None and not isinstance(value, str | int | float):
        raise fx.DataError(f"A metric must be a number, an array, text, or a dict of those, but one is {value!r:.80}.")
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else f"\0{value}"
    return value


def _with_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_nan(item) for name, item in value.items()}
    return list(map(_with_nan, value)) if isinstance(value, list) else math.nan if value is None else value
