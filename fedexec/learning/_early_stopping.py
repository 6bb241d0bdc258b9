"""When to end a run early. It depends on the history alone, so a resumed run stops where an unbroken one would."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from fedexec import language as fx
from fedexec.aggregators._aggregator import require_count, require_number


@dataclass(frozen=True)
class EarlyStopping:
    """Stops once `patience` readings of `metric` in a row have not beaten the best by more than `min_delta`.

    `mode` says whether the best is the `"min"` or the `"max"`.
    """

    metric: str = "eval_loss"
    patience: int = 3
    mode: Literal["min", "max"] = "min"
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        require_count("patience", self.patience)
        require_number("min_delta", self.min_delta, "a number of at least 0", lambda x: x >= 0)
        if self.mode not in ("min", "max"):
            raise fx.DataError(f'`mode` must be "min" or "max", but is {self.mode!r}.')

    def watcher(self) -> Callable[[dict[str, Any]], bool]:
        """A function that takes each round's metrics in turn, and says whether to stop."""
        best, waited = math.inf, 0

        def should_stop(metrics: dict[str, Any]) -> bool:
            nonlocal best, waited
            if self.metric in metrics:
                value = metrics[self.metric] * (1 if self.mode == "min" else -1)
                best, waited = (value, 0) if value < best - self.min_delta else (best, waited + 1)
            return waited >= self.patience

        return should_stop
