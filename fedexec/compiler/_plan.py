"""The compiler's product: a list of intrinsic calls, with their functions, that any executor stack can run."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax

from fedexec.compiler._fuse import attach_reports, fuse
from fedexec.compiler._kernels import IDENTITY, LocalFunction
from fedexec.compiler._lower import lower
from fedexec.compiler._program import Atoms, Kind, Program, Refs, Step, Watch
from fedexec.language._graph import Graph, Ref
from fedexec.language._types import CLIENTS, SERVER, Placement


class Operand(NamedTuple):
    """Some atoms of one earlier instruction's value."""

    instruction: int
    atoms: tuple[int, ...] | None
    """None for all of them."""
    broadcast: bool


Operands = tuple[Operand, ...]


@dataclass(frozen=True)
class Instruction:
    kind: Kind
    placement: Placement
    size: int
    """How many atoms it yields."""
    operands: Operands
    functions: tuple[LocalFunction, ...]
    """The function of a map or a select, or an aggregate's accumulate, merge and report."""
    data: Any
    """An `Argument`, a constant, an aggregate's zero, or a part's position."""


@dataclass(frozen=True)
class Plan:
    instructions: tuple[Instruction, ...]
    server_results: Operands
    """The atoms of all results at the server, in order, and then the watches' tallies."""
    client_results: Operands
    watches: tuple[Watch, ...]
    needs_clients: bool

    @cached_property
    def only_aggregates(self) -> bool:
        """Whether nothing else leaves the clients."""
        return not self.client_results and all(x.kind not in (Kind.COLLECT, Kind.SELECT) for x in self.instructions)


_plans: WeakKeyDictionary[Graph, dict[bool, Plan]] = WeakKeyDictionary()
_lock = threading.RLock()


def compile_graph(graph: Graph, *, eager: bool = False) -> Plan:
    """Validates, lowers and, unless `eager`, fuses. The plan is kept for as long as the graph lives."""
    with _lock:
        plans = _plans.setdefault(graph, {})
        if eager not in plans:
            with graph.settings.applied(), jax.disable_jit(False):
                program = lower(graph)
                plans[eager] = _link(graph, attach_reports(program if eager else fuse(program)), eager)
        return plans[eager]


def _link(graph: Graph, program: Program, eager: bool) -> Plan:
    instructions: list[Instruction] = []
    location: dict[Ref, tuple[int, int]] = {}

    def operands(refs: Refs, at_clients: bool) -> Operands:
        found = []
        for index, run in groupby(refs, key=lambda ref: location[ref][0]):
            atoms, source = tuple(location[ref][1] for ref in run), instructions[index]
            whole = atoms == tuple(range(source.size))
            found.append(Operand(index, None if whole else atoms, at_clients and source.placement is SERVER))
        return tuple(found)

    def add(step: Step, inputs: Operands, outputs: Refs) -> None:
        location.update({ref: (len(instructions), atom) for atom, ref in enumerate(outputs)})
        constant = step.fold.zero if step.fold else step.data if step.kind is Kind.CONSTANT else None
        data = step.data if constant is None else jax.device_put(constant)
        functions = _functions(step, graph, interpret=eager and step.has_user_code)
        instructions.append(Instruction(step.kind, step.placement, len(outputs), inputs, functions, data))

    for step in program.steps:
        if step.kind is Kind.COLLECT:  # one for each operand, so that every value is a flat tuple
            for _, run in groupby(zip(step.inputs, step.outputs, strict=True), key=lambda pair: location[pair[0]][0]):
                inputs, outputs = zip(*run, strict=True)
                add(step, operands(inputs, True), outputs)
        else:
            at_clients = step.fold is not None or (step.kind is Kind.MAP and step.placement is CLIENTS)
            add(step, operands(step.inputs, at_clients), step.outputs)
        if step.kept:
            pair = (Operand(len(instructions) - 1, None, False),)
            add(Step(Kind.PART, SERVER, (), (), (), data=0), pair, step.outputs)
            add(Step(Kind.PART, CLIENTS, (), (), (), data=1), pair, step.kept)

    results: dict[Placement, Refs] = {SERVER: (), CLIENTS: ()}
    for result, refs in zip(graph.results, program.results, strict=True):
        results[result.type.placement] += refs
    return Plan(
        tuple(instructions),
        operands(results[SERVER] + tuple(watch.tally for watch in program.watches), False),
        operands(results[CLIENTS], True),
        program.watches,
        any(result.type.placement is CLIENTS for result in graph.results)
        or any(step.placement is CLIENTS or step.fold or step.kind is Kind.COLLECT for step in program.steps),
    )


def _functions(step: Step, graph: Graph, interpret: bool) -> tuple[LocalFunction, ...]:
    apply, fold = step.apply, step.fold

    def local(function: Callable[..., Atoms], role: str = "") -> LocalFunction:
        return LocalFunction(function, role + ", ".join(step.origins), graph.settings, interpret)

    if fold is None:
        return (local(lambda *groups: apply(tuple(chain(*groups)))),) if apply else ()
    return (
        local(lambda state, groups: fold.accumulate(state, tuple(chain(*groups)))),
        local(fold.merge, "the merge of "),
        *([] if step.kept else [local(apply, "the report of ") if apply else IDENTITY]),
    )
