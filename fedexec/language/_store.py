"""`ClientStore`: state that clients keep between rounds."""

import copy
from collections.abc import Iterable

from fedexec.language._arrays import HostArray, Tree
from fedexec.language._clients import ClientValues, at_clients
from fedexec.language._cohort import ClientId, Cohort, client_ids
from fedexec.language._columns import Stacked
from fedexec.language._errors import bad_data, mismatch
from fedexec.language._listed import like_of
from fedexec.language._pinned import fetched, places_of
from fedexec.language._store_table import Manifest, StoreTable, atom_of, detached, for_each


class ClientStore:
    """A value for each client id. Immutable, so a failed round commits nothing.

    A client that was never set reads as `default`, and takes no memory. Values that are on workers stay there.
    """

    def __init__(self, default: Tree) -> None:
        self._default = at_clients([default])
        columns = list(map(fetched, self._default.columns))
        self._default_atoms = tuple(detached(column)[0] for column in columns)
        self._table = StoreTable(tuple(like_of(x) if isinstance(x, Stacked) else x.take(slice(0)) for x in columns))

    @property
    def default(self) -> Tree:
        return self._default[0]

    def get(self, ids: Iterable[ClientId]) -> ClientValues:
        """The values of the clients `ids`, in that order."""
        listed, table = client_ids(ids), self._table
        entries = [table.entries.get(client, self._default_atoms) for client in listed]
        columns = [table.column(atom, [atom_of(entry, atom) for entry in entries]) for atom in range(len(table.like))]
        return ClientValues(self._default.structure, columns, Cohort.of(len(listed), listed))

    def set(self, values: ClientValues) -> "ClientStore":
        """A new store, in which the clients of `values` hold them."""
        ids = values.ids if isinstance(values, ClientValues) else None
        if ids is None:
            raise bad_data(
                "ClientStore.set needs client values that have ids",
                "Pass a computation's client result, from arguments with ids, or fx.at_clients(values, ids=...).",
            )
        if values.structure != self._default.structure or str(values.type) != str(self._default.type):
            raise mismatch(
                "ClientStore.set needs values of the store's type",
                expected=self._default.type,
                got=values.type,
                argument="values",
                fix="Give the store a default with the structure, shapes and dtypes that the clients return.",
            )
        return self._with(self._table.put(ids, values.columns))

    def saved(self, run: str, version: str) -> tuple[Manifest, list[HostArray]]:
        """All that was set, as a dict for JSON and a list of arrays.

        Workers write their parts under their `--state-dir`, and the dict only names those. `run` and `version` are of
        lower-case letters, digits and hyphens, and together must be new.
        """
        return self._table.saved(run, version)

    def restored(self, manifest: Manifest, arrays: list[HostArray], population: ClientValues) -> "ClientStore":
        """What `saved` gave, with this store's default. `population`, such as `data.all()`, shows where clients are."""
        homes, keepers = places_of(population.columns, len(population))
        by_id = dict(zip(population.ids or (), homes.tolist(), strict=False)) if keepers else {}
        return self._with(self._table.restored(manifest, arrays, by_id, keepers))

    @staticmethod
    def keep_only(run: str, versions: Iterable[str], population: ClientValues) -> None:
        """Has the workers of `population` delete the other versions of `run`. One with no `--state-dir` raises."""
        kept, keepers = list(versions), places_of(population.columns, len(population))[1]
        for_each(lambda keeper: keeper.keep_only(run, kept), list(dict.fromkeys(keepers.values())))

    def __len__(self) -> int:
        """The number of clients that were set."""
        return len(self._table.entries)

    def __contains__(self, client: ClientId) -> bool:
        return client in self._table.entries

    def __repr__(self) -> str:
        return f"<ClientStore: {len(self):,} x {self._default.type}>"

    def _with(self, table: StoreTable) -> "ClientStore":
        updated = copy.copy(self)
        updated._table = table
        return updated
