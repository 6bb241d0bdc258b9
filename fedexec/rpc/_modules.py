"""What a worker allows in a StableHLO module, and which of its results depend on which arguments.

JAX checks custom calls only when it exports, and a module can reach host code even while it compiles. So this list is
checked first. It keeps out callbacks, host transfers and custom kernels, but it is not a sandbox.
"""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend import mlir as portable
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from fedexec.rpc._errors import Refused

_STABLEHLO = """
abs add and atan2 bitcast_convert broadcast broadcast_in_dim case cbrt ceil cholesky clamp compare complex composite
concatenate constant convert convolution cosine count_leading_zeros divide dot dot_general dynamic_slice
dynamic_update_slice exponential exponential_minus_one fft floor gather get_tuple_element if imag iota is_finite log
log_plus_one logistic maximum minimum multiply negate not optimization_barrier or pad popcnt power real reduce
reduce_precision reduce_window remainder reshape return reverse rng rng_bit_generator round_nearest_afz
round_nearest_even rsqrt scatter select select_and_scatter shift_left shift_right_arithmetic shift_right_logical sign
sine slice sort sqrt subtract tan tanh transpose triangular_solve tuple while xor
"""
_OPERATIONS = {"builtin.module", "func.func", "func.call", "func.return", "sdy.mesh", "sdy.sharding_constraint"}
_OPERATIONS |= {f"stablehlo.{name}" for name in _STABLEHLO.split()}
_CUSTOM_CALLS = re.compile(
    r"lapack_[sdcz](gees|geev|gehrd|geqrf|gesdd|getrf|gtsv|heevd|hetrd|orgqr|potrf|syevd|sytrd|trsm|ungqr)_ffi"
    r"|(cu|hip)solver_(geqrf|gesdd|gesvd|gesvdj|getrf|orgqr|potrf|syevd|sytrd)_ffi|cusparse_gtsv2_ffi"
    r"|(cu|hip)_(lu_pivots_to_permutation|threefry2x32_ffi)|(cpu|cu|hip)_(digamma|lgamma)_ffi"
    r"|AllocateBuffer|ApproxTopK|Eigh|LuDecomposition|ProductOfElementaryHouseholderReflectors|Qr|Sharding"
)

Exported = jax.export.Exported


def require_allowed(exported: Exported) -> None:
    if (
        exported.ordered_effects
        or exported.unordered_effects
        or exported.nr_devices != 1
        or len(exported.platforms) != 1
    ):
        raise Refused("A function for a worker must have no effects, and be for one device of one platform")
    with _parsed(exported) as module:
        for operation in _within(module.operation):
            if operation.name == "stablehlo.custom_call":
                target = operation.attributes["call_target_name"].value
                if not _CUSTOM_CALLS.fullmatch(target):
                    raise Refused(f"The custom call {target[:80]!r} is not on a worker's allow-list")
            elif operation.name not in _OPERATIONS:
                raise Refused(f"The operation {operation.name[:80]!r} is not on a worker's allow-list")


def arguments_read(exported: Exported) -> list[frozenset[int]]:
    """For each result, the arguments that it may depend on. A loop or a call mixes all of its inputs."""
    with _parsed(exported) as module:
        body = ir.SymbolTable(module.operation)["main"].regions[0].blocks[0]
        reads = {value: frozenset([i]) for i, value in zip(exported.module_kept_var_idx, body.arguments, strict=True)}
        *operations, returned = [view.operation for view in body.operations]
        for operation in operations:
            used = {reads[value] for inner in _within(operation) for value in inner.operands if value in reads}
            reads.update(dict.fromkeys(operation.results, frozenset[int]().union(*used)))
        return [reads[value] for value in returned.operands]


def without_locations(exported: Exported) -> Exported:
    """Locations hold the paths of the user's files."""
    with _parsed(exported) as module:
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        version = stablehlo.get_version_from_compatibility_requirement(
            stablehlo.StablehloCompatibilityRequirement.WEEK_4
        )
        return dataclasses.replace(
            exported, mlir_module_serialized=portable.serialize_portable_artifact(module, version, True)
        )


@contextmanager
def _parsed(exported: Exported) -> Iterator[Any]:
    with mlir.make_ir_context():
        yield portable.deserialize_portable_artifact(exported.mlir_module_serialized)


def _within(operation: Any) -> list[Any]:
    """`operation`, and all that it contains."""
    found = []

    def visit(inner: Any) -> Any:
        found.append(inner)
        return ir.WalkResult.ADVANCE

    operation.walk(visit)
    return found
