"""The workers of one runtime, and what a call does when one of them fails it."""

import atexit
import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any

from fedexec.executors._call_state import CallState, RepeatWithout
from fedexec.executors._futures import Eventual, Future, after
from fedexec.executors._stacks import Layout
from fedexec.language._cohort import Cohort
from fedexec.rpc._errors import Late, Unavailable
from fedexec.rpc._session import Answer, Outcome, Write
from fedexec.rpc._slot import Slot

_MOST_RERUNS = 3  # more would let a plan that kills workers kill them all

# Seconds to wait for a worker that is down: if others can do its work, if none is left, and if only it has the data.
_BRIEFLY, _LAST_RESORT, _PATIENTLY = 0.25, 1.5, 3.5

_open: set["Fleet"] = set()


class Fleet:
    def __init__(
        self, slots: Sequence[Slot], quorum: int | None, timeout: float | None, stop: Callable[[], None]
    ) -> None:
        self.slots, self.quorum, self._timeout, self._stop = list(slots), quorum, timeout, stop
        self.wait_until_ready: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        _open.add(self)

    def layout_for(self, slot: Slot) -> Layout:
        """A worker that has never been seen takes that of another."""
        if slot.layout is None:
            slot.layout = next(other.layout for other in self.slots if other.layout is not None)
        return slot.layout

    def start(self, slot: Slot, write: Write, call: CallState, otherwise: Callable[[], Eventual]) -> Eventual:
        """Gives the `Answer` with no thread waiting for it, if all goes well. If not, `otherwise()` takes over."""
        session = slot.current
        if session is None or self.quorum or self._timeout:
            return otherwise()

        def settled(outcome: Outcome) -> Eventual:
            if isinstance(outcome, Answer):
                call.attendance.warnings += outcome.reply.warnings
                return outcome
            if isinstance(outcome, Unavailable):
                return otherwise()
            raise copy.copy(outcome)

        arrived = Future()
        answer = after([arrived], settled)
        session.start(write, call, arrived.set)
        return answer

    def ask(self, slot: Slot, write: Write, call: CallState) -> Answer:
        """Runs a plan that only this worker can run."""
        session = slot.session(_PATIENTLY if self.quorum is None else _BRIEFLY)
        return session.request(write, call, self._deadline(call))

    def ask_any(self, slot: Slot, write: Write, call: CallState) -> Answer:
        """Runs a plan on this worker or, failing that, on the next that is up."""
        first = self.slots.index(slot)
        ring, failures, runs = self.slots[first:] + self.slots[:first], dict[Slot, str](), 0
        for patience, candidate in [(patience, other) for patience in (_BRIEFLY, _LAST_RESORT) for other in ring]:
            deadline = self._deadline(call)
            try:
                session = candidate.session(patience)
                runs += 1
                answer = session.request(write, call, deadline)
            except Unavailable as error:
                failures.setdefault(candidate, str(error))
                if isinstance(error, Late) and not (self.quorum and self._grant_overtime(call, deadline)):
                    raise
                if runs == _MOST_RERUNS:
                    break
            else:
                if failures:
                    call.attendance.warnings.append(f"{failures[slot]}. Its share ran again on {answer.worker}.")
                return answer
        raise Unavailable("; ".join(failures.values()) + ". No worker could finish its share.")

    def ask_holder(self, slot: Slot, write: Write, call: CallState, cohort: Cohort | None) -> Answer | None:
        """Runs a plan on the worker that holds the data. Gives None if, under a quorum, the call goes on without it."""
        attendance, answer = call.attendance, None
        if not attendance.absent_sites.intersection(slot.sites):
            deadline = self._deadline(call)
            try:
                answer = self.ask(slot, write, call)
            except Unavailable as error:
                self._excuse(slot, call, cohort, error, deadline)
        with call.lock:
            if answer and not attendance.absent_sites.intersection(slot.sites):
                call.answered.add(slot)
                return answer
            if slot in call.answered or not call.only_aggregates:
                raise RepeatWithout(f"{slot.label} was left out")
        return None

    def close(self) -> None:
        with self._lock:
            if self not in _open:
                return
            _open.discard(self)
        for slot in self.slots:
            slot.close()
        self._stop()

    def _excuse(self, slot: Slot, call: CallState, cohort: Cohort | None, error: Unavailable, deadline: Any) -> None:
        if self.quorum is None:
            raise Unavailable(str(error))
        attendance = call.attendance
        with call.lock:
            others = [other for other in self.slots if other is not slot and other.is_up]
            others = [other for other in others if other.holds_data or cohort is None]
            left = sum(attendance.absent_sites.isdisjoint(other.sites) for other in others)
            if left < self.quorum:
                raise Unavailable(f"{error}. That leaves {left} worker(s), below the quorum of {self.quorum}.")
            if isinstance(error, Late) and not self._grant_overtime(call, deadline):
                raise Unavailable(str(error))
            attendance.absent_sites.update(slot.sites)
            attendance.missing[slot.name] = cohort.ids if cohort else None
            outcome = "The call went on without its clients" if cohort else "Open the dataset again once it is back"
            attendance.warnings.append(f"{error}. {outcome}.")

    def _deadline(self, call: CallState) -> float | None:
        return None if self._timeout is None else call.attendance.deadline(self._timeout)

    def _grant_overtime(self, call: CallState, missed: float | None) -> bool:
        """The rest of a call gets one more `timeout`, once its stragglers are out."""
        call.attendance.has_overtime = True
        return missed != self._deadline(call)


@atexit.register
def _close_all() -> None:
    for fleet in list(_open):
        fleet.close()
