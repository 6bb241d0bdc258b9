"""`inspect`, `simulate` and `train` on a table."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import fedexec as fx
from fedexec.cli import main
from tests.workers import addresses


@pytest.fixture
def visits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    age, ward = random.normal(6000, 900, 400).round(), random.choice(["east", "north"], 400)
    ward[:30] = "west"
    outcome = np.where(age + 1500 * (ward == "north") > 6600, "ill", "well")
    frame = pd.DataFrame({"id": range(400), "site": ["oslo"] * 250 + ["rome"] * 150, "age": age, "ward": ward})
    frame = frame.assign(unit=1, outcome=outcome)
    frame.loc[::40, "age"], frame.loc[7, "outcome"] = np.nan, None
    frame.to_csv("visits.csv", index=False)
    for name, own in frame.groupby("site"):
        own.drop(columns="site").to_csv(f"{name}.csv", index=False)
    return frame


def command(line):
    result = CliRunner().invoke(main, line.split())
    assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
    return result.stdout + result.stderr


def test_inspect(visits, tmp_path):
    printed = command("inspect visits.csv --client-column site --label ward --plot skew.png --save-schema schema.json")
    for line in (
        r"2 clients, 400 rows",
        r"age +float64 +10 ",
        r"ward +category +0 +3: east, north, west",
        r"oslo +250 .* 30\n",
    ):
        assert re.search(line, printed), printed
    shares = pd.crosstab(visits.site, visits.ward, normalize="index") - visits.ward.value_counts(normalize=True)
    assert f"label skew: {np.average(shares.abs().sum(axis=1) / 2, weights=[250, 150]):.2f}" in printed
    assert (tmp_path / "skew.png").exists()
    assert fx.data.load("rome.csv", schema="schema.json").schema == json.loads((tmp_path / "schema.json").read_text())
    assert "exists already" in command("inspect visits.csv --save-schema schema.json")


def test_simulate_saves_a_model_that_plain_numpy_can_apply(visits, tmp_path):
    (tmp_path / "model.json").write_text("precious")
    printed = command("simulate visits.csv --client-column site --label Outcome --rounds 40")
    for line in (
        "columns used: age, ward",
        r"id \(an identifier\), unit \(constant\)",
        "1 rows have no label",
        r"rome +30 +\d",
    ):
        assert re.search(line, printed), printed
    model = json.loads((tmp_path / "model-2.json").read_text())
    age, ward = model["features"]
    inputs = np.column_stack(
        [((visits.age - age["mean"][0]) / age["scale"][0]).fillna(0), *[visits.ward == x for x in ward["categories"]]]
    )
    predicted = np.array(model["classes"])[(inputs @ model["weights"] + model["bias"]).argmax(1)]
    assert (predicted == visits.outcome).mean() > 0.92
    train = fx.data.load("visits.csv", "site").filter(lambda row: row["outcome"] >= 0).split(0.2)[0]
    assert age["mean"][0] == pytest.approx(np.nanmean(np.concatenate([train[site]["age"] for site in train])), 1e-6)


@pytest.mark.slow
def test_train_on_workers_equals_the_simulation(visits, tmp_path, start):
    command("inspect visits.csv --client-column site --save-schema schema.json")
    options = {name: ("--name", name, "--data", f"visits={tmp_path / name}.csv") for name in ("oslo", "rome")}
    workers = [
        start(*own, *schema) for schema in ((), ("--schema", tmp_path / "schema.json")) for own in options.values()
    ]
    loose, fixed = (" ".join(f"--worker {x}" for x in addresses(*pair)) for pair in (workers[:2], workers[2:]))
    assert re.search(
        "column 'ward' .* disagree: worker 'oslo'.* has 3 .* has 2", command(f"train {loose} --label outcome")
    )
    with fx.remote([workers[0].address]) as runtime:
        assert runtime.dataset("visits").schema["columns"]["ward"]["categories"] == [None] * 3
    assert "holds no dataset 'other'" in command(f"train {fixed} --dataset other")

    remote = command(f"train {fixed} --label outcome --rounds 20 -o remote.json")
    local = command("simulate visits.csv --client-column site --label outcome --rounds 20 -o local.json")
    assert re.search("client +held-out.*?loss", remote, re.DOTALL)[0] in local
    first, second = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("remote", "local"))
    assert (first["classes"], first["features"][1]) == (["ill", "well"], second["features"][1])
    np.testing.assert_allclose(first["weights"], second["weights"], atol=1e-4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("simulate visits.csv", "with --label. The columns are: id, site"),
        ("simulate visits.csv --label result", "no column 'result'"),
        ("simulate visits.csv --label unit", "from 2 to 1,000 classes"),
        ("simulate visits.csv --label outcome -o rome.csv", "exists already"),
        ("simulate absent.csv", "No such file"),
        ("inspect visits.csv --plot skew.png", "needs --label"),
    ],
)
def test_a_mistake_prints_one_message(visits, line, message):
    assert message in command(line)
