"""Parameters that stay with each client. They are named by their paths, such as `head/kernel`."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax

from fedexec import language as fx
from fedexec.language import Tree
from fedexec.learning._pytrees import path_name, trainable

Personal = dict[str, jax.Array]


def chosen(params: Tree, patterns: Iterable[str]) -> Personal:
    """The float arrays whose paths match one of `patterns`, or lie under one."""
    named, found = _by_name(trainable(params)), set[str]()
    for pattern in patterns:
        matches = [name for name in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")]
        if not matches:
            known = ", ".join(list(named)[:40]) + ", ..." * (len(named) > 40)
            raise fx.DataError(f"`personal` names {pattern!r}, which matches no parameter.\nThey are: {known}")
        found.update(matches)
    if found == named.keys():
        raise fx.DataError("`personal` names every parameter, which leaves nothing to share.\nName fewer.")
    return picked(params, found)


def picked(params: Tree, names: Collection[str]) -> Personal:
    return {name: leaf for name, leaf in _by_name(params).items() if name in names}


def replaced(params: Tree, personal: dict[str, Any] | None) -> Tree:
    if not personal:
        return params
    return jax.tree.map_with_path(lambda path, leaf: personal.get(path_name(path), leaf), params)


def shared(params: Tree, names: Collection[str] | None) -> Tree:
    """The float arrays that are not personal, with None in place of all else."""
    return replaced(trainable(params), dict.fromkeys(names or ()))


def _by_name(tree: Tree) -> dict[str, Any]:
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
