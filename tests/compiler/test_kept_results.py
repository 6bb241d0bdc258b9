"""A map whose results are partly aggregated and partly kept runs as one loop."""

import jax.numpy as jnp
import numpy as np
import pytest

import fedexec as fx
from fedexec.compiler import Kind, compile_graph
from tests.support import assert_close, ragged


@fx.federated_computation(static_argnames="width")
def keep_and_digest(values, width):
    kept, digit = fx.federated_map(lambda x: (jnp.full(width, x), (x % 7, jnp.int32(3))), values)

    def append(a, b):  # not commutative, so it shows the order
        return (a[0] * b[1] + b[0]) % 10007, a[1] * b[1] % 10007

    return kept, fx.federated_aggregate(digit, (0, 1), append, append, lambda x: x[0])


def check(count, width):
    kept, digest = keep_and_digest(fx.at_clients(stacked=np.arange(count)), width=width)
    assert digest == sum(index % 7 * 3 ** (count - 1 - index) for index in range(count)) % 10007
    assert_close(kept.stacked(), np.repeat(np.arange(count, dtype="i4")[:, None], width, 1))


@pytest.mark.parametrize("width", [2, 100_000])
@pytest.mark.parametrize("count", [0, 1, 300])
def test_order_and_results_hold_across_blocks_and_chunks(count, width):
    with fx.local(children=2):
        check(count, width)


def test_on_workers(remote):
    for count in (1, 200):
        check(count, 2)


def test_only_what_is_kept_exists_for_all_clients():
    plan = compile_graph(keep_and_digest.trace(fx.at_clients([1]), width=2))
    at_clients = [(one.kind, one.size) for one in plan.instructions if one.placement is fx.CLIENTS]
    assert at_clients == [(Kind.ARGUMENT, 1), (Kind.PART, 1)]


def test_sequences_may_be_kept(runtime):
    @fx.federated_computation
    def both(cohort):
        doubled, total = fx.federated_map(lambda s: (fx.sequence_map(lambda x: 2 * x, s), fx.sequence_sum(s)), cohort)
        return doubled, fx.federated_sum(total)

    assert_close(both(ragged([1, 2], [], [3])), (ragged([2, 4], [], [6]), np.float32(6)))
