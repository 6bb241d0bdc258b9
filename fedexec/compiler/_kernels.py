"""Local functions to XLA executables, for one device."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from fedexec.compiler._cpu_rewrites import CPU_OPTIONS, CPU_RULES
from fedexec.compiler._interpreter import Interpreter
from fedexec.language._arrays import Tree, narrow
from fedexec.language._settings import Settings, interpreting

_LARGEST_EMBEDDED_CONSTANT = 256  # elements
_CACHED_EXECUTABLES = 256
_LIGHT_OPERATIONS, _LIGHT_BYTES, _OPERATIONS_PER_CLIENT = 100_000, 512 << 10, 50


@dataclass(frozen=True, eq=False)
class LocalFunction:
    """A plain JAX function of pytrees, as executors take it. It keeps its compiled forms alive."""

    function: Callable[..., Tree]
    origin: str = "a local function"
    """What a failure is blamed on."""
    settings: Settings = field(default_factory=Settings.current)
    interpret: bool = False
    """Whether to call it on real values, op by op, instead of compiling it."""
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    _lock: Any = field(default_factory=threading.RLock, init=False, repr=False)

    _operations: list[float] = field(default_factory=list, init=False, repr=False)
    """For one client, in each form compiled so far."""

    def is_light(self, clients: int = 1) -> bool:
        """Whether running it is known to take less time than waking a thread would."""
        return clients * (max(self._operations, default=math.inf) + _OPERATIONS_PER_CLIENT) <= _LIGHT_OPERATIONS

    def __call__(self, *arguments: Tree) -> Tree:
        return self.function(*arguments)

    def cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Children that share a function wait for one compilation."""
        if key not in self._cache:
            with self._lock:
                if key not in self._cache:
                    self._cache[key] = make()
        return self._cache[key]

    def running(self) -> AbstractContextManager[None]:
        is_set_up = self.interpret == interpreting() and self.settings == Settings.current()
        return nullcontext() if is_set_up else self._set_up()

    @contextmanager
    def _set_up(self) -> Iterator[None]:
        with self.settings.applied(), jax.disable_jit(self.interpret):
            yield


IDENTITY = LocalFunction(lambda value: value, "the identity")


class FlatFunction:
    """A function of arrays, traced. The large arrays that it closes over become its first arguments."""

    def __init__(self, function: Callable[..., Tree], examples: list[Any]) -> None:
        self._closed, self.result = jax.make_jaxpr(function, return_shape=True)(*map(abstract, examples))
        self._large = [i for i, array in enumerate(self._closed.consts) if np.size(array) > _LARGEST_EMBEDDED_CONSTANT]
        self.constants = [self._closed.consts[index] for index in self._large]

    def run(self, platform: str, *arguments: Any) -> list[Any]:
        """The result's leaves, under the rewrites for `platform`."""
        passed = dict(zip(self._large, arguments, strict=False))
        constants = [passed.get(index, constant) for index, constant in enumerate(self._closed.consts)]
        interpreter = Interpreter(CPU_RULES if platform == "cpu" else {})
        return interpreter.run(self._closed.jaxpr, constants, arguments[len(self._large) :])[0]


@dataclass(frozen=True)
class _Kernel:
    executable: Any
    constants: list[jax.Array]
    result_structure: Any


_executables: OrderedDict[Hashable, Any] = OrderedDict()
_executables_lock = threading.Lock()


class Device:
    """Compiles and runs functions on one XLA device."""

    def __init__(self, device: Any = None) -> None:
        self.xla = device or jax.local_devices()[0]
        self.compilations = 0
        self._is_alone = jax.local_device_count() == 1 and self.xla.platform == "cpu"

    def run(
        self, owner: LocalFunction, variant: Hashable, function: Callable[..., Tree], *arguments: Tree, loops: int = 0
    ) -> Tree:
        """`function(*arguments)`, awaited.

        `variant` tells apart the functions that are made from `owner`, and `loops` is how many this one puts around it.
        """
        leaves, structure = jax.tree.flatten(arguments)
        leaves = [narrow(leaf) for leaf in leaves]
        if interpreting():
            with jax.default_device(self.xla):
                return jax.block_until_ready(function(*jax.tree.unflatten(structure, jax.device_put(leaves, self.xla))))
        if not self._is_alone:
            leaves = jax.device_put(leaves, self.xla, may_alias=True)
        key = (self.xla, variant, structure, signature(leaves))
        kernel: _Kernel = owner.cached(key, lambda: self._compile(owner, loops, function, structure, leaves))
        done, *results = kernel.executable(*kernel.constants, *leaves)
        if self.xla.platform == "cpu":
            # block_until_ready keeps taking the GIL, which aborts an interpreter that exits meanwhile. This does not.
            with suppress(BufferError):
                memoryview(done).release()
        done.block_until_ready()
        return kernel.result_structure.unflatten(results)

    def _compile(
        self, owner: LocalFunction, loops: int, function: Callable[..., Tree], structure: Any, leaves: list[Any]
    ) -> _Kernel:
        flat = FlatFunction(lambda *leaves: function(*structure.unflatten(leaves)), leaves)
        shared = jax.device_put(flat.constants, self.xla)
        inputs = [abstract(leaf) for leaf in shared + leaves]
        with jax.default_device(self.xla):
            kernel = jax.jit(lambda *xs: [np.uint8(0), *flat.run(self.xla.platform, *xs)], keep_unused=True)
            types = signature(inputs), signature(jax.tree.leaves(flat.result)), Settings.current()
            lowered = kernel.lower(*inputs)
            text = lowered.as_text()
            executable = self._executable(lowered, text, types)
        is_bounded = self._is_alone and text.count("stablehlo.while") <= loops and "custom_call" not in text
        owner._operations.append(_operations(executable) if is_bounded else math.inf)
        return _Kernel(executable, shared, jax.tree.structure(flat.result))

    def _executable(self, lowered: Any, text: str, types: Hashable) -> Any:
        # Most of a program stays the same when it is traced for a new capacity, so share by content.
        key = (self.xla, types, hashlib.sha256(text.encode()).digest())
        with _executables_lock:
            if key in _executables:
                _executables.move_to_end(key)
                return _executables[key]
        executable = lowered.compile(CPU_OPTIONS if self.xla.platform == "cpu" else None)
        with _executables_lock:
            self.compilations += 1
            if "callback" not in text:  # the text does not say which Python function is called back
                _executables[key] = executable
            if len(_executables) > _CACHED_EXECUTABLES:
                _executables.popitem(last=False)
        return executable


def _operations(executable: Any) -> float:
    memory = executable.memory_analysis()
    if memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes > _LIGHT_BYTES:
        return math.inf
    costs = executable.cost_analysis()
    return float(abs(costs.get("flops", 0)) + 20 * abs(costs.get("transcendentals", 0)))


def signature(leaves: list[Any]) -> Hashable:
    return tuple([(leaf.shape, leaf.dtype) for leaf in leaves])


def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
