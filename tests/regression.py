"""A linear regression on uneven clients, one of them empty, with its mathematics in plain NumPy."""

import numpy as np

import fedexec as fx

SIZES = {"a": 7, "b": 1, "c": 0, "d": 12, "e": 4, "f": 9}
SITES = {"west": "abc", "east": "def"}
PARAMS = {"w": np.float32([0.1, 0.2, 0.3]), "b": np.float32(0)}


def _rows(count, seed):
    x = np.random.default_rng(seed).normal(size=(count, 3)).astype("f4")
    return {"x": x, "y": x @ np.float32([1, -2, 3]) + np.float32(seed)}


CLIENTS = {name: _rows(count, seed) for seed, (name, count) in enumerate(SIZES.items())}
DATA = fx.data.FederatedDataset(CLIENTS)


def squared_error(params, rows, key=None):
    return (rows["x"] @ params["w"] + params["b"] - rows["y"]) ** 2


def vector(params):
    return np.append(params["w"], params["b"]).astype(float)


def gradient(point, client, rows=slice(None)):
    """Of the mean loss, at a `vector`."""
    x, y = CLIENTS[client]["x"][rows], CLIENTS[client]["y"][rows]
    x = np.column_stack([x, np.ones(len(x))])
    return 2 * x.T @ (x @ point - y) / len(y)


def site(folder, name):
    """A worker's options. A file cannot list a client with no rows, so that one gets a row for `held` to drop."""
    filler = {"x": np.zeros((1, 3), "f4"), "y": np.float32([np.inf])}
    parts = {client: CLIENTS[client] if SIZES[client] else filler for client in SITES[name]}
    columns = {field: np.concatenate([rows[field] for rows in parts.values()]) for field in "xy"}
    np.savez(folder / f"{name}.npz", who=np.repeat(list(parts), [len(rows["y"]) for rows in parts.values()]), **columns)
    return "--name", name, "--data", f"task={folder / name}.npz", "--client-column", "who"


def held(runtime):
    return runtime.dataset("task").filter(lambda row: row["y"] < np.inf)
