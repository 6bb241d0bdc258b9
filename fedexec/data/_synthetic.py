"""The synthetic(alpha, beta) classification task of the FedProx study (github.com/litian96/FedProx)."""

from typing import Any

import numpy as np

from fedexec.data._dataset import FederatedDataset
from fedexec.data._seeds import generator
from fedexec.language._errors import bad_data


def synthetic(
    alpha: float = 1.0, beta: float = 1.0, *, clients: int = 30, features: int = 60, classes: int = 10, seed: Any = 0
) -> FederatedDataset:
    """Clients of log-normal size, with rows `{"x": float32[features], "y": int32}` that a linear model labels.

    `alpha` is the standard deviation of the means of the clients' labelling models, and `beta` of their features'.
    """
    if not (alpha >= 0 and beta >= 0 and min(clients, features, classes) >= 1):
        raise bad_data("synthetic needs alpha and beta of at least 0, and sizes of at least 1", "Check the arguments.")
    random = generator(seed)
    deviations = np.arange(1, features + 1) ** -0.6
    population = {}
    for client, size in enumerate(50 + random.lognormal(4, 2, clients).astype(int)):
        model_mean, feature_mean = random.normal(0, alpha), random.normal(0, beta)
        weights, bias = random.normal(model_mean, 1, (features, classes)), random.normal(model_mean, 1, classes)
        x = random.normal(random.normal(feature_mean, 1, features), deviations, (size, features))
        population[client] = {"x": x.astype(np.float32), "y": np.argmax(x @ weights + bias, axis=1).astype(np.int32)}
    return FederatedDataset(population)
