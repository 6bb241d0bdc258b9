"""The federated language: types, placements, values, sequences, tracing and the intrinsics.

These are its public names. The layers that implement it also import the underscore modules; those that are written
in it (aggregators, learning) may not.
"""

from fedexec.language._aggregates import (
    federated_aggregate,
    federated_max,
    federated_mean,
    federated_min,
    federated_secure_modular_sum,
    federated_secure_sum,
    federated_secure_sum_bitwidth,
    federated_sum,
)
from fedexec.language._arrays import Tree
from fedexec.language._check import check
from fedexec.language._clients import ClientValues, at_clients
from fedexec.language._computation import Computation, federated_computation
from fedexec.language._errors import (
    CheckWarning,
    DataError,
    Error,
    ExecutionError,
    FederatedTypeError,
    WorkerError,
    WorkerWarning,
)
from fedexec.language._graph import Graph
from fedexec.language._intrinsics import (
    federated_broadcast,
    federated_collect,
    federated_eval,
    federated_keys,
    federated_map,
    federated_select,
    federated_value,
    federated_zip,
    zeros_like,
)
from fedexec.language._sequence import Batch, Sequence, sequence
from fedexec.language._sequence_intrinsics import sequence_map, sequence_reduce, sequence_sum
from fedexec.language._store import ClientStore
from fedexec.language._types import CLIENTS, SERVER, FederatedType, Placement
from fedexec.language._value import Value

__all__ = [
    "CLIENTS",
    "SERVER",
    "Batch",
    "CheckWarning",
    "ClientStore",
    "ClientValues",
    "Computation",
    "DataError",
    "Error",
    "ExecutionError",
    "FederatedType",
    "FederatedTypeError",
    "Graph",
    "Placement",
    "Sequence",
    "Tree",
    "Value",
    "WorkerError",
    "WorkerWarning",
    "at_clients",
    "check",
    "federated_aggregate",
    "federated_broadcast",
    "federated_collect",
    "federated_computation",
    "federated_eval",
    "federated_keys",
    "federated_map",
    "federated_max",
    "federated_mean",
    "federated_min",
    "federated_secure_modular_sum",
    "federated_secure_sum",
    "federated_secure_sum_bitwidth",
    "federated_select",
    "federated_sum",
    "federated_value",
    "federated_zip",
    "sequence",
    "sequence_map",
    "sequence_reduce",
    "sequence_sum",
    "zeros_like",
]
