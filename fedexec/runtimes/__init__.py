"""Builds executor stacks, and runs computations on them."""

from fedexec.language._current import set_default_runner
from fedexec.runtimes._local import compose, default_runtime, local
from fedexec.runtimes._remote import listen, remote
from fedexec.runtimes._runtime import Runtime

__all__ = ["Runtime", "compose", "listen", "local", "remote"]

set_default_runner(default_runtime)
