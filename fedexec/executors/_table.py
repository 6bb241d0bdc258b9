"""The table of values that an executor holds for its callers.

Each id has one owner and is never reused. Releasing an id does not disturb calls that already took it as input,
since they hold the value itself.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedexec.executors._futures import Eventual, Pool, after, attempt, result_of, without_ids
from fedexec.executors._protocol import Executor, Index, OwnedId, close_all, stats_of
from fedexec.language._errors import ExecutionError, user_source

_MISSING = object()


class TableExecutor(ABC):
    """The `Executor` protocol, for subclasses that say what their values are."""

    def __init__(self, threads: int, below: Sequence[Executor] = ()) -> None:
        self._pool = Pool(f"fedexec {type(self).__name__}", threads)
        self._below = tuple({id(executor): executor for executor in below}.values())
        self._table: dict[int, Eventual] = {}
        self._keys = itertools.count()

    def create_value(self, value: Any) -> OwnedId:
        return self._own(attempt(self._embed, value))

    def create_struct(self, elements: Sequence[OwnedId] | Mapping[str, OwnedId]) -> OwnedId:
        if isinstance(elements, Mapping):
            names = list(elements)
            return self._derive(list(elements.values()), lambda *x: self._struct(dict(zip(names, x, strict=True))))
        return self._derive(elements, lambda *parts: self._struct(parts))

    def create_selection(self, source: OwnedId, index: Index) -> OwnedId:
        return self._derive([source], lambda value: self._select(value, index))

    def create_call(self, function: OwnedId, argument: OwnedId | None = None) -> OwnedId:
        if argument is None:
            return self._derive([function], lambda callee: self._call(callee, self._struct(())))
        return self._derive([function, argument], self._call)

    def wait(self, value_id: OwnedId) -> None:
        self._when_ready(value_id, self._wait)

    def materialize(self, value_id: OwnedId) -> Any:
        return self._when_ready(value_id, lambda value: result_of(self._fetch(value)))

    def fetch(self, value_id: OwnedId) -> Eventual:
        """As `materialize`, but with no thread waiting for it."""
        return after([self._look_up(value_id)], self._fetch)

    def dispose(self, value_id: OwnedId) -> None:
        self._look_up(value_id)
        value_id.mark_released()
        self._table.pop(value_id.key, None)

    def stats(self) -> dict[str, int]:
        """Totals over this executor and all below it."""
        totals = stats_of(*self._below)
        totals["live_ids"] += len(self._table)
        return totals

    def close(self) -> None:
        """Ends this executor and all below it. Calls that are under way fail."""
        close_all(*self._below)
        self._pool.close()

    @abstractmethod
    def _embed(self, value: Any) -> Eventual: ...

    @abstractmethod
    def _struct(self, elements: tuple[Any, ...] | dict[str, Any]) -> Any: ...

    @abstractmethod
    def _select(self, source: Any, index: Index) -> Eventual: ...

    @abstractmethod
    def _call(self, function: Any, argument: Any) -> Eventual: ...

    @abstractmethod
    def _wait(self, value: Any) -> None: ...

    @abstractmethod
    def _fetch(self, value: Any) -> Eventual:
        """`value` in this process, without blocking."""

    def _when_ready(self, value_id: OwnedId, function: Callable[[Any], Any]) -> Any:
        try:
            return function(result_of(self._look_up(value_id)))
        except BaseException as error:
            without_ids(error)
            raise

    def _derive(self, inputs: Sequence[OwnedId], function: Callable[..., Eventual]) -> OwnedId:
        return self._own(after([self._look_up(value_id) for value_id in inputs], function))

    def _own(self, value: Eventual) -> OwnedId:
        key = next(self._keys)
        self._table[key] = value
        return OwnedId(self, key)

    def _look_up(self, value_id: OwnedId) -> Eventual:
        if getattr(value_id, "executor", None) is not self:
            raise ExecutionError(
                f"{value_id!r} is foreign to this executor ({user_source()}). Use the one that made it."
            )
        value = self._table.get(value_id.key, _MISSING)
        if value is _MISSING:
            raise ExecutionError(f"{value_id!r} was freed ({user_source()}). Keep it until its last use.")
        return value
