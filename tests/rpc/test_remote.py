"""Programs on workers, with data that the coordinator supplies."""

import ast
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

import fedexec as fx
from fedexec.rpc import _plan_writer, _stream
from tests.rpc.training import ALGORITHM, as_dataset, initial_state, table, total, traffic
from tests.runtimes.test_random_programs import arguments, outcome, program
from tests.support import assert_close, eventually, ragged, run, seeds
from tests.workers import addresses, fedexec

ROOT = Path(__file__).parents[2]


@pytest.fixture
def sent(monkeypatch):
    """Every array that this process sends."""
    arrays, tensor = [], _plan_writer.PlanWriter.tensor
    monkeypatch.setattr(_plan_writer.PlanWriter, "tensor", lambda w, x, *more: arrays.append(x) or tensor(w, x, *more))
    return arrays


@pytest.mark.parametrize("seed", seeds(4, 12))
def test_random_programs_give_the_local_results(seed, remote):
    computation, values = program(seed), arguments(seed)
    with fx.local(children=0) as flat:
        expected = outcome(flat, computation, values)
    if isinstance(expected, str):
        assert outcome(remote, computation, values) == expected
    else:
        assert_close(outcome(remote, computation, values), expected, rtol=1e-4, atol=1e-4)


def test_a_steady_round_is_one_round_trip_for_each_worker_and_sends_the_model_alone(remote):
    data, state = as_dataset(table(range(40), range(100, 140))), initial_state()
    rounds = [traffic(remote, lambda n=n: ALGORITHM.step(state, data.sample(10 + n, n))) for n in range(3)]
    assert rounds[0]["bytes_sent"] > data.row_counts.sum() * 36
    for steady in rounds[1:]:
        assert (steady["round_trips"], steady["compilations"]) == (2, 0)
        assert steady["bytes_sent"] < 2000  # not even the model, which has not changed
    moved = ALGORITHM.step(state, data.all())[0]
    assert 2 * 6400 < traffic(remote, lambda: ALGORITHM.step(moved, data.all()))["bytes_sent"] < 3 * 6400
    with fx.local():
        assert_close(moved, ALGORITHM.step(state, data.all())[0])


def test_a_large_constant_and_an_unchanged_client_argument_cross_once(remote):
    weights, values = np.arange(100_000, dtype="f4"), fx.at_clients(stacked=np.ones((4, 100_000), "f4"))
    dots = fx.federated_computation(lambda x: fx.federated_sum(fx.federated_map(lambda v: (v * weights).max(), x)))
    assert 6 * 400_000 < traffic(remote, lambda: dots(values))["bytes_sent"] < 7 * 400_000
    assert traffic(remote, lambda: dots(values))["bytes_sent"] < 1000
    assert dots(values) == 4 * 99_999


def test_a_worker_frees_what_the_coordinator_has_let_go(remote, pair):
    values = fx.at_clients(stacked=np.ones((2, 3 << 20), "f4"))
    run(lambda x: fx.federated_sum(fx.federated_map(jnp.sum, x)), values)
    assert "12 MiB held" in fedexec("status", pair[0].address).stdout
    del values
    slot = remote.executor._children[0]._place.slot
    eventually(lambda: slot.status().held_bytes < 1 << 20)


def test_a_worker_is_sent_only_its_clients_rows_and_no_source_paths(remote, sent):
    def selected_sums(keys, rows):
        return fx.sequence_sum(fx.federated_select(keys, 999, rows, lambda rows, key: rows[key]))

    rows = np.arange(1000, dtype="f4") + 0.5
    assert list(run(selected_sums, fx.at_clients(stacked=[[1, 2], [7, 9]]), rows)) == [4, 17]
    assert sorted(array.tolist() for array in sent if array.dtype == "f4") == [[1.5, 2.5], [7.5, 9.5]]
    modules = [array.tobytes() for array in sent if array.dtype == "u1"]
    assert modules
    assert not any(b"test_remote" in module or b".py" in module for module in modules)


class Unregistered(NamedTuple):
    key: jax.Array
    half: jax.Array


def test_keys_own_types_and_linear_algebra_need_nothing_on_the_worker(remote):
    def local(given, matrix):
        noise = jax.random.normal(given.key, (3,))
        solved = jnp.linalg.solve(matrix, noise) + jnp.linalg.eigvalsh(matrix) + jax.lax.top_k(noise, 1)[0]
        return Unregistered(jax.random.split(given.key)[0], given.half * 2), solved, jax.scipy.special.gammaln(noise)

    givens = fx.at_clients([Unregistered(jax.random.key(n), jnp.bfloat16(n)) for n in range(3)])
    matrices = fx.at_clients([np.diag(np.arange(1.0, 4) + n) for n in range(3)])
    computation = fx.federated_computation(lambda a, b: fx.federated_map(local, a, b))
    with fx.local():
        expected = computation(givens, matrices)
    assert_close(computation(givens, matrices), expected)


def test_a_callback_is_refused_with_the_reason(remote):
    with pytest.raises(fx.ExecutionError, match=r"(?s)test_remote.py.*cannot be sent to a worker.*jax.debug.print"):
        run(lambda x: fx.federated_map(lambda v: jax.debug.print("{}", v) or v, x), fx.at_clients([1.0]))
    assert total(fx.at_clients([1.0, 2.0])) == 3


def test_threads_share_one_runtime(remote):
    sums = fx.federated_computation(lambda data: fx.federated_sum(fx.sequence_sum(data)))
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: remote.run(sums, ragged([n], [n, n], [])), range(100))
    assert list(results) == [3 * n for n in range(100)]


def test_a_version_mismatch_names_both(pair, monkeypatch):
    monkeypatch.setattr(_stream, "PROTOCOL", 99)
    monkeypatch.setattr(_stream, "__version__", "9.9")
    with pytest.raises(fx.WorkerError, match=rf"fedexec {fx.__version__} \(protocol 1\).*fedexec 9.9 \(protocol 99\)"):
        fx.remote(addresses(*pair))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fx.remote([]), "0 workers"),
        (lambda: fx.remote(["127.0.0.1"]), "HOST:PORT"),
        (lambda: fx.remote(["127.0.0.1:1"], quorum=2), "quorum=2"),
        (lambda: fx.remote(["127.0.0.1:1"], timeout=0), "timeout"),
        (lambda: fx.listen("127.0.0.1:0", workers=["a", "a"]), "distinct"),
        (lambda: fx.local().dataset("visits"), "No worker.*'visits'"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(fx.DataError, match=message):
        build()


@pytest.mark.slow
def test_the_interpreter_exits_with_runtimes_left_open(pair, start):
    script = f"""
import sys, fedexec as fx
dialled, listening = fx.remote({addresses(*pair)}), fx.listen("127.0.0.1:0", 1)
print(listening.address, flush=True)
for runtime in (dialled, listening):
    assert runtime.run(fx.federated_computation(fx.federated_sum), fx.at_clients([1, 2])) == 3
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as process:
        start(connect=process.stdout.readline().strip())
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_the_generated_code_is_not_stale(tmp_path):
    def descriptor(folder):
        line = next(line for line in (folder / "_wire_pb2.py").read_text().splitlines() if "AddSerializedFile" in line)
        return FileDescriptorProto.FromString(ast.literal_eval(line.partition("File")[2]))

    subprocess.run([sys.executable, ROOT / "protos" / "generate.py", tmp_path], check=True)
    assert descriptor(tmp_path) == descriptor(ROOT / "fedexec" / "rpc"), "run protos/generate.py"


@pytest.mark.slow
def test_an_array_of_two_and_a_half_gigabytes_goes_there_and_back(start):
    large = np.resize(np.arange(251, dtype=np.uint8), (1, 2_500_000_000))
    with fx.remote(addresses(start())) as runtime:
        back = run(lambda x: fx.federated_map(jnp.invert, x), fx.at_clients(stacked=large)).stacked()
        assert min(runtime.stats()["bytes_sent"], runtime.stats()["bytes_received"]) > large.size
    assert np.array_equal(np.invert(large, out=large), back)


@pytest.mark.slow
@pytest.mark.skipif("OTHER_PYTHON" not in os.environ, reason="set OTHER_PYTHON to one with fedexec and another JAX")
def test_a_worker_with_another_jax(start):
    worker, data = start(python=os.environ["OTHER_PYTHON"]), as_dataset(table(range(4), [3, 9, 1, 6]))
    assert f"JAX {jax.__version__}" not in fedexec("status", worker.address).stdout
    expected = ALGORITHM.step(initial_state(), data.all())
    with fx.remote(addresses(worker)):
        assert_close(ALGORITHM.step(initial_state(), data.all()), expected)
