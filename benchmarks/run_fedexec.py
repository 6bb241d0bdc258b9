"""fedexec's FedAvg on the default runtime. Usage: run_fedexec.py WORKLOAD"""

import optax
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


job.time_rounds("fedexec", step, algorithm.init(job.weights()), len(data), lambda state: state.params)
