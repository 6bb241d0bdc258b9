"""Federated learning, written with the public language only."""

from fedexec.learning._algorithm import Algorithm, State
from fedexec.learning._evaluate import evaluate
from fedexec.learning._fed_avg import fed_avg
from fedexec.learning._local_train import LocalResult, local_train
from fedexec.learning._model import Model, Output

__all__ = ["Algorithm", "LocalResult", "Model", "Output", "State", "evaluate", "fed_avg", "local_train"]
