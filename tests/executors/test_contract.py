"""What every executor promises."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

import fedexec as fx
from fedexec.executors import (
    IDENTITY,
    Cohort,
    ComposingExecutor,
    EagerExecutor,
    Executor,
    FederatingExecutor,
    Intrinsic,
    LocalFunction,
    ServerValue,
)
from fedexec.rpc import Address, Credentials, RemoteExecutor, dial_workers
from tests.support import assert_close, eventually
from tests.workers import addresses


def composing(*children):
    return ComposingExecutor(EagerExecutor(), children)


PLACING = {
    "federating": lambda: FederatingExecutor(EagerExecutor()),
    "composing": lambda: composing(FederatingExecutor(), FederatingExecutor()),
    "nested": lambda: composing(composing(*[FederatingExecutor() for _ in range(5)]), FederatingExecutor()),
    "federating server": lambda: ComposingExecutor(FederatingExecutor(), [FederatingExecutor()]),
    "remote": lambda pair: RemoteExecutor(dial_workers([Address.parse(pair[0].address)], Credentials())),
    "composing over remote": lambda pair: fx.remote(addresses(*pair)).executor,
}
EXECUTORS = {"eager": EagerExecutor} | PLACING


def checked(request):
    workers = [request.getfixturevalue("pair")] if "remote" in request.param else []
    threads, executor = set(threading.enumerate()), EXECUTORS[request.param](*workers)
    yield executor
    eventually(lambda: executor.stats()["live_ids"] == 0)
    executor.close()
    eventually(lambda: set(threading.enumerate()) <= threads)


@pytest.fixture(params=EXECUTORS)
def executor(request):
    yield from checked(request)


@pytest.fixture(params=PLACING)
def placing(request):
    yield from checked(request)


def call(executor, function, *arguments):
    ids = [a if isinstance(a, fx.executors.OwnedId) else executor.create_value(a) for a in arguments]
    return executor.create_call(executor.create_value(function), executor.create_struct(ids))


def gated(gate, function=lambda x: x):
    def wait_then(*arguments):
        assert gate.wait(30)
        return function(*arguments)

    return LocalFunction(wait_then, interpret=True)


def explode(*arguments):
    raise ValueError("boom")


def test_values_structs_selections_and_calls(executor):
    assert isinstance(executor, Executor)
    two, three = executor.create_value(np.int32(2)), executor.create_value({"x": np.float32([3])})
    struct = executor.create_struct({"a": two, "b": executor.create_struct([three, two])})
    assert executor.materialize(struct) == {"a": 2, "b": ({"x": [3]}, 2)}
    pair = call(executor, lambda a, b: (a + b["x"], a), two, three)
    assert executor.wait(pair) is None
    assert executor.materialize(executor.create_selection(pair, 0)) == 5
    assert executor.materialize(executor.create_selection(pair, (1, 1))) == (2, 2)
    assert executor.materialize(executor.create_selection(struct, "a")) == 2
    assert executor.materialize(executor.create_call(executor.create_value(jnp.negative), two)) == -2
    assert executor.materialize(executor.create_call(executor.create_value(lambda: 7), None)) == 7


def test_a_value_is_copied_on_entry(executor):
    array = np.ones(64, np.float32)
    held = executor.create_value(array)
    array[:] = 0
    assert executor.materialize(held).sum() == 64


def test_creation_returns_at_once_and_freeing_an_input_disturbs_nothing(executor):
    gate = threading.Event()
    with executor.create_value(1) as one, call(executor, gated(gate), one) as slow:
        dependent = call(executor, lambda x: x + 1, slow)
    assert executor.materialize(call(executor, jnp.negative, 5)) == -5
    gate.set()
    assert executor.materialize(dependent) == 2


def test_a_failure_reaches_every_waiter_and_every_dependent_id(executor):
    gate = threading.Event()
    failed = call(executor, gated(gate, explode), 1)
    dependents = [
        failed,
        executor.create_struct([failed]),
        executor.create_selection(failed, 0),
        call(executor, abs, failed),
    ]
    with ThreadPoolExecutor(8) as pool:
        waiters = [pool.submit(get, one) for one in dependents for get in (executor.wait, executor.materialize)]
        gate.set()
    for waiter in waiters:
        assert isinstance(waiter.exception(), fx.ExecutionError)
        assert "boom" in str(waiter.exception())
    with pytest.raises(fx.ExecutionError, match="boom"):
        executor.wait(call(executor, abs, failed))
    assert executor.materialize(call(executor, abs, -1)) == 1
    for one in dependents:
        one.release()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda e: e.create_selection(e.create_value((1, 2)), 2), "no element 2"),
        (lambda e: e.create_selection(e.create_value(1), 0), "Only a struct"),
        (lambda e: e.create_call(e.create_value(1), e.create_value(1)), "needs a.* function"),
        (lambda e: e.create_value("text"), "numbers"),
        (lambda e: call(e, abs, 2**40), "x64"),
    ],
)
def test_bad_requests_fail_on_their_id(executor, make, message):
    with make(executor) as failed, pytest.raises(fx.Error, match=message):
        executor.wait(failed)


def test_ids_are_freed_in_three_ways_and_never_reused(executor):
    keys = []
    with executor.create_value(1) as scoped:
        released, collected = executor.create_value(2), executor.create_value(3)
        keys += [scoped.key, released.key, collected.key]
        assert executor.stats()["live_ids"] == 3
    released.release()
    released.release()
    del collected
    assert executor.stats()["live_ids"] == 0
    assert executor.create_value(4).key not in keys
    with pytest.raises(TypeError, match="one owner"):
        copy.copy(scoped)


def test_freed_and_foreign_ids_are_errors(executor):
    live, freed, foreign = executor.create_value(abs), executor.create_value(1), EagerExecutor().create_value(1)
    executor.dispose(freed)
    uses = [executor.wait, executor.materialize, executor.dispose, lambda x: executor.create_struct([x])]
    for use in [*uses, lambda x: executor.create_selection(x, 0), lambda x: executor.create_call(live, x)]:
        for bad, message in [(freed, "freed"), (foreign, "foreign"), (0, "foreign")]:
            with pytest.raises(fx.ExecutionError, match=message):
                use(bad)


def test_closing_fails_the_calls_under_way(executor):
    gate = threading.Event()
    with call(executor, gated(gate), 1) as slow:
        executor.close()
        for held in (slow, call(executor, abs, 1)):
            with pytest.raises(fx.ExecutionError, match="closed"):
                executor.wait(held)
    gate.set()


CLIENTS = fx.at_clients([1, 2, 3], ids=["a", "b", "c"])


def intrinsic(name):
    return Intrinsic(f"federated_{name}", CLIENTS.cohort)


def test_the_primitive_intrinsics(placing):
    ten = call(placing, intrinsic("broadcast"), call(placing, Intrinsic("federated_map"), abs, ServerValue(-10)))
    pairs = call(placing, intrinsic("map"), lambda a, b: {"sum": a + b, "own": a}, CLIENTS, ten)
    sums = placing.create_selection(pairs, "sum")
    placing.wait(sums)
    assert (list(placing.materialize(ten)), placing.materialize(sums).ids) == ([10] * 3, ["a", "b", "c"])
    assert_close(placing.materialize(call(placing, intrinsic("collect"), sums)).value, np.int32([11, 12, 13]))
    for name in ("aggregate", "secure_sum"):
        assert placing.materialize(
            call(placing, intrinsic(name), sums, 0, jnp.add, jnp.add, jnp.negative)
        ) == ServerValue(-36)
    rows = call(placing, intrinsic("select"), lambda key, table: table[key], CLIENTS, ServerValue(np.arange(4) * 5))
    assert list(placing.materialize(rows)) == [5, 10, 15]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (intrinsic("aggregate"), (CLIENTS, 0, jnp.add, jnp.add), "takes 5 argument.*got 4"),
        (intrinsic("aggregate"), (CLIENTS, 0, jnp.add, jnp.add, IDENTITY, 0), "takes 5 argument.*got 6"),
        (
            intrinsic("aggregate"),
            (ServerValue(1), 0, jnp.add, jnp.add, IDENTITY),
            "at the clients, but got a value at the server",
        ),
        (intrinsic("aggregate"), (1, 0, jnp.add, jnp.add, IDENTITY), "at the clients, but got an unplaced"),
        (intrinsic("aggregate"), (CLIENTS, 0, ServerValue(jnp.add), jnp.add, IDENTITY), "unplaced local function"),
        (intrinsic("aggregate"), (CLIENTS, ServerValue(0), jnp.add, jnp.add, IDENTITY), "`zero`.*unplaced"),
        (Intrinsic("federated_aggregate", Cohort(2)), (CLIENTS, 0, jnp.add, jnp.add, IDENTITY), "another cohort"),
        (intrinsic("aggregate"), (CLIENTS, 0, explode, jnp.add, IDENTITY), "boom"),
        (intrinsic("aggregate"), (CLIENTS, 0, jnp.add, explode, IDENTITY), "boom"),
        (intrinsic("aggregate"), (CLIENTS, 0, jnp.add, jnp.add, explode), "boom"),
        (intrinsic("map"), (explode, CLIENTS), "boom"),
        (intrinsic("broadcast"), (CLIENTS,), "at the server"),
        (Intrinsic("federated_broadcast"), (ServerValue(1),), "cohort"),
        (intrinsic("magic"), (), "no intrinsic"),
        (abs, (CLIENTS,), "unplaced values"),
    ],
)
def test_bad_intrinsic_calls_fail_on_their_id(placing, function, arguments, message):
    with call(placing, function, *arguments) as failed:
        for get in (placing.wait, placing.materialize):
            with pytest.raises(fx.ExecutionError, match=message):
                get(failed)
