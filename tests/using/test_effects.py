"""`effect`, and monotone curves."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline
from scipy.optimize import minimize

import jaxreg
from tests.using.tables import policies

FRAME = policies()


@pytest.mark.parametrize("lam", [0, 20])
@pytest.mark.parametrize("formula", [None, "claims ~ age + area + young"])
def test_relativities_are_those_of_statsmodels(formula, lam, tmp_path):
    frame, y = FRAME[["age", "area", "young", "years", "claims"]], None if formula else "claims"
    options = {"formula": formula, "family": "poisson", "exposure": "years", "covariance": "model"}
    jaxreg.fit(frame, y, lam, **options).save(tmp_path / "m")
    model, text = jaxreg.load(tmp_path / "m"), "claims ~ age + C(area, Treatment('B')) + young"
    theirs = smf.glm(text, frame, family=sm.families.Poisson(), exposure=frame.years).fit(tol=1e-12)
    table = pd.DataFrame(model.effect("area", level=0.9).table()).set_index("value")
    limits = table[["ratio_lower", "ratio_upper"]]
    assert_allclose(limits.loc[["A", "C"]], np.exp(theirs.conf_int(0.1)[1:3]), rtol=1e-5)
    assert_allclose(table.ratio, table.prediction / table.prediction["B"])
    assert_array_equal(limits.loc["B"], 1)

    curve = model.effect("age").table()
    rows = pd.DataFrame({"age": curve["value"], "area": "B", "young": 0, "years": 1})
    assert_array_equal(curve["value"][[0, -1]], [frame.age.min(), frame.age.max()])
    assert_allclose(curve["prediction"], model.predict(rows))
    assert_allclose(curve["ratio"], curve["prediction"] / table.prediction["B"])
    expected = theirs.get_prediction(rows, exposure=rows.years).conf_int().T
    assert_allclose([curve["lower"], curve["upper"]], expected, rtol=1e-5)
    assert ("unpenalized" in curve) == (lam > 0)
    assert_array_equal(model.effect("young").table()["value"], [0, 1])


@pytest.mark.parametrize("formula", [None, "cost ~ day + area + C(code) + flag"])
def test_dates_gaps_codes_and_weights(formula):
    frame = FRAME[["cost", "area"]].assign(code=np.arange(600) % 4, flag=np.arange(600) % 4 == 3)
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(600) * 7 % 101, "D")
    frame.loc[::5, "area"] = None
    weights = 1 + 9 * frame.area.isna() + 9 * frame.flag
    model = jaxreg.fit(frame, None if formula else "cost", formula=formula, weights=weights)
    days = pickle.loads(pickle.dumps(model.effect("day"))).table()
    code = 3 if formula else np.average(frame.code, weights=weights)
    rows = pd.DataFrame({"day": days["value"], "area": None, "code": code, "flag": True})
    assert_allclose(days["prediction"], model.predict(rows))
    assert list(days) == ["value", "prediction"] and days["value"][-1] == frame.day.max()
    assert model.effect("area").table()["value"].tolist() == ["A", "B", "C", "(missing)"]
    assert len(model.effect("code").table()["value"]) == (4 if formula else 101)
    assert len(model.effect("day").plot(Figure().subplots()).lines) == 1


def test_an_array_with_many_classes():
    X = FRAME[["age", "claims"]].to_numpy()
    model = jaxreg.fit(X, FRAME.area, family="multinomial")
    table = pd.DataFrame(model.effect(1).table()).query("`class` == 'C'")
    rows = np.c_[np.full(101, X[:, 0].mean()), table.value]
    assert_allclose(table.prediction, model.predict(rows)[:, 2])
    with pytest.raises(ValueError, match="Only a log or logit link"):
        model.effect("x0").plot(ratios=True)
    with pytest.raises(ValueError, match="'age' is missing"):
        model.effect("age")


def test_the_picture_holds_the_table():
    model = jaxreg.fit(FRAME, formula="any ~ age + area", family="binomial", covariance="model")
    effect = model.effect("area")
    ax, table = effect.plot(Figure().subplots(), ratios=True), effect.table()
    assert ax.get_ylabel() == "odds ratio" and ax.get_yscale() == "log"
    assert [text.get_text() for text in ax.get_xticklabels()] == ["A", "B", "C"]
    assert_array_equal(ax.lines[-1].get_ydata(), table["ratio"])
    assert_allclose(np.array(ax.collections[0].get_segments())[:, 1, 1], table["ratio_upper"])
    assert f"{table['ratio'][0]:.4g}" in repr(effect)


@pytest.mark.parametrize(("name", "sign"), [("increasing", 1), ("decreasing", -1)])
def test_a_monotone_curve_is_the_best_spline_with_ordered_coefficients(name, sign, tmp_path):
    x = FRAME.age.to_numpy()
    frame = FRAME.assign(y=sign * (x / 30 + np.sin(x / 5)) + FRAME["shift"])
    jaxreg.fit(frame, lam=0, formula=f"y ~ {name}(age, df=8)").save(tmp_path / "m")
    B = BSpline.design_matrix(x, np.pad(np.quantile(x, np.linspace(0, 1, 7)), 3, "edge"), 3)
    best = minimize(
        lambda c: np.mean((B @ c - frame.y) ** 2), np.zeros(9), tol=1e-14,
        constraints={"type": "ineq", "fun": lambda c: sign * np.diff(c)},
    )  # fmt: skip
    model = jaxreg.load(tmp_path / "m")
    assert_allclose(model.predict(frame), B @ best.x, atol=1e-4)
    assert (model.coef == 0).any()


@pytest.mark.filterwarnings("ignore:.*edge of the grid")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "options",
    [{}, {"penalty": "l1", "relax": True}, {"penalty": jaxreg.L2(lower={"area": -1}), "cv": "loo"}],
)
def test_it_is_monotone_in_each_level_and_past_its_range(options, seed):
    frame, rng = policies(150, seed), np.random.default_rng(seed)
    frame["x"] = rng.poisson(2, 150) * (rng.random(150) < 0.6)
    frame["y"] = frame.x + 2 * np.sin(seed + 2 * frame.x) + rng.normal(size=150)
    text = f"y ~ increasing(log1p(x), df={2 + 2 * seed}):area + area"
    model = jaxreg.fit_cv(frame, formula=text, **options)
    for area in "ABC":
        curve = model.predict(pd.DataFrame({"x": np.linspace(-0.9, 20, 200), "area": area}))
        assert np.diff(curve).min() > -1e-12
    assert model.coef[3:].any()


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("increasing(age) + age", {}, "could undo the shape"),
        ("increasing(age) * area", {}, "could undo the shape"),
        ("increasing(age):years", {}, "only with categories"),
        ("I(-increasing(age))", {}, "part of an expression"),
        ("increasing(age, df=0)", {}, "df must be a whole number"),
        ("increasing(age)", {"penalty": "group"}, "need bounds"),
    ],
)
def test_what_would_not_be_monotone_is_refused(terms, options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(FRAME, formula=f"cost ~ {terms}", **options)


def test_a_formula_sees_only_values_that_occur():
    frame = FRAME.assign(pool=FRAME.age * (FRAME.age > 75), whole=FRAME.age.round())
    text = "cost ~ I(claims == 1) + I(pool > 0) + I(whole == 40)"
    model = jaxreg.fit(frame, lam=0, formula=text)
    for name, value, step in (("claims", 1, model.coef[0]), ("whole", 40, model.coef[2])):
        table = model.effect(name).table()
        assert_allclose(table["prediction"], model.intercept + step * (table["value"] == value))
        assert value in table["value"]


@pytest.mark.parametrize("count", [2, 3, 4, 6, 7])
def test_a_monotone_curve_on_few_values_has_limits(count):
    frame = FRAME.assign(band=(np.arange(600) % count) ** 2)
    model = jaxreg.fit(frame, formula="cost ~ increasing(band)", covariance="model")
    means = frame.groupby("band").cost.mean()
    assert_allclose(np.mean(model.interval(frame[:count], of="mean"), 0), means)


def test_classes_are_labelled_as_in_the_models_table():
    model = jaxreg.fit(FRAME[["age"]], np.arange(600) % 3, family="multinomial")
    assert set(model.effect("age").table()["class"]) == set(model.table()["class"]) == {0, 1, 2}


def test_an_effect_names_the_columns_that_it_interacts_with():
    model = jaxreg.fit(FRAME, formula="claims ~ age * area + young", family="poisson")
    effect = model.effect("age")
    assert "the effect at area = B." in repr(effect)
    assert effect.plot(Figure().subplots()).get_xlabel() == "age at area = B"
    assert "the effect at" not in repr(model.effect("young"))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_an_arrays_indicator_is_shown_at_0_and_1(dtype):
    model = jaxreg.fit(
        FRAME[["young", "age"]].to_numpy(), FRAME.claims, family="poisson", dtype=dtype
    )
    table = model.effect(0).table()
    assert_array_equal(table["value"], [0, 1])
    assert_allclose(table["ratio"], [1, np.exp(model.coef[0])], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*separable")
def test_hazard_ratios_are_against_a_level_that_has_events():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": rng.choice(list("abc"), 300, p=[0.3, 0.3, 0.4])})
    frame["time"] = rng.exponential(size=300)
    frame["event"] = frame.g != "c"
    options = {"formula": "time + event ~ g", "family": "cox", "covariance": "model"}
    table = jaxreg.fit(frame, **options).effect("g").table()
    without = jaxreg.fit(frame[frame.event], **options).table()
    assert table["ratio"][0] == 1
    assert_allclose(table["ratio_upper"][1], np.exp(without["upper"][-1]), rtol=1e-4)


def test_a_level_that_interacts_with_a_spline_has_no_ratio():
    formula = "any ~ area * bs(age, df=4) + young"
    model = jaxreg.fit(policies(), formula=formula, family="binomial", lam=1)
    ratios = model.summary().partition("odds ratio")[2]
    assert "young" in ratios and "area" not in ratios
