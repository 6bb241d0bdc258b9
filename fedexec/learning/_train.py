"""The training loop."""

import json
import os
import secrets
import time
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fedexec import language as fx
from fedexec.aggregators._aggregator import require_count
from fedexec.data import FederatedDataset
from fedexec.learning._algorithm import Algorithm, State
from fedexec.learning._early_stopping import EarlyStopping
from fedexec.learning._history import Metrics, as_line, parsed
from fedexec.learning._private_rounds import PrivateRounds, sampling_rate
from fedexec.learning._run_directory import RunDirectory, locked

Sampler = Callable[[FederatedDataset, int], fx.ClientValues]

_TRAINING_PER_CHECKPOINT = 10
"""By default, so many times as long as a checkpoint took passes before the next."""


def train(
    algorithm: Algorithm,
    state: Any,
    data: FederatedDataset,
    rounds: int,
    clients_per_round: int | None = None,
    directory: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    sampler: Sampler | None = None,
    evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
    evaluate_every: int = 10,
    early_stopping: EarlyStopping | None = None,
    callbacks: Sequence[Callable[[Any, Metrics], object]] = (),
    checkpoint_every: int | None = None,
    delta: float | None = None,
    target_epsilon: float | None = None,
    progress: bool = True,
) -> tuple[Any, list[Metrics]]:
    """Runs rounds until there have been `rounds` in all. Returns the state, and every round's metrics.

    Args:
        algorithm: Such as `fed_avg(...)`.
        state: From `algorithm.init`. If `directory` has a checkpoint, that takes its place.
        data: The population.
        rounds: The total, with those that `state` or `directory` has behind it.
        clients_per_round: Drawn uniformly. The default is all. Under privacy, Poisson samples are drawn instead.
        directory: Where to keep metrics and checkpoints, and to resume from.
        seed: Fixes the cohorts, except under privacy.
        sampler: `sampler(data, round)` gives the cohort instead, with `round` counted from 0.
        evaluate: `evaluate(state)` gives a dict, which joins the metrics with `eval_` before each name.
        evaluate_every: Rounds between evaluations. The last of `rounds` has one too.
        early_stopping: When to stop before `rounds`.
        callbacks: Each is called as `callback(state, metrics)` after every round.
        checkpoint_every: Rounds between checkpoints. By default, they take up to a tenth of the time.
        delta: For the reported `epsilon`. The default is 1e-5, or one over ten times the population if that is less.
        target_epsilon: Calibrates the noise of a `dp_mean` that has no `noise_multiplier`.
        progress: Whether to show a bar on standard error.
    """
    _require_arguments(algorithm, data, clients_per_round, sampler, evaluate, callbacks, early_stopping)
    for name, count, least in ("rounds", rounds, 0), ("seed", seed, 0), ("evaluate_every", evaluate_every, 1):
        require_count(name, count, least)
    require_count("checkpoint_every", 1 if checkpoint_every is None else checkpoint_every)
    first, privacy = int(state.round) if isinstance(state, State) else 0, algorithm.privacy
    if algorithm.collects and data.all().is_pinned:
        _collect_row_counts(data.all())

    with ExitStack() as stack:
        run, history, number = None, list[Metrics](), first
        if directory is not None:
            stack.enter_context(locked(path := Path(directory)))
            settings = _settings(algorithm, data, clients_per_round, seed, sampler, target_epsilon)
            settings |= algorithm.describe(state, data.row_type) if algorithm.describe else {}
            run = RunDirectory(path, settings, state, first, data.all())
            state, history, number = run.state, run.history, run.round
        if number > rounds or (0 < number == rounds and (run is None or run.is_new)):
            raise fx.DataError(f"`rounds` is the total, and {number} have run already.\nAsk for more than {rounds}.")

        step, obstacle = algorithm.step, _why_no_epsilon(algorithm, sampler, number - len(history))
        _require_privacy_settings(algorithm, obstacle, delta, target_epsilon)
        sample = sampler or _default_sampler(algorithm, data, clients_per_round, seed)
        should_stop = early_stopping.watcher() if early_stopping else lambda metrics: False
        if any(map(should_stop, history)):
            return state, history
        if privacy and not obstacle and number < rounds:
            rate, delta = sampling_rate(privacy, data, None), min(1e-5, 0.1 / len(data)) if delta is None else delta
            private = PrivateRounds(algorithm, rate, delta, target_epsilon, run, rounds - number)
            step, rounds = private.step, number + private.affordable
            checkpoint_every = checkpoint_every or 1  # a round that runs again spends privacy again
        if run:
            run.begin()

        bar = stack.enter_context(
            _Bar(total=rounds, initial=number, unit="round", mininterval=0.5, miniters=1, disable=not progress)
        )
        shown, due, is_last = dict[str, str](), 0.0, number == rounds
        while not is_last:
            state, metrics = step(state, sample(data, number))
            number += 1
            is_evaluated = evaluate is not None and (number % evaluate_every == 0 or number == rounds)
            scores = _prefixed(evaluate(state)) if evaluate and is_evaluated else {}
            line = as_line({"round": number} | dict(metrics) | scores | {"round": number})
            history += parsed(line)
            if early_stopping and (is_evaluated or not evaluate):
                _require_metric(early_stopping.metric, history[-1])
            is_last = should_stop(history[-1]) or number == rounds
            if run:
                run.log(line)
                started = time.monotonic()
                if is_last or (number % checkpoint_every == 0 if checkpoint_every else started >= due):
                    run.save(state, number)
                    due = time.monotonic() + _TRAINING_PER_CHECKPOINT * (time.monotonic() - started)
            shown |= {name: f"{history[-1][name]:.4g}" for name in _SHOWN if type(history[-1].get(name)) is float}
            bar.set_postfix(shown, refresh=False)
            bar.update()
            for callback in callbacks:
                callback(state, dict(history[-1]))
    return state, history


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or it would leave a thread behind


_SHOWN = ("loss", "eval_loss", "eval_accuracy", "epsilon")


@fx.federated_computation
def _collect_row_counts(cohort: Any) -> Any:
    """Finds a worker that lets nothing be collected, by asking for what the coordinator knows already."""
    return fx.federated_collect(fx.federated_map(lambda rows: rows.length, cohort))


def _default_sampler(algorithm: Algorithm, data: FederatedDataset, count: int | None, seed: int) -> Sampler:
    if privacy := algorithm.privacy:
        rate = sampling_rate(privacy, data, count)
        return lambda data, number: data.sample_poisson(
            rate, secrets.randbits(256) if privacy.seed is None else [privacy.seed, number, 1]
        )
    return lambda data, number: data.all() if count is None else data.sample(count, [seed, number])


def _why_no_epsilon(algorithm: Algorithm, sampler: Sampler | None, unseen_rounds: int) -> str | None:
    if algorithm.privacy is None:
        return "the algorithm has no dp_mean"
    if algorithm.privacy.seed is not None:
        return "the noise has a seed"
    if sampler:
        return "`sampler` draws the cohorts"
    return f"the state has {unseen_rounds} round(s) behind it that this run did not sample" if unseen_rounds else None


def _require_privacy_settings(algorithm: Algorithm, obstacle: str | None, delta: Any, target: Any) -> None:
    privacy = algorithm.privacy
    if (obstacle and target is not None) or (privacy is None and delta is not None):
        raise fx.DataError(f"`target_epsilon` and `delta` need an epsilon, and there is none: {obstacle}.")
    if privacy and (privacy.noise_multiplier is None) == (target is None):
        raise fx.DataError("Give either dp_mean a `noise_multiplier` or train a `target_epsilon`, and not both.")
    if privacy and obstacle and privacy.seed is None:
        warnings.warn(f"No epsilon is reported, since {obstacle}.", stacklevel=3)


def _settings(
    algorithm: Algorithm, data: FederatedDataset, count: Any, seed: int, sampler: Sampler | None, target: Any
) -> dict[str, Any]:
    ids = [json.dumps(client) for client in data.client_ids]
    sizes = sorted(zip(ids, data.row_counts.tolist(), strict=True))
    clients, order = (zlib.crc32(json.dumps(listed).encode()) for listed in (sizes, ids))
    privacy = algorithm.privacy
    return {
        "the data": f"{len(data)} clients ({clients:08x}), with rows of {data.row_type}",
        "the order of the clients, or of their workers,": f"{order:08x}",
        "clients_per_round": "a sampler's"
        if sampler
        else privacy.expected_clients
        if privacy
        else int(count or len(data)),
        "seed": int(seed),
        "noise_multiplier": privacy and privacy.noise_multiplier,
        "noise seed": privacy and privacy.seed,
        "target_epsilon": None if target is None else float(np.asarray(target)),
    }


def _require_arguments(
    algorithm: Any, data: Any, count: Any, sampler: Any, evaluate: Any, callbacks: Any, early_stopping: Any
) -> None:
    if not isinstance(algorithm, Algorithm) or not isinstance(data, FederatedDataset):
        raise fx.FederatedTypeError(
            f"train needs an Algorithm and a FederatedDataset, but got a {type(algorithm).__name__} and a "
            f"{type(data).__name__}.\nCall it as train(algorithm, state, data, rounds=100)."
        )
    if not isinstance(callbacks, Sequence) or not isinstance(early_stopping, EarlyStopping | None):
        raise fx.FederatedTypeError("`callbacks` takes a list, and `early_stopping` an fx.learning.EarlyStopping(...).")
    if (algorithm.population or len(data)) < len(data):
        raise fx.DataError(
            f"The algorithm's `population` is {algorithm.population}, but there are {len(data)} clients."
        )
    for name, function in [("sampler", sampler), ("evaluate", evaluate), *[("callbacks", x) for x in callbacks]]:
        if function is not None and not callable(function):
            raise fx.FederatedTypeError(f"`{name}` takes a function, but got {function!r:.80}.\nSee help(train).")
    if count is not None:
        require_count("clients_per_round", count)
        if sampler or count > len(data):
            problem = "`sampler` draws the cohorts" if sampler else f"there are only {len(data)} clients"
            raise fx.DataError(f"`clients_per_round` is {count}, but {problem}.")


def _prefixed(scores: Any) -> Metrics:
    if not isinstance(scores, Mapping):
        raise fx.FederatedTypeError(
            f'`evaluate` must return a dict, such as {{"accuracy": x}}, but gave {scores!r:.60}.'
        )
    return {f"eval_{name}": value for name, value in scores.items()}


def _require_metric(name: str, metrics: Metrics) -> None:
    if not isinstance(metrics.get(name), int | float):
        raise fx.DataError(f"Early stopping watches {name!r}, which is no number among the metrics: {list(metrics)}.")
