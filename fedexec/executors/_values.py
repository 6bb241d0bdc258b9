"""The placed values and intrinsics that executors take. Any other pytree of arrays is unplaced data."""

from dataclasses import dataclass, field

from fedexec.executors._call_state import CallState
from fedexec.language._arrays import Tree
from fedexec.language._cohort import Cohort


@dataclass(frozen=True)
class ServerValue:
    """A value at the server."""

    value: Tree


@dataclass(frozen=True)
class BroadcastValue:
    """The same value at every client of `cohort`. It is held once."""

    value: Tree
    cohort: Cohort


@dataclass(frozen=True)
class Intrinsic:
    """One of the primitives that lowering leaves, to be called on a struct of these arguments:

    | name | arguments |
    |---|---|
    | `federated_broadcast` | a server value |
    | `federated_map` | a function, then its arguments: at the clients or, if `cohort` is None, at the server |
    | `federated_aggregate`, `federated_secure_sum` | a client value, zero, accumulate, merge, report |
    | `federated_map_aggregate` | a client value, zero, accumulate, merge. See below |
    | `federated_collect` | a client value |
    | `federated_select` | a function, then its arguments at either placement. It runs at the server, for each client |

    Wherever a placed value goes, so does a struct of them. In `federated_map_aggregate`, zero is a flat tuple, and
    accumulate returns more atoms after those of the state. It gives a struct: the state, and those at the clients.
    """

    name: str
    cohort: Cohort | None = None
    call: CallState = field(default_factory=CallState, repr=False)
