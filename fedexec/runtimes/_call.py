"""One call of a computation: hands its plan to an executor, and assembles the results."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import jax
import numpy as np

from fedexec.compiler import Instruction, Kind, Operand, Plan, report_failures
from fedexec.executors import Executor, Intrinsic, OwnedId, ServerValue
from fedexec.executors._call_state import CallState
from fedexec.language._clients import ClientValues
from fedexec.language._cohort import Cohort
from fedexec.language._columns import Stacked
from fedexec.language._errors import Error, ExecutionError, misuse, user_source
from fedexec.language._graph import Graph
from fedexec.language._intrinsics import NEEDS_CLIENTS
from fedexec.language._types import CLIENTS, SERVER

_SOURCES = (Kind.ARGUMENT, Kind.CONSTANT, Kind.POSITIONS, Kind.HASHES)


class Call:
    def __init__(
        self,
        executor: Executor,
        state: CallState,
        plan: Plan,
        graph: Graph,
        arguments: list[Any],
        cohort: Cohort | None,
    ) -> None:
        if plan.needs_clients and cohort is None:
            raise misuse(f"`{graph.name}` needs clients, but the call has no client argument", NEEDS_CLIENTS)
        self._state = state
        self._executor, self._graph, self._plan, self._arguments = executor, graph, plan, arguments
        self._cohort = cohort or Cohort(0)
        self._owned: list[OwnedId] = []
        self._operands: dict[Operand, OwnedId] = {}

    def run(self) -> Any:
        try:
            atoms, columns = self._execute()
        except Error:
            raise
        except Exception as error:
            raise ExecutionError(f"An executor failed in `{self._graph.name}` ({user_source()}): {error!r}") from error
        finally:
            self._release(keep=[])
        watches = self._plan.watches
        try:
            report_failures(watches, atoms[len(atoms) - len(watches) :], self._cohort)
            return self._graph.result_structure.unflatten(self._results(iter(atoms), iter(columns)))
        finally:
            columns.clear()  # or a kept error would keep them on their workers

    def _execute(self) -> tuple[list[Any], list[Any]]:
        """The atoms of the results at the server, and the columns of those at the clients."""
        for index, instruction in enumerate(self._plan.instructions):
            if instruction.kind not in _SOURCES:
                self._operands[Operand(index, None, False)] = self._start(instruction)
        server_ids = [self._operand(operand) for operand in self._plan.server_results]
        client_ids = [self._operand(operand) for operand in self._plan.client_results]
        self._release(keep=server_ids + client_ids)  # so that each intermediate value goes after its last use
        return (
            [atom for held in server_ids for atom in self._executor.materialize(held).value],
            [column for held in client_ids for column in self._executor.materialize(held).columns],
        )

    def _results(self, atoms: Iterator[Any], columns: Iterator[Any]) -> Iterator[Any]:
        for result in self._graph.results:
            structure, size = result.type.member.structure, len(result.refs)
            if result.type.placement is CLIENTS:
                yield ClientValues(structure, islice(columns, size), self._cohort)
            else:
                yield structure.unflatten(map(_as_result, islice(atoms, size)))

    def _start(self, instruction: Instruction) -> OwnedId:
        values = [self._operand(operand) for operand in instruction.operands]
        if instruction.kind is Kind.PART:
            return self._own(self._executor.create_selection(values[0], instruction.data))
        functions = [self._value(function) for function in instruction.functions]
        if instruction.kind in (Kind.AGGREGATE, Kind.MAP_AGGREGATE, Kind.SECURE_SUM):
            arguments = [self._own(self._executor.create_struct(values)), self._value(instruction.data), *functions]
        else:
            arguments = functions + values
        at_server = instruction.kind is Kind.MAP and instruction.placement is SERVER
        return self._intrinsic(instruction.kind.value, None if at_server else self._cohort, arguments)

    def _intrinsic(self, name: str, cohort: Cohort | None, arguments: list[OwnedId]) -> OwnedId:
        intrinsic = self._value(Intrinsic(name, cohort, self._state))
        return self._own(self._executor.create_call(intrinsic, self._own(self._executor.create_struct(arguments))))

    def _operand(self, operand: Operand) -> OwnedId:
        if operand not in self._operands:
            source = self._plan.instructions[operand.instruction]
            if operand.broadcast:
                at_server = self._operand(operand._replace(broadcast=False))
                made = self._intrinsic("federated_broadcast", self._cohort, [at_server])
            elif source.kind in _SOURCES:  # only the atoms that are read are handed over
                made = self._value(self._source(source, operand.atoms or tuple(range(source.size))))
            else:
                whole = self._operands[Operand(operand.instruction, None, False)]
                made = self._own(self._executor.create_selection(whole, operand.atoms or ()))
            self._operands[operand] = made
        return self._operands[operand]

    def _source(self, source: Instruction, atoms: tuple[int, ...]) -> ServerValue | ClientValues:
        if source.kind is Kind.CONSTANT:
            return ServerValue(tuple([source.data[atom] for atom in atoms]))
        if source.placement is SERVER:
            return ServerValue(tuple([self._arguments[source.data.position + atom] for atom in atoms]))
        if source.kind is Kind.ARGUMENT:
            columns = [self._arguments[source.data.position].columns[atom] for atom in atoms]
        elif source.kind is Kind.HASHES:
            columns = [Stacked(self._cohort.hashes())]
        else:
            columns = [Stacked(np.arange(self._cohort.count, dtype=np.int32))]
        return ClientValues(jax.tree.structure(atoms), columns, self._cohort)

    def _value(self, value: Any) -> OwnedId:
        return self._own(self._executor.create_value(value))

    def _own(self, value_id: OwnedId) -> OwnedId:
        self._owned.append(value_id)
        return value_id

    def _release(self, keep: list[OwnedId]) -> None:
        for value_id in set(self._owned).difference(keep):
            value_id.release()
        self._owned = keep


def _as_result(atom: Any) -> Any:
    return jax.device_put(atom) if isinstance(atom, np.ndarray | np.generic) else atom
