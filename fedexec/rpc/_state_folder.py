"""A worker's `--state-dir`: one folder for each run, with one file for each saved version of its clients' state."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from fedexec.data._tensor_files import leftovers, read_tensors, sync, write_tensors
from fedexec.language._arrays import HostArray
from fedexec.language._errors import DataError
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._errors import Refused

_NAME = re.compile(r"[a-z0-9-]{1,80}(\.[0-9]{1,4}){0,17}")


class StateFolder:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        try:
            if path:
                path.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(f"Cannot make the state folder {path}: {error.strerror}.") from error

    def write(self, version: pb.Version, manifest: Any, arrays: list[HostArray]) -> None:
        file = self._file(version)
        file.parent.mkdir(0o700, exist_ok=True)
        sync(file.parent.parent)
        write_tensors(file, manifest, arrays)

    def read(self, version: pb.Version) -> tuple[Any, list[HostArray]]:
        return read_tensors(self._file(version))

    def keep_only(self, run: str, names: Collection[str]) -> None:
        for file in [*self._folder(run).glob("*.safetensors"), *leftovers(self._folder(run))]:
            if file.name.partition(".")[0] not in names:
                file.unlink(missing_ok=True)

    def _folder(self, run: str) -> Path:
        if self._path is None:
            raise Refused(
                "Its clients' state stays with it, and it has nowhere to save that for a checkpoint. "
                "Start it with --state-dir DIR, or train without a directory"
            )
        return self._path / _checked(run)

    def _file(self, version: pb.Version) -> Path:
        return self._folder(version.run) / f"{_checked(version.name)}.safetensors"


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise Refused(f"A run or a version is named with lower-case letters, digits and hyphens, unlike {name[:100]!r}")
    return name
