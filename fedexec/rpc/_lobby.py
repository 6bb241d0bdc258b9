"""Where workers that dial out join a coordinator, and get their places by name."""

import threading
from collections.abc import Sequence

from fedexec.language._errors import Error, WorkerError
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._credentials import Address, Credentials
from fedexec.rpc._errors import Refused, Unavailable
from fedexec.rpc._fleet import Fleet
from fedexec.rpc._identity import COMMANDERS, SERVERS
from fedexec.rpc._session import Session
from fedexec.rpc._slot import Slot, name_of
from fedexec.rpc._stream import Stream
from fedexec.rpc._transport import Listener


class Lobby:
    def __init__(
        self,
        address: Address,
        credentials: Credentials,
        workers: int | Sequence[str],
        quorum: int | None,
        timeout: float | None,
    ) -> None:
        credentials.require(COMMANDERS, address)
        self._names = None if isinstance(workers, int) else list(workers)
        slots = [Slot("a worker") for _ in range(workers if isinstance(workers, int) else len(workers))]
        for slot, name in zip(slots, self._names or (), strict=False):
            slot.name, slot.label = name, f"worker {name!r}"
            slot.fail(Unavailable(f"{slot.label} has not connected"))
        self._slots, self._turned_away = slots, dict[str, None]()
        self._changed, self._has_started, self._is_closed = threading.Condition(), False, False
        listener = Listener(address, credentials, SERVERS, self._welcome)
        self.address = listener.address

        def stop() -> None:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
            listener.close()

        self.fleet = Fleet(slots, quorum, timeout, stop)

    def wait(self, seconds: float) -> None:
        """Until all have joined or, after `seconds`, a quorum has. Then `fleet.slots` is in order of name, for good."""
        with self._changed:
            if self._has_started:
                return
            self._changed.wait_for(lambda: self._is_closed or all(slot.is_up for slot in self._slots), seconds)
            joined = [slot.name for slot in self._slots if slot.is_up]
            if len(joined) < (self.fleet.quorum or len(self._slots)):
                absent = f" Absent: {sorted(set(self._names) - set(joined))}." if self._names else ""
                raise WorkerError(
                    f"Only {len(joined)} of {len(self._slots)} workers joined {self.address}: {joined}.{absent}\n"
                    + "".join(f"Turned away: {reason}.\n" for reason in self._turned_away)
                    + f"Start each with `fedexec worker --connect {self.address}`, or raise join_timeout={seconds:g}."
                )
            self.fleet.slots.sort(key=lambda slot: slot.name)
            self._has_started = True

    def _welcome(self, stream: Stream) -> None:
        try:
            slot, session = self._seat(stream, stream.greet(pb.Hello()))
        except Error as error:
            if len(self._turned_away) < 10:
                self._turned_away[f"{stream.peer}: {error}"] = None
            stream.say_goodbye(error)
            return
        slot.serve(session)

    def _seat(self, stream: Stream, hello: pb.Hello) -> tuple[Slot, Session]:
        name = name_of(stream, hello)
        with self._changed:
            own = [slot for slot in self._slots if slot.name == name]
            if own and own[0].is_up:
                raise Unavailable(f"a worker named {name!r} is connected already")
            if self._names and not own:
                raise Refused(f"wrong name: {name!r} is not one of the workers that it waits for")
            # A place whose data is in use waits for its own worker, unless that had no name to come back under.
            vacant = [
                slot
                for slot in self._slots
                if not slot.is_up and (not slot.holds_data or (slot.hello and slot.hello.is_anonymous))
            ]
            if not own and not vacant:
                raise Unavailable(f"it has all of its {len(self._slots)} workers")
            slot = (own or vacant)[0]
            stream.send(pb.Frame())  # tells the worker that it is in, before any plan can be sent
            session = slot.attach(stream, hello)
            self._changed.notify_all()
            return slot, session
