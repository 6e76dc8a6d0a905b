"""What `jaxreg fit` guesses about the family and the errors, and where it asks."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

pytest.importorskip("duckdb")
ROWS = 400


def standard_errors(output):
    return json.loads(output)["table"]["se"]


def policies():
    """The rate of claims varies tenfold between policies, for reasons that x does not hold."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=ROWS), "years": rng.uniform(0.5, 2, ROWS)})
    return table.assign(claims=rng.poisson(50 * table.years * rng.exponential(size=ROWS)))


def test_poisson_is_guessed_for_whole_numbers_alone(run):
    table = policies().assign(claims=lambda table: table.claims * 1.25)
    line = "fit t.csv --exposure years --lam 0"
    run(f"{line} --target claims", table.to_csv(index=False), fails="--family gamma")
    run(f"{line} --formula log1p(claims)~x", policies().to_csv(index=False), fails="--family")


@pytest.mark.parametrize("family", ["", "--family poisson"])
def test_errors_for_counts_withstand_overdispersion(run, family):
    table = policies()
    peer = sm.GLM(
        table.claims, sm.add_constant(table.x), sm.families.Poisson(), exposure=table.years
    )
    line = f"fit t.csv --target claims --exposure years --errors --json {family}"
    # HC3 is above the peer's HC0 by about the mean leverage.
    found = standard_errors(run(line, table.to_csv(index=False)))
    assert_allclose(found, peer.fit(cov_type="HC0").bse, rtol=0.03)
    assert_allclose(standard_errors(run(f"{line} --covariance model")), peer.fit().bse, rtol=1e-5)


def test_errors_for_proportions_withstand_overdispersion(run):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=ROWS), "trials": 200})
    table["share"] = rng.binomial(200, rng.beta(2, 2, ROWS)) / 200
    peer = sm.GLM(table.share, sm.add_constant(table.x), sm.families.Binomial())
    line = "fit t.csv --target share --weights trials --family binomial --errors --json"
    found = standard_errors(run(line, table.to_csv(index=False)))
    assert_allclose(found, peer.fit(cov_type="HC0").bse, rtol=0.03)


def patients(labels):
    rng = np.random.default_rng(0)
    smokes = rng.integers(2, size=ROWS)
    table = pd.DataFrame({"x": smokes + rng.normal(size=ROWS), "smoker": np.take(labels, smokes)})
    table["y"] = 2 * smokes + rng.normal(size=ROWS)
    table["smoker"] = table.smoker.where(rng.random(ROWS) > 0.4)
    return table


def test_errors_ask_what_na_means_in_text(run):
    table = patients(["no", "yes"])
    line = "fit t.csv --target y --errors --json"
    run(line, table.to_csv(index=False, na_rep="NA"), fails="--na 'NA'")
    complete = table.dropna()
    peer = sm.OLS(complete.y, sm.add_constant(np.c_[complete.x, complete.smoker == "yes"]))
    assert_allclose(standard_errors(run(f"{line} --na NA")), peer.fit().bse)
    assert json.loads(run(f"{line} --categorical smoker"))["rows"] == ROWS


@pytest.mark.parametrize(
    "options",
    ["--target y --categorical smoker", "--target y --groups smoker", "--formula y~x+C(smoker)"],
)
def test_errors_ask_about_na_among_codes(run, options):
    text = patients(["1", "4a"]).to_csv(index=False, na_rep="NA")
    run(f"fit t.csv --errors {options}", text, fails="--na 'NA'")
