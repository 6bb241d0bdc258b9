"""`cases.json` holds programs with the outcomes of TensorFlow Federated 0.87, unless we differ on purpose."""

import functools
import json
import operator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedexec as fx
from tests.support import assert_close, plain

CASES = {case["name"]: case for case in json.loads(Path(__file__).with_name("cases.json").read_text())}
TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}


def leafwise(function):
    return lambda *trees: jax.tree.map(function, *trees)


def paired(function):
    """The cases pass two values as one pair. Intrinsics that supply two pass them apart."""
    return lambda *arguments: function(*(arguments if len(arguments) == 2 else arguments[0]))


def one(function):
    return lambda *arguments: function(arguments if len(arguments) == 2 else arguments[0])


add, square = leafwise(operator.add), leafwise(lambda x: x * x)
push_digit = paired(lambda state, x: (10 * state[0] + x, 10 * state[1]))
FUNCTIONS = {
    "identity": one(lambda x: x),
    "add_one": leafwise(lambda x: x + 1),
    "square": square,
    "to_float32": leafwise(lambda x: x.astype(jnp.float32)),
    "add": paired(add),
    "subtract": paired(leafwise(operator.sub)),
    "multiply": paired(leafwise(operator.mul)),
    "divide_pair": paired(leafwise(operator.truediv)),
    "maximum": paired(leafwise(jnp.maximum)),
    "count_and_sum": paired(lambda state, x: (add(state[0], x), state[1] + 1)),
    "push_digit": push_digit,
    "join_digits": paired(lambda a, b: (a[0] * b[1] + b[0], a[1] * b[1])),
    "take_row": paired(lambda table, key: jax.tree.map(lambda leaf: leaf[key], table)),
    "one_two": lambda: jnp.array([1, 2], jnp.float32),
    "sum_sequence": fx.sequence_sum,
    "square_sequence": lambda rows: fx.sequence_map(square, rows),
    "digits_sequence": lambda rows: fx.sequence_reduce(rows, (np.int32(0), np.int32(1)), push_digit),
}


def decode(value, leading=()):
    """A value or, from a spec, zeros."""
    if "dict" in value:
        return {name: decode(part, leading) for name, part in value["dict"].items()}
    if "tuple" in value:
        return tuple(decode(part, leading) for part in value["tuple"])
    if "sequence" in value:
        rows = [decode(row) for row in value["sequence"]]
        return fx.sequence(jax.tree.map(lambda *x: np.stack(x), *rows) if rows else decode(value["element"], (0,)))
    if value.get("placement") == "clients":
        like = decode(value["element"]) if "element" in value else None
        return fx.at_clients([decode(member) for member in value["value"]], like=like)
    if "placement" in value:
        return decode(value["value"])
    if "data" in value:
        return np.array(value["data"], object).astype(value["dtype"])
    return np.zeros((*leading, *value["shape"]), value["dtype"])


def build(expression, arguments):
    if isinstance(expression, str):
        return getattr(fx, expression)
    head, *rest = expression
    if head == "arg":
        return arguments[rest[0]]
    if head == "const":
        return decode(rest[0])
    if head == "fn":
        return FUNCTIONS[rest[0]]
    if head == "dict":
        return {name: build(part, arguments) for name, part in rest[0].items()}
    if head == "get":
        return build(rest[0], arguments)[rest[1]]
    operands = tuple(build(part, arguments) for part in rest)
    return operands if head == "tuple" else getattr(fx, head)(*operands)


@functools.cache
def program(name):
    """The computation, which all stacks share, and its placed arguments."""
    arguments = [decode(argument) for argument in CASES[name]["args"]]
    placed = [i for i, argument in enumerate(CASES[name]["args"]) if argument["placement"] != "none"]

    @fx.federated_computation
    def computation(*values):
        return build(CASES[name]["program"], dict(enumerate(arguments)) | dict(zip(placed, values, strict=True)))

    return computation, [arguments[i] for i in placed]


@pytest.mark.parametrize("name", CASES)
def test_case(name, every_runtime):
    check_case(name)


def check_case(name):
    expect = CASES[name]["expect"]
    with jax.enable_x64("x64" in CASES[name]["tags"]):
        computation, arguments = program(name)
        if expect.get("error") == "type":
            with pytest.raises(fx.FederatedTypeError):
                computation.trace(*arguments)
        elif "error" in expect:
            with pytest.raises(fx.Error):
                computation(*arguments)
        else:
            result, expected = computation(*arguments), decode(expect["value"])
            assert_close(result, expected, rtol=2e-3, atol=2e-4)
            for a, b in zip(jax.tree.leaves(plain(result)), jax.tree.leaves(plain(expected)), strict=True):
                tolerance = TOLERANCES.get(a.dtype.name, 0)
                assert_close(a, b, rtol=tolerance, atol=tolerance / 10)
