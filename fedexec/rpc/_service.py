"""A worker's end of one stream: the ids and calls of one coordinator. All of it is freed when the stream ends."""

import gc
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import psutil

from fedexec.executors._call_state import CallState
from fedexec.executors._futures import Eventual, Future, Pool, attempt, result_of, without_ids
from fedexec.executors._placing import PlacingExecutor
from fedexec.executors._protocol import close_all, stats_of
from fedexec.executors._stacks import Layout, local_stack
from fedexec.language._arrays import HostArray
from fedexec.language._types import atom_type
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._codec import Malformed, describe
from fedexec.rpc._errors import Refused, Unavailable, as_failure
from fedexec.rpc._plan_check import check_plan
from fedexec.rpc._plan_runner import PlanRunner
from fedexec.rpc._site import Site
from fedexec.rpc._stream import Stream

_CONCURRENT_PLANS = 32
_MOST_CALLS = 10_000
_MOST_LAYOUTS = 64


class Service:
    def __init__(self, site: Site, stream: Stream, connections: Callable[[], int]) -> None:
        self.is_stopping = False
        """Whether to take plans only for the calls that are under way."""
        self._site, self._stream, self._connections = site, stream, connections
        self._kinds, self._values, self._last_id = dict[int, str](), dict[int, Future](), 0
        self._calls, self._stacks = dict[int, CallState](), dict[Layout, PlacingExecutor]()
        self._pool, self._lock = Pool("fedexec plan", _CONCURRENT_PLANS), threading.Lock()

    @property
    def is_idle(self) -> bool:
        return not self._calls

    def run(self) -> None:
        """Serves until the stream ends, and raises why it did."""
        try:
            while True:
                self.handle(self._stream.receive())
        finally:
            self.close()

    def close(self) -> None:
        for number in list(self._calls):
            self._calls.pop(number).end()
        self._values.clear()
        self._pool.close()
        with self._lock:
            close_all(*self._stacks.values())
        gc.collect()

    def handle(self, frame: pb.Frame) -> None:
        for value_id in frame.released:
            self._kinds.pop(value_id, None)
            self._values.pop(value_id, None)
        for number in frame.ended:
            if call := self._calls.pop(number, None):
                call.end()
        if frame.released and not frame.HasField("plan"):
            gc.collect(0)  # JAX lets go of host arrays only at its next call, or at a collection
        if frame.HasField("plan"):
            try:
                self._accept(frame)
            except Malformed:
                raise
            except (Refused, _Stopping) as error:
                self._reply(frame.plan, pb.Reply(failure=as_failure(error)), [], {})

    def _accept(self, frame: pb.Frame) -> None:
        plan = frame.plan
        if self.is_stopping and plan.call not in self._calls:
            raise _Stopping("it is shutting down")
        if len(self._calls) >= _MOST_CALLS:
            raise Refused(f"One connection may have at most {_MOST_CALLS:,} calls under way")
        read = check_plan(plan, len(frame.tensors), self._kinds, self._last_id)
        call = self._calls.get(plan.call) or self._calls.setdefault(plan.call, CallState())
        tensors = self._stream.tensors(frame, self._site.memory.admit)
        for step in plan.steps:
            self._kinds[step.id], self._values[step.id] = step.WhichOneof("value") or "", Future()
            self._last_id = step.id
        values = {value_id: self._values[value_id] for value_id in read.union(step.id for step in plan.steps)}
        runner = PlanRunner(self._site, self._stack_for, call, tensors, values)
        if runner.never_blocks(plan):
            self._run(plan, runner)
        else:
            self._pool.submit(partial(self._run, plan, runner))

    def _run(self, plan: pb.Plan, runner: PlanRunner) -> None:
        reply = pb.Reply()
        for step in plan.steps:
            try:
                runner.values[step.id].set(runner.make(step))
                reply.ids.append(step.id)
            except Exception as error:
                runner.values[step.id].set(failure=without_ids(error))
        call, facts = runner.call, runner.facts

        def finish(outcome: Eventual) -> None:
            failure = outcome.failure if isinstance(outcome, Future) else None
            if failure:
                reply.failure.CopyFrom(as_failure(failure))
            reply.warnings.extend(dict.fromkeys(call.attendance.warnings))
            self._reply(plan, reply, [] if failure else result_of(outcome), facts)

        outcome = attempt(self._goal, plan, runner, reply)
        runner.values.clear()
        if isinstance(outcome, Future):
            outcome.when_done(finish)
        else:
            finish(outcome)

    def _goal(self, plan: pb.Plan, runner: PlanRunner, reply: pb.Reply) -> Eventual:
        """The reply's tensors."""
        match plan.WhichOneof("goal"):
            case "aggregate":
                return runner.aggregate(plan.aggregate)
            case "partial":
                return runner.partial(plan.partial)
            case "save":
                runner.save(plan.save)
                return []
            case "keep_only":
                runner.keep_only(plan.keep_only)
                return []
            case "read":
                return runner.read(plan.read)
            case "describe":
                description, arrays = runner.describe(plan.describe)
                reply.description.CopyFrom(description)
                return arrays
        reply.status.CopyFrom(self._status())
        return []

    def _reply(self, plan: pb.Plan, reply: pb.Reply, arrays: list[HostArray], facts: dict[str, Any]) -> None:
        try:
            frame = pb.Frame(tensors=map(describe, arrays))
            if self._site.audit_log and not plan.status:
                self._audit(plan, reply, arrays, facts)
        except Exception as error:
            frame, arrays = pb.Frame(), []
            reply.failure.CopyFrom(as_failure(error))
        reply.request = plan.request
        frame.reply.CopyFrom(reply)
        self._stream.send(frame, arrays)

    def _audit(self, plan: pb.Plan, reply: pb.Reply, arrays: list[HostArray], facts: dict[str, Any]) -> None:
        self._site.audit(
            who=self._stream.peer.name,
            role=self._stream.peer.role,
            address=self._stream.address,
            action=_action(plan),
            **facts | {"datasets": sorted(facts.get("datasets", ()))},
            left=[str(atom_type(array)) for array in arrays],
            bytes=sum(array.nbytes for array in arrays),
            error=reply.failure.message or None,
        )

    def _stack_for(self, layout: Layout) -> PlacingExecutor:
        with self._lock:
            if layout not in self._stacks:
                if len(self._stacks) >= _MOST_LAYOUTS:
                    raise Refused(f"One connection may use at most {_MOST_LAYOUTS} layouts")
                self._stacks[layout] = local_stack(layout)
            return self._stacks[layout]

    def _status(self) -> pb.Status:
        site = self._site
        stats = stats_of(*list(self._stacks.values()), *([site.relayed] if site.relayed else []))
        slots = site.children.slots if site.children else []
        return pb.Status(
            live_ids=stats["live_ids"] + list(self._kinds.values()).count("map"),
            compilations=stats["compilations"],
            connections=self._connections(),
            held_bytes=site.memory.held,
            resident_bytes=psutil.Process().memory_info().rss,
            devices=[f"{device.platform}:{device.id} ({device.device_kind})" for device in jax.local_devices()],
            datasets=[f"{name}: {repr(data)[1:-1].partition(': ')[2]}" for name, data in site.datasets.items()],
            children=[f"{slot.label}: {'connected' if slot.is_up else 'down'}" for slot in slots],
        )


def _action(plan: pb.Plan) -> str | None:
    if any(step.HasField("store") for step in plan.steps) and not (
        plan.read.atoms or plan.partial or plan.aggregate.merge
    ):
        return "store"
    goal = plan.WhichOneof("goal")
    return "map" if goal == "read" and not plan.read.atoms else "aggregate" if goal == "partial" else goal


class _Stopping(Unavailable):
    pass
