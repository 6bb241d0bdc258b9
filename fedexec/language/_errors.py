"""The errors that users see, and the line of their program that each one names."""

import contextlib
import functools
import os
import sys
import traceback
import warnings
from dataclasses import dataclass
from types import FrameType

import jax

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_USERS = (_PACKAGE, os.path.dirname(jax.__file__) + os.sep, contextlib.__file__, functools.__file__)


class Error(Exception):
    """The base of every error that fedexec raises."""


class FederatedTypeError(Error, TypeError):
    """A program is ill-typed. Raised while tracing, before anything runs."""


class ExecutionError(Error):
    """A well-typed program failed while it ran."""


class WorkerError(ExecutionError):
    """A worker failed, refused or was lost. The message names it."""


class DataError(Error, ValueError):
    """Input data or a setting is malformed or inconsistent."""


class CheckWarning(UserWarning):
    """An `fx.check(..., warn=True)` failed."""


class WorkerWarning(UserWarning):
    """A worker was lost, and the call went on without it."""


@dataclass(frozen=True)
class Source:
    """A line of Python."""

    file: str
    line: int

    @classmethod
    def of(cls, frame: FrameType) -> "Source":
        return cls(frame.f_code.co_filename, frame.f_lineno)

    @property
    def is_users(self) -> bool:
        return not self.file.startswith(_NOT_THE_USERS)

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_source() -> Source:
    """The innermost line on the stack that is neither ours nor JAX's."""
    return Source.of(_user_frame()[0])


def is_called_by_user(frame: FrameType) -> bool:
    """Whether the user called the JAX function of `frame`, directly or by its alias in `jax.tree`."""
    caller = frame.f_back
    if caller and caller.f_code is jax.tree.map.__code__:
        caller = caller.f_back
    return caller is not None and Source.of(caller).is_users


def warn(message: str, category: type[Warning] = CheckWarning) -> None:
    warnings.warn(message, category, stacklevel=_user_frame()[1])


def failing_source(error: BaseException) -> Source:
    """The innermost line of the user's that `error` came through."""
    lines = [Source(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((line for line in reversed(lines) if line.is_users), user_source())


def misuse(problem: str, fix: str, during: BaseException | None = None) -> FederatedTypeError:
    return FederatedTypeError(f"{problem} ({failing_source(during) if during else user_source()}).\n{fix}")


def bad_data(problem: str, fix: str) -> DataError:
    return DataError(f"{problem} ({user_source()}).\n{fix}")


def mismatch(problem: str, *, expected: object, got: object, argument: str, fix: str) -> FederatedTypeError:
    return FederatedTypeError(
        f"{problem}.\n  expected: {expected}\n  got:      {got}   (argument `{argument}`, {user_source()})\n{fix}"
    )
