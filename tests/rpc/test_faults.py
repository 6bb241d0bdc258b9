"""Workers and coordinators that die, freeze, stall and come back."""

import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax import lax

import fedexec as fx
from fedexec.rpc import Address, Credentials, Lobby, dial_workers
from tests.conftest import leaking_nothing
from tests.rpc.training import ALGORITHM, as_dataset, holding, initial_state, slow_total, table, total
from tests.support import assert_close, eventually, run
from tests.workers import addresses, free_address

DATA = as_dataset(table(range(30), range(3, 33)))
FOREVER = 2**31 - 1
NORTH, SOUTH = table(["a", "b"], [5, 1]), table(["c", "d"], [7, 4], seed=1)


def same_bits(a, b):
    assert_close(a, b, rtol=0, atol=0)


def when_busy(worker, action):
    """Calls `action` once the worker has computed for a while."""
    process = psutil.Process(worker.process.pid)
    enough = process.cpu_times().user + 0.3
    thread = threading.Thread(target=lambda: (eventually(lambda: process.cpu_times().user > enough, 60), action()))
    thread.start()
    return thread


def test_a_lost_share_runs_again_with_the_same_bits_and_the_worker_is_used_again(start):
    one_core = start(prefix=["taskset", "-c", str(psutil.Process().cpu_affinity()[0])])
    victim = start("--name", "victim")

    def step():
        return ALGORITHM.step(initial_state(), DATA.all()), run(fx.sequence_sum, DATA.all())

    with leaking_nothing(lambda: fx.remote(addresses(one_core, victim))) as runtime:
        calm, steps = step(), fx.at_clients([1, 1, 1, 3 * 10**8])
        expected = slow_total(fx.at_clients([1, 1, 1, 10**6]))
        killer = when_busy(victim, victim.kill)
        with pytest.warns(fx.WorkerWarning, match=r"'victim'.*ran again"):
            assert slow_total(steps) == expected
        killer.join()
        with pytest.warns(fx.WorkerWarning, match="'victim'"):
            same_bits(step(), calm)

        assert victim.start().address
        one_core.kill()
        with pytest.warns(fx.WorkerWarning, match="ran again on worker 'victim'"):
            same_bits(step(), calm)
        victim.kill()
        with pytest.raises(fx.WorkerError, match="No worker could"):
            step()
        assert runtime.missing == {}


@fx.federated_computation
def two_stages(data):
    counts = fx.federated_map(lambda rows: rows.length, data)
    first = fx.federated_sum(counts)
    return first, fx.federated_sum(fx.federated_map(jnp.multiply, counts, fx.federated_broadcast(first)))


@fx.federated_computation
def dying_in_the_second_stage(data, steps):
    first = fx.federated_sum(fx.federated_map(lambda rows: rows.length, data))
    waits = fx.federated_map(lambda n, rows: jnp.where(rows > 0, n, 0), steps, fx.federated_broadcast(first))
    return (
        first,
        slow_total(waits),
        fx.federated_sum(fx.federated_map(lambda rows, n: rows.length + 0 * n, data, waits)),
    )


@pytest.mark.slow
def test_losing_a_worker_that_holds_data(start, tmp_path):
    north, south = start(*holding(tmp_path, "north", NORTH)), start(*holding(tmp_path, "south", SOUTH))
    with fx.remote(addresses(north, south)) as strict, fx.remote(addresses(north, south), quorum=1) as lenient:
        data, all_or_nothing = lenient.dataset("visits"), strict.dataset("visits")
        assert dying_in_the_second_stage(data.all(), fx.at_clients([1] * 4)) == (17, 4, 17)
        killer = when_busy(south, south.kill)
        with pytest.warns(fx.WorkerWarning, match=r"'south'.*went on without"):
            assert dying_in_the_second_stage(data.all(), fx.at_clients([1, 1, 1, FOREVER])) == (6, 2, 6)
        killer.join()
        assert lenient.missing == {"south": ["c", "d"]}

        with pytest.warns(fx.WorkerWarning):
            own, collected = run(
                lambda d, x: (d, fx.federated_collect(fx.federated_map(abs, x))),
                data.all(),
                fx.at_clients([1, 2, 3, 4]),
            )
        assert (own.ids, collected.tolist()) == (["a", "b"], [1, 2])
        with pytest.warns(fx.WorkerWarning):
            assert lenient.dataset("visits").client_ids == ["a", "b"]
        with pytest.raises(fx.WorkerError, match="south|" + south.address):
            strict.run(two_stages, all_or_nothing.all())
        assert strict.run(two_stages, all_or_nothing.select(["b", "a"])) == (6, 36)

        assert south.start().address
        assert strict.run(two_stages, all_or_nothing.all()) == (17, 289)
        eventually(lambda: all(child._place.slot.is_up for child in lenient.executor._children))
        assert (two_stages(data.all()), lenient.missing) == ((17, 289), {})
        north.kill()
        south.kill()
        with pytest.raises(fx.WorkerError, match="quorum of 1"):
            two_stages(data.all())


@pytest.mark.slow
def test_timeouts_and_late_results(start, tmp_path):
    north, south = start(*holding(tmp_path, "north", NORTH)), start(*holding(tmp_path, "south", SOUTH))
    both = addresses(north, south)
    with fx.remote(both) as patient:  # compiles, which would count toward a timeout
        two_stages(patient.dataset("visits").all()), total(fx.at_clients([1, 2]))
    with fx.remote(both, timeout=2) as strict, fx.remote(both, timeout=2, quorum=1) as lenient:
        data = lenient.dataset("visits")
        south.freeze()
        with pytest.raises(fx.WorkerError, match=r"'south'.*timeout"):
            strict.run(total, fx.at_clients([100, 200]))
        south.thaw()
        assert strict.run(total, fx.at_clients([1, 2])) == 3
        assert two_stages(data.all()) == (17, 289)
        south.freeze()
        with pytest.warns(fx.WorkerWarning, match="timeout"):
            assert (two_stages(data.all()), lenient.missing) == ((6, 36), {"south": ["c", "d"]})
        with pytest.warns(fx.WorkerWarning, match="ran again"):
            assert total(fx.at_clients([10, 20])) == 30
        south.thaw()
        assert total(fx.at_clients([1, 2])) == 3


@pytest.mark.slow
def test_sigterm_lets_the_running_call_finish(start, tmp_path):
    worker = start(*holding(tmp_path, "north", NORTH))

    @fx.federated_computation
    def slow_then_more(data, steps):
        first = fx.federated_broadcast(slow_total(steps))
        return fx.federated_sum(fx.federated_map(lambda rows, x: rows.length * (x > 0), data, first))

    with fx.remote(addresses(worker)) as runtime:
        data = runtime.dataset("visits").all()
        slow_then_more(data, fx.at_clients([1, 1]))
        stopper = when_busy(worker, lambda: worker.signal(signal.SIGTERM))
        assert slow_then_more(data, fx.at_clients([4 * 10**8, 1])) == 6
        stopper.join()
        assert worker.process.wait(10) == 0


@pytest.mark.slow
def test_a_worker_frees_all_that_a_dead_coordinator_held(start):
    worker = start()
    script = f"""
import numpy as np, fedexec as fx
from tests.rpc.training import slow_total, total
with fx.remote([{worker.address!r}]):
    large = fx.at_clients(stacked=np.ones((2, 10**7), "f4"))
    total(large), slow_total(fx.at_clients([1] * 9000)), print(flush=True)
    slow_total(fx.at_clients([10**7] * 9000))
"""
    fleet, process = dial_workers([Address.parse(worker.address)], Credentials()), psutil.Process(worker.process.pid)
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as coordinator:
        coordinator.stdout.readline()
        assert fleet.slots[0].status().held_bytes >= 8 * 10**7
        when_busy(worker, coordinator.kill).join()
    eventually(lambda: (status := fleet.slots[0].status()).connections == 1 and status.held_bytes == 0)
    eventually(lambda: process.cpu_percent(0.2) < 10)
    fleet.close()


@pytest.mark.slow
def test_dialling_workers_wait_for_a_coordinator_and_come_back(start):
    address = free_address()
    workers = [start("--name", "b", connect=address), start("--name", "a", connect=address)]
    eventually(lambda: all("Trying again" in worker.log for worker in workers), 60)
    for _ in range(2):
        with fx.listen(address, workers=2) as runtime:
            assert [child._place.slot.name for child in runtime.executor._children] == ["a", "b"]
            assert total(fx.at_clients([1, 2, 3])) == 6
        assert workers[0].next_line() == f"connected to {address} as b"
    with fx.listen(address, workers=["a", "b"]):
        workers[1].kill()
        with pytest.warns(fx.WorkerWarning, match="ran again on worker 'b'"):
            assert total(fx.at_clients([1, 2, 3])) == 6
        workers[1].start().next_line()
        assert total(fx.at_clients([1, 2, 3])) == 6
    with pytest.raises(fx.WorkerError, match=r"joined.*Absent:.*'c'"):
        fx.listen(address, workers=["a", "b", "c"], join_timeout=0.2).__enter__()


def test_closing_cancels_a_call_on_a_worker(pair):
    with fx.remote(addresses(pair[0])) as runtime, ThreadPoolExecutor() as pool:
        slow_total(fx.at_clients([1] * 9000))
        closer = when_busy(pair[0], runtime.close)
        assert isinstance(pool.submit(runtime.run, slow_total, fx.at_clients([10**7] * 9000)).exception(30), fx.Error)
        closer.join()
    eventually(lambda: psutil.Process(pair[0].process.pid).cpu_percent(0.2) < 10)


@pytest.mark.slow
def test_an_unreachable_worker_is_named_unless_a_quorum_is_there(pair):
    absent = free_address()
    with pytest.raises(fx.WorkerError, match=f"{absent}.*unreachable"):
        fx.remote([pair[0].address, absent])
    with fx.remote([absent, pair[0].address], quorum=1), pytest.warns(fx.WorkerWarning, match=absent):
        assert total(fx.at_clients([1, 2, 3])) == 6


@pytest.mark.slow
def test_a_frozen_worker_is_dropped_and_a_busy_one_is_not(start):
    healthy, frozen = start(), start("--name", "ice")
    with fx.remote(addresses(healthy, frozen)):
        calm = slow_total(fx.at_clients([10**6] * 2))
        frozen.freeze()
        with pytest.warns(fx.WorkerWarning, match=r"'ice'.*frozen") as caught:
            assert slow_total(fx.at_clients([FOREVER, FOREVER])) == calm  # longer than it takes to notice
        assert len(caught) == 1


@pytest.mark.slow
def test_a_relay_and_its_children_stand_in_for_each_other(start, pair):
    leaf = start()
    relay = start("--child", leaf.address, "--child", pair[0].address)
    with fx.remote(addresses(relay, pair[1])):
        calm = ALGORITHM.step(initial_state(), DATA.all())
        for victim in (leaf, relay):
            victim.kill()
            with pytest.warns(fx.WorkerWarning, match=victim.address):
                same_bits(ALGORITHM.step(initial_state(), DATA.all()), calm)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_two_hundred_rounds_of_chaos_end_as_calm_ones_do(start):
    workers, processes = [start() for _ in range(3)], set(psutil.Process().children())
    draw, harmed = random.Random(0), {}

    def train(before_round):
        state = initial_state()
        with leaking_nothing(lambda: fx.remote(addresses(*workers))):
            for index in range(200):
                before_round(index)
                state, _ = ALGORITHM.step(state, DATA.sample(12, index))
            before_round(None)
        return state

    def strike(index):
        for worker, (timer, until) in list(harmed.items()):
            if index is None or index >= until:
                timer.join()
                worker.thaw() if worker.process.poll() is None else worker.start().address
                del harmed[worker]
        if index and len(harmed) < 2 and draw.random() < 0.08:
            worker = draw.choice([worker for worker in workers if worker not in harmed])
            timer = threading.Timer(draw.uniform(0, 0.01), draw.choice([worker.kill, worker.kill, worker.freeze]))
            harmed[worker] = timer, index + draw.randint(2, 12)
            timer.start()

    calm = train(lambda index: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        same_bits(train(strike), calm)
    # A killed worker is reported as lost or, once it has been dialled again, as refusing.
    told = Counter(
        re.findall("frozen|connection was lost|Connection refused", " ".join(str(w.message) for w in caught))
    )
    assert told["frozen"]
    assert told["connection was lost"] + told["Connection refused"]
    assert len(psutil.Process().children()) == len(processes)


@pytest.mark.slow
def test_a_stand_in_with_one_core_convolves_to_the_same_bits(start):
    one_core, victim = start(prefix=["taskset", "-c", str(psutil.Process().cpu_affinity()[0])]), start()
    random = np.random.default_rng(0)
    kernel, layout = random.normal(size=(3, 3, 64, 32)).astype("f4"), ("NHWC", "HWIO", "NHWC")
    images = fx.at_clients(stacked=random.normal(size=(2, 10, 11, 11, 64)).astype("f4"))
    convolve = partial(lax.conv_general_dilated, rhs=kernel, window_strides=(1, 1), padding=[(2, 2)] * 2)
    computation = fx.federated_computation(lambda x: fx.federated_map(partial(convolve, dimension_numbers=layout), x))
    with fx.remote(addresses(one_core, victim)):
        calm = computation(images)
        victim.kill()
        with pytest.warns(fx.WorkerWarning):
            same_bits(computation(images), calm)


@pytest.mark.slow
def test_a_quorum_counts_holders_and_does_not_cover_a_lost_result(start, pair, tmp_path):
    north, south = start(*holding(tmp_path, "north", NORTH)), start(*holding(tmp_path, "south", SOUTH))
    with fx.remote(addresses(north, south, pair[0]), quorum=2) as runtime:
        data = runtime.dataset("visits")
        counts = run(lambda d: fx.federated_map(lambda rows: rows.length, d), data.all())
        south.kill()
        with pytest.raises(fx.WorkerError, match="quorum of 2"):
            two_stages(data.all())
        assert south.start().address
        eventually(lambda: runtime.executor._children[1]._place.slot.is_up)
        with pytest.raises(fx.WorkerError, match="Compute them again"):
            total(counts)


@pytest.mark.slow
def test_a_dialling_worker_outlasts_a_tunnel_with_nothing_behind_it(start):
    with socket.create_server(("127.0.0.1", 0)) as tunnel:
        address = f"127.0.0.1:{tunnel.getsockname()[1]}"
        start(connect=address)
        tunnel.accept()[0].close()
    with fx.listen(address, workers=1, join_timeout=30):
        assert total(fx.at_clients([1, 2])) == 3


def test_a_plan_cannot_overtake_the_welcome(start, monkeypatch):
    seat = Lobby._seat
    monkeypatch.setattr(Lobby, "_seat", lambda *arguments: (seat(*arguments), time.sleep(1))[0])
    runtime = fx.listen("127.0.0.1:0", workers=1, timeout=30)
    start(connect=runtime.address)
    with runtime:
        assert total(fx.at_clients([1, 2])) == 3
