"""Plans that break the rules are refused, and the worker keeps serving. FUZZ_CASES sets the length of the fuzzing."""

import hashlib
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor

import fedexec as fx
from fedexec.rpc import Address, Credentials, _codec, _stream, _transport
from fedexec.rpc import _wire_pb2 as pb
from fedexec.rpc._errors import Refused
from fedexec.rpc._identity import SERVERS
from fedexec.rpc._memory import MemoryBudget
from fedexec.rpc._plan_check import check_plan
from tests.rpc.training import holding, table, total
from tests.support import ragged, run
from tests.workers import Workers, addresses

CASES = int(os.environ.get("FUZZ_CASES", 150))
ONE = np.ones(1, "f4")


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with Workers() as start:
        yield start("--max-memory", 0.05, *holding(tmp_path_factory.mktemp("data"), "a", table([1, 2], [3, 4])))


@pytest.fixture
def connect(worker):
    streams = []

    def connect():
        streams.append(_transport.dial(Address.parse(worker.address), Credentials(), SERVERS))
        streams[-1].greet(pb.Hello())
        return streams[-1]

    yield connect
    for stream in streams:
        stream.close()
    assert worker.process.poll() is None


def ask(stream, arrays=(), tensors=None, **plan):
    stream.send(pb.Frame(plan=plan, tensors=tensors or map(_codec.describe, arrays)), arrays)
    frame = stream.receive()
    stream.tensors(frame, MemoryBudget().admit)
    return frame.reply


def nested(depth):
    return {"children": [nested(depth - 1)] if depth else []}


TENSOR = {"id": 1, "tensor": 0}
FUNCTION = {"id": 1, "function": {"variants": [{"module": 0}]}}


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"steps": [{"id": 1, "map": {"function": 2}}, FUNCTION | {"id": 2}]}, "id 2 is neither"),
        ({"steps": [{"id": 1, "derive": {"dataset": 1}}]}, "id 1 is neither"),
        ({"steps": [TENSOR, TENSOR]}, "never reused"),
        ({"steps": [TENSOR, {"id": 2, "map": {"function": 1}}]}, "is a tensor, where a function"),
        ({"steps": [{"id": 1, "tensor": 1}]}, "not among"),
        ({"steps": [{"id": 1}]}, "no kind"),
        ({"steps": [FUNCTION, {"id": 2, "map": {"function": 1, "cohort": {"layout": nested(20)}}}]}, "nesting"),
        ({"steps": [FUNCTION, {"id": 2, "map": {"function": 1, "cohort": {"count": 2**40}}}]}, "clients are over"),
        ({"steps": [{}] * 100_001}, "steps in one plan"),
        ({"tensors": [{"dtype": "float32", "shape": [2], "size": 4}]}, "does not match"),
        ({"tensors": [{"dtype": "object", "shape": [1], "size": 8}]}, "numeric dtype"),
        ({"tensors": [{"dtype": "uint8", "shape": [2], "size": 2}]}, "more bytes"),
        ({"tensors": [{"dtype": "uint8", "shape": [2**40], "size": 2**40}]}, "memory limit"),
        ({"tensors": [{"dtype": "uint8", "shape": [4], "size": 4, "spare_rows": 2**40}]}, "memory limit"),
    ],
)
def test_a_bad_plan_is_refused_whole(connect, plan, message):
    stream = connect()
    reply = ask(stream, [ONE], status=True, **plan)
    assert (reply.failure.kind, message in reply.failure.message, reply.ids) == (pb.Failure.REFUSED, True, [])
    assert ask(stream, [ONE], status=True, steps=[TENSOR]).ids == [1]


def test_ids_belong_to_their_connection_and_datasets_are_not_paths(connect, tmp_path):
    mine, other = connect(), connect()
    assert ask(mine, steps=[{"id": 1, "dataset": {"name": "visits"}}], describe=1).HasField("description")
    other.send(pb.Frame(released=[1]))
    assert "id 1 is neither" in ask(other, describe=1).failure.message
    assert ask(mine, describe=1).HasField("description")
    np.savez(tmp_path / "own.npz", x=ONE)
    reply = ask(other, steps=[{"id": 1, "dataset": {"name": str(tmp_path / "own.npz")}}], describe=1)
    assert reply.failure.kind == pb.Failure.NO_SUCH_DATASET


def test_only_allowed_operations_are_loaded(connect):
    def refusal(function, damage=b""):
        unchecked = [jax.export.DisabledSafetyCheck.custom_call("made_up_kernel")]
        module = bytes(jax.export.export(jax.jit(function), disabled_checks=unchecked)(ONE).serialize())
        variant = {"platform": "cpu", "module": 0, "digest": hashlib.sha256(module + damage).digest()}
        steps = [
            {"id": 1, "function": {"variants": [variant], "inputs": [0], "outputs": [0]}},
            {"id": 2, "map": {"function": 1, "cohort": {"count": 1}, "inputs": [{"shared": {"tensor": 1}}]}},
        ]
        return ask(connect(), [np.frombuffer(module, "u1"), ONE], steps=steps, read={"awaited": [2]}).failure.message

    kernel = jax.ffi.ffi_call("made_up_kernel", jax.ShapeDtypeStruct((1,), "f4"))
    assert refusal(lambda x: [jnp.sin(x)]) == ""
    assert "digest" in refusal(lambda x: [jnp.sin(x)], damage=b"!")
    assert "'made_up_kernel' is not on a worker's allow-list" in refusal(
        lambda x: [jax.lax.fori_loop(0, 3, lambda _, y: jax.jit(kernel)(y), x)]
    )


def test_more_than_the_memory_limit_is_refused_and_the_runtime_goes_on(worker):
    with fx.remote(addresses(worker)):
        with pytest.raises(fx.WorkerError, match=r"memory limit.*--max-memory"):
            total(fx.at_clients(stacked=np.ones((2, 10_000_000), "f4")))
        with pytest.raises(fx.WorkerError, match="memory limit"):
            run(lambda x: fx.federated_map(lambda v: jnp.full(10**6, v), x), fx.at_clients([1.0] * 100))
        kept = [fx.at_clients(stacked=np.full((1, 2_500_000), n, "f4")) for n in range(10)]
        assert [total(values)[0] for values in kept] == list(range(10))  # twice the limit in all


@pytest.fixture(scope="module")
def recorded(worker):
    """The frames of a session that uses every kind of step."""
    frames, send = [], _stream.Stream.send
    with pytest.MonkeyPatch.context() as patch, fx.remote(addresses(worker)) as runtime:
        patch.setattr(_stream.Stream, "send", lambda s, f, *more: frames.append((f, *more[:1])) or send(s, f, *more))
        data = runtime.dataset("visits").map(lambda row: row["y"]).filter(lambda y: y >= 0).split(0.3)[0]
        total(run(fx.sequence_sum, data.all()))
        run(lambda rows: fx.sequence_map(jnp.sin, rows), ragged([1], [2, 3]))
        total(fx.at_clients(stacked=np.ones((2, 2000), "f4")))
    return [pair for pair in frames if pair[0].HasField("plan")]


def mutate(message, draw):
    """Changes one field, at any depth."""
    present = [field for field, _ in message.ListFields()]
    field = draw.choice(present if present and draw.random() < 0.85 else message.DESCRIPTOR.fields)
    value, is_repeated = getattr(message, field.name), hasattr(getattr(message, field.name), "extend")
    if draw.random() < 0.05:
        message.ClearField(field.name)
    elif field.message_type:
        mutate((draw.choice(value) if value else value.add()) if is_repeated else value, draw)
    else:
        choices = {
            FieldDescriptor.TYPE_STRING: ["", "object", "int8", "float64", "cuda", "visits"],
            FieldDescriptor.TYPE_BYTES: [b"", b"\xff" * 3],
            FieldDescriptor.TYPE_BOOL: [False, True],
            FieldDescriptor.TYPE_FIXED64: [*range(12), 2**31, 2**63, 2**64 - 1],
        }
        new = draw.choice(choices.get(field.type, [0, 1, 2, 3, 4, 2**31 - 1]))
        if is_repeated:
            value[draw.randrange(len(value) + 1) :] = [new]
        else:
            setattr(message, field.name, new)


def test_fuzzed_bytes_are_decoded_and_checked_or_refused(recorded):
    draw, accepted = random.Random(0), 0
    for _ in range(30 * CASES):
        frame, arrays = draw.choice(recorded)
        damaged = bytearray(next(_codec.encode(frame, arrays)))
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(frame.ByteSize() + 4)
            damaged[at : at + draw.choice([0, 1, 1, 1, 9])] = draw.randbytes(draw.choice([0, 1, 1, 1, 2]))
        decoder = _codec.Decoder(iter([bytes(damaged), b""]))
        try:
            frame = decoder.next_frame()
            arrays = decoder.tensors(frame, MemoryBudget(1 << 20).admit)
            check_plan(frame.plan, len(arrays), {}, 0)
        except (Refused, StopIteration):
            continue
        accepted += 1
        assert all(array.nbytes >= tensor.size for array, tensor in zip(arrays, frame.tensors, strict=True))
    assert accepted


@pytest.mark.slow
def test_fuzzed_sessions_are_answered_in_full_and_release_no_rows(recorded, connect):
    draw, outcomes = random.Random(0), set()
    for _ in range(CASES // 5):
        stream, frames = connect(), [(pb.Frame(plan=f.plan, tensors=f.tensors), arrays) for f, arrays in recorded]
        for frame, _ in draw.sample(frames, 2):
            mutate(frame.plan, draw)
        for frame, arrays in frames:
            stream.send(frame, arrays)
            answer = stream.receive()
            left = stream.tensors(answer, MemoryBudget().admit)
            assert answer.reply.request == frame.plan.request
            assert not any(array.dtype == "f8" and array.size for array in left)  # as the worker's rows alone are
            outcomes.add(answer.reply.HasField("failure"))
        stream.close()
    assert outcomes == {False, True}


@pytest.mark.slow
def test_nothing_that_the_coordinator_has_let_go_adds_up_to_the_limit(worker):
    wide = fx.at_clients([fx.sequence(np.ones(1_000_000, "f4"))] * 3)
    with fx.remote(addresses(worker)) as runtime:
        data = runtime.dataset("visits").map(lambda row: jnp.zeros(300_000))  # a sixth of the limit
        for _ in range(10):
            data = data.map(lambda row: row + 1)
            assert total(run(lambda rows: fx.federated_map(lambda s: s.length, rows), wide[::-2])) == 2_000_000
        assert total(run(fx.sequence_sum, data.all()))[0] == 70
