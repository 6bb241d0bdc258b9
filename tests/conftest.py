import threading

import pytest

from tests.support import STACKS, eventually


def checked(name):
    threads = set(threading.enumerate())
    with STACKS[name]() as runtime:
        yield runtime
        eventually(lambda: runtime.stats()["live_ids"] == 0)  # while open: closing would hide a leak
    eventually(lambda: set(threading.enumerate()) <= threads)


@pytest.fixture(params=STACKS)
def every_runtime(request):
    yield from checked(request.param)


@pytest.fixture(params=["eager", "tree"])
def runtime(request):
    """The reference stack, and the one that has every kind of executor."""
    yield from checked(request.param)
