"""Local functions as StableHLO: exported by a coordinator, and loaded by a worker that has none of the user's code.

Pytrees and the types of random keys stay with the coordinator. What crosses takes and returns flat atoms of raw arrays.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedexec.compiler import FlatFunction, LocalFunction
from fedexec.language._arrays import HostArray, Tree, is_key, read_only
from fedexec.language._errors import ExecutionError
from fedexec.language._local import as_result
from fedexec.language._sequence import Stored
from fedexec.language._settings import Settings
from fedexec.language._types import AtomType, MemberType, SequenceType, TensorType, canonical, flatten
from fedexec.rpc._errors import Refused
from fedexec.rpc._modules import Exported, arguments_read, require_allowed, without_locations


@dataclass(eq=False)
class Portable:
    """A function as the wire has it."""

    origin: str
    x64: bool
    inputs: Sequence[int]
    """For each atom, 0 for an array or the number of a sequence's fields."""
    outputs: Sequence[int]
    constants: Sequence[HostArray]
    export: Callable[[str], bytes]

    def __post_init__(self) -> None:
        self._modules: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def module(self, platform: str) -> bytes:
        with self._lock:
            if platform not in self._modules:
                self._modules[platform] = self.export(platform)
            return self._modules[platform]

    @cached_property
    def reads(self) -> list[set[int]]:
        """For each atom of the result, the atoms that it may depend on, in any variant made so far."""
        atom_of = [None] * len(self.constants) + _atom_of_leaf(self.inputs)
        reads: list[set[Any]] = [set() for _ in self.outputs]
        for module in list(self._modules.values()):
            for atom, leaves in zip(_atom_of_leaf(self.outputs), arguments_read(_deserialize(module)), strict=True):
                reads[atom].update(atom_of[leaf] for leaf in leaves)
        return [atoms - {None} for atoms in reads]


def portable(function: LocalFunction, arguments: MemberType) -> tuple[Portable, MemberType]:
    """`function` on a tuple of `arguments`, and the type of its result. It is traced once, and exported when sent."""

    def trace() -> tuple[Portable, MemberType]:
        with function.settings.applied(), jax.disable_jit(False):
            narrowed = MemberType(arguments.structure, tuple(map(canonical, arguments.atoms)))
            if isinstance(function.function, Loaded):  # a relay passes on what it got
                return function.function.portable, MemberType.of(jax.eval_shape(function, *narrowed.abstract()))
            return _trace(function, narrowed)

    try:
        traced: tuple[Portable, MemberType] = function.cached(arguments, trace)
    except Exception as error:
        raise ExecutionError(f"{function.origin} failed: {type(error).__name__}: {error}") from error
    return traced


def _trace(function: LocalFunction, arguments: MemberType) -> tuple[Portable, MemberType]:
    typed, structure = jax.tree.flatten(arguments.abstract())
    raw, results = [TensorType(leaf.shape, leaf.dtype).raw().abstract() for leaf in typed], []

    def on_raw(*leaves: Any) -> list[Any]:
        keyed = [
            jax.random.wrap_key_data(x, dtype=t.dtype) if is_key(t) else x for x, t in zip(leaves, typed, strict=True)
        ]
        result = as_result(function(*jax.tree.unflatten(structure, keyed)))
        results.append(MemberType.of(result))
        return [_raw(leaf) for leaf in jax.tree.leaves(result)]

    flat = FlatFunction(on_raw, raw)
    key_dtypes = [constant.dtype if is_key(constant) else None for constant in flat.constants]
    constants = [read_only(np.array(x)) if isinstance(x, np.ndarray) else _raw(x) for x in flat.constants]
    origin, settings = function.origin, function.settings

    def export(platform: str) -> bytes:
        def local_function(*leaves: Any) -> list[Any]:
            keyed = [
                x if t is None else jax.random.wrap_key_data(x, dtype=t)
                for x, t in zip(leaves, key_dtypes, strict=False)
            ]
            return flat.run(platform, *keyed, *leaves[len(keyed) :])

        try:
            with settings.applied(), jax.disable_jit(False):
                exporter = jax.export.export(jax.jit(local_function, keep_unused=True), platforms=[platform])
                examples = [jax.ShapeDtypeStruct(constant.shape, constant.dtype) for constant in constants]
                return bytes(without_locations(exporter(*examples, *raw)).serialize())
        except Exception as error:
            raise ExecutionError(
                f"{origin} cannot be sent to a worker: {str(error).partition(chr(10))[0]}\n"
                "A worker runs no Python. Remove callbacks and jax.debug.print, or debug on fx.local(eager=True)."
            ) from error

    inputs, outputs = ([_fields(atom) for atom in member.atoms] for member in (arguments, results[0]))
    return Portable(origin, settings.x64, inputs, outputs, constants, export), results[0]


@dataclass(frozen=True, eq=False)
class Loaded:
    """A portable function, callable on any pytrees that hold its atoms in order. It returns a tuple of atoms."""

    portable: Portable
    exported: Exported
    by_row: bool = False
    """Whether it is for `vmap` over rows, which JAX cannot do to a loaded function but by looping."""

    @cached_property
    def capacities(self) -> list[int]:
        """For each atom that is a sequence, the rows in the buffer that it was traced for."""
        firsts = accumulate(map(_leaf_count, self.portable.inputs), initial=len(self.portable.constants))
        avals = self.exported.in_avals
        return [n and avals[first + 1].shape[0] for n, first in zip(self.portable.inputs, firsts, strict=False)]

    def __call__(self, *arguments: Tree) -> tuple[Any, ...]:
        atoms = [
            atom.stored(capacity) if capacity and len(jax.tree.leaves(atom.buffer)[0]) != capacity else atom
            for atom, capacity in zip(flatten(arguments)[0], self.capacities, strict=True)
        ]
        call = partial(self.exported.call, *self.portable.constants)
        if self.by_row:
            call = jax.custom_batching.sequential_vmap(lambda *xs, call=call: call(*xs))
        leaves = iter(call(*jax.tree.leaves(atoms)))

        def sequence(fields: int) -> Stored:
            length, *buffer, offset = islice(leaves, _leaf_count(fields))
            return Stored(length, len(buffer[0]), tuple(buffer), offset)

        return tuple([sequence(fields) if fields else next(leaves) for fields in self.portable.outputs])

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.portable.module(self.exported.platforms[0])).hexdigest()

    def result_bytes(self, count: int, first: int = 0) -> int:
        """For `count` clients, from leaf `first` on. Sequences are packed, so they count as one of full length."""
        kinds = [self.portable.outputs[atom] for atom in _atom_of_leaf(self.portable.outputs)]
        sizes = [TensorType(aval.shape, aval.dtype).nbytes for aval in self.exported.out_avals]
        return sum(size * (1 if fields else count) for size, fields in zip(sizes[first:], kinds[first:], strict=True))


def load(
    modules: Iterable[tuple[str, bytes, bytes]], origin: str, x64: bool, inputs: Any, outputs: Any, constants: Any
) -> LocalFunction:
    """Takes each variant's platform, module and digest. All are checked before any is compiled."""
    variants: dict[str, tuple[bytes, Exported]] = {}
    for platform, module, digest in modules:
        if hashlib.sha256(module).digest() != digest:
            raise Refused("A function's bytes do not match their digest")
        variants[platform] = module, _deserialize(module)
        require_allowed(variants[platform][1])
    if (own := jax.export.default_export_platform()) not in variants:
        raise Refused(f"A function has no variant for this worker's platform, {own}")

    def forward(platform: str) -> bytes:
        if platform not in variants:
            raise Refused(f"A function has no variant for {platform}. Restart the relay, so that it asks for one")
        return variants[platform][0]

    function = Portable(origin, x64, list(inputs), list(outputs), constants, forward)
    exported = variants[own][1]
    declared = len(constants) + sum(map(_leaf_count, inputs)), sum(map(_leaf_count, outputs))
    if declared != (len(exported.in_avals), len(exported.out_avals)):
        raise Refused("A function's module does not take and return the atoms that it declares")
    for platform in variants:
        function.module(platform)
    if own == "cpu" and b"lapack_" in exported.mlir_module_serialized:
        # JAX finds LAPACK when it first lowers a call to it. Without that, a loaded one crashes.
        jax.jit(jnp.linalg.cholesky).lower(np.ones((2, 2), np.float32))
    with jax.enable_x64(x64):
        return LocalFunction(Loaded(function, exported), origin, Settings.current())


def _deserialize(module: bytes) -> Exported:
    return jax.export.deserialize(bytearray(module))


def _raw(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _fields(atom: AtomType) -> int:
    return len(atom.row.atoms) if isinstance(atom, SequenceType) else 0


def _leaf_count(fields: int) -> int:
    return fields + 2 if fields else 1


def _atom_of_leaf(atoms: Sequence[int]) -> list[Any]:
    return [atom for atom, fields in enumerate(atoms) for _ in range(_leaf_count(fields))]
