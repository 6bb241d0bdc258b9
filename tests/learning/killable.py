"""SCAFFOLD with a checkpoint in every round, for a test to kill. Usage: killable.py DIRECTORY [WORKER...]"""

import sys

import jax.numpy as jnp
import optax

import fedexec as fx
from tests.regression import DATA, PARAMS, held, squared_error

ROUNDS = 60


def loss(params, rows, key):
    return squared_error(params, rows) + jnp.sin(params["ballast"] + rows["y"][0]).mean()


def train(directory, data, **options):
    algorithm = fx.learning.scaffold(loss, optax.sgd(0.02, 0.5), optax.adam(0.05), population=6, batch_size=3)
    state = algorithm.init(PARAMS | {"ballast": jnp.zeros(50_000)})
    return fx.learning.train(
        algorithm, state, data, ROUNDS, 3, directory, checkpoint_every=1, progress=False, **options
    )


if __name__ == "__main__":
    with fx.remote(sys.argv[2:]) if sys.argv[2:] else fx.local(children=2) as runtime:
        train(sys.argv[1], held(runtime) if sys.argv[2:] else DATA, callbacks=[lambda *_: print(flush=True)])
