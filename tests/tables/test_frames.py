import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import fit
from tests.reference import optimum, problem

pd = pytest.importorskip("pandas")
X, Y = problem()
KINDS = np.array(["None", "brick", "wood", None])[np.arange(500) % 4]
SIZE = np.where(np.arange(500) % 10 == 0, np.nan, X[:, 0])
DAYS = (100 * X[:, 1]).round() + 20_000
TABLE = {
    "size": [None if np.isnan(value) else value for value in SIZE.tolist()],
    "kind": KINDS.tolist(),
    "sold": [datetime.date(1970, 1, 1) + datetime.timedelta(day) for day in DAYS],
}
FRAME = pd.DataFrame(TABLE)
INDICATORS = np.eye(4)[np.arange(500) % 4]


@pytest.mark.parametrize("library", ["pandas.DataFrame", "polars.DataFrame", "pyarrow.table"])
def test_text_gaps_and_dates_are_encoded(library):
    module, name = library.split(".")
    frame = getattr(pytest.importorskip(module), name)(TABLE | {"y": Y})
    model, plain = (
        fit(frame, "y", 2, standardize=False),
        np.c_[np.nan_to_num(SIZE, nan=np.nanmean(SIZE)), INDICATORS, DAYS],
    )
    assert_allclose(model.theta, optimum(plain, Y, 2), atol=1e-8)
    assert_allclose(model.predict(frame), model.intercept + plain @ model.coef)
    kinds = ["kind=None", "kind=brick", "kind=wood", "kind=(missing)"]
    assert model.feature_names == ["size", *kinds, "sold"]
    text = model.summary()
    assert "50 missing numbers" in text and "125 missing categories" in text
    assert text.index("\nsize") < text.index("\nsold") < text.index("\nkind")


def test_each_fold_fills_gaps_from_its_own_rows():
    order = np.argsort(Y)
    train, test = order[:300], order[300:]
    score = jaxreg.fit_cv(FRAME, Y, [2], cv=[(train, test)]).cv.mean
    errors = fit(FRAME.iloc[train], Y[train], 2).predict(FRAME.iloc[test]) - Y[test]
    assert_allclose(score, np.mean(errors**2))


def test_prediction_matches_columns_by_name():
    model = fit(FRAME, Y)
    assert (model.predict(FRAME.iloc[:, ::-1].assign(more="a")) == model.predict(FRAME)).all()
    with pytest.raises(ValueError, match="'kind' is missing"):
        model.predict(FRAME.drop(columns="kind"))
    with pytest.warns(UserWarning, match="'straw'"):
        unseen = model.predict(FRAME.assign(kind="straw"))
    assert_allclose(model.predict(FRAME.assign(kind="wood")) - unseen, model.coef[3])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"code": [f"id{i}" for i in range(500)]}, "id.*'code'"),
        ({"cost": ["?", *map(str, range(499))]}, "'cost'.*hold numbers"),
        ({"age": [str(i % 40) if i % 4 else "unknown" for i in range(500)]}, "'age'.*hold numbers"),
        ({"stars": ["1", "2", "?", "-"] * 125}, "'stars'.*hold numbers"),
        ({"size": np.r_[np.inf, Y[1:]]}, "'size' holds inf"),
        ({"y": np.r_[Y[1:], np.nan]}, "row 499"),
    ],
)
def test_bad_columns_are_named(columns, message):
    with pytest.raises(ValueError, match=message):
        fit(FRAME.assign(**{"y": Y} | columns), "y")


def test_factors_are_matched_by_name():
    factor = pd.Series({"sold": 0, "kind": 1, "size": 1e12})
    coef = fit(FRAME, Y, penalty=jaxreg.L2(factor=factor)).coef
    assert (coef == fit(FRAME, Y, penalty=jaxreg.L2(factor=[1e12, 1, 0])).coef).all()
    some = jaxreg.L2(factor={"size": 0, "kind=wood": 7, "kind": 2}, upper={"sold": -1})
    whole = jaxreg.L2(factor=[0, 2, 2, 7, 2, 1], upper=[np.inf, np.inf, -1])
    assert (fit(FRAME, Y, penalty=some).coef == fit(FRAME, Y, penalty=whole).coef).all()
    assert fit(X, Y, penalty=jaxreg.L2(lower={0: 9, "x1": 8})).coef[:2].tolist() == [9, 8]
    with pytest.raises(ValueError, match="Did you mean 'size'"):
        fit(FRAME, Y, penalty=jaxreg.L2(factor={"sise": 0}))


def test_the_target_may_not_be_a_feature():
    frame = FRAME.assign(y=Y)
    with pytest.raises(ValueError, match="also a column"):
        fit(frame, frame.y)


def test_a_label_that_looks_like_several_levels_is_unseen():
    frame = pd.DataFrame({"gene": pd.Categorical(["AA", "Aa", "aa"] * 9), "y": [0, 1, 5] * 9})
    model = jaxreg.fit(frame, "y", 0)
    with pytest.warns(UserWarning, match="unseen in training: 'aA'"):
        assert_allclose(model.predict(pd.DataFrame({"gene": ["Aa", "aA"]})), [1, 2])
