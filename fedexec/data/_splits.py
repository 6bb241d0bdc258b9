"""Divides one table of rows among simulated clients, whose ids are 0, 1, 2 and so on. Each row is given out once.

`rows` is a pytree of arrays, or a dataset whose clients' rows are pooled. `labels` has one label for each row, or names
the field that does.
"""

import numbers
from typing import Any

import jax
import numpy as np

from fedexec.data._dataset import FederatedDataset
from fedexec.data._seeds import generator
from fedexec.language._arrays import HostArray, Tree
from fedexec.language._columns import Stacked
from fedexec.language._errors import bad_data
from fedexec.language._pinned import fetched
from fedexec.language._sequence import view_as_sequence

_MOST_SHARES = 1 << 30  # labels times clients


def split_iid(rows: Tree, clients: int, seed: Any = 0) -> FederatedDataset:
    """Deals the rows at random, in parts whose sizes differ by at most one."""
    deal = _Deal("split_iid", rows, clients, seed)
    return deal.to(deal.random.permutation(deal.count) % clients)


def split_dirichlet(rows: Tree, labels: Any, clients: int, alpha: float, seed: Any = 0) -> FederatedDataset:
    """Divides each label's rows in shares drawn from Dirichlet(`alpha`). The smaller `alpha`, the more skew.

    A client may end with no rows.
    """
    deal = _Deal("split_dirichlet", rows, clients, seed)
    owners = np.empty(deal.count, np.intp)
    for members in deal.by_label(labels):
        owners[deal.random.permutation(members)] = deal.dirichlet(len(members), alpha)
    return deal.to(owners)


def split_quantity(rows: Tree, clients: int, alpha: float, seed: Any = 0, *, min_rows: int = 1) -> FederatedDataset:
    """Random rows, in amounts drawn from Dirichlet(`alpha`), on top of `min_rows` for each client."""
    deal = _Deal("split_quantity", rows, clients, seed)
    deal.require("min_rows", min_rows, 0, deal.count // clients)
    owners = np.append(np.repeat(np.arange(clients), min_rows), deal.dirichlet(deal.count - clients * min_rows, alpha))
    return deal.to(deal.random.permutation(owners))


def split_labels(rows: Tree, labels: Any, clients: int, labels_per_client: int, seed: Any = 0) -> FederatedDataset:
    """Each client has exactly so many labels. Labels have even numbers of holders, who share their rows evenly."""
    deal = _Deal("split_labels", rows, clients, seed)
    groups = deal.by_label(labels)
    deal.require("labels_per_client", labels_per_client, -(-len(groups) // clients), len(groups))
    # Holders are added evenly, but no label gets more than it has rows, or than there are clients.
    room = np.minimum([len(members) for members in groups], clients)
    if room.sum() < clients * labels_per_client:
        raise bad_data(
            f"Some labels have too few rows to give {clients} clients {labels_per_client} each", "Ask for fewer."
        )
    turns = np.concatenate([np.arange(size) for size in room]) + deal.random.random(room.sum())
    slots = np.repeat(np.arange(len(groups)), room)[np.argsort(turns)[: clients * labels_per_client]]
    owners, free = np.empty(deal.count, np.intp), np.full(clients, labels_per_client)
    for members, holders in zip(groups, np.bincount(slots), strict=True):
        chosen = np.argpartition(deal.random.random(clients) - free, holders - 1)[:holders]  # those that lack the most
        free[chosen] -= 1
        owners[deal.random.permutation(members)] = chosen[np.arange(len(members)) % holders]
    return deal.to(owners)


def split_shards(rows: Tree, labels: Any, clients: int, shards_per_client: int = 2, seed: Any = 0) -> FederatedDataset:
    """Sorts the rows by label, cuts them into equal shards, and gives each client so many at random."""
    deal = _Deal("split_shards", rows, clients, seed)
    deal.require("shards_per_client", shards_per_client, 1, deal.count // clients)
    shards, owners = clients * shards_per_client, np.empty(deal.count, np.intp)
    order = np.concatenate([deal.random.permutation(members) for members in deal.by_label(labels)])
    owners[order] = deal.random.permutation(shards)[np.arange(deal.count) * shards // deal.count] % clients
    return deal.to(owners)


class _Deal:
    def __init__(self, subject: str, rows: Tree, clients: int, seed: Any) -> None:
        self._schema = None
        if isinstance(rows, FederatedDataset):
            column: Any = fetched(rows.all().columns[0])
            fields = [field.member(...) for field in column.rows.take(slice(column.rows.count))]
            rows, self._schema = column.rows.structure.unflatten(fields), rows.schema
        table = view_as_sequence(rows, subject)
        self._subject, self._rows, self.count, self.random = subject, table.rows, len(table), generator(seed)
        if not isinstance(clients, int | np.integer) or not 1 <= clients <= self.count:
            raise bad_data(
                f"Cannot divide {self.count} rows among {clients!r} clients", f"Ask for 1 to {self.count} clients."
            )
        self._clients = clients

    def require(self, name: str, value: Any, least: int, most: int) -> None:
        if not isinstance(value, int | np.integer) or not least <= value <= most:
            raise bad_data(
                f"{self._subject} cannot give out {self.count} rows to {self._clients} clients with {name}={value!r}",
                f"Pass an integer from {least} to {most}.",
            )

    def by_label(self, labels: Any) -> list[HostArray]:
        """The positions of each label's rows."""
        if isinstance(labels, str):
            if not isinstance(self._rows, dict) or labels not in self._rows:
                known = (
                    f"The fields are {list(self._rows)}."
                    if isinstance(self._rows, dict)
                    else "Pass the labels as an array."
                )
                raise bad_data(f"The rows have no field {labels!r}", known)
            labels = self._rows[labels]
        if np.shape(labels) != (self.count,):
            raise bad_data(
                f"{self._subject} got {self.count} rows, but labels of shape {np.shape(labels)}",
                "Pass one label for each row.",
            )
        _, classes, sizes = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
        if len(sizes) * self._clients > _MOST_SHARES:
            raise bad_data(
                f"{len(sizes):,} labels times {self._clients:,} clients are over the limit of 2**30", "Bin the labels."
            )
        return np.split(np.argsort(classes, kind="stable"), np.cumsum(sizes)[:-1])

    def dirichlet(self, count: int, alpha: float) -> HostArray:
        """An owner for each of `count` rows."""
        if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < np.inf:
            raise bad_data(f"{self._subject} got alpha={alpha!r}", "Pass a positive number, such as 0.5.")
        # The random offset keeps rounding from favouring any client when there are few rows.
        cuts = np.cumsum(self.random.dirichlet(np.full(self._clients, float(alpha))))[:-1] * count
        return np.searchsorted(cuts, np.arange(count) + self.random.random())

    def to(self, owners: HostArray) -> FederatedDataset:
        # A client's rows come in random order, even from a table that is sorted by label.
        shuffled = self.random.permutation(self.count)
        order, lengths = (
            shuffled[np.argsort(owners[shuffled], kind="stable")],
            np.bincount(owners, minlength=self._clients),
        )
        leaves, structure = jax.tree.flatten(self._rows)
        dataset = FederatedDataset._packed(
            structure, list(map(Stacked.of, leaves)), lengths, range(self._clients), order
        )
        dataset.schema = self._schema
        return dataset
