"""Each row of a table or a summary is one contrast, and has limits if the data decide it."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import sparse

import jaxreg
from jaxreg import fit
from tests.reference import problem
from tests.using.tables import policies

FRAME = policies().assign(sex=np.tile(["f", "m"], 300), code=np.arange(600) // 2 % 3)
COUNTS = {"family": "poisson", "covariance": "model"}
POISSON = sm.families.Poisson()
NEXT_TO_NO_PENALTY = 1e-5

pytestmark = pytest.mark.filterwarnings("ignore:.*(separable|collinear)")


def indexed(model):
    return pd.DataFrame(model.table()).set_index("name")


def printed(model, head):
    """The cells of the summary's last table that has that head, by feature."""
    lines = model.summary().splitlines()
    start = max(at for at, line in enumerate(lines) if line.startswith("feature") and head in line)
    rows = {}
    for line in lines[start + 1 :]:
        if not line:
            break
        name, *cells = re.split(r"  +", line)
        rows[name] = cells
    return rows


@pytest.mark.parametrize(
    "terms",
    ["area * sex * C(code)", "area + area:sex", "age * area", "0 + area * sex", "age:area + sex"],
)
def test_a_penalized_table_has_the_treatment_coding_of_statsmodels(terms):
    model = fit(FRAME, lam=NEXT_TO_NO_PENALTY, formula=f"claims ~ {terms}", **COUNTS)
    peer = smf.glm(f"claims ~ {terms}", FRAME, family=POISSON).fit(tol=1e-12)
    names = [
        name.replace("[T.", "[").replace("Intercept", "(intercept)") for name in peer.bse.index
    ]
    table = indexed(model)
    expected = np.c_[peer.params, peer.params, peer.bse]
    assert_allclose(table.loc[names, ["coef", "unpenalized", "se"]], expected, atol=1e-5)
    assert_allclose(table.coef.drop(names), 0, atol=1e-12)


@pytest.mark.parametrize(
    "terms",
    [
        "area:sex",
        "area:sex + area:C(code)",
        "bs(age, df=3) * sex",
        "C(area, contr.sum) * sex",
        "area + area:sex:C(code)",
    ],
)
def test_the_table_is_the_same_model_and_its_two_estimates_the_same_contrast(terms):
    model = fit(FRAME, lam=NEXT_TO_NO_PENALTY, formula=f"claims ~ {terms}", **COUNTS)
    table = indexed(model)
    assert_allclose(table.coef, table.unpenalized, atol=1e-3)
    expected = model.predict(FRAME)
    model.theta = table.coef.to_numpy()
    assert_allclose(model.predict(FRAME), expected)


@pytest.mark.parametrize("intercept", [True, False])
def test_a_frame_with_many_targets(intercept):
    X = FRAME[["area", "sex", "age"]]
    model = fit(X, FRAME[["shift", "years"]], 1e-6, intercept=intercept, covariance="model")
    peer = smf.ols(f"years ~ {int(intercept)} + area + sex + age", FRAME).fit()
    table = indexed(model).query("target == 1").dropna()
    assert_allclose(table[["coef", "se"]], np.c_[peer.params, peer.bse], atol=1e-7)
    assert table.base["sex=m"] == "f" and table.base["area=B"] == ("A" if intercept else "")


def test_many_classes_under_a_lasso():
    X = FRAME[["sex", "age"]]
    model = fit(X, FRAME.area, 1e-4, family="multinomial", penalty="l1", covariance="model")
    table = indexed(model)
    assert_allclose(table.coef, table.unpenalized, atol=1e-4)
    peer = sm.MNLogit(FRAME.area, np.c_[np.ones(600), X.sex == "m", X.age]).fit(disp=0)
    men = table.coef["sex=m"].to_numpy()
    assert_allclose(men[1:] - men[0], peer.params.iloc[1], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "y", "head"),
    [
        ("cox", ["cost", "any"], "hazard"),
        ("binomial", "any", "odds"),
        ("poisson", "claims", "rate"),
    ],
)
@pytest.mark.parametrize("levels", ["ABC", "BAC"])
def test_a_printed_ratio_is_that_of_two_predictions(family, y, head, levels):
    """The lasso leaves B at 0, which is the base in one order and not in the other."""
    X = FRAME[["area"]].astype(pd.CategoricalDtype(list(levels)))
    model = fit(X, FRAME[y], 3, family=family, penalty="l1")
    assert (model.coef == 0).any()
    risk = model.predict(pd.DataFrame({"area": list(levels)}))
    risk = risk / (1 - risk) if family == "binomial" else risk
    rows = printed(model, f"{head} ratio")
    assert rows[f"area={levels[1]}"] == [f"{risk[1] / risk[0]:.4g}", levels[0]]
    assert f"area={levels[0]}" not in rows


def test_a_row_with_limits_holds_no_penalized_estimate():
    model = fit(FRAME[["area", "claims"]], "claims", 200, **COUNTS)
    peer = smf.glm("claims ~ area", FRAME, family=POISSON).fit(tol=1e-12)
    *numbers, base = printed(model, "97.5%")["area=C"]
    tests = [each.iloc[2] for each in (peer.params, peer.bse, peer.tvalues, peer.pvalues)]
    ratios = np.exp([peer.params.iloc[2], *peer.conf_int().iloc[2]])
    assert_allclose(np.array(numbers, float), [*tests, *ratios], rtol=0.05)
    assert base == "A"


@pytest.mark.parametrize(
    "curve",
    ["bs(age, df=3)", "poly(age, 2)", "age + I(age ** 2)", "C(code, contr.helmert)", "0 + area"],
)
def test_only_a_comparison_has_a_ratio(curve):
    model = fit(FRAME, formula=f"claims ~ {curve} + log(years) + sex", family="poisson")
    assert set(printed(model, "rate ratio")) == {"log(years)", "sex[m]"}


def test_a_base_that_the_formula_names_is_kept():
    model = fit(FRAME, lam=1, formula="claims ~ C(area, contr.treatment('B'))", **COUNTS)
    assert model.table()["base"].tolist() == ["", "B", "B"]


@pytest.mark.parametrize("lam", [0, 1])
@pytest.mark.parametrize("kind", ["model", "hc0"])
@pytest.mark.parametrize("terms", [None, "area * sex + age"])
def test_a_first_level_with_no_events_spoils_no_other(terms, kind, lam, tmp_path):
    frame = FRAME[["area", "sex", "age"]].assign(claims=FRAME.claims * (FRAME.area != "A"))
    given = {"formula": f"claims ~ {terms}"} if terms else {"y": "claims"}
    fit(frame, lam=lam, family="poisson", covariance=kind, **given).save(tmp_path / "m")
    model = jaxreg.load(tmp_path / "m")
    rest = frame[frame.area != "A"]
    peer = smf.glm(f"claims ~ {terms or 'area + sex + age'}", rest, family=POISSON)
    peer = peer.fit(tol=1e-12, cov_type="HC0" if kind == "hc0" else "nonrobust")

    limits = np.transpose(model.interval(frame, of="mean"))
    assert_allclose(limits[rest.index], peer.get_prediction(rest).conf_int(), rtol=1e-5)
    assert np.isnan(limits[frame.area == "A"]).all()
    table = indexed(model).dropna()
    assert_allclose(np.sort(table.lower), np.sort(peer.conf_int()[0]), atol=1e-5)
    assert table.base.filter(like="C").iloc[0] == "B"
    upper = np.exp(peer.conf_int()[1]["area[T.C]"])
    assert_allclose(model.effect("area").table()["ratio_upper"], [np.nan, 1, upper], rtol=1e-5)
    assert f"{upper:.4g}" in model.summary()


def test_the_commonest_level_with_no_events_is_no_reference():
    frame = FRAME[["area"]].assign(claims=FRAME.claims * (FRAME.area != "B"))
    effect = fit(frame, "claims", **COUNTS).effect("area")
    peer = smf.glm("claims ~ area", frame[frame.area != "B"], family=POISSON).fit(tol=1e-12)
    expected = [1, np.nan, np.exp(peer.conf_int().iloc[1, 1])]
    assert_allclose(effect.table()["ratio_upper"], expected, rtol=1e-5)
    assert "against area = A" in repr(effect)


def test_a_first_arm_with_no_deaths():
    frame = FRAME[["area", "cost"]].assign(died=FRAME["any"] * (FRAME.area != "A"))
    table = indexed(fit(frame, ["cost", "died"], family="cox", covariance="model"))
    rest = frame[frame.area != "A"]
    peer = sm.PHReg(rest.cost, 1.0 * (rest[["area"]] == "C"), rest.died, ties="efron").fit()
    assert_allclose(table.loc["area=C", ["coef", "se"]].tolist(), [*peer.params, *peer.bse], 1e-5)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_collinear_columns_leave_the_predictions_their_limits(dtype):
    X, y = problem(n=3)
    X = np.round(8 * X) + 2000 * np.eye(3)[0]
    wide = np.c_[X, X[:, 0] - X[:, 1]]
    model = fit(wide, y, covariance="model", dtype=dtype)
    expected = sm.OLS(y, sm.add_constant(X)).fit().get_prediction().conf_int()
    assert_allclose(model.interval(wide, of="mean"), expected.T, atol=1e-3)
    assert np.isnan(model.interval(wide + 100 * np.eye(4)[3], of="mean")).all()


def test_an_empty_cell_has_no_limits():
    is_empty = (FRAME.area == "C") & (FRAME.sex == "m")
    model = fit(FRAME[~is_empty], formula="claims ~ area * sex", **COUNTS)
    assert_array_equal(np.isnan(model.interval(FRAME, of="mean").lower), is_empty)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_first_level_of_one_row_spoils_no_other_sandwich(form):
    level = np.r_[0, 1 + np.arange(59) % 2]
    X = np.eye(3)[level][:, 1:]
    y = np.random.default_rng(0).normal(size=60)
    lower = fit(form(X), y, covariance="sandwich").interval(X, of="mean").lower
    peer = sm.OLS(y[1:], X[1:]).fit(cov_type="HC3", use_t=True)
    assert_allclose(lower, [np.nan, *peer.get_prediction().conf_int()[:, 0]])


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_r_squared_and_the_residual_sd(form, intercept, tmp_path):
    X, y = problem(m=40)
    weights = np.linspace(0.5, 4, 40)
    offset = np.cos(np.arange(40))
    options = {"weights": weights, "weight_kind": "precision", "intercept": intercept}
    fit(form(X), y + 2, 0, offset=offset, **options).save(tmp_path / "m")
    peer = sm.WLS(y + 2 - offset, sm.add_constant(X) if intercept else X, weights).fit()
    line = f"R^2 {peer.rsquared:.4g}, residual sd {peer.scale**0.5:.4g}"
    assert line in jaxreg.load(tmp_path / "m").summary().splitlines()


def test_t_is_called_t_and_lam_0_is_no_penalty():
    model = fit(*problem(), covariance="model")
    assert re.search(r"se +t +p", model.summary()) and "z" in model.table()
    assert "L2" not in model.summary() + repr(model)
    assert re.search(r"se +z +p", fit(*problem("poisson"), **COUNTS).summary())


def test_a_tuned_score_is_not_called_held_out():
    X, y = problem(m=80, n=12)
    y = 3 * X[:, 0] + np.random.default_rng(1).normal(size=80)
    tuned = jaxreg.fit_cv(X, y, penalty=jaxreg.Banded(np.arange(12) > 0))
    assert np.ptp(tuned.lam) > 0
    for text in (repr(tuned), tuned.summary()):
        assert "optimistic deviance" in text and "held-out" not in text


def test_text_from_a_model_cannot_steer_the_terminal():
    frame = FRAME[["claims"]].assign(area="\x1b" + FRAME.area)
    model = jaxreg.fit_cv(frame, "claims", [1], **COUNTS)
    model.cv.metric = model.cv.method = "\x1b[2J"
    assert "\x1b" not in model.summary() + repr(model) + repr(model.effect("area"))


def test_editing_a_table_leaves_the_model_alone():
    model = fit(FRAME[["area", "claims"]], "claims", 5, **COUNTS)
    draws = jaxreg.resample(*problem(), 5, draws=2)
    for result in (model, model.effect("area"), draws):
        before = {name: column.copy() for name, column in result.table().items()}
        for column in result.table().values():
            column[:] = 7
        assert_equal(pd.DataFrame(result.table()).to_dict(), pd.DataFrame(before).to_dict())
