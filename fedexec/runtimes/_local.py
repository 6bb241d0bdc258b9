"""Stacks that run in this process."""

import threading
from collections.abc import Iterable

from fedexec.executors import ComposingExecutor, EagerExecutor
from fedexec.executors._stacks import MOST_LEAVES, default_children, local_stack
from fedexec.language._errors import bad_data, misuse
from fedexec.runtimes._runtime import Runtime


def local(children: int | None = None, *, eager: bool = False) -> Runtime:
    """A runtime in this process.

    Args:
        children: How many children share the clients. The default is one for each usable core, or for each
            accelerator. 0 is one federating executor, with no composing one.
        eager: Run op by op and client by client on real values, so that `print` and `breakpoint()` work in local
            functions. The default is then no children.
    """
    if children is None:
        children = 0 if eager else default_children()
    if isinstance(children, bool) or not isinstance(children, int) or not 0 <= children <= MOST_LEAVES:
        raise bad_data(f"fx.local got children={children!r}", f"Pass an integer from 0 to {MOST_LEAVES}.")
    return Runtime(local_stack(((),) * children), eager=eager)


def compose(runtimes: Iterable[Runtime]) -> Runtime:
    """A runtime whose children are `runtimes`, which it closes. It is eager if all of them are."""
    children = list(runtimes) if isinstance(runtimes, Iterable) else []
    if not children or not all(isinstance(child, Runtime) for child in children):
        raise misuse("fx.compose needs a list of runtimes", "Write fx.compose([fx.local(), fx.local()]), say.")
    return _Composed(children)


class _Composed(Runtime):
    def __init__(self, children: list[Runtime]) -> None:
        executor = ComposingExecutor(EagerExecutor(), [child.executor for child in children])
        super().__init__(executor, eager=all(child.eager for child in children))
        self._children = children

    def close(self) -> None:
        super().close()
        for child in self._children:
            child.close()


_default: list[Runtime] = []
_default_lock = threading.Lock()


def default_runtime() -> Runtime:
    """The runtime of calls outside any `with`. It is built on first use."""
    with _default_lock:
        if not _default:
            _default.append(local())
        return _default[0]
