"""Values that may not exist yet, and the threads that make them.

A value that is ready stands for itself, since most are, and a `Future` costs more than most operations.
"""

import atexit
import copy
import queue
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from fedexec.language._errors import Error, ExecutionError

Eventual = Any
"""A value, or a `Future` of one."""

_JOIN_SECONDS = 0.25
_EXIT_SECONDS = 1.5

_working: set[int] = set()


def result_of(eventual: Eventual) -> Any:
    if not isinstance(eventual, Future):
        return eventual
    failure = eventual.exception()
    if isinstance(failure, Error):
        # Raising the stored one would tie the waiter's frames, and the ids in them, to the table.
        raise copy.copy(failure) from failure.__cause__
    return eventual.result()


def after(inputs: Sequence[Eventual], function: Callable[..., Eventual]) -> Eventual:
    """`function(*inputs)`, once they all exist. It must not block. The first failure, of any of them, is the result."""
    futures = [item for item in inputs if type(item) is Future]
    if not futures:
        return attempt(function, *inputs)
    outcome: Future[Any] = Future()
    # Futures keep their callbacks for good, so the callback lets go of the inputs itself.
    waiting = [lambda: function(*map(result_of, inputs))]
    remaining = iter(range(len(futures) - 1, -1, -1))

    def arrive(future: Future[Any]) -> None:
        failed = future.exception() is not None
        if next(remaining) == 0 or failed:
            try:
                resume = waiting.pop()
            except IndexError:  # an earlier failure has settled it
                return
            result = future if failed else attempt(resume)
            del resume
            _settle(outcome, result)

    for future in futures:
        future.add_done_callback(arrive)
    return outcome


def attempt(function: Callable[..., Eventual], *arguments: Any, catching: type[BaseException] = Exception) -> Eventual:
    """The result of the call, or its failure as a future."""
    try:
        return function(*arguments)
    except catching as error:
        return _failed(without_ids(error))


def without_ids(error: BaseException) -> BaseException:
    """`error`, rid of the frames that would keep ids alive for as long as it is kept. Its cause keeps its own."""
    traceback.clear_frames(error.__traceback__)
    return error.with_traceback(None) if isinstance(error, ExecutionError) else error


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

    @property
    def is_open(self) -> bool:
        return self._stop.alive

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
        _working.add(threading.get_ident())
        # The function, and the ids that it holds, go before anyone hears of the result.
        result = None if future.done() else attempt(task.pop(), catching=BaseException)
        unfinished.discard(future)
        _settle(future, result)
        del task, future, result
        _working.discard(threading.get_ident())
    tasks.put(None)


@atexit.register
def _let_cancelled_work_end() -> None:
    # A daemon thread that comes back from XLA while the interpreter shuts down aborts the process.
    deadline = time.monotonic() + _EXIT_SECONDS
    while _working and time.monotonic() < deadline:
        time.sleep(0.01)


def _closed() -> ExecutionError:
    return ExecutionError("The executor is closed. Build a new runtime.")
