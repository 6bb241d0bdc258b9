"""`ClientStore`: state that clients keep between rounds."""

import copy
from collections.abc import Iterable

import jax

from fedexec.language._arrays import Tree, own
from fedexec.language._clients import ClientValues, at_clients
from fedexec.language._cohort import ClientId, client_ids
from fedexec.language._errors import bad_data, mismatch
from fedexec.language._sequence import is_sequence, sequence


class ClientStore:
    """A value for each client id. Immutable, so a failed round commits nothing.

    A client that was never set reads as `default`, and takes no memory.
    """

    def __init__(self, default: Tree) -> None:
        self._default = at_clients([default])
        self._values: dict[ClientId, Tree] = {}

    def get(self, ids: Iterable[ClientId]) -> ClientValues:
        """The values of the clients `ids`, in that order."""
        listed, default = client_ids(ids), self._default[0]
        return at_clients([self._values.get(client, default) for client in listed], listed, like=default)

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
        updated = copy.copy(self)
        updated._values = self._values | dict(zip(ids, map(_detached, values), strict=True))
        return updated

    def __len__(self) -> int:
        """The number of clients that were set."""
        return len(self._values)

    def __contains__(self, client: ClientId) -> bool:
        return client in self._values


def _detached(member: Tree) -> Tree:
    # A view would keep its whole cohort's values alive.
    def copied(atom: Tree) -> Tree:
        return sequence(atom.rows) if is_sequence(atom) else own(atom, "ClientStore.set")

    return jax.tree.map(copied, member, is_leaf=is_sequence)
