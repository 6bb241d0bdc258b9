"""Executors hold values by owned ids and run calls on them. They stack: eager, federating, composing."""

from fedexec.compiler import IDENTITY, LocalFunction
from fedexec.executors._composing import ComposingExecutor
from fedexec.executors._eager import EagerExecutor
from fedexec.executors._federating import FederatingExecutor
from fedexec.executors._protocol import Executor, OwnedId
from fedexec.executors._values import BroadcastValue, Intrinsic, ServerValue
from fedexec.language._clients import ClientValues
from fedexec.language._cohort import Cohort

__all__ = [
    "IDENTITY",
    "BroadcastValue",
    "ClientValues",
    "Cohort",
    "ComposingExecutor",
    "EagerExecutor",
    "Executor",
    "FederatingExecutor",
    "Intrinsic",
    "LocalFunction",
    "OwnedId",
    "ServerValue",
]
