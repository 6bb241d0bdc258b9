"""The limit on how much a peer can make this process hold."""

import gc
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import psutil

from fedexec.rpc._errors import Refused

_SMALLEST_COUNTED = 1024  # bytes. Limits on the numbers of tensors and ids bound what smaller ones hold.


class MemoryBudget:
    """Counts bytes for as long as the objects that hold them live. The default is 80% of this machine's memory."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit or int(psutil.virtual_memory().total * 0.8)
        self._charges: dict[int, tuple[int, Any]] = {}
        self._keys = itertools.count()
        self._lock = threading.Lock()

    @property
    def held(self) -> int:
        return sum(size for size, _ in list(self._charges.values()))

    def require_room(self, size: int) -> None:
        if size <= self.limit < size + self.held:
            gc.collect()  # JAX lets go of arrays late
        if size + self.held > self.limit:
            raise Refused(
                f"{size / 2**20:,.0f} MiB more, beside the {self.held / 2**20:,.0f} MiB held, is over the memory "
                f"limit of {self.limit / 2**20:,.0f} MiB. Send less, or raise the worker's --max-memory"
            )

    def admit(self, sizes: list[int], allocate: Callable[[], list[Any]]) -> list[Any]:
        """The objects that `allocate` makes, one for each size, or a refusal before it is called."""
        wanted = sum(sizes)
        if wanted < _SMALLEST_COUNTED:
            return allocate()
        with self._lock:
            self.require_room(wanted)
            owners, charges = allocate(), self._charges
            for size, owner in zip(sizes, owners, strict=True):
                if size >= _SMALLEST_COUNTED:
                    key = next(self._keys)
                    charges[key] = size, weakref.ref(owner, lambda _, key=key: charges.pop(key))  # type: ignore[misc]
            return owners
