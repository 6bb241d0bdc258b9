"""The executor at the bottom of every stack: unplaced functions on one XLA device."""

from typing import Any

from fedexec.compiler import ClientLoop, Device, LocalFunction
from fedexec.executors._futures import Eventual
from fedexec.executors._protocol import Index
from fedexec.executors._table import TableExecutor
from fedexec.executors._unplaced import embed, pick
from fedexec.executors._values import BroadcastValue, Intrinsic, ServerValue
from fedexec.language._errors import ExecutionError

_CONCURRENT_CALLS = 64  # a cancelled call keeps its thread until its running client ends


class EagerExecutor(TableExecutor):
    """Runs each call on `device` (by default JAX's first) as soon as its inputs exist."""

    def __init__(self, device: Any = None) -> None:
        super().__init__(_CONCURRENT_CALLS)
        self._device = Device(device)

    def stats(self) -> dict[str, int]:
        return super().stats() | {"compilations": self._device.compilations}

    def _embed(self, value: Any) -> Any:
        if isinstance(value, Intrinsic | ServerValue | BroadcastValue):
            raise ExecutionError(
                f"An EagerExecutor knows no placements, but got a {type(value).__name__}. "
                "Wrap it in a FederatingExecutor."
            )
        return embed(value)

    def _struct(self, elements: Any) -> Any:
        return elements

    def _select(self, source: Any, index: Index) -> Any:
        return pick(source, index)

    def _call(self, function: Any, argument: Any) -> Eventual:
        if not isinstance(function, LocalFunction | ClientLoop):
            raise ExecutionError(f"create_call needs a function, but got a {type(function).__name__}.")
        arguments = argument if type(argument) is tuple else (argument,)
        if function.is_light() and self._pool.is_open:
            return self._run(function, arguments)
        return self._pool.submit(lambda: self._run(function, arguments))

    def _run(self, function: LocalFunction | ClientLoop, arguments: tuple[Any, ...]) -> Any:
        local = function.function if isinstance(function, ClientLoop) else function
        try:
            with local.running():
                if isinstance(function, ClientLoop):
                    return function.run(self._device, *arguments)
                return self._device.run(function, None, function, *arguments)
        except Exception as error:
            raise ExecutionError(f"{local.origin} failed: {type(error).__name__}: {error}") from error

    def _wait(self, value: Any) -> None:
        pass

    def _fetch(self, value: Any) -> Any:
        return value
