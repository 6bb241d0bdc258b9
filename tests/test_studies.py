"""The simulations and the benchmark jobs, on the real Fashion-MNIST."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from jax import lax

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


@needs_data
@pytest.mark.slow
def test_robust_aggregators_withstand_the_attack(tmp_path):
    done = script("simulations/robustness.py", "--rounds", "8", "--output", tmp_path / "plot.png")
    accuracy = {name: float(share) for name, share in re.findall(r"(.+): ([\d.]+)%", done.stdout)}
    assert accuracy.pop("mean") < 20, done.stderr
    assert (len(accuracy), min(accuracy.values()) > 70, (tmp_path / "plot.png").exists()) == (4, True, True)


@needs_data
@pytest.mark.slow
def test_accuracy_falls_with_epsilon(tmp_path):
    options = "--rounds", "30", "--epsilon", "0.02", "--epsilon", "4", "--output", tmp_path / "plot.png"
    done = script("simulations/private.py", *options)
    plain, strict, loose = map(float, re.findall(r": ([\d.]+)%", done.stdout))
    assert strict + 10 < loose > plain - 5
    assert (tmp_path / "plot.png").exists()


@needs_data
@pytest.mark.slow
def test_niid_bench_starts_to_learn():
    done = script("simulations/niid_bench.py", "--split", "iid", "--rounds", "3", "--epochs", "1")
    assert float(re.search(r"accuracy ([\d.]+)%", done.stdout)[1]) > 50


def test_the_banded_convolution_of_niid_bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "simulations")
    random = np.random.default_rng(0)
    images, kernel = (random.integers(-3, 4, shape).astype("f4") for shape in [(2, 9, 12, 3), (4, 5, 3, 6)])
    expected = lax.conv_general_dilated(images, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    np.testing.assert_array_equal(importlib.import_module("niid_bench").convolve(images, kernel), expected)


@pytest.mark.slow
def test_the_transformer_beats_a_unigram_model(tmp_path):
    random, phrases = np.random.default_rng(0), ["the king is dead", "long live the queen", "what light is this", "go"]
    speeches = [f"Lord {random.integers(9)}:\n{', '.join(random.choice(phrases, 6))}.\n" for _ in range(300)]
    (tmp_path / "play.txt").write_text("\n".join(speeches))
    done = script("simulations/shakespeare.py", tmp_path / "play.txt", "--rounds", "20")
    found = re.search(r"9 speakers.*perplexity: ([\d.]+) \(unigram: ([\d.]+)\)\nsample: \w", done.stdout, re.DOTALL)
    assert float(found[1]) < float(found[2]) / 2
