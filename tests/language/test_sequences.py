import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import fedexec as fx
from tests.support import assert_close, ragged, run


def at_each(function, *values):
    return run(lambda *placed: fx.federated_map(function, *placed), *values)


def test_batches_end_with_each_epoch_and_pad_by_cycling(runtime):
    first, empty, short = at_each(lambda s: s.batches(3, epochs=2), ragged([1, 2, 3, 4], [], [9]))
    assert first.rows.rows.tolist() == [[1, 2, 3], [4, 1, 2]] * 2
    assert first.rows.mask.tolist() == [[True] * 3, [True, False, False]] * 2
    assert (len(empty), short.rows.rows.tolist()) == (0, [[9, 9, 9]] * 2)


def test_counts_may_be_traced(runtime):
    def lengths(s, n):
        options = [{"epochs": n}, {"epochs": 9, "max_steps": n}, {"epochs": n, "drop_remainder": True}]
        return jnp.stack([s.take(n).length, *[s.batches(2, **option).length for option in options]])

    result = at_each(lengths, ragged([1] * 5, [1], [1] * 4), fx.at_clients([2, 3, -1]))
    assert result.stacked().tolist() == [[2, 6, 2, 4], [1, 3, 3, 0], [0, 0, 0, 0]]


def test_padded_never_shows_another_clients_rows(runtime):
    batch = at_each(lambda s: s.padded(3), ragged([1, 2], [], [5, 6, 7])).stacked()
    assert batch.rows.tolist() == [[1, 2, 1], [0, 0, 0], [5, 6, 7]]
    assert batch.mask.sum(1).tolist() == [2, 0, 3]


def test_padded_never_drops_rows_silently(runtime):
    values = ragged([1], [1, 2, 3], ids=["a", "b"])
    with pytest.raises(fx.ExecutionError, match=r"take\(2\).*client 'b'"):
        at_each(lambda s: s.padded(2), values)
    assert at_each(lambda s: s.take(2).padded(2).rows, values).stacked().tolist() == [[1, 1], [1, 2]]


def test_each_epoch_is_a_fresh_permutation(runtime):
    key = jax.random.key(3)
    lengths = [0, 1, 2, 17, 40]
    result = at_each(lambda s: s.batches(8, key, epochs=2), ragged(*map(range, lengths), dtype=np.int32))
    for length, batches in zip(lengths, result, strict=True):
        first, second = batches.rows.rows[batches.rows.mask].reshape(2, length).tolist()
        assert sorted(first) == sorted(second) == list(range(length))
        assert length < 17 or len({tuple(first), tuple(second), tuple(range(length))}) == 3


@pytest.mark.parametrize("length", [2, 3, 5, 16, 17, 100])
def test_the_shuffle_is_uniform(length):
    def order(key):
        return fx.sequence(jnp.arange(length)).batches(length, key).element(0).rows

    orders = np.asarray(jax.jit(jax.vmap(order))(jax.random.split(jax.random.key(0), 60_000)))
    width = length if length <= 5 else 2
    counts = list(collections.Counter(map(bytes, orders[:, :width].astype(np.uint8))).values())
    assert stats.chisquare(counts + [0] * (math.perm(length, width) - len(counts))).pvalue > 1e-3


def test_intrinsics_apply_directly_to_placed_sequences(runtime):
    def body(rows, starts, at_server):
        squares = fx.sequence_map(jnp.square, rows)
        reduced = fx.sequence_reduce(squares, starts, jnp.subtract), fx.sequence_reduce(rows, 1, jnp.multiply)
        return squares, *reduced, fx.sequence_sum(at_server), fx.federated_broadcast(at_server)

    rows = fx.sequence(np.float32([3, 4]))
    result = run(body, ragged([2, 3], []), fx.at_clients([20.0, 1.0]), rows)
    expected = [fx.at_clients(np.float32(values)) for values in ([7, 1], [6, 1])]
    assert_close(result, (ragged([4, 9], []), *expected, np.float32(7), fx.at_clients([rows, rows])))


def test_returned_sequences_may_outgrow_their_inputs_and_be_read_later(runtime):
    def body(rows):
        repeated = fx.federated_map(lambda s: s.batches(1, epochs=3), rows)
        longest = fx.federated_broadcast(fx.federated_max(fx.federated_map(lambda s: s.length, repeated)))
        return repeated, fx.federated_map(
            lambda s, n: fx.sequence_sum(fx.sequence_map(lambda b: b.rows[0, 0] + n, s)), repeated, longest
        )

    rows = fx.at_clients([fx.sequence(np.ones((n, 8192), np.float32)) for n in (4, 0, 4, 4, 1)])
    repeated, totals = run(body, rows)
    assert ([len(s) for s in repeated], list(totals)) == ([12, 0, 12, 12, 3], [156, 0, 156, 156, 39])


def test_intrinsics_apply_to_concrete_sequences():
    rows = fx.sequence({"x": [1, 2, 3]})
    mapped = rows
    for step in (1, 10):
        mapped = fx.sequence_map(lambda row: {"x": row["x"] + step}, mapped)  # noqa: B023
    assert mapped.rows["x"].tolist() == [12, 13, 14]
    assert fx.sequence_reduce(rows.take(2), 0.5, lambda total, row: total + row["x"]) == 3.5


def test_sequence_sum_is_accurate_and_exact():
    assert abs(fx.sequence_sum(fx.sequence(np.full(10**6, 0.1, np.float32))) / 1e5 - 1) < 1e-6
    assert fx.sequence_sum(fx.sequence(np.full(4000, 1, np.float16))) == 4000
    assert fx.sequence_sum(fx.sequence([1.0, np.inf, 1.0])) == np.inf
    assert fx.sequence_sum(fx.sequence(np.int8([127, 127, -127]))) == 127
    with pytest.raises(fx.ExecutionError, match="does not fit int8"):
        fx.sequence_sum(fx.sequence(np.int8([127, 1])))
    with pytest.raises(fx.DataError, match="x64"):
        fx.sequence_sum(fx.sequence([2**40]))


@pytest.mark.parametrize(
    "transform",
    [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.grad(f)), lambda f: lambda w: jax.vmap(jax.grad(f))(w[None])[0]],
    ids=["grad", "forward", "second order", "vmap"],
)
def test_derivatives_through_sequence_reduce_equal_a_python_loop(runtime, transform):
    def step(w, carry, x):
        return jnp.sin(carry * w) + jnp.log(x * w)  # NaN on the zeros that follow a client's rows

    def through_sequence(w, rows):
        def loss(v):
            scaled = fx.sequence_map(lambda x: x * v, rows)
            return fx.sequence_reduce(scaled, (v, 0), lambda c, x: (step(v, c[0], x), c[1] + 1))[0] + fx.sequence_sum(
                scaled
            )

        return transform(loss)(w)

    def unrolled(rows, w):
        carry = w
        for x in rows:
            carry = step(w, carry, x * w)
        return carry + sum(rows) * w

    data, w = [[0.5, 1.5, 2.0], [], [3.0] * 9], jnp.float32(0.7)
    result = at_each(through_sequence, fx.at_clients([w] * 3), ragged(*data))
    assert_close(result.stacked(), jnp.stack([transform(lambda v, r=r: unrolled(r, v))(w) for r in data]), rtol=1e-4)


def test_gradients_reach_through_local_training(runtime):
    def tuned(rate, rows):
        def final(r):
            descend = lambda w, batch: w - r * jax.grad(lambda v: ((v - batch.rows) ** 2 * batch.mask).sum())(w)  # noqa: E731
            return fx.sequence_reduce(rows.batches(2), 0.0, descend)

        return jax.grad(final)(rate)

    # After two steps w = 6r + 2r(3 - 6r), so its derivative is 12 - 24r.
    assert at_each(tuned, fx.at_clients([0.25]), ragged([1, 2, 3]))[0] == pytest.approx(6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, n: s.rows, "padded"),
        (lambda s, n: len(s), "Use `.length`"),
        (lambda s, n: s.batches(n), "static, positive `size`"),
        (lambda s, n: s.batches(0), "static, positive `size`"),
        (lambda s, n: s.take(1.5), "count"),
        (lambda s, n: s.batches(1, epochs=n), "max_steps"),
        (
            lambda s, n: jax.grad(lambda w: fx.sequence_reduce(s.batches(1, epochs=n), w, lambda c, b: c * 2))(1.0),
            "max_steps",
        ),
        (lambda s, n: fx.sequence_reduce(s, np.int32(0), jnp.add), "(?s)expected: int32.*got: +float32"),
    ],
)
def test_mistakes_are_explained(function, message):
    with pytest.raises(fx.FederatedTypeError, match=message):
        at_each(function, ragged([1]), fx.at_clients([2]))


@pytest.mark.parametrize("misuse", [lambda s: jax.tree.map(lambda x: x * 2, s), lambda s: s["x"], list, jnp.mean])
def test_a_sequence_is_not_an_array_or_a_tree_of_rows(misuse):
    with pytest.raises(fx.FederatedTypeError, match=r"sequence_map|\.length"):
        run(lambda data: fx.federated_map(misuse, data), ragged([1, 2], [3, 4]))


def test_a_sequence_may_pass_through_a_tree_map_that_leaves_it_alone():
    def total(rows):
        return fx.sequence_sum(jax.tree.map(lambda leaf: leaf, {"rows": rows})["rows"])

    assert list(run(lambda data: fx.federated_map(total, data), ragged([1, 2], [3, 4]))) == [3, 7]


def test_endless_epochs_with_a_cap_on_steps(runtime):
    def steps(rows):
        return rows.batches(1, epochs=10**6, max_steps=5).length

    assert list(run(lambda data: fx.federated_map(steps, data), ragged([], range(10), range(3000)))) == [0, 5, 5]
