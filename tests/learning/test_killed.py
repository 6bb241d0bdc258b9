import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.learning import killable
from tests.support import assert_close
from tests.workers import addresses


@pytest.mark.slow
def test_killed_at_random_moments_it_ends_as_an_unbroken_run(data, request, tmp_path):
    workers = addresses(*request.getfixturevalue("holders")) if data.all().is_pinned else []
    run, random, kills_while_saving = tmp_path / "run", np.random.default_rng(0), 0

    def is_saving():
        return any(not path.name.endswith(".safetensors") for path in (run / "checkpoints").iterdir())

    for kill in range(8):
        command = [sys.executable, "-m", killable.__name__, run, *workers]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as process:
            assert process.stdout.readline()
            time.sleep(random.uniform(0, 0.03))
            while kill % 2 and not is_saving() and process.poll() is None:
                pass
            process.kill()
        assert process.returncode == -9
        kills_while_saving += is_saving()

    resumed, unbroken = (killable.train(folder, data)[0] for folder in (run, tmp_path / "unbroken"))
    assert kills_while_saving
    whole = [state.replace(client_state=state.client_state.get(data.client_ids)) for state in (resumed, unbroken)]
    assert_close(*whole, rtol=0, atol=0)
    lines = (run / "metrics.jsonl").read_text()
    assert (lines, lines.count("\n")) == ((tmp_path / "unbroken" / "metrics.jsonl").read_text(), killable.ROUNDS)
    assert len(list((run / "checkpoints").iterdir())) == 2
