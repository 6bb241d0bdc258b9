"""Real worker processes."""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def fedexec(*arguments, timeout=60):
    command = [sys.executable, "-m", "fedexec", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


class WorkerProcess:
    """Starts at once. Reading `address` waits until it listens."""

    def __init__(self, *options, listen="127.0.0.1:0", connect=None, python=sys.executable, prefix=()):
        self._command = [*prefix, python, "-m", "fedexec", "worker", *map(str, options)]
        self._where = ["--connect", connect] if connect else ["--listen", listen]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.start()

    def start(self):
        self._address = None
        command, root = self._command + self._where, Path(__file__).parents[1]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._log, bufsize=0, cwd=root)
        return self

    def next_line(self):
        assert select.select([self.process.stdout], [], [], 90)[0], self.log
        line = self.process.stdout.readline()
        assert line, self.log
        return line.decode().strip()

    @property
    def address(self):
        if self._address is None:
            self._address = self._where[1] = self.next_line().removeprefix("listening on ")
        return self._address

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._log.close()


class Workers(ExitStack):
    def __call__(self, *options, **where):
        return self.enter_context(WorkerProcess(*options, **where))


def addresses(*workers):
    return [worker.address for worker in workers]
