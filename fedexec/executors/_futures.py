"""Values that may not exist yet, and the threads that make them.

A value that is ready stands for itself, since most are, and a `Future` costs more than most operations.
"""

import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from fedexec.language._errors import ExecutionError

Eventual = Any
"""A value, or a `Future` of one."""

_JOIN_SECONDS = 0.25


def result_of(eventual: Eventual) -> Any:
    return eventual.result() if isinstance(eventual, Future) else eventual


def after(inputs: Sequence[Eventual], function: Callable[..., Eventual]) -> Eventual:
    """`function(*inputs)`, once they all exist. It must not block. The first failure, of any of them, is the result."""
    pending = [item for item in inputs if isinstance(item, Future) and not item.done()]
    if not pending:
        return _attempt(lambda: function(*map(result_of, inputs)))
    outcome: Future[Any] = Future()
    # Futures keep their callbacks for good, so the callback lets go of the inputs itself.
    waiting = [(inputs, function)]
    remaining = iter(range(len(pending) - 1, -1, -1))

    def arrive(future: Future[Any]) -> None:
        failure = future.exception()
        if next(remaining) == 0 or failure:
            with suppress(IndexError):  # an earlier failure has taken them
                _settle(outcome, _resume(*waiting.pop(), future if failure else None))

    for item in inputs:
        if isinstance(item, Future) and item.done() and item.exception():
            return item
    for item in pending:
        item.add_done_callback(arrive)
    return outcome


def _resume(inputs: Sequence[Eventual], function: Callable[..., Eventual], failed: Future[Any] | None) -> Eventual:
    return failed or _attempt(lambda: function(*map(result_of, inputs)))


def _attempt(function: Callable[[], Eventual], catching: type[BaseException] = Exception) -> Eventual:
    try:
        return function()
    except catching as error:
        # The traceback's frames would keep ids alive. The error's cause still has its own.
        return _failed(error.with_traceback(None) if isinstance(error, ExecutionError) else error)


def _failed(error: BaseException) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _settle(future: Future[Any], eventual: Eventual) -> None:
    if isinstance(eventual, Future):
        eventual.add_done_callback(lambda done: _copy(done, future))
    else:
        with suppress(InvalidStateError):  # its pool has closed
            future.set_result(eventual)


def _copy(source: Future[Any], target: Future[Any]) -> None:
    with suppress(InvalidStateError):
        if failure := source.exception():
            target.set_exception(failure)
        else:
            target.set_result(source.result())


class Pool:
    """Up to `size` threads, started as needed.

    They are daemons, unlike `ThreadPoolExecutor`'s: XLA cannot be interrupted inside one client, and that must not
    keep the interpreter from exiting.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._tasks: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._stop = weakref.finalize(self, self._tasks.put, None)

    def submit(self, function: Callable[[], Eventual]) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if not self._stop.alive:
                raise _closed()
            self._unfinished.add(future)
            if len(self._threads) < min(len(self._unfinished), self._size):
                arguments = (self._tasks, self._unfinished)
                self._threads.append(threading.Thread(target=_work, args=arguments, name=self._name, daemon=True))
                self._threads[-1].start()
            self._tasks.put([function, future])
        return future

    def close(self) -> None:
        """Fails what is unfinished, and joins the threads, except any that is held up inside XLA."""
        with self._lock:
            self._stop()
        for future in self._unfinished.copy():
            _settle(future, _failed(_closed()))
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))


def _work(tasks: queue.SimpleQueue[list[Any] | None], unfinished: set[Future[Any]]) -> None:
    while task := tasks.get():
        future = task.pop()
        # The function, and the ids that it holds, go before anyone hears of the result.
        result = None if future.done() else _attempt(task.pop(), BaseException)
        unfinished.discard(future)
        _settle(future, result)
        del task, future, result
    tasks.put(None)


def _closed() -> ExecutionError:
    return ExecutionError("The executor is closed. Build a new runtime.")
