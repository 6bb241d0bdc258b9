"""The directory of one run: its lock, metrics and checkpoints. Nothing in it changes until it is known to fit."""

import json
import os
import secrets
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from fedexec import language as fx
from fedexec.data._tensor_files import leftovers, sync, write_tensors
from fedexec.language import Tree
from fedexec.learning import _checkpoints, _saved_state
from fedexec.learning._algorithm import State
from fedexec.learning._checkpoints import Checkpoint, CheckpointWarning
from fedexec.learning._history import METRICS, Metrics, parsed

LEDGER = "releases.jsonl"

_TRACING_LIBRARIES = ("fedexec", "jax", "optax", "flax", "equinox")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    lock = filelock.FileLock(path / ".lock", blocking=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise fx.DataError(f"{path} is in use by another run.\nWait for it to end, or choose another.") from None
    except OSError as error:
        raise fx.DataError(f"Cannot use {path} as a run's directory: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


class RunDirectory:
    """Reads when built. `state`, `round` and `history` are then those to go on from."""

    def __init__(
        self, path: Path, settings: dict[str, Any], state: Tree, first: int, population: fx.ClientValues
    ) -> None:
        self.path, self._settings, self._population = path, json.loads(json.dumps(settings)), population
        self.state, self.round, self.history = state, first, list[Metrics]()
        self._like, self._run = state, secrets.token_hex(12)
        self._logged = (0, 0)
        """The size and the checksum of the metrics so far."""
        self._last: tuple[Path, list[str]] | None = None
        """The newest checkpoint, and the versions that it names on workers."""
        self._on_workers = population.is_pinned and any(True for _ in _saved_state.stores_in(state))
        if self._on_workers:
            fx.ClientStore.keep_only(self._run, [], population)  # it refuses now if a worker cannot save
        self.rounds_logged = 0
        """Those after the checkpoint too."""
        # A run that never finished a round has nothing to keep, and must not block another try with other settings.
        saved = set(_checkpoints.listed(path)) - {_checkpoints.path_for(path, first)}
        if saved or any((path / name).exists() for name in (METRICS, LEDGER)):
            self._resume()

    @property
    def is_new(self) -> bool:
        return self._last is None

    def begin(self) -> None:
        """Forgets the rounds after the checkpoint, which will run again."""
        if self._last is None:
            (self.path / "checkpoints").mkdir(exist_ok=True)
            self.save(self.state, self.round)
            return
        for path in _checkpoints.listed(self.path):
            if path == self._last[0]:
                break
            path.replace(path.with_name(f"{path.name}.unusable"))
        with (self.path / METRICS).open("ab") as metrics:
            metrics.truncate(self._logged[0])

    def log(self, line: bytes) -> None:
        with (self.path / METRICS).open("ab") as metrics:
            metrics.write(line)
        self._logged = self._logged[0] + len(line), zlib.crc32(line, self._logged[1])

    def save(self, state: Tree, number: int) -> None:
        """The checkpoint before it is kept too."""
        versions: list[str] = []

        def save_store(store: fx.ClientStore) -> Any:
            versions.append(f"round-{number}-{secrets.token_hex(4)}")
            return store.saved(self._run, versions[-1])

        outline, arrays = _saved_state.outlined(state, save_store)
        if found := _saved_state.difference(outline, arrays, self._like):
            raise fx.DataError(
                f"The state has changed its form since `init`, so it could not be restored: {found}.\n"
                "Have `init` give the state all its fields, in their final shapes and dtypes."
            )
        if self._logged[0]:
            sync(self.path / METRICS)
        path, (previous, earlier) = _checkpoints.path_for(self.path, number), self._last or (None, [])
        manifest = {"round": number, "run": self._run, "versions": versions, "metrics": self._logged, "state": outline}
        described = {"is_state": isinstance(state, State), "settings": self._settings, "libraries": _libraries()}
        write_tensors(path, manifest | described, arrays)
        sync(self.path)
        self._last = path, versions
        for old in {*_checkpoints.listed(self.path), *leftovers(path.parent)} - {path, previous}:
            os.unlink(old)
        if self._on_workers:
            fx.ClientStore.keep_only(self._run, earlier + versions, self._population)

    def _resume(self) -> None:
        problems: list[str] = []
        text = (self.path / METRICS).read_bytes() if (self.path / METRICS).exists() else b""
        self.rounds_logged = text.count(b"\n")
        for checkpoint in _checkpoints.readable(self.path, problems):
            self._require_fit(checkpoint)
            path, manifest, arrays = checkpoint
            size, checksum = manifest["metrics"]
            try:
                if len(text) < size or zlib.crc32(text[:size]) != checksum:
                    raise fx.DataError(f"{METRICS} no longer has the rounds up to {manifest['round']} as they were")
                self.state = _saved_state.restored(manifest["state"], arrays, self._like, self._population)
            except fx.DataError as error:
                problems.append(f"{path} cannot be restored ({error})")
                continue
            _checkpoints.warn_of(problems, path)
            self.round, self.history, self._logged = manifest["round"], parsed(text[:size]), (size, checksum)
            self._run, self._last = manifest["run"], (path, manifest["versions"])
            return
        reasons = "; ".join(problems) or "it has metrics, but no checkpoint"
        raise fx.DataError(f"Cannot resume the run in {self.path}: {reasons}.\nRestore it, or choose a new directory.")

    def _require_fit(self, checkpoint: Checkpoint) -> None:
        saved, given = checkpoint.manifest["settings"], self._settings
        found = _saved_state.difference(checkpoint.manifest["state"], checkpoint.arrays, self._like)
        changed = [name for name in {**saved, **given} if saved.get(name) != given.get(name)]
        if named := [name for name in changed if name != "program"]:
            found = found or f"{named[0]} is {saved.get(named[0])!s:.80} there, and {given.get(named[0])!s:.80} here"
        elif changed and not found:
            now = _libraries()
            upgraded = [name for name, old in checkpoint.manifest["libraries"].items() if now.get(name, old) != old]
            if upgraded:
                message = (
                    f"{self.path} was written with another {upgraded[0]}, so its loss and rates cannot be compared."
                )
                warnings.warn(message, CheckpointWarning, stacklevel=5)
            else:
                found = "its loss, optimisers, aggregator or their settings differ"
        if found:
            raise fx.DataError(
                f"{self.path} holds a run of another model or configuration: {found}.\n"
                "Set that as it was, or choose a new directory. fx.learning.load_params gives parameters to start "
                "from; under privacy, the epsilons of both runs then add up."
            )


def _libraries() -> dict[str, str]:
    """The same program traces differently under other versions of these."""
    return {name: sys.modules[name].__version__ for name in _TRACING_LIBRARIES if name in sys.modules}
