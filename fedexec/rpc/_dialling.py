"""Dials a peer, and dials again whenever the connection is lost. Coordinators and workers both do that."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from fedexec.language._errors import Error, WorkerError
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._credentials import Address, Credentials
from fedexec.rpc._errors import Unavailable
from fedexec.rpc._fleet import Fleet
from fedexec.rpc._identity import COMMANDERS, SERVERS, Role
from fedexec.rpc._slot import Slot
from fedexec.rpc._stream import Stream
from fedexec.rpc._transport import Unreachable, dial

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_STARTING_SECONDS = 5


class Dialler:
    def __init__(self, address: Address, credentials: Credentials, acting_as: tuple[Role, ...]) -> None:
        credentials.require(acting_as, address)
        self.address, self._credentials, self._acting_as = address, credentials, acting_as
        self._wake, self._is_stopped = threading.Event(), False
        self._trying_since: float | None = None

    def run(self, use: Callable[[Stream], None], failed: Callable[[Error], None]) -> None:
        """Calls `use` on each new stream and `failed` on each failure, until `stop()`."""
        pause = _FIRST_PAUSE
        while not self._is_stopped:
            self._trying_since = started = time.monotonic()
            try:
                self._credentials.require(self._acting_as, self.address)
                stream = dial(self.address, self._credentials, SERVERS if self._acting_as == COMMANDERS else COMMANDERS)
                # The same party must come back, and not whoever takes over its address.
                self.address = replace(self.address, name=None if stream.peer.role is Role.LOCAL else stream.peer.name)
                try:
                    use(stream)
                finally:
                    stream.close()
                    pause = _FIRST_PAUSE if time.monotonic() > started + _LONGEST_PAUSE else pause
            except Exception as error:  # if this thread died, whoever waits for the connection would hang
                failed(error if isinstance(error, Error) else Unavailable(repr(error)))
            self._trying_since = None
            self._wake.wait(pause * random.uniform(0.5, 1))
            self._wake.clear()
            pause = min(2 * pause, _LONGEST_PAUSE)

    def hurry(self) -> float:
        since = self._trying_since
        self._wake.set()
        return since or time.monotonic()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()


def dial_workers(
    addresses: Sequence[Address],
    credentials: Credentials,
    quorum: int | None = None,
    timeout: float | None = None,
    starting_seconds: float = _STARTING_SECONDS,
) -> Fleet:
    """Returns once all have answered or, under a quorum, enough. Those that are still starting get a few seconds."""
    diallers = [Dialler(address, credentials, COMMANDERS) for address in addresses]
    slots = [Slot(f"worker {address}") for address in addresses]
    threads = [
        threading.Thread(target=_keep_connected, args=pair, name="fedexec dialler", daemon=True)
        for pair in zip(diallers, slots, strict=True)
    ]

    def stop() -> None:
        for dialler in diallers:
            dialler.stop()
        deadline = time.monotonic() + 0.5
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    for thread in threads:
        thread.start()
    fleet = Fleet(slots, quorum, timeout, stop)
    try:
        failures = _first_failures(
            slots, time.monotonic() + starting_seconds, tolerated=len(slots) - (quorum or len(slots))
        )
        if failures:
            raise WorkerError("\n".join(f"{failure}." for failure in failures))
    except BaseException:
        fleet.close()
        raise
    return fleet


def _first_failures(slots: list[Slot], deadline: float, tolerated: int) -> list[Error]:
    """Empty if the runtime can start. A refusal is a mistake in the set-up, so no quorum covers it."""
    while True:
        down = [slot for slot in slots if not slot.is_up]
        failures = [slot.failure for slot in down if slot.has_failed]
        if refusals := [failure for failure in failures if not isinstance(failure, Unavailable)]:
            return refusals
        final = [failure for failure in failures if not isinstance(failure, Unreachable) or time.monotonic() > deadline]
        if len(final) > tolerated or len(final) == len(down):
            return final if len(final) > tolerated else []
        time.sleep(0.01)
        for slot in down:
            slot.hurry()


def _keep_connected(dialler: Dialler, slot: Slot) -> None:
    slot.hurry, slot.name = dialler.hurry, str(dialler.address)
    dialler.run(
        lambda stream: slot.serve(slot.attach(stream, stream.greet(pb.Hello()))),
        lambda error: slot.fail(type(error)(f"Cannot connect to {slot.label}: {error}")),
    )
