"""Fuses maps, folds them into the aggregates that consume them, and joins independent aggregates.

A program runs in stages, one for each trip from the clients to the server. A stage becomes at most one map at the
server, one map at the clients and one plain aggregate, beside its secure sums, collects and selects. The clients' map
and the plain aggregate become one loop if the aggregate reads results of the map that nothing else needs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from fedexec.compiler._program import Atoms, Fold, Kind, Program, Refs, Step
from fedexec.language._graph import Ref
from fedexec.language._types import CLIENTS, SERVER

_CROSSINGS = (Kind.AGGREGATE, Kind.SECURE_SUM, Kind.COLLECT, Kind.SELECT)

Readers = dict[Ref, list[Step]]


def fuse(program: Program) -> Program:
    readers, returned = _readers(program), program.returned
    by_stage: dict[int, list[Step]] = defaultdict(list)
    for step, stage in _stages(program, readers).items():
        by_stage[stage].append(step)
    fused = [step for stage in sorted(by_stage) for step in _fuse_stage(by_stage[stage], readers, returned)]
    return replace(program, steps=tuple(fused))


def attach_reports(program: Program) -> Program:
    """Makes a server map that reads one aggregate, and nothing else, into that aggregate's report."""
    readers, returned = _readers(program), program.returned
    steps, attached = [], set()
    for step in program.steps:
        following = list(dict.fromkeys(reader for ref in step.outputs for reader in readers[ref]))
        if step.fold and not step.kept and len(following) == 1 and _is_map(following[0], SERVER):
            (report,) = following
            if set(report.inputs) <= set(step.outputs):
                outputs = report.outputs + tuple(ref for ref in step.outputs if ref in returned)
                apply = _chain([report], step.outputs, outputs)
                steps.append(_merged([step, report], step, outputs=outputs, apply=apply))
                attached.add(report)
                continue
        if step not in attached:
            steps.append(step)
    return replace(program, steps=tuple(steps))


def _readers(program: Program) -> Readers:
    readers: Readers = defaultdict(list)
    for step in program.steps:
        for ref in step.inputs:
            readers[ref].append(step)
    return readers


def _is_map(step: Step, placement: object) -> bool:
    return step.kind is Kind.MAP and step.placement is placement


def _stages(program: Program, readers: Readers) -> dict[Step, int]:
    """Each step runs as early as it can, except that a map at the clients waits for its first reader."""
    stages: dict[Step, int] = {}
    ready: dict[Ref, int] = {}
    for step in program.steps:
        stages[step] = max([ready[ref] for ref in step.inputs], default=0)
        ready.update(dict.fromkeys(step.outputs, stages[step] + (step.kind in _CROSSINGS)))
    for step in reversed(program.steps):
        if _is_map(step, CLIENTS):
            following = {reader for ref in step.outputs for reader in readers[ref]}
            stages[step] = min([stages[reader] for reader in following if not reader.is_tally], default=stages[step])
            stages.update({reader: stages[step] for reader in following if reader.is_tally})
    return stages


def _fuse_stage(steps: list[Step], readers: Readers, returned: set[Ref]) -> list[Step]:
    plain = [step for step in steps if step.kind is Kind.AGGREGATE]
    groups = ([plain] if plain else []) + [[step] for step in steps if step.kind is Kind.SECURE_SUM]
    # A map is folded into a group if nothing else needs its results, which then never exist for all clients at once.
    home = {step: index for index, group in enumerate(groups) for step in group}
    client_maps = [step for step in steps if _is_map(step, CLIENTS)]
    for step in reversed(client_maps):
        homes = {home.get(reader) for ref in step.outputs for reader in readers[ref]}
        if returned.isdisjoint(step.outputs) and len(homes) == 1 and (only := homes.pop()) is not None:
            home[step] = only

    unfolded = [step for step in client_maps if step not in home]
    joined = {*unfolded, *[step for step, index in home.items() if plain and index == 0]}
    results = [ref for step in unfolded for ref in step.outputs]
    kept = tuple(ref for ref in results if ref in returned or not joined.issuperset(readers[ref]))
    if any(
        home.get(reader) == 0 and not reader.is_tally
        for ref in set(results).difference(kept)
        for reader in readers[ref]
    ):
        home.update(dict.fromkeys(unfolded, 0))
    else:
        kept = ()

    def as_one_map(maps: list[Step]) -> list[Step]:
        inside = set(maps)
        produced = [ref for step in maps for ref in step.outputs]
        outputs = tuple(ref for ref in produced if ref in returned or not inside.issuperset(readers[ref]))
        inputs = _free_inputs(maps, produced)
        apply = _chain(maps, inputs, outputs)
        return [_merged(maps, maps[0], inputs=inputs, outputs=outputs, apply=apply)] if outputs else []

    return [
        *[step for step in steps if step.kind is not Kind.MAP and step.kind not in _CROSSINGS],
        *as_one_map([step for step in steps if _is_map(step, SERVER)]),
        *as_one_map([step for step in client_maps if step not in home]),
        *[
            _join([step for step in client_maps if home.get(step) == index], group, () if index else kept)
            for index, group in enumerate(groups)
        ],
        *[step for step in steps if step.kind in (Kind.COLLECT, Kind.SELECT)],
    ]


def _join(maps: list[Step], aggregates: list[Step], kept: Refs) -> Step:
    """One aggregate, whose accumulate applies `maps` and then those of all `aggregates`."""
    folds = [step.fold for step in aggregates if step.fold]
    inputs = _free_inputs(maps + aggregates, [ref for step in maps for ref in step.outputs])
    prepare = _chain(maps, inputs, tuple(ref for step in aggregates for ref in step.inputs) + kept)
    states = _spans(len(fold.zero) for fold in folds)
    operands = _spans(len(step.inputs) for step in aggregates)

    def accumulate_all(state: Atoms, values: Atoms) -> Atoms:
        values = prepare(values)
        parts = zip(folds, states, operands, strict=True)
        state = tuple(atom for fold, own, operand in parts for atom in fold.accumulate(state[own], values[operand]))
        return state + values[len(values) - len(kept) :]

    def merge_all(a: Atoms, b: Atoms) -> Atoms:
        return tuple(atom for fold, own in zip(folds, states, strict=True) for atom in fold.merge(a[own], b[own]))

    fold = Fold(tuple(atom for fold in folds for atom in fold.zero), accumulate_all, merge_all)
    outputs = tuple(ref for step in aggregates for ref in step.outputs)
    kind = Kind.MAP_AGGREGATE if kept else aggregates[0].kind
    return _merged(maps + aggregates, aggregates[0], kind=kind, inputs=inputs, outputs=outputs, fold=fold, kept=kept)


def _chain(maps: list[Step], inputs: Refs, outputs: Refs) -> Callable[[Atoms], Atoms]:
    def apply(atoms: Atoms) -> Atoms:
        values = dict(zip(inputs, atoms, strict=True))
        for step in maps:
            assert step.apply
            values.update(zip(step.outputs, step.apply(tuple(values[ref] for ref in step.inputs)), strict=True))
        return tuple(values[ref] for ref in outputs)

    return apply


def _free_inputs(steps: list[Step], produced: list[Ref]) -> Refs:
    return tuple(sorted({ref for step in steps for ref in step.inputs}.difference(produced)))


def _merged(parts: list[Step], like: Step, **changes: Any) -> Step:
    origins = tuple(dict.fromkeys(origin for step in parts for origin in step.origins))
    return replace(like, origins=origins, has_user_code=any(step.has_user_code for step in parts), **changes)


def _spans(sizes: Iterable[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
