"""Graph to plan (validate, lower, fuse), and local functions to XLA."""

from fedexec.compiler._checks import report_failures
from fedexec.compiler._client_loops import Cancellation, ClientLoop
from fedexec.compiler._kernels import IDENTITY, Device, FlatFunction, LocalFunction
from fedexec.compiler._plan import Instruction, Operand, Plan, compile_graph
from fedexec.compiler._program import Kind

__all__ = [
    "IDENTITY",
    "Cancellation",
    "ClientLoop",
    "Device",
    "FlatFunction",
    "Instruction",
    "Kind",
    "LocalFunction",
    "Operand",
    "Plan",
    "compile_graph",
    "report_failures",
]
