"""fedexec's FedAvg on the default runtime, or on so many workers. Usage: run_fedexec.py WORKLOAD [WORKERS]"""

import sys

import optax
from processes import workers
from workloads import LEARNING_RATE, chosen, jax_losses

import fedexec as fx

job = chosen()
data = fx.data.FederatedDataset({client: {"x": x, "y": y} for client, (x, y) in enumerate(job.clients())})
algorithm = fx.learning.fed_avg(
    lambda weights, rows, key: jax_losses(weights, rows["x"], rows["y"]),
    client_optimizer=optax.sgd(LEARNING_RATE),
    batch_size=job.batch_size,
    shuffle=False,
)


def step(state, cohort):
    return algorithm.step(state, data.select(cohort))[0]


with workers(int(sys.argv[2]) if sys.argv[2:] else 0) as addresses, fx.remote(addresses) if addresses else fx.local():
    job.time_rounds("fedexec", step, algorithm.init(job.weights()), len(data), lambda state: state.params)
