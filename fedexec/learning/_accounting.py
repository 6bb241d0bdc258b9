"""Epsilon for Poisson-sampled Gaussian releases, from `dp-accounting`'s privacy loss distributions.

Neighbouring populations differ by one client, added or removed. Every figure is an upper bound.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedexec import language as fx
from fedexec.aggregators._aggregator import require_count, require_number
from fedexec.data._extras import imported

_LEAST_NOISE, _MOST_NOISE = 0.05, 1e6  # with less, epsilon is in the hundreds after one release
_MOST_BINS = 20_000


class Release(NamedTuple):
    noise_multiplier: float
    sampling_rate: float


def epsilon(*, noise_multiplier: float, sampling_rate: float, rounds: int, delta: float) -> float:
    """The privacy spent in `rounds` rounds, in each of which a client takes part with probability `sampling_rate`."""
    require_number("noise_multiplier", noise_multiplier, "a number of at least 0", lambda x: x >= 0)
    _require_plan(sampling_rate, rounds)
    release = Release(float(noise_multiplier), float(sampling_rate))
    return Accountant(release, {release: rounds}, delta).epsilon


def calibrate_noise(*, target_epsilon: float, sampling_rate: float, rounds: int, delta: float) -> float:
    """The least noise multiplier, to within 0.1%, that keeps `epsilon` at or below the target."""
    _require_plan(sampling_rate, rounds)
    return calibrated(target_epsilon, sampling_rate, rounds, delta, {})


def calibrated(target: float, rate: float, rounds: int, delta: float, past: Mapping[Release, int]) -> float:
    """As `calibrate_noise`, with room for the releases in `past`."""
    require_number("target_epsilon", target)

    def is_enough(multiplier: float) -> bool:
        return stays_within(target, Release(multiplier, rate), rounds, delta, past)

    low = high = 1.0
    while not is_enough(high):
        low, high = high, high * 2
        if high > _MOST_NOISE:
            spent = f"The {sum(past.values())} releases made so far have spent it" if past else "It is too small"
            raise fx.DataError(f"No noise keeps {rounds} more round(s) within target_epsilon={target}.\n{spent}.")
    while low == high or (low > _LEAST_NOISE and low < 1 and is_enough(low)):
        low, high = low / 2, low
    while high > low * 1.001:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def stays_within(target: float, release: Release, rounds: int, delta: float, past: Mapping[Release, int]) -> bool:
    # Adding releases one by one rounds differently, hence the margin.
    return Accountant(release, Counter(past) + Counter({release: rounds}), delta).epsilon <= target * (1 - 1e-6)


class Accountant:
    """Starts from the releases in `past`, and adds `release` again and again."""

    def __init__(self, release: Release, past: Mapping[Release, int], delta: float) -> None:
        require_number("delta", delta, "from 1e-12 to below 1", lambda x: 1e-12 <= x < 1)
        distributions, self._delta = (
            imported("dp_accounting.pld.privacy_loss_distribution", "privacy", "Privacy accounting"),
            delta,
        )
        releases = {release, *past}
        self._is_bounded = min(one.noise_multiplier for one in releases) >= _LEAST_NOISE
        if not self._is_bounded:
            return
        interval = max(map(_interval, releases))
        each = {
            one: distributions.from_gaussian_mechanism(
                one.noise_multiplier, sampling_prob=one.sampling_rate, value_discretization_interval=interval
            )
            for one in releases
        }
        self._next, self._total = each[release], distributions.identity(interval)
        for one, count in past.items():
            self._total = self._total.compose(each[one].self_compose(count)) if count else self._total

    def add(self) -> None:
        if self._is_bounded:
            self._total = self._total.compose(self._next)

    @property
    def epsilon(self) -> float:
        return float(self._total.get_epsilon_for_delta(self._delta)) if self._is_bounded else math.inf


def _interval(release: Release) -> float:
    """A grid that is fine beside the deviation of one release's loss, unless its range would take too many bins."""
    multiplier, rate = release
    mean = 0.5 / multiplier**2
    deviation = min(rate * math.sqrt(math.expm1(2 * mean)), math.sqrt(rate) * (1 / multiplier + mean))
    largest = float(np.log1p(rate * np.expm1(mean + 10 / multiplier)))
    return min(max(deviation / 20, largest / _MOST_BINS), 1.0)


def _require_plan(sampling_rate: float, rounds: int) -> None:
    require_number("sampling_rate", sampling_rate, "above 0 and at most 1", lambda x: 0 < x <= 1)
    require_count("rounds", rounds, 0)
