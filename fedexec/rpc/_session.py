"""A coordinator's end of one stream: sends plans, and matches replies to them. Its ids die with the stream."""

import copy
import itertools
import queue
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax

from fedexec.executors._call_state import CallState
from fedexec.language._arrays import HostArray
from fedexec.language._errors import Error, ExecutionError, WorkerError
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._errors import Late, Unavailable, as_error
from fedexec.rpc._memory import MemoryBudget
from fedexec.rpc._plan_writer import Ledger, PlanWriter
from fedexec.rpc._stream import Stream

Write = Callable[[PlanWriter], object]


class Answer(NamedTuple):
    reply: pb.Reply
    arrays: list[HostArray]
    worker: str


Outcome = Answer | Error


class _Request:
    """A plan that awaits its reply. The first outcome counts, so a late one goes nowhere."""

    def __init__(self, made: dict[int, Hashable], is_counted: bool, on_outcome: Callable[[Outcome], object]) -> None:
        self.made, self.is_counted, self.is_refused = made, is_counted, False
        self._waiting = [on_outcome]

    def settle(self, outcome: Outcome) -> None:
        try:
            on_outcome = self._waiting.pop()
        except IndexError:
            return
        on_outcome(outcome)


class Session:
    def __init__(self, stream: Stream, hello: pb.Hello, label: str, traffic: Counter[str]) -> None:
        self.hello, self.label = hello, label
        self._stream, self._traffic = stream, traffic
        self._ledger, self._memory = Ledger(hello.memory_limit // 2), MemoryBudget()
        self._ended: deque[int] = deque()
        self._requests: dict[int, _Request] = {}
        self._numbers = itertools.count(1)
        self._lost: str | None = None
        self._lock = threading.Lock()
        stream.on_idle = self._tidy_up

    def request(self, write: Write, call: CallState, deadline: float | None, is_counted: bool = True) -> Answer:
        """One round trip."""
        outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self.start(write, call, outcomes.put, is_counted)
        try:
            outcome = outcomes.get(timeout=None if deadline is None else max(deadline - time.monotonic(), 0))
        except queue.Empty:
            raise Late(f"{self.label} did not answer within the call's timeout") from None
        if isinstance(outcome, Error):
            raise copy.copy(outcome)  # one that this frame holds would tie its callers' values into a cycle
        call.attendance.warnings += outcome.reply.warnings
        return outcome

    def start(
        self, write: Write, call: CallState, on_outcome: Callable[[Outcome], object], is_counted: bool = True
    ) -> None:
        """Sends a plan. `on_outcome` is called once, on any thread, and must not block."""
        with self._lock:
            writer = PlanWriter(self._ledger, list(self.hello.platforms))
            write(writer)
            number, request = (
                next(self._numbers),
                _Request({k.id: key for key, k in writer.made.items()}, is_counted, on_outcome),
            )
            writer.plan.request, writer.plan.call = number, call.number
            size = writer.frame.ByteSize() + sum(array.nbytes for array in writer.arrays)
            ended = self._take_ended()
            try:
                self._follow(call, request)
            except ExecutionError:
                self._ended.extend(ended)
                raise
            writer.commit()
            writer.frame.ended.extend(ended)
            self._requests[number] = request
            self._stream.send(writer.frame, writer.arrays, lambda: request.is_refused)
            if is_counted:
                self._traffic.update(round_trips=1, bytes_sent=size)
            del writer
        if self._lost is not None:
            request.settle(Unavailable(self._lost))

    def read_replies(self) -> Error:
        """Runs until the stream ends, and returns why it did."""
        try:
            while True:
                self._read_reply()
        except Exception as error:
            return Unavailable(f"{self.label} is lost: {error}")

    def close(self, reason: str) -> None:
        self._lost = reason
        self._stream.close()
        for request in list(self._requests.values()):
            request.settle(Unavailable(reason))

    def _read_reply(self) -> None:
        frame = self._stream.receive()
        reply, arrays = frame.reply, self._stream.tensors(frame, self._memory.admit)
        request = self._requests.pop(reply.request, None)
        if request is None:
            raise WorkerError("it answered a plan that was never sent")
        if request.is_counted:
            frame.ClearField("data")
            self._traffic["bytes_received"] += frame.ByteSize() + sum(array.nbytes for array in arrays)
        self._ledger.dead.extend((request.made[failed], failed) for failed in request.made.keys() - set(reply.ids))
        if not reply.HasField("failure"):
            request.settle(Answer(reply, arrays, self.label))
            return
        request.is_refused = True
        if reply.failure.kind == pb.Failure.FAILED and self.hello.jax_version != jax.__version__:
            reply.failure.message += (
                f"\nThat worker has JAX {self.hello.jax_version}, and this side has JAX {jax.__version__}. "
                "A worker may need a JAX as new as its coordinator's."
            )
        request.settle(as_error(reply.failure, self.label))

    def _follow(self, call: CallState, request: _Request) -> None:
        call.on_end(lambda: request.settle(ExecutionError("The call was cancelled.")))
        tell_worker = weakref.finalize(call, self._ended.append, call.number)
        tell_worker.atexit = False
        call.on_end(tell_worker)

    def _take_ended(self) -> list[int]:
        return [self._ended.popleft() for _ in range(len(self._ended))]

    def _tidy_up(self) -> None:
        if (self._ledger.dead or self._ended) and self._lock.acquire(blocking=False):
            try:
                self._stream.send(pb.Frame(released=self._ledger.take_released(), ended=self._take_ended()))
            finally:
                self._lock.release()
