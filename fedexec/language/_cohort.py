"""Who takes part in a call, and how they divide among children."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from fedexec.language._arrays import HostArray
from fedexec.language._errors import DataError, bad_data

ClientId = str | int


def client_ids(ids: Iterable[Any]) -> list[ClientId]:
    """`ids` as distinct Python strings and integers."""
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise bad_data(f"Expected a list of client ids, but got {ids!r}", f"For one client, write [{ids!r}].")
    listed: list[Any] = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    if not set(map(type, listed)) <= {str, int}:
        listed = [item.item() if isinstance(item, np.generic) else item for item in listed]
        for item in listed:
            if isinstance(item, bool) or not isinstance(item, str | int):
                raise bad_data(f"A client id is a str or an int, but got {item!r}", "Convert it with str() or int().")
    if len(set(listed)) < len(listed):
        raise bad_data(f"Client {Counter(listed).most_common(1)[0][0]!r} is listed twice", "List each client once.")
    return listed


class Roster:
    """A population's ids. Cohorts point into it, so that no per-client work is done twice."""

    def __init__(self, ids: Iterable[Any]) -> None:
        self.ids = np.array(client_ids(ids), object)
        self._hashes, self._is_hashed = np.zeros(len(self.ids), np.uint64), np.zeros(len(self.ids), bool)

    @cached_property
    def index(self) -> dict[ClientId, int]:
        return {client: position for position, client in enumerate(self.ids)}

    def hashes(self, members: HostArray | None) -> HostArray:
        """Each is worked out when it is first needed."""
        wanted = np.arange(len(self.ids)) if members is None else members
        new = wanted[~self._is_hashed[wanted]]
        self._hashes[new] = np.fromiter(map(_as_64_bits, self.ids[new]), np.uint64, len(new))
        self._is_hashed[new] = True
        return self._hashes[wanted]


@dataclass(frozen=True, eq=False)
class Cohort:
    """The clients of one call, or one child's share of them."""

    count: int
    roster: Roster | None = None
    members: HostArray | None = None
    """Indices into `roster`, or None for all of it."""
    costs: HostArray | None = None
    """Each client's relative work, or None if all are alike."""
    homes: HostArray | None = None
    """The site that holds each client's data, or None if the clients may run anywhere."""
    _shares: dict[Any, list["Share"]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, count: int, ids: Iterable[Any] | None = None) -> "Cohort":
        roster = None if ids is None else Roster(ids)
        if roster and len(roster.ids) != count:
            raise bad_data(f"There are {count} clients but {len(roster.ids)} ids", "Give one id for each client.")
        return cls(count, roster)

    @property
    def ids(self) -> list[ClientId] | None:
        return None if self.roster is None else self._of_members(self.roster.ids).tolist()

    def name(self, position: int) -> str:
        ids = self.take(slice(position, position + 1)).ids
        return f"the client at position {position}" if ids is None else f"client {ids[0]!r}"

    def hashes(self) -> HostArray:
        """Each client's stable 64-bit hash, as two uint32s. A client without an id goes by its position."""
        bits = np.arange(self.count, dtype=np.uint64) if self.roster is None else self.roster.hashes(self.members)
        return np.stack([bits >> np.uint64(32), bits], axis=1).astype(np.uint32)

    def positions(self, ids: Iterable[Any]) -> HostArray:
        """Where each of `ids` stands in this cohort."""
        if self.roster is None:
            raise bad_data("These client values have no ids", "Give them some, with fx.at_clients(values, ids=...).")
        index = self.roster.index if self.members is None else Roster(self._of_members(self.roster.ids)).index
        try:
            return np.array([index[client] for client in client_ids(ids)], np.intp)
        except KeyError as error:
            known = ", ".join(map(repr, list(index)[:5])) + (", ..." if len(index) > 5 else "")
            raise bad_data(f"There is no client {error.args[0]!r}", f"The ids are: {known}") from None

    def take(self, positions: slice | HostArray) -> "Cohort":
        count = len(range(self.count)[positions] if isinstance(positions, slice) else positions)
        if self.members is not None:
            members = self.members[positions]
        elif self.roster is not None:
            members = np.arange(*positions.indices(self.count)) if isinstance(positions, slice) else positions
        else:
            members = None
        costs, homes = (None if array is None else array[positions] for array in (self.costs, self.homes))
        return Cohort(count, self.roster, members, costs, homes)

    def shares(self, parts: int) -> list["Share"]:
        """Contiguous runs of clients, as even in cost as whole clients allow."""
        if parts not in self._shares:
            if self.costs is None:
                cuts = [-(-self.count * part // parts) for part in range(parts + 1)]
            else:
                doubled_middles = 2 * np.cumsum(self.costs) - self.costs
                cuts = np.searchsorted(doubled_middles * parts, 2 * self.costs.sum() * np.arange(parts + 1)).tolist()
            runs = [slice(start, stop) for start, stop in pairwise(cuts)]
            self._shares[parts] = [(run, self.take(run)) for run in runs]
        return self._shares[parts]

    def shares_by_home(self, sites: tuple[tuple[int, ...], ...]) -> list["Share"]:
        """For each group of `sites`, the clients that live there, in order."""
        if sites not in self._shares:
            assert self.homes is not None
            groups = [np.flatnonzero(np.isin(self.homes, group)) for group in sites]
            if sum(map(len, groups)) != self.count:
                raise DataError(
                    "These client values stay on the workers of another runtime, or of one that is closed.\n"
                    "Call the computation on the runtime that they came from, inside its `with`."
                )
            self._shares[sites] = [(group, self.take(group)) for group in groups]
        return self._shares[sites]

    def splits_like(self, other: "Cohort") -> bool:
        pairs: list[Any] = [(self.costs, other.costs), (self.homes, other.homes)]
        return self is other or (self.count == other.count and all(np.array_equal(*pair) for pair in pairs))

    def joined(self, other: "Cohort") -> "Cohort":
        """The one cohort that two arguments of a call describe."""
        if self.count != other.count:
            raise bad_data(
                f"The client arguments of one call hold {self.count} and {other.count} clients",
                "Pass one value for each client in every client argument.",
            )
        if self.roster is None or other.roster is None:
            return other if self.roster is None else self
        if self is not other:
            differing = np.flatnonzero(self._of_members(self.roster.ids) != other._of_members(other.roster.ids))
            if differing.size:
                first = int(differing[0])
                raise bad_data(
                    f"The client arguments of one call differ in their ids: position {first} holds "
                    f"{self.name(first)} in one and {other.name(first)} in another",
                    "Put them in one order, with values.select(other.ids).",
                )
        return self

    def for_call(self, costs: HostArray | None, homes: HostArray | None) -> "Cohort":
        return Cohort(self.count, self.roster, self.members, costs, homes)

    def _of_members(self, per_id: HostArray) -> HostArray:
        return per_id if self.members is None else per_id[self.members]


Share = tuple[slice | HostArray, Cohort]
"""Where some clients stand in a cohort, and those clients."""


def _as_64_bits(client: ClientId) -> int:
    # Small integers stand for themselves, so that positions need no Python work. Folding into a key mixes the bits.
    if isinstance(client, int) and 0 <= client < 2**64:
        return client
    text = f"{'s' if isinstance(client, str) else 'i'}{client}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())
