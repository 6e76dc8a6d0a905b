"""Formulas, against statsmodels with patsy's rules, and against columns that are made by hand."""

import json
import pickle
import re
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_equal
from scipy.interpolate import BSpline
from sklearn.preprocessing import PolynomialFeatures

import jaxreg
from jaxreg import fit, fit_cv, fit_path, resample

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")


def policies(m=300):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"value": rng.uniform(1, 9, m), "age": rng.normal(40, 9, m)})
    frame["area"], frame["gender"] = rng.choice(list("ABC"), m), rng.choice(list("FM"), m)
    frame["band"] = rng.integers(1, 4, m)
    frame["claims"] = 3 + np.sin(frame.value) + (frame.area == "B") + rng.normal(size=m) / 4
    return frame


DATA = policies()
NEW = DATA[DATA.value.between(3, 5) & (DATA.area != "A")]
SPLINE = "claims ~ bs(value, df=4) + area * gender"


@pytest.mark.parametrize(
    "formula",
    [
        SPLINE,
        "claims ~ area:gender + age",
        "claims ~ 0 + area + value:gender",
        "claims ~ (value + age + area)**2 - age:area",
        "np.log(claims) ~ C(band) + I(value**2) + center(age)",
        "claims ~ area / value + standardize(age) + I(age > 40)",
        "claims ~ cr(value, df=4) - 1",
        "claims ~ 1",
    ],
)
def test_least_squares_agrees_with_statsmodels(formula, tmp_path):
    model = fit(DATA, formula=formula, lam=0, covariance="model")
    peer = smf.ols(formula, DATA).fit()
    assert_allclose((model.df, model.aic), (len(peer.params), peer.aic))
    model.save(tmp_path / "model")
    for each in (model, jaxreg.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_allclose(each.predict(NEW), peer.predict(NEW), atol=1e-8)
        assert each.feature_names == model.feature_names and formula in each.summary()


def test_the_intercept_is_theta_0_and_the_knots_are_the_training_rows():
    model = fit(DATA, formula="claims ~ bs(value, df=4)", lam=5, standardize=False)
    knots = np.quantile(DATA.value, [0] * 4 + [0.5] + [1] * 4)
    train, new = (BSpline.design_matrix(d.value, knots, 3).toarray()[:, 1:] for d in (DATA, NEW))
    plain = fit(train, DATA.claims, 5)
    assert_allclose(model.theta, plain.theta)
    assert_allclose(model.predict(NEW), plain.predict(new))
    curve, top = BSpline(knots, np.r_[0, model.coef], 3), DATA.value.max()
    line = model.intercept + curve(top) + curve(top, 1) * (np.array([10, 30]) - top)
    assert_allclose(model.predict(NEW[:2].assign(value=[10, 30])), line)


def test_polynomial_features_are_one_line():
    model = fit(DATA, formula="claims ~ monomials(value, age, degree=3)", standardize=True)
    columns = PolynomialFeatures(3, include_bias=False).fit_transform(DATA[["value", "age"]])
    assert_allclose(model.theta, fit(columns, DATA.claims, standardize=True).theta)


def test_each_term_is_a_group():
    model = fit(DATA, formula=SPLINE, lam=8, penalty=jaxreg.GroupLasso())
    by_hand = jaxreg.GroupLasso(np.arange(4).repeat([4, 3, 2, 6]))
    assert_allclose(model.theta, fit(DATA, formula=SPLINE, lam=8, penalty=by_hand).theta)
    assert (model.coef != 0).tolist() == [True] * 7 + [False] * 8
    free = fit(DATA, formula=SPLINE, lam=1e4, penalty=jaxreg.L1(factor={"area": 0}))
    assert np.flatnonzero(free.coef).tolist() == [5, 6]


def test_all_the_fit_calls():
    model = fit_cv(DATA, formula=SPLINE, penalty="group", standardize=True, predictions=True)
    options = {"formula": SPLINE, "penalty": "group", "standardize": True}
    assert_allclose(fit_path(DATA, lams=[model.lam], **options).theta[0], model.theta, atol=1e-5)
    assert_allclose(
        resample(DATA, lam=model.lam, draws=2, **options).model.theta, model.theta, atol=1e-5
    )
    assert np.corrcoef(model.cv.predictions, DATA.claims)[0, 1] > 0.8


@pytest.mark.parametrize("kind", [pl.from_pandas, pa.Table.from_pandas])
def test_other_frames(kind):
    model = fit(kind(DATA), formula=SPLINE)
    assert_allclose(model.predict(kind(NEW)), fit(DATA, formula=SPLINE).predict(NEW))


def test_a_dot_leaves_out_the_columns_with_other_roles():
    model = fit(DATA, formula="claims ~ . - gender", weights="value", offset="age")
    assert model.feature_names == ["area[A]", "area[B]", "area[C]", "band"]
    same = fit(DATA, "claims", formula="area + band", weights=DATA.value, offset=DATA.age)
    assert_allclose(model.predict(NEW), same.predict(NEW, offset=NEW.age))


def test_labels_and_survival_on_the_left():
    model = fit(DATA, formula="area ~ claims + value", family="multinomial")
    assert_allclose(
        model.theta, fit(DATA[["claims", "value"]], DATA.area, family="multinomial").theta
    )
    frame = DATA.assign(event=DATA.band > 1)
    model = fit(frame, formula="claims + event ~ value", family="cox")
    assert_allclose(
        model.theta, fit(DATA[["value"]], np.c_[DATA.claims, frame.event], family="cox").theta
    )


def test_awkward_names_and_declared_levels(tmp_path):
    frame = DATA.rename(columns={"value": "car value ($)", "age": "log"})
    frame["area"] = pd.Categorical(frame.area, ["C", "B", "A"])
    fit(frame, formula="claims ~ log(`car value ($)`) + log + area", lam=0).save(tmp_path / "model")
    model = jaxreg.load(tmp_path / "model")
    assert model.feature_names == ["log(`car value ($)`)", "log", "area[T.B]", "area[T.A]"]
    columns = np.c_[np.log(DATA.value), DATA.age, DATA.area == "B", DATA.area == "A"]
    assert_allclose(model.predict(frame), fit(columns, DATA.claims, 0).predict(columns))


def test_gaps_drop_no_row():
    holed = DATA.assign(value=DATA.value.mask(DATA.band == 1), area=DATA.area.mask(DATA.age > 50))
    filled = holed.fillna({"value": holed.value.mean(), "area": "gap"})
    formula = "claims ~ poly(value, 2) + area"
    model = fit(holed, formula=formula)
    assert_allclose(model.predict(holed), fit(filled, formula=formula).predict(filled))
    assert "filled with the training mean" in model.summary()


def test_rows_of_no_weight_teach_nothing():
    odd = pd.concat([DATA, DATA[:1].assign(value=1e6, area="Z")], ignore_index=True)
    model = fit(odd, formula=SPLINE, weights=np.arange(301) < 300)
    assert_allclose(model.theta, fit(DATA, formula=SPLINE).theta)


@pytest.mark.parametrize(
    ("term", "column", "value"), [("area", "area", "Z"), ("C(band)", "band", 9)]
)
def test_an_unseen_level_is_named(term, column, value):
    model = fit(DATA, formula=f"claims ~ {term}")
    with pytest.warns(UserWarning, match=f"unseen.*{value}"):
        assert_allclose(model.predict(NEW.assign(**{column: value})), model.intercept)


@pytest.mark.parametrize(
    "term", ["I(band == 2)", "I(2.0 == band)", "I(band == '2')", "C(band, contr.treatment(2))"]
)
def test_a_category_of_numbers_is_named_by_them(term):
    model = fit(DATA.astype({"band": "category"}), formula=f"claims ~ {term}")
    columns = np.c_[DATA.band == 2] if "I" in term else np.c_[DATA.band == 1, DATA.band == 3]
    assert_allclose(model.theta, fit(columns, DATA.claims).theta)


@pytest.mark.parametrize(
    ("term", "text"),
    [("I(area == 'b')", "same in every row"), ("I(age - age.mean())", "other rows")],
)
def test_terms_that_cannot_be_meant(term, text):
    with pytest.raises(ValueError, match=text):
        fit(DATA, formula=f"claims ~ value + {term}")


def test_codes_are_still_numbers_to_other_terms():
    frame = DATA.assign(band=DATA.band * 10**7)
    model = fit(frame, formula="claims ~ C(band) + I(band**3)", standardize=True)
    columns = np.c_[DATA.band == 1, DATA.band == 2, DATA.band == 3, (1.0 * frame.band) ** 3]
    assert_allclose(model.theta, fit(columns, DATA.claims, standardize=True).theta)
    with pytest.warns(UserWarning, match="unseen"):
        predicted = model.predict(frame.assign(band=4e7))
    assert_allclose(predicted, model.intercept + model.coef[:3].mean() + model.coef[3] * 4e7**3)


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_the_intercept_alone_reads_no_column(kind):
    frame = pd.DataFrame({"id": [f"row {i}" for i in range(300)], "y": DATA.claims})
    assert_allclose(fit(kind(frame), formula="y ~ 1").theta, [DATA.claims.mean()])


def test_a_left_side_may_compare_text_but_have_no_gaps():
    model = fit(DATA, formula="I(area == 'B') ~ claims", family="binomial")
    assert_allclose(model.theta, fit(DATA[["claims"]], DATA.area == "B", family="binomial").theta)
    with pytest.raises(ValueError, match=r"The target 'claims' is NaN at row .*drop that row"):
        fit(DATA.assign(claims=DATA.claims.mask(DATA.band == 1)), formula="log(claims) ~ age")
    with pytest.raises(ValueError, match="formula="):
        fit(DATA, "claims ~ age")


def cube(x):
    return x**3


def test_your_own_function_is_fitted_and_pickled_but_not_saved(tmp_path):
    model = fit(DATA, formula="claims ~ cube(value)")
    expected = fit(DATA[["value"]] ** 3, DATA.claims).predict(NEW[["value"]] ** 3)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(NEW), expected)
    with pytest.raises(ValueError, match=r"holds no code.*cube"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    ["open('made', 'w')", "value.to_csv('made')", "np.save('made', value)", "I([x for x in value])",
     "log(value, _context=1)", "I(value + 9**9**9)", "I(value[0])", "I(lambda: 1)"],
)  # fmt: skip
def test_a_file_with_any_other_expression_is_refused(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(DATA, formula="claims ~ log(value)").save("model")
    with zipfile.ZipFile("model") as old, zipfile.ZipFile("edited", "w") as new:
        header = json.loads(old.read("model.json"))
        header["formula"]["terms"][1] = [[text, "python"]]
        for name in old.namelist():
            new.writestr(name, json.dumps(header) if name == "model.json" else old.read(name))
    with pytest.raises(ValueError, match="not among the listed"):
        jaxreg.load("edited")
    assert_equal(sorted(path.name for path in tmp_path.iterdir()), ["edited", "model"])


@pytest.mark.parametrize(
    ("formula", "text"),
    [
        ("claims ~ valeu", "valeu"),
        ("claims ~ log(valeu)", "valeu"),
        ("claims ~ value +", "cannot be read"),
        ("claims ~ s(value)", "calls s"),
        ("claims ~ offset(age)", "offset="),
        ("claims ~ log(value - 5)", "nan at row"),
        ("claims ~ log(area)", "takes numbers"),
        ("claims ~ I(area * 2.5)", "fails"),
        ("claims ~ log(claims)", "both sides"),
        ("claims ~ value | area", "has parts"),
        ("claims + age ~ value + age", "both sides"),
        ("claims ~ . - agee", "Did you mean 'age'"),
        ("claims ~ 0", "no terms"),
        ("value + age", "target once"),
    ],
)
def test_mistakes(formula, text):
    with pytest.raises(ValueError, match=text):
        fit(DATA, formula=formula)


@pytest.mark.parametrize(
    ("formula", "cure"),
    [
        ("claims ~ age + age**2", "I(age ** 2)"),
        ("claims ~ age + log(age)^2", "I(log(age) ^ 2)"),
        ("claims ~ age:age", "I(age * age)"),
        ("claims ~ value * age * age", "inside I()"),
        ("claims ~ (age - 1)**2", "inside I()"),
        ("claims ~ I(age > 0 & value > 0)", "in brackets"),
        ("claims ~ I(band - band.min())", "other rows"),
        ("claims ~ I(age / age.std())", "other rows"),
        ("claims - value ~ age", "I(claims - value)"),
        ("claims / value ~ age", "I(claims / value)"),
        ("claims ~ age - value", "I(age - value)"),
        ("claims ~ age / value", "I(age / value)"),
        ("claims ~ C(age)", "Leave out C()"),
    ],
)
def test_what_looks_like_something_else_is_refused(formula, cure):
    with pytest.raises(ValueError, match=re.escape(cure)):
        fit(DATA, formula=formula)


CENTRED = DATA.age - DATA.age.mean()


@pytest.mark.parametrize(
    ("term", "column"),
    [
        ("I(age^2)", DATA.age**2),
        ("I((age > 35) + (age > 45))", 1 * (DATA.age > 35) + (DATA.age > 45)),
        ("I(-(age > 35))", -1 * (DATA.age > 35)),
        ("exp(age > 35)", np.exp(1.0 * (DATA.age > 35))),
        ("I(center(age) * (center(age) > 0))", CENTRED.clip(lower=0)),
        ("I(~old | (age > 50))", 1 * ((DATA.age <= 40) | (DATA.age > 50))),
        ("log(car.value)", np.log(DATA.value)),
    ],
)
def test_a_term_means_what_it_says(term, column):
    frame = DATA.rename(columns={"value": "car.value"}).assign(old=DATA.age > 40)
    model = pickle.loads(pickle.dumps(fit(frame, formula=f"claims ~ {term}", lam=0)))
    line = np.polyfit(column, DATA.claims, 1)
    assert_allclose(model.theta, line[::-1])
    assert_allclose(model.predict(frame[:5]), np.polyval(line, column[:5]))


def test_the_order_of_levels_does_not_matter_under_a_penalty():
    turned = DATA.assign(area=pd.Categorical(DATA.area, ["C", "A", "B"]))
    a, b = (fit(each, formula=SPLINE, lam=30, covariance="model") for each in (DATA, turned))
    assert_allclose(a.predict(DATA), b.predict(DATA))
    table, plain = a.table(), fit(DATA, formula=SPLINE, covariance="model").table()
    assert_allclose(table["se"][np.isfinite(table["se"])], plain["se"])


def test_interactions_of_codes_stay_sparse():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.integers(30, size=30_000) for name in "aby"})
    tracemalloc.start()
    model = fit(frame, formula="y ~ C(a):C(b)")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(model.coef) == 900 and peak < 30_000 * 900 * 8 / 3
