"""Checks a whole plan before any of it runs: its size, and that it refers only to earlier values of the right kind.

Sizes that depend on values are checked as the plan runs.
"""

from collections.abc import Iterable, Mapping

from fedexec.executors._stacks import MOST_LEAVES, Layout
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._errors import Refused

MOST_STEPS = 100_000
MOST_IDS = 1_000_000
MOST_CLIENTS = 100_000_000
MOST_NESTING = 16

_DATASETS = ("dataset", "derive")


def check_plan(plan: pb.Plan, tensors: int, kinds: Mapping[int, str], last_id: int) -> set[int]:
    """Returns the ids that it reads. `kinds` are those of this stream's live ids, and `last_id` its highest ever."""
    if len(plan.steps) > MOST_STEPS:
        raise Refused(f"{len(plan.steps):,} steps in one plan are over the limit of {MOST_STEPS:,}")
    if len(kinds) + len(plan.steps) > MOST_IDS:
        raise Refused(f"One connection may hold at most {MOST_IDS:,} ids")
    checker = _Checker(tensors, kinds)
    for step in plan.steps:
        if step.id <= last_id:
            raise Refused(f"The id {step.id} is not new: ids must rise, and are never reused")
        checker.step(step)
        last_id = step.id
    checker.goal(plan)
    return checker.read


def layout_of(message: pb.Layout) -> Layout:
    nodes = 0

    def convert(node: pb.Layout, depth: int) -> Layout:
        nonlocal nodes
        nodes += 1
        if depth > MOST_NESTING or nodes > 2 * MOST_LEAVES:
            raise Refused(f"A layout is over the limit of {MOST_NESTING} levels of nesting, or {2 * MOST_LEAVES} nodes")
        return tuple([convert(child, depth + 1) for child in node.children])

    return convert(message, 0)


class _Checker:
    def __init__(self, tensors: int, kinds: Mapping[int, str]) -> None:
        self.read: set[int] = set()
        self._tensors, self._kinds, self._made = tensors, kinds, dict[int, str]()

    def step(self, step: pb.Step) -> None:
        match kind := step.WhichOneof("value"):
            case "tensor":
                self._tensor(step.tensor)
            case "rows":
                self._tensor(*step.rows.fields)
            case "function":
                self._tensor(*[variant.module for variant in step.function.variants])
                self._arrays(step.function.constants)
            case "map":
                self._id(step.map.function, "function")
                self._clients(step.map.cohort, step.map.inputs)
                self._arrays(step.map.zero)
                if step.map.zero:
                    self._id(step.map.merge, "function")
            case "store":
                self._tensor(*step.store.like)
                self._arrays([step.store.keys])
                self._clients(step.store.cohort, step.store.inputs)
                if step.store.earlier:
                    self._id(step.store.earlier, "store")
            case "derive":
                self._id(step.derive.dataset, *_DATASETS)
                if step.derive.HasField("keep"):
                    self._arrays([step.derive.keep.rows, step.derive.keep.clients])
                else:
                    self._id(step.derive.map or step.derive.filter, "function")
            case None:
                raise Refused(f"Step {step.id} is of no kind that this worker knows")
        self._made[step.id] = kind

    def goal(self, plan: pb.Plan) -> None:
        match plan.WhichOneof("goal"):
            case "aggregate":
                self._id(plan.aggregate.accumulate, "function")
                self._id(plan.aggregate.merge, "function")
                self._arrays(plan.aggregate.zero)
                self._clients(plan.aggregate.cohort, plan.aggregate.inputs)
            case "read":
                for awaited in plan.read.awaited:
                    self._id(awaited, "map", "store")
                for held in plan.read.atoms:
                    self._held(held)
            case "partial":
                self._id(plan.partial, "map")
            case "save":
                self._id(plan.save.store, "store")
            case "describe":
                self._id(plan.describe, *_DATASETS)
            case None:
                raise Refused("The plan has no goal that this worker knows")

    def _clients(self, cohort: pb.Cohort, inputs: Iterable[pb.Input]) -> None:
        if cohort.count > MOST_CLIENTS:
            raise Refused(f"{cohort.count:,} clients are over the limit of {MOST_CLIENTS:,}")
        layout_of(cohort.layout)
        self._arrays([array for array in (cohort.costs, cohort.homes) if array.WhichOneof("source")])
        for one in inputs:
            match one.WhichOneof("source"):
                case "sequences":
                    self._id(one.sequences.rows, "rows")
                    self._arrays([one.sequences.offsets, one.sequences.lengths])
                case "held":
                    self._held(one.held)
                case source:
                    self._arrays([one.stacked if source == "stacked" else one.shared])

    def _held(self, held: pb.Input.Held) -> None:
        self._id(held.id, "map", "store", *_DATASETS)
        self._arrays(held.others)
        self._arrays([held.positions] if held.HasField("positions") else [])

    def _arrays(self, arrays: Iterable[pb.Array]) -> None:
        for array in arrays:
            if array.HasField("tensor"):
                self._tensor(array.tensor)
            else:
                self._id(array.id, "tensor")

    def _tensor(self, *indices: int) -> None:
        if not indices or max(indices) >= self._tensors:
            raise Refused(f"A step refers to a tensor that is not among the plan's {self._tensors}")

    def _id(self, value_id: int, *kinds: str) -> None:
        kind = self._made.get(value_id) or self._kinds.get(value_id)
        if kind is None:
            raise Refused(f"The id {value_id} is neither that of an earlier step, nor one that this connection holds")
        if kind not in kinds:
            raise Refused(f"The id {value_id} is a {kind}, where a {kinds[0]} is needed")
        self.read.add(value_id)
