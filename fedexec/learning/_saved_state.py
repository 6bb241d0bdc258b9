"""Any algorithm's state as a JSON outline and a list of arrays, and back. Nothing is pickled.

An outline is null, `{"items": [[key, outline], ...], "is": "dict" | "list" | "tuple"}`, `{"array": index}` (with
`"key"` for a random key), `{"value": x}`, `{"store": ...}`, or `{"static": type}` for code, which is not saved.
"""

import enum
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedexec import language as fx
from fedexec.language import Tree

Outline = Any
_VALUES = (bool, int, float, str)
_STATIC = (enum.Enum, np.dtype)
_CODE = ("code", "other")


def outlined(state: Tree, save_store: Callable[[fx.ClientStore], Any]) -> tuple[Outline, list[Any]]:
    arrays: list[Any] = []

    def outline(node: Any, path: str) -> Outline:
        if node is None:
            return None
        if (children := _children(node)) is not None:
            kind = "list" if type(node) is list else "tuple" if type(node) is tuple else "dict"
            return {"is": kind, "items": [[key, outline(child, f"{path}/{key}")] for key, child in children]}
        if isinstance(node, fx.ClientStore):
            default, (manifest, own) = outline(node.default, path), save_store(node)
            arrays.extend(own)
            return {"store": manifest, "default": default, "arrays": [len(arrays) - len(own), len(arrays)]}
        if isinstance(node, fx.Sequence):
            return {"rows": outline(node.rows, path)}
        if isinstance(node, jax.Array) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
            return {**outline(jax.random.key_data(node), path), "key": str(jax.random.key_impl(node))}
        if isinstance(node, jax.Array | np.ndarray | np.generic) and node.dtype.kind in "biufcV":
            arrays.append(np.asarray(node))
            return {"array": len(arrays) - 1, "numpy": not isinstance(node, jax.Array)}
        if type(node) in _VALUES:
            return {"value": node}
        if callable(node) or isinstance(node, _STATIC):
            return {"static": type(node).__name__}
        raise fx.DataError(
            f"A checkpoint cannot hold state{path}, which is a {type(node).__name__}.\n"
            "Keep arrays, numbers, text and ClientStores in the state, inside pytrees."
        )

    return outline(state, ""), arrays


def difference(outline: Outline, arrays: list[Any], like: Tree, path: str = "state") -> str | None:
    """The first way in which `like` cannot take what was saved."""
    if isinstance(like, fx.ClientStore) and "store" in (outline or {}):
        return difference(outline["default"], arrays, like.default, path)
    if isinstance(like, fx.Sequence) and "rows" in (outline or {}):
        return None
    children = None if like is None else _children(like)
    if children is not None and "items" in (outline or {}):
        saved, given = [key for key, _ in outline["items"]], [key for key, _ in children]
        if saved != given:
            return f"{path} has {saved!s:.200} there, and {given!s:.200} here"
        pairs = zip(outline["items"], children, strict=True)
        found = (difference(inner, arrays, child, f"{path}/{key}") for (key, inner), (_, child) in pairs)
        return next(filter(None, found), None)
    # Only its type matters here, so no array goes to a device.
    there = _CODE if "static" in (outline or {}) else _kind(plain(outline and outline | {"numpy": True}, arrays))
    here = _kind(like)
    return (
        None
        if there == here or {there[1], here[1]} == {"number", "scalar"}
        else f"{path} is {there[0]} there, and {here[0]} here"
    )


def restored(outline: Outline, arrays: list[Any], like: Tree, population: fx.ClientValues | None = None) -> Tree:
    """What was saved, in the classes of `like`, and with its static leaves."""
    if outline is None or "static" in outline:
        return like
    if "items" in outline:
        leaves, structure = jax.tree.flatten(like, is_leaf=lambda node: node is not like)
        pairs = zip(outline["items"], leaves, strict=True)
        return jax.tree.unflatten(structure, [restored(inner, arrays, leaf, population) for (_, inner), leaf in pairs])
    if "store" in outline:
        assert population is not None
        empty = fx.ClientStore(restored(outline["default"], arrays, like.default))
        return empty.restored(outline["store"], arrays[slice(*outline["arrays"])], population)
    if "rows" in outline:
        return fx.sequence(restored(outline["rows"], arrays, like.rows))
    return plain(outline, arrays)


def plain(outline: Outline, arrays: list[Any]) -> Tree:
    """What was saved, with dicts in place of other classes, and None in place of code and stores."""
    if outline is None or "static" in outline or "store" in outline:
        return None
    if "items" in outline:
        items = {key: plain(inner, arrays) for key, inner in outline["items"]}
        return items if outline["is"] == "dict" else {"list": list, "tuple": tuple}[outline["is"]](items.values())
    if "array" not in outline:
        return outline["value"] if "value" in outline else plain(outline["rows"], arrays)
    array = arrays[outline["array"]]
    if "key" in outline:
        return jax.random.wrap_key_data(array, impl=outline["key"])
    with jax.enable_x64(True):  # nothing is narrowed
        return array if outline["numpy"] else jnp.asarray(array)


def stores_in(state: Tree) -> Iterator[fx.ClientStore]:
    return (leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, fx.ClientStore))


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    """None for a leaf."""
    if isinstance(node, fx.Sequence):
        return None
    children = jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node)
    if len(children) == 1 and not children[0][0]:
        return None
    keys = [next(getattr(key, x) for x in ("key", "idx", "name") if hasattr(key, x)) for (key,), _ in children]
    return [(key if type(key) in _VALUES else str(key), child) for key, (_, child) in zip(keys, children, strict=True)]


def _kind(leaf: Any) -> tuple[str, str]:
    """What it is, and a group. A step may turn a Python number into an array."""
    if type(leaf) in (bool, int, float):
        return "a number", "number"
    if hasattr(leaf, "dtype") and not isinstance(leaf, type):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return f"{dtype}{list(leaf.shape)}", "array" if leaf.shape else "scalar"
    return _CODE if callable(leaf) or isinstance(leaf, _STATIC) else (f"a {type(leaf).__name__}", "other")
