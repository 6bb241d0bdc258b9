"""The cells of one column as a reader gives them: an array of numbers, or text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedexec.language._arrays import HostArray

Where = Callable[[int], str]
"""Names a row's file and line."""


@dataclass(frozen=True)
class Text:
    """Each row's index into the distinct `values`."""

    codes: HostArray
    values: list[str]
    may_group_with_points: bool = False
    """Whether the file is of a kind in which 1.234 can mean 1234."""

    @classmethod
    def of(cls, cells: Any) -> "Text":
        index: dict[str, int] = {}
        codes = np.fromiter((index.setdefault(cell, len(index)) for cell in cells), np.int32, len(cells))
        return cls(codes, list(index))

    def __len__(self) -> int:
        return len(self.codes)


Cells = Text | HostArray


class Table(NamedTuple):
    columns: dict[str, Cells]
    where: Where


def joined_as_text(parts: list[Cells]) -> Text:
    texts = [part if isinstance(part, Text) else _spelled(part) for part in parts]
    if len(texts) == 1:
        return texts[0]
    distinct = Text.of([value for text in texts for value in text.values])
    own = np.split(distinct.codes, np.cumsum([len(text.values) for text in texts]))
    return Text(np.concatenate([new[text.codes] for new, text in zip(own, texts, strict=False)]), distinct.values)


def across(parts: list[Cells], wheres: list[Where]) -> Where:
    """For rows that are counted through all `parts`."""
    starts = np.cumsum([0, *map(len, parts)])

    def where(row: int) -> str:
        index = int(np.searchsorted(starts, row, "right")) - 1
        return wheres[index](row - int(starts[index]))

    return where


def is_blank(cells: Cells) -> bool:
    return not "".join(cells.values).strip() if isinstance(cells, Text) else bool(np.all(cells != cells))


def magnitude(numbers: HostArray) -> float:
    """The largest, with NaN left out."""
    return max(float(np.fmax.reduce(numbers, None, initial=0)), -float(np.fmin.reduce(numbers, None, initial=0)))


def _spelled(numbers: HostArray) -> Text:
    values, codes = np.unique(numbers, return_inverse=True)
    return Text(codes, ["" if x != x else str(int(x) if x % 1 == 0 else x) for x in values.tolist()])
