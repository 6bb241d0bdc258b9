import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from fedexec.cli import main


def test_simulate_trains_with_no_file(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "fedexec", "simulate"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "200/200" in done.stderr
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", done.stdout)[1]) > 75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rounds 0", "--rounds"),
        ("--clients-per-round 31", "only 30 clients"),
        ("--learning-rate nan", "positive"),
        pytest.param("--learning-rate 1e38", "non-finite", marks=pytest.mark.slow),
    ],
)
def test_a_mistake_prints_one_message(options, message):
    result = CliRunner().invoke(main, ["simulate", *options.split()])
    assert isinstance(result.exception, SystemExit)
    assert message in result.stderr
