"""What one worker process holds and allows, whoever connects to it."""

import datetime
import json
import os
import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax

from fedexec.data import FederatedDataset
from fedexec.data._schema import Schema, public
from fedexec.executors import ComposingExecutor, EagerExecutor
from fedexec.executors._stacks import Layout, default_children
from fedexec.language._errors import DataError
from fedexec.rpc._errors import Refused
from fedexec.rpc._fleet import Fleet
from fedexec.rpc._memory import MemoryBudget
from fedexec.rpc._remote import RemoteExecutor
from fedexec.rpc._shelves import KeepingPlace
from fedexec.rpc._state_folder import StateFolder


@dataclass
class Site:
    """With `children`, it is a relay: it holds nothing itself, and they decide what may leave them."""

    datasets: dict[str, FederatedDataset] = field(default_factory=dict)
    allow_collect: bool = False
    audit_log: Path | None = None
    memory_limit: int | None = None
    children: Fleet | None = None
    state_dir: Path | None = None
    declared: Collection[str] = ()
    """The columns whose categories a schema gave. Others were found in the data, and may be anything, names too."""

    def __post_init__(self) -> None:
        self.memory = MemoryBudget(self.memory_limit)
        self.state = StateFolder(self.state_dir)
        self.platforms = {jax.export.default_export_platform()}
        self.layout: Layout = ((),) * default_children()
        self.relayed: ComposingExecutor | None = None
        if fleet := self.children:
            self.platforms.update(platform for slot in fleet.slots if slot.hello for platform in slot.hello.platforms)
            self.layout = tuple(map(fleet.layout_for, fleet.slots))
            self.relayed = composed(fleet)
        self._audit_lock = threading.Lock()
        try:
            self._append(b"")
        except OSError as error:
            raise DataError(f"Cannot write the audit log {self.audit_log}: {error.strerror}.") from error

    def public_schema(self, schema: Schema) -> Schema:
        return schema if self.relayed else public(schema, schema["columns"] if self.allow_collect else self.declared)

    def keepers(self) -> dict[int, KeepingPlace]:
        """A relay's children, by site."""
        fleet = self.children
        slots = enumerate(fleet.slots) if fleet else ()
        return {site: KeepingPlace(fleet, index) for index, slot in slots for site in slot.sites if fleet}

    def audit(self, **facts: Any) -> None:
        """Nothing leaves unless this returns."""
        if self.audit_log:
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
            try:
                self._append(json.dumps({"time": now, **facts}).encode() + b"\n")
            except OSError as error:
                raise Refused(f"It cannot write its audit log ({error.strerror}), so it lets nothing out") from error

    def _append(self, line: bytes) -> None:
        # Opening it each time lets the log be rotated.
        if self.audit_log:
            with self._audit_lock, open(self.audit_log, "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(line)


def composed(fleet: Fleet) -> ComposingExecutor:
    return ComposingExecutor(EagerExecutor(), [RemoteExecutor(fleet, index) for index in range(len(fleet.slots))])
