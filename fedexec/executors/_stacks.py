"""Builds the executors of one process."""

import itertools
import os

import jax

from fedexec.executors._composing import ComposingExecutor
from fedexec.executors._eager import EagerExecutor
from fedexec.executors._federating import FederatingExecutor
from fedexec.executors._placing import PlacingExecutor

Layout = tuple["Layout", ...]
"""The tree by which a stack divides its clients and merges their partials, and so what fixes its bits."""

MOST_LEAVES = 1024


def default_children() -> int:
    """One for each usable core, or for each accelerator."""
    if jax.default_backend() != "cpu":
        return jax.local_device_count()
    return usable_cores()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_stack(layout: Layout) -> PlacingExecutor:
    devices = itertools.cycle(jax.local_devices())

    def build(children: Layout) -> PlacingExecutor:
        if not children:
            return FederatingExecutor(EagerExecutor(next(devices)))
        return ComposingExecutor(EagerExecutor(), [build(child) for child in children])

    return build(layout)
