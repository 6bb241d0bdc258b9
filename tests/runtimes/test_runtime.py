import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fedexec as fx
from tests.executors.doubles import Recording
from tests.support import assert_close, eventually, ragged, run

FLOATS = fx.at_clients([1.0, 2.0, 4.0])
total = fx.federated_computation(fx.federated_sum)


def test_the_innermost_with_is_current_and_the_outermost_closes():
    outer, inner = fx.Runtime(Recording()), fx.Runtime(Recording())
    with outer:
        with inner, outer:
            total(FLOATS)
        assert (len(outer.executor.calls), len(inner.executor.calls)) == (1, 0)
        thread = threading.Thread(target=total, args=[FLOATS])
        thread.start()
        thread.join()
        total(FLOATS)
        assert len(outer.executor.calls) == 2
    for use in (lambda: outer.run(total, FLOATS), inner.__enter__):
        with pytest.raises(fx.ExecutionError, match="closed"):
            use()
    assert total(FLOATS) == 7


def test_compose_closes_its_children():
    child = fx.local(children=1)
    fx.compose([child, fx.local(eager=True)]).close()
    with pytest.raises(fx.ExecutionError, match="closed"):
        child.run(total, FLOATS)


def test_a_runtime_that_is_dropped_ends_its_threads():
    threads = set(threading.enumerate())
    assert fx.local(children=2).run(total, FLOATS) == 7
    eventually(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize(
    "build",
    [
        lambda: fx.local(-1),
        lambda: fx.local(10**6),
        lambda: fx.compose([]),
        lambda: fx.compose([1]),
        lambda: fx.Runtime(1),
    ],
)
def test_bad_stacks_are_refused(build):
    with pytest.raises(fx.Error, match=r"fx\.(local|compose|Runtime)"):
        build()


def test_stats():
    with fx.local(children=3) as runtime:
        run(lambda x: fx.federated_map(lambda v: v * 0.123456, x), FLOATS)
        assert runtime.stats()["compilations"] == 1
        assert runtime.stats().keys() >= {"live_ids", "round_trips", "bytes_sent", "bytes_received"}


def test_many_threads_share_a_runtime(runtime):
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: runtime.run(total, fx.at_clients(stacked=np.arange(n))), range(64))
    assert list(results) == [n * (n - 1) // 2 for n in range(64)]


def test_it_works_inside_a_running_event_loop():
    async def main():
        with fx.local():
            return total(FLOATS), await asyncio.to_thread(total, FLOATS)

    assert asyncio.run(main()) == (7, 7)


def test_the_eager_stack_calls_python_on_real_values(capsys):
    def shown(rows):
        return fx.sequence_reduce(rows, 0.0, lambda carry, row: print("row", row) or carry + row)

    computation = fx.federated_computation(lambda x: fx.federated_sum(fx.federated_map(shown, x)))
    computation.trace(ragged([1, 2], [3]))
    capsys.readouterr()
    assert fx.local(eager=True).run(computation, ragged([1, 2], [3])) == 6
    assert capsys.readouterr().out == "row 1.0\nrow 2.0\nrow 3.0\n"


def test_each_call_carries_its_callers_settings(runtime):
    def draw(x):
        return jax.random.uniform(jax.random.key(0), (3,)) * x

    computation = fx.federated_computation(lambda x: fx.federated_sum(fx.federated_map(draw, x)))
    results = []
    for setting in (
        jax.enable_x64(False),
        jax.enable_x64(True),
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
    ):
        with setting:
            results.append(np.asarray(computation(FLOATS)))
            assert_close(results[-1], draw(7.0))
    assert len({result.tobytes() for result in results}) == 4


@fx.federated_computation
def busy(steps):
    def spin(count):
        return lax.fori_loop(0, count, lambda _, m: jnp.tanh(m @ m), jnp.ones((64, 64))).sum()

    return fx.federated_sum(fx.federated_map(spin, steps))


HOURS_OF_WORK = fx.at_clients(stacked=np.full(10**6, 5000, np.int32))


@pytest.mark.parametrize("how", ["Ctrl-C", "close"])
def test_a_cancelled_call_stops_its_clients(how):
    runtime, warm = fx.local(children=2), fx.at_clients(stacked=np.zeros(10**6, np.int32))
    runtime.run(busy, warm)
    threads = set(threading.enumerate())
    cancel = (
        runtime.close if how == "close" else lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, cancel).start()
    try:
        with pytest.raises(fx.ExecutionError if how == "close" else KeyboardInterrupt):
            runtime.run(busy, HOURS_OF_WORK)
    finally:
        signal.signal(signal.SIGINT, previous)
    eventually(lambda: runtime.stats()["live_ids"] == 0)
    if how == "Ctrl-C":
        assert float(runtime.run(busy, warm)) == 64 * 64 * 10**6
        runtime.close()
    eventually(lambda: not [t for t in threading.enumerate() if t not in threads and t.name.startswith("fedexec")])


SCRIPT = """
import contextlib, signal, jax, jax.numpy as jnp, fedexec as fx
signal.signal(signal.SIGINT, signal.default_int_handler)
def spin(count):
    fx.check(count >= 0, "negative")
    return jax.lax.fori_loop(0, count, lambda _, m: jnp.tanh(m @ m), jnp.ones((64, 64))).sum()
busy = fx.federated_computation(lambda x: fx.federated_sum(fx.federated_map(spin, x)))
with {context}:
    busy(fx.at_clients([1, 1]))
    print("warm", flush=True)
    busy(fx.at_clients([{steps}] * {clients}))
"""


@pytest.mark.parametrize("context", ["contextlib.nullcontext()", "fx.local()"])
@pytest.mark.parametrize(
    ("steps", "clients", "status"),
    [(1, 2, 0), (-1, 2, 1), (2**31 - 1, 2, -signal.SIGINT), (3000, 10_000, -signal.SIGINT)],
    ids=["success", "error", "Ctrl-C in endless clients", "Ctrl-C in many clients"],
)
def test_the_interpreter_exits(context, steps, clients, status):
    script = SCRIPT.format(context=context, steps=steps, clients=clients)
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "warm\n"
            if status < 0:
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.5)
                process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=30)
            assert process.returncode == status, errors
        finally:
            process.kill()


def test_children_may_have_devices_of_their_own():
    script = """
import jax, jax.numpy as jnp, numpy as np, fedexec as fx
rows = fx.at_clients([fx.sequence(np.ones(n)) for n in (1, 2, 3)])
@fx.federated_computation
def share(rows):
    totals = fx.sequence_sum(rows)
    return fx.federated_map(jnp.divide, totals, fx.federated_broadcast(fx.federated_sum(totals)))
for eager in (False, True):
    assert np.allclose(fx.local(children=3, eager=eager).run(share, rows).stacked(), np.arange(1, 4) / 6)
assert len(jax.devices()) == 2
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
