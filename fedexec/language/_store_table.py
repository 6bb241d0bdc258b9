"""Flat values by client id, each in this process or on the worker that holds its client. It never changes."""

from collections import abc, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from rpds import HashTrieMap

from fedexec.language._arrays import HostArray
from fedexec.language._clients import at_clients
from fedexec.language._cohort import ClientId
from fedexec.language._columns import Local, Ragged, Rows, Stacked, raw_arrays
from fedexec.language._errors import DataError
from fedexec.language._listed import Listed
from fedexec.language._pinned import ANYWHERE, Column, Keeper, Nearby, Piece, Pinned, Shelf, fetched, places_of
from fedexec.language._sequence import sequence

Manifest = dict[str, Any]


class Away(NamedTuple):
    keeper: Keeper
    home: int
    key: int
    """Client ids never cross the wire."""


@dataclass(frozen=True, eq=False)
class StoreTable:
    like: tuple[Local, ...]
    """For each atom, a column of no clients."""
    entries: "HashTrieMap[ClientId, Any]" = field(default_factory=HashTrieMap)
    """A tuple of raw arrays and sequences, or an `Away`. Versions share it, so a round's work follows its cohort."""
    shelves: Mapping[Keeper, Shelf] = field(default_factory=dict)
    keys_used: int = 0

    def column(self, atom: int, items: abc.Sequence[Any]) -> Column:
        """Each of `items` is one client's atom, or an `Away`."""
        like = self.like[atom]
        if isinstance(like, Ragged):
            return at_clients(items).columns[0] if items else like
        if not any(type(item) is Away for item in items):
            return Listed(items, like)
        numbers, pieces, places = dict[Any, int](), list[Piece](), []
        for item in items:
            is_away = type(item) is Away
            source = item.keeper if is_away else id(item)
            if source not in numbers:
                numbers[source] = len(pieces)
                pieces.append(self.shelves[item.keeper].piece(atom) if is_away else Nearby(item, like))
            places.append((numbers[source], item.key, item.home) if is_away else (numbers[source], 0, ANYWHERE))
        with jax.enable_x64(True):  # it is narrowed later, by the settings of the call that reads it
            return Pinned(like.type, tuple(pieces), *np.array(places).T)

    def put(self, ids: abc.Sequence[ClientId], columns: abc.Sequence[Column]) -> "StoreTable":
        if any(isinstance(like, Ragged) for like in self.like):
            columns = list(map(fetched, columns))
        homes, keepers = places_of(columns, len(ids))
        here = np.flatnonzero(homes == ANYWHERE)
        atoms = [detached(fetched(column.take(slice(None) if len(here) == len(ids) else here))) for column in columns]
        made: dict[ClientId, Any] = {ids[i]: tuple(entry) for i, *entry in zip(here.tolist(), *atoms, strict=True)}
        groups, used = defaultdict[Keeper, list[int]](list), self.keys_used
        for position in np.flatnonzero(homes != ANYWHERE).tolist():
            client, home = ids[position], int(homes[position])
            groups[keepers[home]].append(position)
            if type(entry := self.entries.get(client)) is not Away or entry.home != home:
                entry, used = Away(keepers[home], home, used), used + 1
            made[client] = entry

        def shelve(keeper: Keeper) -> Shelf:
            group = np.array(groups[keeper])
            keys, own = np.array([made[ids[i]].key for i in groups[keeper]]), [column.take(group) for column in columns]
            return keeper.shelve(self.shelves.get(keeper), self.like, keys, homes[group], own)

        shelves = {**self.shelves, **for_each(shelve, list(groups))}
        return replace(self, entries=self.entries.update(made), shelves=shelves, keys_used=used)

    def saved(self, run: str, version: str) -> tuple[Manifest, list[HostArray]]:
        """What is in this process. Each worker saves its own part, under a name that starts with `version`."""
        here, away = dict[ClientId, Any](), defaultdict[Keeper, list[tuple[int, ClientId]]](list)
        for client, entry in sorted(self.entries.items(), key=lambda item: (type(item[0]) is str, item[0])):
            if type(entry) is Away:
                away[entry.keeper].append((entry.key, client))
            else:
                here[client] = entry
        names = {keeper: f"{version}.{index}" for index, keeper in enumerate(away)}
        for_each(lambda keeper: self.shelves[keeper].save(run, names[keeper]), list(away))
        columns = [self.column(atom, [entry[atom] for entry in here.values()]) for atom in range(len(self.like))]
        arrays = [array for column in columns for array in raw_arrays(fetched(column))]
        parts = [{"version": names[keeper], "clients": clients} for keeper, clients in away.items()]
        return {"ids": list(here), "run": run, "parts": parts, "keys_used": self.keys_used}, arrays

    def restored(
        self, manifest: Manifest, arrays: list[HostArray], homes: Mapping[ClientId, int], keepers: Mapping[int, Keeper]
    ) -> "StoreTable":
        """What `saved` gave, in a table of this one's types."""
        remaining = iter(arrays)

        def column(like: Local) -> Local:
            if isinstance(like, Stacked):
                return Stacked(next(remaining), like.key_dtype)
            lengths, fields = next(remaining), [Stacked(next(remaining), x.key_dtype) for x in like.rows.fields]
            return Ragged.over(Rows.pack(like.rows.structure, [fields]), lengths)

        table = StoreTable(self.like).put(manifest["ids"], list(map(column, self.like)))
        parts, away = dict[Keeper, Any](), dict[ClientId, Away]()
        for part in manifest["parts"]:
            owners = {keepers.get(homes.get(client, ANYWHERE)) for _, client in part["clients"]}
            if len(owners) > 1 or (keeper := owners.pop()) is None or keeper in parts:
                raise DataError(
                    f"The state of client {part['clients'][0][1]!r} and others was saved on a worker, but they "
                    "are not on one worker of their own now.\nConnect the same workers, with the same data."
                )
            parts[keeper] = part
            away |= {client: Away(keeper, homes[client], key) for key, client in part["clients"]}

        def reopen(keeper: Keeper) -> Shelf:
            keys, sites = np.array([(key, homes[client]) for key, client in parts[keeper]["clients"]]).T
            return keeper.reopen(manifest["run"], parts[keeper]["version"], self.like, keys, sites)

        return StoreTable(self.like, table.entries.update(away), for_each(reopen, list(parts)), manifest["keys_used"])


def atom_of(entry: Any, atom: int) -> Any:
    return entry if type(entry) is Away else entry[atom]


def detached(column: Local) -> list[Any]:
    """Each client's atom, in memory of its own."""
    if isinstance(column, Ragged):
        return [sequence(column.member(position).rows) for position in range(column.count)]
    return list(Listed.copy_of(column).arrays)


def for_each(action: Callable[[Keeper], Any], keepers: list[Keeper]) -> dict[Keeper, Any]:
    if len(keepers) < 2:
        return {keeper: action(keeper) for keeper in keepers}
    pool = ThreadPoolExecutor(min(len(keepers), 32), "fedexec store")
    try:
        return dict(zip(keepers, pool.map(action, keepers), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
