"""A run's checkpoint files. Each holds the whole state and the run's settings, and says how far the metrics had got."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fedexec import language as fx
from fedexec.data._tensor_files import Damaged, read_tensors
from fedexec.language import Tree
from fedexec.learning import _saved_state

_NAME = re.compile(r"round-(\d+)\.safetensors")


class CheckpointWarning(UserWarning):
    """A checkpoint is damaged, or cannot be checked in full."""


class Checkpoint(NamedTuple):
    path: Path
    manifest: dict[str, Any]
    arrays: list[Any]


def path_for(directory: Path, number: int) -> Path:
    return directory / "checkpoints" / f"round-{number:08d}.safetensors"


def listed(directory: Path) -> list[Path]:
    """Newest first."""
    found = {path: int(name[1]) for path in directory.glob("checkpoints/*") if (name := _NAME.fullmatch(path.name))}
    return sorted(found, key=found.__getitem__, reverse=True)


def readable(directory: Path, problems: list[str]) -> Iterator[Checkpoint]:
    for path in listed(directory):
        try:
            yield Checkpoint(path, *read_tensors(path))
        except Damaged as error:
            problems.append(str(error))


def warn_of(problems: list[str], used: Path) -> None:
    if problems:
        warnings.warn(f"{'; '.join(problems)}. Using the earlier {used.name}.", CheckpointWarning, stacklevel=5)


def load_params(directory: str | os.PathLike[str], like: Tree = None, *, part: str = "params") -> Tree:
    """The parameters in a run's newest checkpoint. It needs neither the algorithm, the data nor the workers.

    Args:
        directory: As given to `train`.
        like: A model of the same shape, which lends its classes and static leaves. Without it, classes become dicts.
        part: Another field of the state, such as `"model_state"` or `"frozen"`.
    """
    problems: list[str] = []
    checkpoint = next(readable(Path(directory), problems), None)
    if checkpoint is None:  # a run that is under way may just have replaced its checkpoints
        checkpoint = next(readable(Path(directory), problems := []), None)
    if checkpoint is None:
        raise fx.DataError(f"{directory} has no usable checkpoint. {'; '.join(problems)}\nName the directory of a run.")
    warn_of(problems, checkpoint.path)
    outline = checkpoint.manifest["state"]
    fields = dict(outline["items"]) if outline and outline.get("is") == "dict" else {}
    if part not in fields and (part != "params" or checkpoint.manifest["is_state"]):
        raise fx.DataError(f"The state in {directory} has no part {part!r}.\nIt has: {', '.join(map(str, fields))}")
    outline = fields.get(part, outline)
    if outline and "store" in outline:
        raise fx.DataError(
            f"{part!r} is a ClientStore, which may be on workers.\nCall train again for the whole state."
        )
    if like is None:
        return _saved_state.plain(outline, checkpoint.arrays)
    if found := _saved_state.difference(outline, checkpoint.arrays, like, part):
        raise fx.DataError(f"{directory} holds another model than `like`: {found}.")
    return _saved_state.restored(outline, checkpoint.arrays, like)
