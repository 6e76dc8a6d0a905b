"""`score`, `predict --interval` and `show --effects`."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn import metrics

import jaxreg
from tests.using.tables import policies
from tests.using.test_cox import R, patients

pytest.importorskip("duckdb")
TRAIN, TEST = policies(), policies(300, seed=1)


@pytest.fixture
def pictures(monkeypatch):
    """The figures that are saved."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (saved.append(f), save(f, *a, **k)))
    return saved


def test_a_tariff(run, pictures, tmp_path):
    options = "--formula claims~decreasing(age)+area --exposure years --errors --folds 3"
    run(f"fit t.csv {options} -o m", TRAIN.to_csv(index=False))
    model, text = jaxreg.load("m"), TEST.rename(columns=str.upper).to_csv(index=False, sep=";")
    found = json.loads(run("score m t.csv --json --plot c.png", text + ";;;;;;;\n"))
    expected = metrics.mean_poisson_deviance(TEST.claims, model.predict(TEST))
    assert found["rows"] == 300 and np.isclose(found["deviance"], expected)
    rates, top = model.predict(TEST, exposure=1), pictures[0].axes[0].lines[0].get_xydata()[-1]
    order = np.argsort(-rates)
    riskiest = TEST.iloc[order[TEST.years[order].cumsum() < TEST.years.sum() / 10]]
    totals = [model.predict(riskiest).sum(), riskiest.claims.sum()]
    assert_allclose(top, totals / riskiest.years.sum())

    for flag, of in (("", "observation"), ("--of mean", "mean")):
        table = pd.read_csv(io.StringIO(run(f"predict m t.csv --interval 0.9 {flag}"))).dropna()
        assert_allclose(table[["lower", "upper"]].T, model.interval(TEST, level=0.9, of=of))
    run("show m --effects e.png")
    assert {ax.get_xlabel() for ax in pictures[1].axes} == {"age", "area"}
    assert (tmp_path / "e.png").read_bytes().startswith(b"\x89PNG")
    run("show m --effects m", fails="would overwrite")


def test_classes_as_words(run):
    train, test = (f[["age"]].assign(y=np.where(f["any"], "yes", "no")) for f in (TRAIN, TEST))
    run("fit t.csv --target y --lam 1 -o m", train.to_csv(index=False))
    chances = jaxreg.load("m").predict(test)
    text = test.to_csv(index=False).replace("yes", "Yes") + "30,NA\n30,\n"
    assert f"{metrics.roc_auc_score(test.y, chances):.5g}" in run("score m t.csv", text)
    assert json.loads(run("score m t.csv --json", "age,y\n30,no\n"))["auc"] is None
    run("score m t.csv", "age,y\n30,maybe\n", fails="none of the model's classes")
    run("score m t.csv", "age\n30\n", fails="'y' is missing")
    run("predict m t.csv --interval 0.9", fails="again with --errors")


@pytest.mark.parametrize(
    "options", ["--target time --event event=2", "--formula time+I(event==2)~a+b --family cox"]
)
def test_cox(run, pictures, options):
    frame = patients()
    frame["event"] += 1
    line = f"fit t.csv {options} --strata site --entry start --errors -o m"
    assert "hazard ratio" in run(line, frame.to_csv(index=False))
    found, model = json.loads(run("score m t.csv --json --plot c.png")), jaxreg.load("m")
    assert_allclose([200 * found["deviance"], found["concordance"]], R["efron"]["fit"])
    assert_allclose(model.survival(frame[:2], [3, 10.5]).ravel(), R["efron"]["curves"], rtol=1e-6)
    expected, observed = pictures[0].axes[0].lines[0].get_data()
    assert abs(expected.mean() / observed.mean() - 1) < 0.1
    frame.loc[3, "start"] = 999
    run(line, frame.to_csv(index=False), fails="At data row 4 the entry")


def test_a_gap_among_numbered_strata_is_no_stratum(run):
    frame = patients()
    frame["site"] = frame.site.map({"Ayr": 1, "Ely": 2})
    line = "fit t.csv --target time --event event --strata site --lam 1 -o m"
    assert "each of 2 strata" in run(line, frame.to_csv(index=False, na_rep="NA"))
    assert json.loads(run("score m t.csv --json"))["rows"] == frame.site.count()
