"""Divides one table of rows among simulated clients, whose ids are 0, 1, 2 and so on."""

from typing import Any

import jax
import numpy as np

from fedexec.data._dataset import FederatedDataset
from fedexec.data._seeds import generator
from fedexec.language._arrays import HostArray, Tree
from fedexec.language._columns import Stacked
from fedexec.language._errors import bad_data
from fedexec.language._sequence import view_as_sequence


def split_iid(rows: Tree, clients: int, seed: Any = 0) -> FederatedDataset:
    """Deals the rows at random, in parts whose sizes differ by at most one."""
    table = view_as_sequence(rows, "split_iid")
    _require_clients(clients, len(table))
    random = generator(seed)
    return _assign(table, random.permutation(len(table)) % clients, clients, random)


def split_dirichlet(rows: Tree, labels: Any, clients: int, alpha: float, seed: Any = 0) -> FederatedDataset:
    """Divides each label's rows in shares drawn from Dirichlet(`alpha`). The smaller `alpha`, the more skew.

    `labels` has one label for each row, or names the field of `rows` that does. A client may end with no rows.
    """
    table = view_as_sequence(rows, "split_dirichlet")
    _require_clients(clients, len(table))
    if not 0 < alpha < np.inf:
        raise bad_data(f"split_dirichlet got alpha={alpha!r}", "Pass a positive number, such as 0.5.")
    if isinstance(labels, str):
        if not isinstance(rows, dict) or labels not in rows:
            known = f"The fields are {list(rows)}." if isinstance(rows, dict) else "Pass the labels as an array."
            raise bad_data(f"The rows have no field {labels!r}", known)
        labels = rows[labels]
    if np.shape(labels) != (len(table),):
        raise bad_data(
            f"split_dirichlet got {len(table)} rows, but labels of shape {np.shape(labels)}",
            "Pass one label for each row.",
        )
    random = generator(seed)
    _, classes, sizes = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
    owners = np.empty(len(table), np.intp)
    for members in np.split(np.argsort(classes, kind="stable"), np.cumsum(sizes)[:-1]):
        # The random offset keeps rounding from favouring any client when a label has few rows.
        cuts = np.cumsum(random.dirichlet(np.full(clients, float(alpha))))[:-1] * len(members)
        owners[random.permutation(members)] = np.searchsorted(cuts, np.arange(len(members)) + random.random())
    return _assign(table, owners, clients, random)


def _assign(table: Any, owners: HostArray, clients: int, random: np.random.Generator) -> FederatedDataset:
    # A client's rows come in random order, even from a table that is sorted by label.
    shuffled = random.permutation(len(owners))
    order = shuffled[np.argsort(owners[shuffled], kind="stable")]
    leaves, structure = jax.tree.flatten(table.rows)
    fields = [Stacked.of(leaf).take(order) for leaf in leaves]
    return FederatedDataset._packed(structure, fields, np.bincount(owners, minlength=clients), range(clients))


def _require_clients(clients: int, rows: int) -> None:
    if not isinstance(clients, int | np.integer) or not 1 <= clients <= rows:
        raise bad_data(f"Cannot divide {rows} rows among {clients!r} clients", f"Ask for 1 to {rows} clients.")
