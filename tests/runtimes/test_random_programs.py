"""Random well-typed programs give the eager stack's results on every stack, and the same bits each time."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedexec as fx
from tests.support import STACKS, assert_close, seeds

# Values are float32[2] ("f"), small int32[2] ("i") or sequences of float32[2] ("s"), at the server or the clients.
# Nothing turns a float into an integer or a branch, so that rounding cannot grow into a different result.


def checked(x):
    fx.check(x != 5, "an unlucky number")
    return x


def mapped(function):
    return lambda *values: fx.federated_map(function, *values)


def in_order(x):
    def join(a, b):
        return (a[0] * b[1] + b[0]) % 7, a[1] * b[1] % 7

    return fx.federated_aggregate(x, (np.int32([0, 0]), 1), lambda a, v: join(a, (v, 3)), join, lambda a: a[0])


def noisy(x):
    keys = fx.federated_keys(fx.federated_value(jax.random.key(1), fx.SERVER))
    return fx.federated_map(lambda v, key: v + jax.random.uniform(key, (2,)), x, keys)


def shuffled_decay(rows, start):
    batches = rows.batches(2, jax.random.key(2), epochs=2)
    return fx.sequence_reduce(batches, start, lambda c, b: c / 2 + jnp.tanh(b.mask @ b.rows))


def selected(keys, table):
    return fx.federated_select(keys, 6, table, lambda t, key: t * key / 6)


small = mapped(lambda x: x % 7)
ANYWHERE = [
    ("f", "f", mapped(jnp.sin)),
    ("ff", "f", mapped(lambda a, b: jnp.tanh(a * b + a))),
    ("fi", "f", mapped(lambda a, b: a / (b + 1))),
    ("ii", "i", mapped(lambda a, b: (a * 3 + b) % 7)),
    ("i", "i", mapped(checked)),
    ("fi", "f", lambda a, b: fx.federated_map(lambda d: {"z": d["b"], "y": d["a"][::-1]}, {"a": a, "b": b})["y"]),
    ("fi", "i", lambda a, b: fx.federated_zip((a, b))[1]),
    ("s", "s", lambda s: fx.sequence_map(jnp.cos, s)),
    ("si", "s", mapped(lambda s, n: s.take(n[0]))),
    ("s", "f", fx.sequence_sum),
    ("sf", "f", mapped(shuffled_decay)),
    ("sf", "f", mapped(lambda s, x: jax.grad(lambda v: shuffled_decay(s, jnp.sin(v)).sum())(x))),
]
RULES = [([(k, p) for k in inputs], (output, p), rule) for inputs, output, rule in ANYWHERE for p in "SC"]
RULES += 2 * [
    *[([(kind, "S")], (kind, "C"), fx.federated_broadcast) for kind in "ffis"],
    *[([("f", "C")], ("f", "S"), rule) for rule in (fx.federated_sum, fx.federated_mean, fx.federated_max)],
    ([("f", "C"), ("i", "C")], ("f", "S"), lambda x, w: fx.federated_mean(x, fx.federated_map(jnp.sum, w))),
    ([("f", "C")], ("f", "S"), lambda x: fx.federated_map(lambda a: a[::2].sum(0), fx.federated_collect(x))),
    ([("f", "C")], ("f", "C"), noisy),
    ([("i", "C")], ("i", "S"), in_order),
    ([("i", "C")], ("i", "S"), fx.federated_min),
    ([("i", "C")], ("i", "S"), lambda x: small(fx.federated_sum(x))),
    ([("i", "C")], ("i", "S"), lambda x: small(fx.federated_secure_sum(x, 6))),
    ([("i", "C")], ("i", "S"), lambda x: fx.federated_secure_modular_sum(x, 5)),
    ([("i", "C"), ("f", "S")], ("s", "C"), selected),
    ([], ("f", "C"), lambda: fx.federated_eval(lambda: jnp.arange(2.0), fx.CLIENTS)),
]
KINDS = [(kind, placement) for placement in "SC" for kind in "fis"]


def program(seed):
    def body(*arguments):
        choose, made = random.Random(seed), []
        pool = {kind: [argument] for kind, argument in zip(KINDS, arguments, strict=True)}
        for _ in range(14):
            inputs, output, rule = choose.choice(RULES)
            # Mostly the newest value, so that programs are deep.
            made.append(
                rule(*[pool[kind][-1] if choose.random() < 0.7 else choose.choice(pool[kind]) for kind in inputs])
            )
            pool[output].append(made[-1])
        return made[-3:], choose.sample(made, 2)

    return fx.federated_computation(body)


def arguments(seed):
    draw = np.random.default_rng(seed)
    makers = [
        lambda: draw.normal(size=2).astype("f4"),
        lambda: draw.integers(0, 7, 2, "i4"),
        lambda: fx.sequence(draw.normal(size=(draw.integers(5), 2)).astype("f4")),
    ]
    count = [0, 1, 3, 4, 7, 11][seed % 6]
    return [make() for make in makers] + [fx.at_clients([make() for _ in range(count)], like=make()) for make in makers]


def outcome(runtime, computation, values):
    try:
        return runtime.run(computation, *values)
    except fx.ExecutionError as error:
        return str(error)


@pytest.mark.parametrize("seed", seeds(12, 48))
def test_every_stack_equals_the_eager_one(seed):
    computation, values = program(seed), arguments(seed)
    with STACKS["eager"]() as runtime:
        expected = outcome(runtime, computation, values)
    for name in [name for name in STACKS if name != "eager"]:
        with STACKS[name]() as runtime:
            first, second = outcome(runtime, computation, values), outcome(runtime, computation, values)
        if isinstance(expected, str):
            assert first == second == expected
        else:
            assert_close(first, expected, rtol=1e-4, atol=1e-4)
            assert_close(second, first, rtol=0, atol=0)
