"""A lowered program: a few primitive steps over flat tuples of atoms.

Broadcasts are implicit. A step at the clients that reads an atom of the server's gets it broadcast.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedexec.language._check import Check
from fedexec.language._graph import Ref
from fedexec.language._types import Placement

Atoms = tuple[Any, ...]
Refs = tuple[Ref, ...]


class Kind(enum.Enum):
    ARGUMENT = "argument"
    CONSTANT = "constant"
    POSITIONS = "client positions"
    HASHES = "client hashes"
    MAP = "federated_map"
    AGGREGATE = "federated_aggregate"
    MAP_AGGREGATE = "federated_map_aggregate"
    PART = "one of the two values of a federated_map_aggregate"
    SECURE_SUM = "federated_secure_sum"
    COLLECT = "federated_collect"
    SELECT = "federated_select"


@dataclass(frozen=True, eq=False)
class Fold:
    zero: Atoms
    accumulate: Callable[[Atoms, Atoms], Atoms]
    merge: Callable[[Atoms, Atoms], Atoms]


@dataclass(frozen=True, eq=False)
class Step:
    kind: Kind
    placement: Placement
    """Of its outputs."""
    inputs: Refs
    outputs: Refs
    origins: tuple[str, ...]
    """The nodes that it came from, for errors."""
    apply: Callable[[Atoms], Atoms] | None = None
    """What a map or a select computes, or how an aggregate reports."""
    fold: Fold | None = None
    data: Any = None
    has_user_code: bool = False
    is_tally: bool = False
    """Whether it only gathers the flags of one map, so that it may run whenever that map does."""
    kept: Refs = ()
    """What an aggregate also leaves at the clients. Its accumulate returns these after the state."""


@dataclass(frozen=True)
class Watch:
    """Where to read which of one node's checks failed."""

    checks: tuple[Check, ...]
    origin: str
    tally: Ref


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    results: tuple[Refs, ...]
    watches: tuple[Watch, ...]

    @property
    def returned(self) -> set[Ref]:
        return {ref for refs in self.results for ref in refs} | {watch.tally for watch in self.watches}
