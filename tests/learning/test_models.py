"""Flax and Equinox models with a frozen first layer, BatchNorm and dropout."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedexec import learning
from fedexec.learning import Output
from tests.regression import CLIENTS, DATA, SIZES
from tests.support import assert_close

KERNEL = np.float32([[1, 0, 0, 1], [0, 1, 0, 1], [0, 0, 1, 1]])


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, mask, training):
        x = nn.BatchNorm(not training, momentum=0.5)(nn.Dense(4, False, name="base")(x), mask=mask[:, None])
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=not training)(x))[:, 0]


def linen():
    def apply(params, statistics, batch, key, *, training):
        variables = {"params": params[0] | params[1], **statistics}
        options = {"rngs": {"dropout": key}, "mutable": ["batch_stats"]}
        y, statistics = Linen().apply(variables, batch.rows["x"], batch.mask, training, **options)
        return Output((y - batch.rows["y"]) ** 2, statistics)

    statistics = Linen().init(jax.random.key(0), jnp.zeros((1, 3)), jnp.ones(1, bool), False)
    params = statistics.pop("params")
    del params["base"]
    return apply, params, statistics, {"base": {"kernel": KERNEL}}, lambda x: x["batch_stats"]["BatchNorm_0"]["mean"]


def flax_nnx():
    # NNX imports private names of JAX, so a new JAX can be ahead of it. CI also runs an older one.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Nnx(nnx.Module):
        def __init__(self, rngs):
            self.base = nnx.Linear(3, 4, use_bias=False, kernel_init=lambda *_: jnp.array(KERNEL), rngs=rngs)
            self.norm, self.drop = nnx.BatchNorm(4, momentum=0.5, rngs=rngs), nnx.Dropout(0.1)
            self.head = nnx.Linear(4, 1, rngs=rngs)

        def __call__(self, x, mask, key, training):
            x = self.norm(self.base(x), use_running_average=not training, mask=mask[:, None])
            return self.head(self.drop(x, deterministic=not training, rngs=nnx.Rngs(key)))[:, 0]

    graph, frozen, params, statistics = nnx.split(Nnx(nnx.Rngs(0)), nnx.PathContains("base"), nnx.Param, ...)

    def apply(params, statistics, batch, key, *, training):
        model = nnx.merge(graph, *params, statistics, copy=True)
        y = model(batch.rows["x"], batch.mask, key, training)
        return Output((y - batch.rows["y"]) ** 2, nnx.state(model, nnx.BatchStat))

    return apply, params, statistics, frozen, lambda state: state["norm"]["mean"][...]


class Equinox(eqx.Module):
    base: jax.Array
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self):
        self.base, self.norm = jnp.array(KERNEL), eqx.nn.BatchNorm(4, "rows", momentum=0.5, mode="batch")
        self.drop, self.head = eqx.nn.Dropout(0.1), eqx.nn.Linear(4, "scalar", key=jax.random.key(0))

    def __call__(self, x, key, state):
        x, state = self.norm(x @ self.base, state)
        return self.head(self.drop(x, key=key)), state


def equinox():
    def apply(params, statistics, batch, key, *, training):
        model, keys = eqx.nn.inference_mode(eqx.combine(*params), not training), jax.random.split(key, len(batch.mask))
        y, statistics = jax.vmap(model, (0, 0, None), (0, None), "rows")(batch.rows["x"], keys, statistics)
        return Output((y - batch.rows["y"]) ** 2, statistics)

    model, statistics = eqx.nn.make_with_state(Equinox)()
    frozen, params = eqx.partition(model, lambda leaf: leaf is model.base)
    return apply, params, statistics, frozen, lambda state: state.get(model.norm.batch_state_index)[0]


@pytest.mark.parametrize("build", [linen, flax_nnx, equinox])
def test_it_trains_and_resumes(data, build, tmp_path):
    apply, params, statistics, frozen, running_mean = build()
    model = learning.Model(apply)
    # One batch for each client. 252 is a multiple of every size, so Equinox's unmasked statistics are exact too.
    algorithm = learning.fed_avg(model, optax.sgd(0.1), optax.adam(0.2), batch_size=252)
    start = algorithm.init(params, model_state=statistics, frozen=frozen)

    state, _ = learning.train(algorithm, start, data, 1, directory=tmp_path, progress=False)
    pooled = np.concatenate([CLIENTS[client]["x"] for client in SIZES]) @ KERNEL
    assert_close(running_mean(state.model_state), pooled.mean(0) / 2, rtol=1e-4)
    reseeded = algorithm.step(start.replace(key=jax.random.key(1)), data.all())[1]
    assert reseeded["loss"] != algorithm.step(start, data.all())[1]["loss"]

    state, _ = learning.train(algorithm, start, data, 30, directory=tmp_path, progress=False)
    assert_close(*[eqx.filter(x.frozen, eqx.is_array) for x in (state, start)], rtol=0, atol=0)
    assert [leaf.dtype for leaf in jax.tree.leaves(state.model_state)] == [x.dtype for x in jax.tree.leaves(statistics)]
    before, after = (learning.evaluate(model, one, data.all())["loss"] for one in (start, state))
    assert after < before / 3
    assert after == pytest.approx(learning.evaluate(model, state, data.select(DATA.client_ids[::-1]))["loss"], 1e-5)
