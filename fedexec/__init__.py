"""fedexec: one typed federated program in plain JAX, run by a stack of executors."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from fedexec import aggregators, data, executors
from fedexec._version import __version__
from fedexec.language import (
    CLIENTS,
    SERVER,
    Batch,
    CheckWarning,
    ClientStore,
    ClientValues,
    Computation,
    DataError,
    Error,
    ExecutionError,
    FederatedType,
    FederatedTypeError,
    Graph,
    Placement,
    Sequence,
    Tree,
    Value,
    WorkerError,
    WorkerWarning,
    at_clients,
    check,
    federated_aggregate,
    federated_broadcast,
    federated_collect,
    federated_computation,
    federated_eval,
    federated_keys,
    federated_map,
    federated_max,
    federated_mean,
    federated_min,
    federated_secure_modular_sum,
    federated_secure_sum,
    federated_secure_sum_bitwidth,
    federated_select,
    federated_sum,
    federated_value,
    federated_zip,
    sequence,
    sequence_map,
    sequence_reduce,
    sequence_sum,
    zeros_like,
)
from fedexec.runtimes import Runtime, compose, listen, local, remote

if TYPE_CHECKING:
    from fedexec import learning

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
    "Runtime",
    "Sequence",
    "Tree",
    "Value",
    "WorkerError",
    "WorkerWarning",
    "__version__",
    "aggregators",
    "at_clients",
    "check",
    "compose",
    "data",
    "executors",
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
    "learning",
    "listen",
    "local",
    "remote",
    "sequence",
    "sequence_map",
    "sequence_reduce",
    "sequence_sum",
    "zeros_like",
]


def __getattr__(name: str) -> ModuleType:
    if name == "learning":  # it imports Optax, which takes a while
        return importlib.import_module("fedexec.learning")
    raise AttributeError(f"module 'fedexec' has no attribute {name!r}")
