import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fedexec as fx
from tests.support import ragged, run

GOOD = fx.at_clients([1.0, 2.0, 3.0, 4.0], ids=list("abcd"))
BAD = fx.at_clients([1.0, 2.0, -3.0, -4.0], ids=list("abcd"))


def positive(x):
    fx.check(x > 0, "it is negative")
    return x


@jax.custom_vjp
def with_custom_vjp(x):
    return positive(x)


with_custom_vjp.defvjp(lambda x: (positive(x), None), lambda _, g: (g,))


def repeated(x):
    return fx.sequence(jnp.stack([jnp.ones(()), x, jnp.ones(())]))


NESTINGS = {
    "bare": positive,
    "jit": jax.jit(positive),
    "scan": lambda x: lax.scan(lambda c, v: (c + positive(v), c), 0.0, jnp.stack([x, x * x]))[0],
    "while body": lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, positive(c[1]) ** 2), (0, x))[1],
    "while test": lambda x: lax.while_loop(lambda c: abs(positive(c)) < 3, lambda c: c * 2, x),
    "cond": lambda x: lax.cond(x < 100, positive, lambda v: positive(-v), x),
    "vmap": lambda x: jax.vmap(positive)(jnp.stack([x * x, x])).sum(),
    "grad": jax.grad(lambda x: jnp.sin(positive(x))),
    "checkpoint": jax.grad(jax.checkpoint(lambda x: jnp.sin(positive(x)))),
    "custom_vjp": lambda x: with_custom_vjp(x) + jax.grad(with_custom_vjp)(x),
    "sequence_reduce": lambda x: fx.sequence_reduce(repeated(x), 0.0, lambda c, v: c + positive(v)),
    "unread sequence_map": lambda x: fx.sequence_sum(fx.sequence_map(positive, repeated(x)).take(1)),
    "grad of sequence_reduce": jax.grad(lambda x: fx.sequence_reduce(repeated(x), 0.0, lambda c, v: c + positive(v))),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_check_is_raised_from_any_depth_with_the_clients_id(runtime, nesting):
    function = NESTINGS[nesting]
    mapped = fx.federated_computation(lambda x: fx.federated_map(function, x))
    np.testing.assert_allclose(mapped(GOOD).stacked(), [function(jnp.float32(x)) for x in GOOD], rtol=1e-6)
    with pytest.raises(
        fx.ExecutionError, match=r"it is negative \(at client 'c' and 1 more, in federated_map.*checks.py"
    ):
        mapped(BAD)


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        (lambda x: fx.federated_sum(fx.federated_map(positive, x)), "client 'c'"),
        (lambda x: [fx.federated_map(positive, x), 1][1], "client 'c'"),
        (lambda x: fx.federated_aggregate(x, 0.0, lambda a, v: a + positive(v), jnp.add, abs), "client 'c'"),
        (lambda x: fx.federated_aggregate(x, 0.0, jnp.add, lambda a, b: positive(a + b + 1) - 1, abs), "the server"),
        (lambda x: fx.federated_aggregate(x, 0.0, jnp.add, jnp.add, positive), "the server"),
        (lambda x: fx.federated_map(positive, fx.federated_min(x)), "the server"),
    ],
    ids=["fused", "unused", "accumulate", "merge", "report", "server map"],
)
def test_a_check_works_in_every_local_function(runtime, body, culprit):
    run(body, GOOD)
    with pytest.raises(fx.ExecutionError, match=f"it is negative.*{culprit}"):
        run(body, BAD)


def test_the_earliest_failure_is_raised(runtime):
    def body(x):
        return fx.federated_mean(x, fx.federated_map(lambda v: positive(v) * 0, x))

    with pytest.raises(fx.ExecutionError, match=r"it is negative.*position 1"):
        run(body, fx.at_clients([1.0, -1.0]))


def test_a_warning_comes_on_the_calling_thread_before_the_result(runtime):
    def doubt(x):
        fx.check(x > 0, f"{x} is doubtful", warn=True)
        return x

    seen = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, _, file, *rest: seen.append((str(message), file, threading.get_ident()))
        assert run(lambda x: fx.federated_sum(fx.federated_map(doubt, x)), BAD) == -4
    ((message, file, thread),) = seen
    assert "is doubtful (at client 'c' and 1 more" in message
    assert (file.endswith("support.py"), thread) == (True, threading.get_ident())


def test_padding_and_absent_clients_trip_no_check(runtime):
    def gradient(rows):
        return jax.grad(lambda w: fx.sequence_reduce(rows, w, lambda c, x: c * positive(x)))(1.0)

    assert list(run(lambda x: fx.federated_map(gradient, x), ragged([2, 3], []))) == [6, 1]


def test_on_concrete_values_a_check_is_raised_at_once():
    for failing in (
        lambda: positive(np.array([1, -1])),
        lambda: fx.sequence_reduce(fx.sequence([1, -1]), 0, lambda c, x: positive(x)),
        lambda: fx.sequence_map(positive, fx.sequence([1, -1])),
    ):
        with pytest.raises(fx.ExecutionError, match="it is negative"):
            failing()
    with pytest.raises(fx.FederatedTypeError, match="boolean"):
        fx.check(1.0, "not a condition")
