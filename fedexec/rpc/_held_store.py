"""A worker's end of one version of a client store."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from fedexec.language._arrays import HostArray
from fedexec.language._columns import Stacked
from fedexec.language._errors import DataError
from fedexec.language._pinned import Column
from fedexec.language._store_table import StoreTable, atom_of
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._errors import Refused
from fedexec.rpc._site import Site

Sources = frozenset[str]
"""The names of the worker's datasets that a value derives from."""


@dataclass(frozen=True, eq=False)
class HeldStore:
    sources: list[Sources]
    """For each atom. They are saved with it, so that it stays as private."""
    table: StoreTable

    @classmethod
    def opened(
        cls, site: Site, version: pb.Version, like: tuple[Stacked, ...], keys: list[int], homes: HostArray | None
    ) -> "HeldStore":
        manifest, arrays = site.state.read(version)
        by_key = {} if homes is None else dict(zip(keys, homes.tolist(), strict=True))
        table = StoreTable(like).restored(manifest, arrays, by_key, site.keepers())  # type: ignore[arg-type]
        if not all(key in table.entries for key in keys):
            raise DataError("Its saved state is that of other clients")
        return cls(list(map(Sources, manifest["sources"])), table)

    def save(self, site: Site, version: pb.Version) -> None:
        manifest, arrays = self.table.saved(version.run, version.name)
        site.state.write(version, manifest | {"sources": list(map(sorted, self.sources))}, arrays)

    def put(self, site: Site, keys: list[int], columns: list[Column], sources: Sequence[Sources]) -> "HeldStore":
        like = self.table.like
        if [column.type for column in columns] != [column.type for column in like]:
            raise Refused("A store's values must all be arrays of its types")
        if not site.relayed:
            count = len(self.table.entries) + sum(key not in self.table.entries for key in keys)
            site.memory.require_room(count * sum(column.item_bytes for column in like))
        joined = [old | new for old, new in zip_longest(self.sources, sources, fillvalue=Sources())]
        return HeldStore(joined, self.table.put(keys, columns))

    def column(self, atom: int, keys: list[int], others: list[HostArray]) -> Column:
        """A negative key stands for one of `others`."""
        entries = self.table.entries
        if not all(key < 0 or key in entries for key in keys):
            raise Refused("A plan asks a store for a client that it does not have")
        return self.table.column(atom, [others[-1 - key] if key < 0 else atom_of(entries[key], atom) for key in keys])
