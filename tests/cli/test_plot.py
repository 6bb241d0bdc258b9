import pytest
from click.testing import CliRunner

from fedexec.cli import main


@pytest.fixture
def plot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = '{"round": 1, "loss": 2.0, "clients": 3}\n{"round": 2, "loss": null, "eval_accuracy": 0.5}\n{"rou'
    for name, text in {"plain": lines, "_$a^$": lines, "empty": "", "damaged": "loss\n"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.jsonl").write_text(text)
    return lambda options: CliRunner().invoke(main, ["plot", *options.split()])


def test_it_draws_each_run_and_metric_with_names_as_text(plot, tmp_path):
    assert plot("plain _$a^$ empty -o curves.svg").stdout == "wrote curves.svg\n"
    drawing = (tmp_path / "curves.svg").read_text()
    assert [f"<!-- {name} -->" in drawing for name in ("plain", "_$a^$", "loss", "eval_accuracy", "clients")] == [
        *[True] * 4,
        False,
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("plain -m accuracy", "They have: round, loss, clients, eval_accuracy"),
        (".", "Name the directory of a run"),
        ("damaged", "is damaged"),
        ("empty", "no finished round"),
        ("plain -o absent/curves.png", "Cannot write"),
    ],
)
def test_a_mistake_prints_one_message(plot, options, message):
    result = plot(options)
    assert isinstance(result.exception, SystemExit)
    assert message in result.stderr
