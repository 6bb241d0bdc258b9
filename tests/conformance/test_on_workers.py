"""The conformance cases, on stacks of real worker processes."""

import pytest

import fedexec as fx
from tests.conformance.test_cases import CASES, check_case
from tests.support import eventually
from tests.workers import Workers, addresses


def dialling(start, pair):
    runtime = fx.listen("127.0.0.1:0", workers=2)
    for _ in range(2):
        start(connect=runtime.address)
    return runtime


def tree(start, pair):
    relay = start("--child", pair[0].address, "--child", pair[1].address)
    return fx.remote(addresses(relay, pair[0]))


STACKS = {
    "two workers": lambda start, pair: fx.remote(addresses(*pair)),
    "dialling": dialling,
    "tree": tree,
    "mixed": lambda start, pair: fx.compose(
        [fx.remote(pair[0].address), fx.local(children=2), fx.remote(pair[1].address)]
    ),
}


@pytest.mark.parametrize(
    "stack", ["two workers", *[pytest.param(name, marks=pytest.mark.slow) for name in [*STACKS][1:]]]
)
def test_every_case(stack, pair):
    with Workers() as start, STACKS[stack](start, pair) as runtime:
        for name in CASES:
            try:
                check_case(name)
            except BaseException as error:
                error.add_note(f"in the case {name!r}")
                raise
        eventually(lambda: runtime.stats()["live_ids"] == 0)
