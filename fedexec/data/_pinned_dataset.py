"""A `FederatedDataset` whose rows stay on workers. This process knows its ids, row counts and row type."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, Self

import numpy as np

from fedexec.data._dataset import FederatedDataset, RowFunction
from fedexec.data._schema import Schema, agreed
from fedexec.language._arrays import HostArray
from fedexec.language._cohort import ClientId, Cohort
from fedexec.language._columns import RESIDENT_BYTES, bound_for, capacity_for
from fedexec.language._errors import Source, bad_data, user_source
from fedexec.language._pinned import Piece, Pinned
from fedexec.language._settings import Settings
from fedexec.language._types import MemberType, SequenceType, canonical


class Holding(Piece, Protocol):
    """One worker's part of a dataset."""

    worker: str
    ids: list[ClientId]
    lengths: HostArray
    homes: HostArray
    row_type: MemberType
    schema: Schema | None

    def mapped(self, function: RowFunction, source: Source) -> "Holding": ...

    def filtered(self, predicate: RowFunction, source: Source) -> "Holding": ...

    def keeping(self, rows: HostArray, clients: HostArray) -> "Holding": ...


class PinnedDataset(FederatedDataset):
    def __init__(self, name: str, holdings: Sequence[Holding]) -> None:
        if not holdings:
            raise bad_data(
                f"No worker of this runtime holds a dataset {name!r}",
                f"Start one with `--data {name}=PATH`. `fedexec status ADDRESS` lists what a worker holds.",
            )
        schemas = {holding.worker: holding.schema for holding in holdings if holding.schema}
        self.schema = agreed(schemas, name) if schemas else None
        _require_agreement(name, holdings)
        self._name, self._holdings = name, holdings
        # One type for all workers, so that one function serves them all. Each pads its rows to this capacity.
        row = holdings[0].row_type
        most, bound = max(int(x.lengths.sum()) for x in holdings), max(bound_for(x.lengths) for x in holdings)
        # Of a large dataset, a function gets one client's rows at a time.
        atom = SequenceType(
            row, bound, capacity_for(most, row.nbytes) if most * row.nbytes <= RESIDENT_BYTES else bound
        )
        column = Pinned.concatenate([Pinned.whole(atom, part, part.homes, part.lengths) for part in holdings])
        self._adopt(column, Cohort.of(len(column.homes), [client for part in holdings for client in part.ids]))

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, on workers>"

    def _mapped(self, function: RowFunction) -> Self:
        source = user_source()
        return self._derived(lambda index: self._holdings[index].mapped(function, source))

    def _filtered(self, predicate: RowFunction) -> Self:
        source = user_source()
        return self._derived(lambda index: self._holdings[index].filtered(predicate, source))

    def _keeping(self, rows: HostArray, clients: HostArray | None = None) -> Self:
        clients = np.ones(len(self), bool) if clients is None else clients
        own_rows = np.split(rows, np.cumsum([holding.lengths.sum() for holding in self._holdings]))
        own_clients = np.split(clients, np.cumsum([len(holding.ids) for holding in self._holdings]))
        return self._derived(lambda index: self._holdings[index].keeping(own_rows[index], own_clients[index]))

    def _derived(self, derive: Callable[[int], Holding]) -> Self:
        settings = Settings.current()

        def as_caller(index: int) -> Holding:
            with settings.applied():
                return derive(index)

        pool = ThreadPoolExecutor(min(len(self._holdings), 32), "fedexec dataset")
        try:
            return type(self)(self._name, list(pool.map(as_caller, range(len(self._holdings)))))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _require_agreement(name: str, holdings: Sequence[Holding]) -> None:
    def seen_as(holding: Holding) -> MemberType:
        return MemberType(holding.row_type.structure, tuple(map(canonical, holding.row_type.atoms)))

    first, owners = holdings[0], dict[ClientId, Holding]()
    for holding in holdings:
        if seen_as(holding) != seen_as(first):
            raise bad_data(
                f"The rows of {name!r} differ in type: {first.worker} has {seen_as(first)}, "
                f"and {holding.worker} has {seen_as(holding)}",
                "Give every worker the same columns, shapes and dtypes. `--columns` leaves extra ones out.",
            )
        for client in holding.ids:
            if owners.setdefault(client, holding) is not holding:
                raise bad_data(
                    f"Client {client!r} of {name!r} is a duplicate: {owners[client].worker} and {holding.worker} "
                    "both hold it",
                    "Give each client an id that no other worker uses.",
                )
