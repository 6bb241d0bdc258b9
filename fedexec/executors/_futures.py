"""Values that may not exist yet, and the threads that make them.

A value that is ready stands for itself, since most are, and a `Future` costs more than most operations.
"""

import atexit
import copy
import queue
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from fedexec.language._errors import Error, ExecutionError

Eventual = Any
"""A value, or a `Future` of one."""

_JOIN_SECONDS = 0.25
_EXIT_SECONDS = 1.5

_working: set[int] = set()


class Future:
    """A value or a failure, to come. The first to be set counts.

    `concurrent.futures.Future` takes a condition for every operation, which shows in the time of a small call.
    """

    __slots__ = ("_callbacks", "_lock", "failure", "value")

    def __init__(self) -> None:
        self.value: Any = None
        self.failure: BaseException | None = None
        self._callbacks: list[Callable[[Future], object]] | None = []
        self._lock = threading.Lock()

    def done(self) -> bool:
        return self._callbacks is None

    def set(self, value: Any = None, failure: BaseException | None = None) -> None:
        with self._lock:
            callbacks = self._callbacks
            if callbacks is None:
                return
            self.value, self.failure, self._callbacks = value, failure, None
        while callbacks:
            callbacks.pop(0)(self)

    def when_done(self, callback: Callable[["Future"], object]) -> None:
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(callback)
                return
        callback(self)

    def wait(self) -> None:
        if not self.done():
            gate = threading.Lock()
            gate.acquire()
            self.when_done(lambda _: gate.release())
            gate.acquire()


def result_of(eventual: Eventual) -> Any:
    if not isinstance(eventual, Future):
        return eventual
    eventual.wait()
    failure = eventual.failure
    if isinstance(failure, Error):
        # Raising the stored one would tie the waiter's frames, and the ids in them, to the table.
        raise copy.copy(failure) from failure.__cause__
    if failure:
        raise failure
    return eventual.value


def after(inputs: Sequence[Eventual], function: Callable[..., Eventual]) -> Eventual:
    """`function(*inputs)`, once they all exist. It must not block. The first failure, of any of them, is the result."""
    futures = [item for item in inputs if type(item) is Future]
    if not futures:
        return attempt(function, *inputs)
    outcome = Future()
    # The inputs are let go before anyone hears of the result.
    waiting = [lambda: function(*map(result_of, inputs))]
    remaining = iter(range(len(futures) - 1, -1, -1))

    def arrive(future: Future) -> None:
        failed = future.failure is not None
        if next(remaining) == 0 or failed:
            try:
                resume = waiting.pop()
            except IndexError:  # an earlier failure has settled it
                return
            result = future if failed else attempt(resume)
            del resume
            _settle(outcome, result)

    for future in futures:
        future.when_done(arrive)
    return outcome


def attempt(function: Callable[..., Eventual], *arguments: Any) -> Eventual:
    """The result of the call, or its failure as a future."""
    being_handled = sys.exception()
    try:
        return function(*arguments)
    except Exception as error:
        # These frames lead up to our callers', which hold ids. Keep the trail as text.
        link: BaseException | None = error
        while link is not None and link is not being_handled:
            if not isinstance(link, Error):
                link.add_note("".join(["Raised at:\n", *traceback.format_tb(link.__traceback__)]).rstrip())
            link = link.with_traceback(None).__cause__ or link.__context__
        return _failed(error)


def _attempt_on_own_thread(function: Callable[[], Eventual]) -> Eventual:
    try:
        return function()
    except BaseException as error:
        return _failed(without_ids(error))


def without_ids(error: BaseException) -> BaseException:
    """`error`, rid of the frames that would keep ids alive for as long as it is kept. Its cause keeps its own."""
    traceback.clear_frames(error.__traceback__)
    return error.with_traceback(None) if isinstance(error, ExecutionError) else error


def _failed(error: BaseException) -> Future:
    future = Future()
    future.set(failure=error)
    return future


def _settle(future: Future, eventual: Eventual) -> None:
    if isinstance(eventual, Future):
        eventual.when_done(lambda done: future.set(done.value, done.failure))
    else:
        future.set(eventual)


class Pool:
    """Up to `size` threads, started as needed.

    They are daemons, unlike `ThreadPoolExecutor`'s: XLA cannot be interrupted inside one client, and that must not
    keep the interpreter from exiting.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._tasks: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._unfinished: set[Future] = set()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._stop = weakref.finalize(self, self._tasks.put, None)

    @property
    def is_open(self) -> bool:
        return self._stop.alive

    def submit(self, function: Callable[[], Eventual]) -> Future:
        future = Future()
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


def _work(tasks: queue.SimpleQueue[list[Any] | None], unfinished: set[Future]) -> None:
    while task := tasks.get():
        future = task.pop()
        _working.add(threading.get_ident())
        # The function, and the ids that it holds, go before anyone hears of the result.
        result = None if future.done() else _attempt_on_own_thread(task.pop())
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
