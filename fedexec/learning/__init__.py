"""Federated learning, written with the public language only."""

from fedexec.learning._accounting import calibrate_noise, epsilon
from fedexec.learning._algorithm import Algorithm, State
from fedexec.learning._checkpoints import CheckpointWarning, load_params
from fedexec.learning._early_stopping import EarlyStopping
from fedexec.learning._evaluate import evaluate, evaluate_fine_tuned
from fedexec.learning._fed_avg import fed_avg
from fedexec.learning._history import load_history
from fedexec.learning._local_train import LocalResult, local_train
from fedexec.learning._method import Client, Contribution, Method
from fedexec.learning._methods import fed_nova, fed_prox, fed_sgd, scaffold
from fedexec.learning._model import Model, Output
from fedexec.learning._train import train

__all__ = [
    "Algorithm",
    "CheckpointWarning",
    "Client",
    "Contribution",
    "EarlyStopping",
    "LocalResult",
    "Method",
    "Model",
    "Output",
    "State",
    "calibrate_noise",
    "epsilon",
    "evaluate",
    "evaluate_fine_tuned",
    "fed_avg",
    "fed_nova",
    "fed_prox",
    "fed_sgd",
    "load_history",
    "load_params",
    "local_train",
    "scaffold",
    "train",
]
