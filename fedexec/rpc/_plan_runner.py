"""Runs one checked plan on a worker's executors, and keeps what derives from the worker's data from leaving."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import jax
import numpy as np

from fedexec.compiler import IDENTITY, LocalFunction
from fedexec.data import FederatedDataset
from fedexec.data._pinned_dataset import PinnedDataset
from fedexec.executors import BroadcastValue, ClientValues, Cohort, Intrinsic, OwnedId
from fedexec.executors._call_state import CallState
from fedexec.executors._futures import Eventual, Future, after, result_of
from fedexec.executors._placing import PlacingExecutor
from fedexec.executors._stacks import Layout
from fedexec.language._arrays import HostArray
from fedexec.language._columns import Ragged, Rows, Stacked, bound_for, raw_arrays
from fedexec.language._errors import DataError
from fedexec.language._pinned import Column, Pinned, fetched
from fedexec.language._store_table import StoreTable
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._codec import narrowest
from fedexec.rpc._errors import NoSuchDataset, Refused
from fedexec.rpc._functions import Loaded, load
from fedexec.rpc._held_store import HeldStore, Sources
from fedexec.rpc._plan_check import layout_of
from fedexec.rpc._site import Site


@dataclass(eq=False)
class _Clients:
    """A map's result, or a dataset."""

    sources: list[Sources]
    """For each atom."""
    value: OwnedId | ClientValues | None = None
    dataset: FederatedDataset | None = None
    partial: OwnedId | None = None
    """The accumulator of a map that also folds."""

    def values(self) -> ClientValues:
        value = self.value
        if isinstance(value, OwnedId):
            value = self.value = value.executor.materialize(value)
        assert isinstance(value, ClientValues)
        return value


@dataclass
class PlanRunner:
    site: Site
    stack_for: Callable[[Layout], PlacingExecutor]
    call: CallState
    tensors: list[HostArray]
    values: dict[int, Future]
    """The plan's own steps, and the earlier ids that it reads."""
    facts: dict[str, Any] = field(
        default_factory=lambda: {"datasets": set(), "derived": [], "functions": [], "clients": 0}
    )
    """For the audit log."""

    def never_blocks(self, plan: pb.Plan) -> bool:
        """Whether it only starts an aggregate, on values that are at hand."""
        steps = {step.id for step in plan.steps if step.HasField("tensor")}
        return (
            plan.HasField("aggregate")
            and len(steps) == len(plan.steps)
            and all(value.done() or value_id in steps for value_id, value in self.values.items())
            and all(one.HasField("shared") or one.HasField("stacked") for one in plan.aggregate.inputs)
        )

    def make(self, step: pb.Step) -> Any:
        match step.WhichOneof("value"):
            case "tensor":
                return self.tensors[step.tensor]
            case "rows":
                return self._rows(step.rows)
            case "function":
                return self._load(step.function)
            case "map":
                return self._map(step.map)
            case "store":
                return self._store(step.store)
            case "dataset":
                return self._dataset(step.dataset)
        return self._derive(step.derive)

    def aggregate(self, message: pb.Aggregate) -> Eventual:
        accumulate, merge = self._function(message.accumulate), self._function(message.merge)
        stack, cohort = self._cohort(message.cohort)
        value, _ = self._operands(stack, cohort, accumulate, message.inputs, first=len(message.zero))
        zero = tuple(map(self._array, message.zero))
        arguments = [stack.create_struct(value), *map(stack.create_value, (zero, accumulate, merge, IDENTITY))]
        name = "federated_secure_sum" if message.is_secure else "federated_aggregate"
        with self._call(stack, name, cohort, arguments) as result:
            return _accumulator(result, message.is_secure)

    def partial(self, value_id: int) -> Eventual:
        clients: _Clients = self._value(value_id)
        if clients.partial is None:
            raise Refused(f"The map {value_id} does not fold")
        return _accumulator(clients.partial, is_secure=False)

    def save(self, message: pb.Save) -> None:
        stored: HeldStore = self._value(message.store)
        self.facts["datasets"].update(*stored.sources)
        self.facts["clients"] = len(stored.table.entries)
        stored.save(self.site, message.version)

    def keep_only(self, message: pb.Versions) -> None:
        self.site.state.keep_only(message.run, set(message.names))
        for slot, keeper in {keeper.slot: keeper for keeper in self.site.keepers().values()}.items():
            if slot.holds_data:
                keeper.keep_only(message.run, list(message.names))

    def read(self, message: pb.Read) -> list[HostArray]:
        for held in message.atoms:
            sources = self._sources(held)
            if sources and not (self.site.allow_collect or self.site.relayed):
                raise Refused(
                    f"These client values derive from its dataset {min(sources)!r}, so they stay on the worker. "
                    "Aggregate them, or start the worker with --allow-collect."
                )
        for awaited in map(self._value, message.awaited):
            if isinstance(awaited, _Clients):
                awaited.values()
        arrays: list[HostArray] = []
        for column in map(fetched, map(self._held, message.atoms)):
            arrays += raw_arrays(column)
            self.facts["clients"] = column.count
        return arrays

    def describe(self, value_id: int) -> tuple[pb.Description, list[HostArray]]:
        clients: _Clients = self._value(value_id)
        assert clients.dataset is not None
        self.facts["datasets"] |= clients.sources[0]
        self.facts["clients"] = len(clients.dataset)
        return self._description(clients.dataset)

    def _rows(self, message: pb.Rows) -> Rows:
        fields = [self.tensors[index] for index in message.fields]
        if any(not x.ndim or len(x) != len(fields[0]) or len(x) < max(message.count, 1) for x in fields):
            raise Refused("The fields of a row buffer must all have room for its rows")
        return Rows(_flat(len(fields)), tuple(map(Stacked, fields)), message.count, message.is_population)

    def _load(self, message: pb.Function) -> LocalFunction:
        modules = [(one.platform, self.tensors[one.module].tobytes(), one.digest) for one in message.variants]
        constants = list(map(self._array, message.constants))
        return load(modules, message.origin[:2000], message.x64, message.inputs, message.outputs, constants)

    def _map(self, message: pb.Map) -> _Clients:
        function = self._function(message.function)
        loaded = _loaded(function)
        stack, cohort = self._cohort(message.cohort)
        zero = tuple(map(self._array, message.zero))
        operands, given = self._operands(stack, cohort, function, message.inputs, first=len(zero))
        sources = [Sources()] * len(loaded.portable.outputs)
        if any(given):
            given = [Sources().union(*given)] * len(zero) + given
            sources = [Sources().union(*[given[atom] for atom in read]) for read in loaded.portable.reads]
        size = loaded.result_bytes(cohort.count, first=len(zero))
        result: _Clients = self.site.memory.admit([size], lambda: [_Clients(sources[len(zero) :])])[0]
        if not zero:
            result.value = self._call(stack, "federated_map", cohort, [stack.create_value(function), *operands])
            return result
        shared = map(stack.create_value, (zero, function, self._function(message.merge)))
        with self._call(stack, "federated_map_aggregate", cohort, [stack.create_struct(operands), *shared]) as pair:
            result.partial, result.value = stack.create_selection(pair, 0), stack.create_selection(pair, 1)
        return result

    def _store(self, message: pb.Store) -> HeldStore:
        cohort, like = self._cohort(message.cohort)[1], tuple(Stacked(self.tensors[i]) for i in message.like)
        keys = self._integers(message.keys, cohort.count, 0, 2**31).tolist()
        if message.HasField("saved"):
            return HeldStore.opened(self.site, message.saved, like, keys, cohort.homes)
        earlier: HeldStore = self._value(message.earlier) if message.earlier else HeldStore([], StoreTable(like))
        columns = [self._column(one, cohort.count) for one in message.inputs]
        return earlier.put(self.site, keys, columns, list(map(self._input_sources, message.inputs)))

    def _dataset(self, message: pb.Dataset) -> _Clients:
        name, relayed = message.name, self.site.relayed
        holdings = relayed.holdings(name, self.call) if relayed else []
        dataset = PinnedDataset(name, holdings) if holdings else self.site.datasets.get(name)
        if dataset is None and not message.fingerprint:
            raise NoSuchDataset(f"It holds no dataset {name[:100]!r}")
        if dataset is None or message.fingerprint not in (b"", self._description(dataset)[0].fingerprint):
            raise DataError(
                f"Its dataset {name[:100]!r} has changed since it was opened. Call runtime.dataset again.\n"
                "A worker whose file is one client needs --name, to keep that client's id when it restarts."
            )
        return _Clients([Sources([name])], dataset.all(), dataset)

    def _derive(self, message: pb.Derive) -> _Clients:
        source: _Clients = self._value(message.dataset)
        dataset = source.dataset
        assert dataset is not None
        self.facts["datasets"] |= source.sources[0]
        self.facts["derived"].append("split" if message.HasField("keep") else message.WhichOneof("operation"))
        if message.HasField("keep"):
            rows = self._mask(message.keep.rows, int(dataset.row_counts.sum()))
            clients = self._mask(message.keep.clients, len(dataset))
            derived = dataset._keeping(rows & np.repeat(clients, dataset.row_counts), clients)
        else:
            function = self._function(message.map or message.filter)
            by_row = replace(_loaded(function), by_row=True)
            if message.filter and [(x.shape, x.dtype) for x in by_row.exported.out_avals] != [((), bool)]:
                raise Refused("A filter must return one boolean")
            self.site.memory.require_room(
                0 if self.site.relayed else by_row.result_bytes(int(dataset.row_counts.sum()))
            )
            with function.settings.applied():
                derived = dataset._mapped(by_row) if message.map else dataset._filtered(by_row)
        size = 0 if self.site.relayed else int(derived.row_counts.sum()) * derived.row_type.nbytes
        made: list[_Clients] = self.site.memory.admit(
            [size], lambda: [_Clients(source.sources, derived.all(), derived)]
        )
        return made[0]

    def _description(self, dataset: FederatedDataset) -> tuple[pb.Description, list[HostArray]]:
        with jax.enable_x64(True):
            row, (column,) = dataset.row_type, dataset.all().columns
        sites = np.zeros(len(dataset), np.uint16)
        if self.site.relayed and isinstance(column, Pinned):
            known = np.array(self.site.relayed.sites())
            sites[:] = np.argsort(known)[np.searchsorted(np.sort(known), column.homes)]
        ids = np.frombuffer(json.dumps(dataset.client_ids).encode(), np.uint8)
        arrays = [ids, dataset.row_counts, sites, *[Stacked.zeros(leaf, 0).data for leaf in row.tensors]]
        names = sorted(tree) if isinstance(tree := row.abstract(), dict) else []
        schema = json.dumps(self.site.public_schema(dataset.schema)) if dataset.schema else ""
        fingerprint = hashlib.sha256(
            b"".join([f"{row}{schema}".encode(), *[array.tobytes() for array in arrays]])
        ).digest()
        return pb.Description(columns=names, fingerprint=fingerprint, schema=schema), arrays

    def _cohort(self, message: pb.Cohort) -> tuple[PlacingExecutor, Cohort]:
        count, layout, relayed = message.count, layout_of(message.layout), self.site.relayed
        self.facts["clients"] = count
        costs = self._integers(message.costs, count, 1, 2**40) if message.HasField("costs") else None
        if relayed and message.HasField("homes"):
            sites = np.array(relayed.sites())
            return relayed, Cohort(
                count, costs=costs, homes=sites[self._integers(message.homes, count, 0, len(sites) - 1)]
            )
        if relayed and layout == self.site.layout:
            return relayed, Cohort(count, costs=costs)
        # One client has nothing to be merged with, so every layout gives it the same bits.
        return self.stack_for(layout if count > 1 else ()), Cohort(count, costs=costs)

    def _operands(
        self,
        stack: PlacingExecutor,
        cohort: Cohort,
        function: LocalFunction,
        inputs: Sequence[pb.Input],
        first: int = 0,
    ) -> tuple[list[OwnedId], list[Sources]]:
        """The inputs in a few placed values, and the sources of each. They are the function's atoms from `first` on."""
        capacities = _loaded(function).capacities[first:]
        if len(capacities) != len(inputs):
            raise Refused(f"A function of {len(capacities)} atom(s) got {len(inputs)}")
        sources = list(map(self._input_sources, inputs))

        def group_of(pair: tuple[pb.Input, int]) -> Any:
            one, _ = pair
            if one.HasField("held") and not one.held.HasField("positions"):
                value = getattr(self._value(one.held.id), "value", None)
                return value if isinstance(value, OwnedId) and value.executor is stack else "columns"
            return "shared" if one.HasField("shared") else "columns"

        operands = []
        for group, run in groupby(zip(inputs, capacities, strict=True), group_of):
            if isinstance(group, OwnedId):
                operands.append(stack.create_selection(group, tuple([one.held.atom for one, _ in run])))
            elif group == "shared":
                operands.append(
                    stack.create_value(BroadcastValue(tuple([self._array(x.shared) for x, _ in run]), cohort))
                )
            else:
                columns = [self._column(one, cohort.count, capacity, function) for one, capacity in run]
                operands.append(stack.create_value(ClientValues(_flat(len(columns)), columns, cohort)))
        return operands, sources

    def _column(self, one: pb.Input, count: int, capacity: int = 0, function: Any = None) -> Column:
        column: Column
        if one.HasField("stacked"):
            column = Stacked(np.atleast_1d(self._array(one.stacked)))
        elif one.HasField("shared"):
            column = Stacked.repeat(self._array(one.shared), count)
        elif one.HasField("held"):
            column = self._held(one.held)
        else:
            rows: Rows = self._value(one.sequences.rows)
            offsets, lengths = (
                self._integers(x, count, 0, rows.count) for x in (one.sequences.offsets, one.sequences.lengths)
            )
            if np.any(offsets + lengths > rows.count):
                raise Refused("A sequence reaches past the end of its rows")
            column = Ragged(rows, offsets.astype(np.int32), lengths.astype(np.int32), bound_for(lengths))
        if column.count != count:
            raise Refused(f"An input does not have one value for each of the cohort's {count} clients")
        if not isinstance(column, Ragged) or not capacity:
            return column
        with function.settings.applied():
            column = column.entered()
        rows = column.rows
        if capacity > rows.capacity:
            self.site.memory.require_room(capacity * rows.type.nbytes)
        return replace(column, rows=rows.with_capacity(capacity))

    def _held(self, message: pb.Input.Held) -> Column:
        if isinstance(held := self._value(message.id), HeldStore):
            keys = self._integers(message.positions, None, -len(message.others), 2**31).tolist()
            return held.column(message.atom, keys, list(map(self._array, message.others)))
        values = held.values()
        column: Column = values.columns[message.atom]
        if not message.HasField("positions"):
            return column
        return column.take(self._integers(message.positions, None, 0, len(values) - 1))

    def _input_sources(self, one: pb.Input) -> Sources:
        return self._sources(one.held) if one.HasField("held") else Sources()

    def _sources(self, message: pb.Input.Held) -> Sources:
        sources: list[Sources] = self._value(message.id).sources
        if message.atom >= len(sources):
            raise Refused(f"The id {message.id} has no atom {message.atom}")
        self.facts["datasets"] |= sources[message.atom]
        return sources[message.atom]

    def _call(self, stack: PlacingExecutor, name: str, cohort: Cohort, arguments: list[OwnedId]) -> OwnedId:
        return stack.create_call(stack.create_value(Intrinsic(name, cohort, self.call)), stack.create_struct(arguments))

    def _function(self, value_id: int) -> LocalFunction:
        function: LocalFunction = self._value(value_id)
        self.facts["functions"].append({"origin": function.origin, "sha256": _loaded(function).digest})
        return function

    def _integers(self, message: pb.Array, count: int | None, least: int, most: int) -> HostArray:
        array = self._array(message)
        is_vector = array.ndim == 1 and array.dtype.kind in "iu" and count in (None, len(array))
        if not is_vector or (array.size and (array.min() < least or array.max() > most)):
            raise Refused(f"A plan needs one integer from {least} to {most} for each client")
        return array.astype(np.int64)

    def _mask(self, message: pb.Array, count: int) -> HostArray:
        bits = self._integers(message, -(-count // 8), 0, 255).astype(np.uint8)
        return np.unpackbits(bits, count=count).view(bool)

    def _array(self, message: pb.Array) -> HostArray:
        array: HostArray = self.tensors[message.tensor] if message.HasField("tensor") else self._value(message.id)
        return array

    def _value(self, value_id: int) -> Any:
        return result_of(self.values[value_id])


def _accumulator(result: OwnedId, is_secure: bool) -> Eventual:
    stack: Any = result.executor
    return after(
        [stack.fetch(result)], lambda merged: [np.asarray(x) if is_secure else narrowest(x) for x in merged.value]
    )


def _loaded(function: LocalFunction) -> Loaded:
    assert isinstance(function.function, Loaded)
    return function.function


def _flat(size: int) -> Any:
    return jax.tree.structure((0,) * size)
