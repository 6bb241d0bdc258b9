import os
import threading
from contextlib import contextmanager

import pytest

import fedexec as fx
from tests.regression import DATA, SITES, held, site
from tests.support import STACKS, eventually
from tests.workers import Workers, addresses


@contextmanager
def leaking_nothing(build):
    threads = set(threading.enumerate())
    with build() as runtime:
        yield runtime
        eventually(lambda: runtime.stats()["live_ids"] == 0)  # while open: closing would hide a leak
    eventually(lambda: set(threading.enumerate()) <= threads)


@pytest.fixture(params=STACKS)
def every_runtime(request):
    with leaking_nothing(STACKS[request.param]) as runtime:
        yield runtime


@pytest.fixture(params=["eager", "tree"])
def runtime(request):
    """The reference stack, and the one that has every kind of local executor."""
    with leaking_nothing(STACKS[request.param]) as runtime:
        yield runtime


@pytest.fixture(scope="session", autouse=True)
def _own_config_folder(tmp_path_factory):
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(scope="session")
def pair():
    """Two workers that hold no data, and that no test may harm."""
    with Workers() as start:
        yield start("--name", "left"), start("--name", "right")


@pytest.fixture
def remote(pair):
    with leaking_nothing(lambda: fx.remote(addresses(*pair))) as runtime:
        yield runtime


@pytest.fixture(scope="session")
def holders(tmp_path_factory):
    """Two workers that hold the regression task and allow everything, and that no test may harm."""
    folder = tmp_path_factory.mktemp("holders")
    with Workers() as start:
        yield [start(*site(folder, name), "--allow-collect", "--state-dir", folder / name) for name in SITES]


@pytest.fixture(params=["local", pytest.param("held", marks=pytest.mark.slow)])
def data(request):
    """The regression task, with a runtime entered: in this process, or on the workers that hold it."""
    if request.param == "local":
        with leaking_nothing(STACKS["two children"]):
            yield DATA
    else:
        with fx.remote(addresses(*request.getfixturevalue("holders"))) as runtime:
            yield held(runtime)


@pytest.fixture
def start():
    """Starts workers that end with the test."""
    with Workers() as workers:
        yield workers
