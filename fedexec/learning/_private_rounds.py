"""Runs rounds as the accountant assumes: with fresh Poisson samples, and each release logged before it is made."""

import json
import os
import warnings
from bisect import bisect_left
from collections import Counter
from pathlib import Path
from typing import Any

from fedexec import language as fx
from fedexec.aggregators import Privacy
from fedexec.data import FederatedDataset
from fedexec.learning._accounting import Accountant, Release, calibrated, stays_within
from fedexec.learning._algorithm import Algorithm
from fedexec.learning._run_directory import LEDGER, RunDirectory

_MOST_ADDED_NOISE = 1.25


def sampling_rate(privacy: Privacy, data: FederatedDataset, clients_per_round: int | None) -> float:
    expected = privacy.expected_clients
    if expected > len(data) or clients_per_round not in (None, expected):
        raise fx.DataError(
            f"dp_mean expects {expected:g} clients a round, but train was asked for {clients_per_round or 'that many'} "
            f"of {len(data)}.\nKeep `expected_clients` within the population, and leave `clients_per_round` out."
        )
    return expected / len(data)


class PrivateRounds:
    """`left` rounds are wanted. After a crash, or if a run is extended, a target may allow only `affordable` ones."""

    def __init__(
        self, algorithm: Algorithm, rate: float, delta: float, target: float | None, run: RunDirectory | None, left: int
    ) -> None:
        assert algorithm.privacy
        self._step, self._delta, self._ledger = algorithm.step, delta, run.path / LEDGER if run else None
        past = _past_releases(run.path / LEDGER, run.rounds_logged) if run else Counter[Release]()
        multiplier, self.affordable = algorithm.privacy.noise_multiplier, left
        if multiplier is None:
            assert target is not None
            if past:
                self.affordable = _affordable(target, rate, left, delta, past)
            multiplier = calibrated(target, rate, self.affordable, delta, past) if self.affordable else 1.0
        self._release = Release(multiplier, rate)
        self._accountant = Accountant(self._release, past, delta)

    def step(self, state: Any, cohort: fx.ClientValues) -> tuple[Any, dict[str, Any]]:
        if self._ledger:
            with self._ledger.open("a") as ledger:
                ledger.write(json.dumps(self._release._asdict()) + "\n")
                ledger.flush()
                os.fsync(ledger.fileno())
        self._accountant.add()
        multiplier = self._release.noise_multiplier
        state, metrics = self._step(state, cohort, noise_multiplier=multiplier)
        spent = {"epsilon": self._accountant.epsilon, "delta": self._delta, "noise_multiplier": multiplier}
        return state, metrics | spent


def _affordable(target: float, rate: float, left: int, delta: float, past: Counter[Release]) -> int:
    """To stretch what remains of a target over any number of rounds would drown the model in noise."""
    release = Release(_MOST_ADDED_NOISE * min(past).noise_multiplier, rate)

    def overspends(rounds: int) -> bool:
        return not stays_within(target, release, rounds, delta, past)

    affordable = bisect_left(range(1, left + 1), True, key=overspends)
    if affordable < left:
        message = (
            f"target_epsilon={target} is nearly spent, so this run ends after {affordable} of its {left} more rounds."
        )
        warnings.warn(message, stacklevel=4)
    return affordable


def _past_releases(ledger: Path, rounds: int) -> Counter[Release]:
    text = ledger.read_bytes() if ledger.exists() else b""
    whole = text[: text.rfind(b"\n") + 1]
    try:
        releases = Counter(Release(**json.loads(line)) for line in whole.splitlines())
        if releases.total() < rounds:
            raise ValueError(f"it has {releases.total()} releases for {rounds} rounds")
    except (ValueError, TypeError) as error:
        raise fx.DataError(
            f"{ledger} is damaged ({error}), so the privacy spent so far is unknown.\nRestore it from a backup."
        ) from error
    if whole != text:  # a line that was cut short stands for a release that was never made
        os.truncate(ledger, len(whole))
    return releases
