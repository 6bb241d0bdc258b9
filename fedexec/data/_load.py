"""`load`: a federated dataset from a file."""

import os
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np

from fedexec.data._dataset import FederatedDataset
from fedexec.language._arrays import HostArray
from fedexec.language._cohort import ClientId
from fedexec.language._columns import Stacked
from fedexec.language._errors import DataError


def load(
    path: str | os.PathLike[str],
    client_column: str | None = None,
    columns: Iterable[str] | None = None,
    *,
    client_id: ClientId | None = None,
) -> FederatedDataset:
    """Opens an `.npz` file, each of whose arrays is a column with one entry for each row.

    Args:
        path: The file.
        client_column: The column of strings or integers that says whose each row is. Clients come in the order of
            their first rows, and this column is not part of a row.
        columns: The only columns to read. The default is all.
        client_id: With no `client_column`, the file is one client, with this id. The default is the file's stem.
    """
    path = Path(path)
    wanted = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
    table = _read_npz(path, client_column, wanted)
    if len({array.shape[:1] for array in table.values()}) > 1 or any(not array.ndim for array in table.values()):
        shapes = {name: array.shape for name, array in table.items()}
        raise DataError(f"The columns of {path} must have one entry for each row, but their shapes are {shapes}.")
    owners = None if client_column is None else table.pop(client_column)
    if not table:
        raise DataError(f"{path} has no column of data to load.")
    for name, array in table.items():
        if array.dtype.kind not in "biufc":
            raise DataError(f"Column {name!r} of {path} is not numeric. Encode it as numbers, or leave it out.")
    if owners is None:
        return FederatedDataset({path.stem if client_id is None else client_id: table})
    if owners.ndim != 1 or owners.dtype.kind not in "iuUS" or not owners.size:
        raise DataError(f"The client column {client_column!r} of {path} must hold one string or integer for each row.")
    ids, firsts, groups = np.unique(owners, return_index=True, return_inverse=True)
    order, clients = np.argsort(firsts[groups], kind="stable"), np.argsort(firsts)
    names = [
        name.decode(errors="surrogateescape") if isinstance(name, bytes) else name for name in ids[clients].tolist()
    ]
    leaves, structure = jax.tree.flatten(table)
    return FederatedDataset._packed(structure, [Stacked(x[order]) for x in leaves], np.bincount(groups)[clients], names)


def _read_npz(path: Path, client_column: str | None, columns: list[str] | None) -> dict[str, HostArray]:
    if path.is_file() and not zipfile.is_zipfile(path):
        raise DataError(f"{path} is not an .npz file. Save the columns with numpy.savez(path, name=array, ...).")
    try:
        with np.load(path, allow_pickle=False) as archive:
            names = [*(archive.files if columns is None else columns), *filter(None, [client_column])]
            if unknown := [name for name in names if name not in archive.files]:
                raise DataError(f"{path} has no column {unknown[0]!r}. Its columns are {archive.files}.")
            return {name: _column(archive, name, path) for name in dict.fromkeys(names)}
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _column(archive: np.lib.npyio.NpzFile, name: str, path: Path) -> HostArray:
    try:
        array = np.asarray(archive[name])
    except ValueError as error:
        raise DataError(
            f"Cannot read column {name!r} of {path}: {error}.\n"
            "Save it as numbers or, for ids, with .astype(str). Pickled objects are never loaded."
        ) from error
    return array.astype(array.dtype.newbyteorder("="), copy=False)
