"""The rules that the conformance cases leave out."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedexec as fx
from tests.support import STACKS, assert_close, plain, ragged, run

total, mean = fx.federated_computation(fx.federated_sum), fx.federated_computation(fx.federated_mean)


@pytest.mark.parametrize("value", [0.1, 1 / 3, 0.7, 1.0000001])
def test_a_million_values_sum_accurately(every_runtime, value):
    values = fx.at_clients(stacked=np.full(10**6, value, np.float32))
    exact = float(np.float32(value))
    assert float(total(values)) == pytest.approx(exact * 10**6, rel=1e-5)
    assert float(mean(values)) == pytest.approx(exact, rel=1e-5)
    assert float(mean(values, values)) == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_narrow_floats_accumulate_wider_and_keep_their_dtype(runtime, dtype):
    values = fx.at_clients(stacked=np.ones(4096, dtype))
    assert_close((total(values), mean(values, values)), (np.asarray(4096, dtype), np.asarray(1, dtype)))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integer_sums_are_exact_or_an_error(runtime, dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    pool = [limits.min, limits.max, limits.max // 2, 0, 1, -limits.max if limits.min else 0]
    with jax.enable_x64(limits.bits == 64):
        for _ in range(25):
            numbers = [pool[i] for i in random.integers(len(pool), size=random.integers(1, 7))]
            values = fx.at_clients(stacked=np.array(numbers, dtype))
            if limits.min <= sum(numbers) <= limits.max:
                assert_close(total(values), np.array(sum(numbers), dtype))
            else:
                with pytest.raises(fx.ExecutionError, match=f"does not fit {dtype}"):
                    total(values)


def test_integer_weights_cancel_exactly(runtime):
    with pytest.raises(fx.ExecutionError, match="total weight"):
        mean(fx.at_clients([1.0, 2.0, 3.0]), fx.at_clients([2**24 + 1, -(2**24), -1]))


@pytest.mark.parametrize(
    ("dtype", "modulus"), [("int8", 128), ("uint8", 256), ("uint32", 2**32 - 1), ("int32", 2**31), ("int32", 1)]
)
def test_modular_sums_are_exact_at_the_edge_of_the_dtype(runtime, dtype, modulus):
    limits = np.iinfo(dtype)
    numbers = [limits.max, limits.min, limits.max - 1, 3, limits.min + 1]
    result = run(lambda x: fx.federated_secure_modular_sum(x, modulus), fx.at_clients(stacked=np.array(numbers, dtype)))
    assert_close(result, np.array(sum(numbers) % modulus, dtype))


def test_a_secure_input_out_of_bounds_names_its_client(runtime):
    values = fx.at_clients(stacked=np.uint8([3, 200]), ids=["a", "b"])
    assert run(lambda x: fx.federated_secure_sum_bitwidth(x, 32), values) == 203
    with pytest.raises(fx.ExecutionError, match=r"\[0, 199\].*client 'b'"):
        run(lambda x: fx.federated_secure_sum(x, 199), values)


@pytest.mark.parametrize("bound", [-1, 1.5, True, {"a": 1}, np.array([1, 2])])
def test_a_secure_bound_is_a_constant_integer(bound):
    with pytest.raises(fx.FederatedTypeError, match="max_input"):
        run(lambda x: fx.federated_secure_sum(x, bound), fx.at_clients([1]))


@pytest.mark.parametrize("count", [0, 1, 64, 65, 200])
def test_aggregates_keep_client_order_across_blocks_and_children(every_runtime, count):
    def join(a, b):  # a polynomial hash, which is associative but not commutative
        return a[0] * b[1] + b[0], a[1] * b[1]

    def body(x):
        zero = (np.uint32(0), np.uint32(1))
        return fx.federated_aggregate(x, zero, lambda a, v: join(a, (v, 31)), join, lambda a: a[0])

    expected = sum(value * 31 ** (count - 1 - value) for value in range(count)) % 2**32
    assert int(run(body, fx.at_clients(stacked=np.arange(count, dtype=np.uint32)))) == expected


def test_zero_may_be_a_python_number_or_made_from_a_value(runtime):
    def body(x, rows):
        return (
            fx.federated_aggregate(x, fx.zeros_like(x), jnp.add, jnp.add, lambda a: a),
            fx.federated_aggregate(rows, 0, lambda a, s: a + fx.sequence_sum(s), jnp.add, lambda a: a),
        )

    result = run(body, fx.at_clients(stacked=np.ones((2, 3), np.int8)), ragged([0.5, 1], [2]))
    assert_close(result, (np.int8([2, 2, 2]), np.float32(3.5)))


def test_collect_follows_the_cohort_size(runtime):
    @fx.federated_computation
    def middle(offset, values):
        collected = fx.federated_collect({"value": values, "offset": fx.federated_broadcast(offset)})
        return fx.federated_map(lambda c: jnp.median(c["value"] + c["offset"]), collected), collected["value"]

    for numbers in ([5, 1, 3], [4, 2], [9, 7, 8]):
        assert_close(
            middle(1.0, fx.at_clients(np.float32(numbers))), (np.float32(np.median(numbers) + 1), np.float32(numbers))
        )
    assert run(fx.federated_collect, fx.at_clients([], like=np.ones(2))).shape == (0, 2)


def test_keys_follow_the_id_on_every_stack():
    keys = fx.federated_computation(lambda key, clients: fx.federated_keys(key))

    def by_id(ids, seed=0):
        return plain(keys(jax.random.key(seed), fx.at_clients([0] * 4, ids)).stacked()).tolist()

    reference = by_id(["7", 7, -7, 2**70])
    assert len(set(map(tuple, reference + by_id(["7", 7, -7, 2**70], seed=1)))) == 8
    for make in STACKS.values():
        with make():
            assert by_id([2**70, "other", 7, "7"])[::3] == [reference[3], reference[0]]
            assert by_id(None) == by_id([0, 1, 2, 3])


def test_a_string_ids_key_is_the_same_in_every_process():
    key = run(lambda key, clients: fx.federated_keys(key), jax.random.PRNGKey(0), fx.at_clients([0], ["a"]))[0]
    high, low = np.frombuffer(hashlib.blake2b(b"sa", digest_size=8).digest(), ">u4").tolist()
    assert_close(key, jax.random.fold_in(jax.random.fold_in(jax.random.PRNGKey(0), np.uint32(high)), np.uint32(low)))


def test_select_takes_computed_keys_and_a_constant_limit(runtime):
    def body(table, x):
        keys = fx.federated_map(lambda v: jnp.stack([v, v - 1]), x)
        return fx.sequence_sum(fx.federated_select(keys, 2, table, lambda t, k: {"row": t[k]}))

    table = np.int32([1, 10, 100])
    assert run(body, table, fx.at_clients([2, 1])).stacked()["row"].tolist() == [110, 11]
    assert len(run(body, table, fx.at_clients([], like=0))) == 0
    with pytest.raises(fx.ExecutionError, match=r"outside \[0, max_key\].*client 'b'"):
        run(body, table, fx.at_clients([2, 0], ids=["a", "b"]))


def test_values_with_no_arrays_pass_through(runtime):
    def body(nothing, x):
        return (
            fx.federated_broadcast(nothing),
            fx.federated_sum(fx.federated_map(lambda v: {}, x)),
            fx.federated_collect(()),
        )

    at_clients, summed, collected = run(body, (), fx.at_clients([1, 2]))
    assert (list(at_clients), summed, collected) == ([(), ()], {}, ())
