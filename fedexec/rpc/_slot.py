"""One child's place in a stack. Connections come and go, but the place keeps its layout and its sites."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from fedexec.executors._call_state import CallState
from fedexec.executors._stacks import MOST_LEAVES, Layout
from fedexec.language._errors import Error
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._errors import Refused, Unavailable
from fedexec.rpc._identity import Role
from fedexec.rpc._plan_check import layout_of
from fedexec.rpc._session import Session
from fedexec.rpc._stream import Stream

_STATUS_SECONDS = 2
_site_numbers = itertools.count()


class Slot:
    def __init__(self, label: str) -> None:
        self.name = self.label = label
        self.hello: pb.Hello | None = None
        """The latest."""
        self.layout: Layout | None = None
        self.sites: tuple[int, ...] = ()
        self.holds_data = self.has_failed = False
        self.failure: Error = Unavailable(f"{label} has not connected")
        self.hurry: Callable[[], float] = lambda: self._failed_at
        """Asks for a new connection soon, and tells since when one has been tried for."""
        self.changed = threading.Condition()
        self._session: Session | None = None
        self._failed_at, self._is_closed = time.monotonic(), False
        self._traffic, self._compilations = Counter[str](), dict[int, int]()
        self._connections = 0

    @property
    def current(self) -> Session | None:
        return self._session

    @property
    def is_up(self) -> bool:
        return self._session is not None

    def attach(self, stream: Stream, hello: pb.Hello) -> Session:
        layout = layout_of(hello.layout)
        if not 0 < hello.sites <= MOST_LEAVES or not 0 < len(hello.platforms) <= 8:
            raise Refused("its greeting is not that of a worker")
        with self.changed:
            if self._is_closed:
                raise Unavailable("the runtime is closed")
            self.name, self.hello = name_of(stream, hello), hello
            self.label = f"worker {self.name!r}" + (f" at {stream.address}" if self.name != stream.address else "")
            self.layout = layout if self.layout is None else self.layout
            self.sites += tuple(itertools.islice(_site_numbers, max(hello.sites - len(self.sites), 0)))
            self._connections += 1
            self._session = Session(stream, hello, self.label, self._traffic)
            self.changed.notify_all()
            return self._session

    def serve(self, session: Session) -> None:
        """Returns when the connection is lost."""
        self.fail(session.read_replies())
        session.close(str(self.failure))

    def fail(self, failure: Error) -> None:
        with self.changed:
            self._session, self.failure, self._failed_at = None, failure, time.monotonic()
            self.has_failed = True
            self.changed.notify_all()

    def session(self, patience: float) -> Session:
        """If the worker is down, waits for one attempt to connect, until that is `patience` seconds old."""
        with self.changed:
            if self._session is None and not self._is_closed:
                failure, remaining = self.failure, self.hurry() + patience - time.monotonic()
                self.changed.wait_for(lambda: self._session or self.failure is not failure, remaining)
            if self._session is None:
                raise Unavailable(str(self.failure))
            return self._session

    def status(self) -> pb.Status:
        call, deadline = CallState(), time.monotonic() + _STATUS_SECONDS
        try:
            answer = self.session(0).request(lambda writer: setattr(writer.plan, "status", True), call, deadline, False)
        finally:
            call.end()
        return answer.reply.status

    def stats(self) -> dict[str, int]:
        live_ids, connection = 0, self._connections
        with suppress(Unavailable):
            if self.is_up:
                status = self.status()
                live_ids, self._compilations[connection] = status.live_ids, status.compilations
        return {**self._traffic, "live_ids": live_ids, "compilations": sum(self._compilations.values())}

    def close(self) -> None:
        with self.changed:
            session, self._is_closed = self._session, True
            self.fail(Unavailable("The executor is closed. Build a new runtime."))
        if session:
            session.close(str(self.failure))


def name_of(stream: Stream, hello: pb.Hello) -> str:
    return hello.name[:100] if stream.peer.role is Role.LOCAL else stream.peer.name
