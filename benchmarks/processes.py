"""Worker processes on loopback."""

import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def workers(count):
    """Their addresses."""
    command = [sys.executable, "-m", "fedexec", "worker", "--listen", "127.0.0.1:0"]
    started = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) for _ in range(count)
    ]
    try:
        yield [process.stdout.readline().split()[-1] for process in started]
    finally:
        for process in started:
            process.terminate()
        for process in started:
            process.communicate()
