"""The simulations and the benchmark jobs, on the real Fashion-MNIST."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
needs_data = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"{FOLDER} is absent: install dataset-fashion-mnist")


def script(path, *arguments):
    return subprocess.run([sys.executable, ROOT / path, *arguments], capture_output=True, text=True)


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "rounds", "least"), [("mlp", "30", 80), pytest.param("cnn", "50", 85, marks=pytest.mark.slow)]
)
def test_fashion_mnist_trains(model, rounds, least):
    done = script("simulations/fashion_mnist.py", "--model", model, "--rounds", rounds)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"test accuracy: ([\d.]+)%", done.stdout)[1]) > least


@pytest.mark.slow
def test_cross_silo_training():
    done = script("simulations/cross_silo.py", "--sites", "2", "--rounds", "30")
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", done.stdout)[1]) > 75


def test_missing_data_says_how_to_get_it(tmp_path):
    done = script("simulations/fashion_mnist.py", "--data", tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "apt-get install dataset-fashion-mnist" in done.stderr


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize(("job", "moved"), [("linear", 1.7665), ("mlp", 2.657), ("cnn", 1.380)])
def test_the_benchmark_jobs_end_at_the_peers_weights(job, moved):
    done = script("benchmarks/run_fedexec.py", job)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["moved"] == pytest.approx(moved, rel=0.005)
