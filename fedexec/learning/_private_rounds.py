"""Runs rounds as the accountant assumes: with fresh Poisson samples, and each release logged before it is made."""

import json
import os
import secrets
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from fedexec import language as fx
from fedexec.aggregators import Privacy
from fedexec.data import FederatedDataset
from fedexec.learning._accounting import Accountant, Release, calibrated
from fedexec.learning._algorithm import Algorithm

LEDGER = "releases.jsonl"


def sampling_rate(privacy: Privacy, data: FederatedDataset, clients_per_round: int | None) -> float:
    expected = privacy.expected_clients
    if expected > len(data) or clients_per_round not in (None, expected):
        raise fx.DataError(
            f"dp_mean expects {expected:g} clients a round, but train was asked for {clients_per_round or 'that many'} "
            f"of {len(data)}.\nKeep `expected_clients` within the population, and leave `clients_per_round` out."
        )
    return expected / len(data)


def poisson_sample(data: FederatedDataset, rate: float, seed: Any = None) -> fx.ClientValues:
    """Each client is in it with probability `rate`. The work follows the cohort, and not the population."""
    random = np.random.default_rng(secrets.randbits(256) if seed is None else seed)
    return data.sample(int(random.binomial(len(data), rate)), random)


class PrivateRounds:
    """`done` rounds have been run in `directory` before, and `left` remain."""

    def __init__(
        self,
        algorithm: Algorithm,
        rate: float,
        delta: float,
        target_epsilon: float | None,
        directory: Path | None,
        done: int,
        left: int,
    ) -> None:
        assert algorithm.privacy
        self._step, self._delta, self._ledger = algorithm.step, delta, directory and directory / LEDGER
        past = _past_releases(self._ledger, done) if self._ledger else Counter[Release]()
        multiplier = algorithm.privacy.noise_multiplier
        if multiplier is None:
            assert target_epsilon is not None
            multiplier = calibrated(target_epsilon, rate, left, delta, past)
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
