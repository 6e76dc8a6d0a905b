"""Frames as people really bring them."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import fit, fit_cv, fit_path
from jaxreg.sklearn import GLMClassifier, GLMRegressor, GLMRegressorCV
from tests.reference import optimum, problem

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*edge of the grid")
X, Y = problem()
FRAME, TARGET = pd.DataFrame(X[:, :2], columns=["a", "b"]), pd.Series(Y)
BAND = np.arange(500) % 3
ONES = pd.Series(np.ones(500))
MIXED = ONES.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: fit(FRAME, MIXED),
        lambda: fit(X, TARGET, weights=MIXED),
        lambda: fit_path(FRAME, Y, offset=MIXED),
        lambda: fit_cv(FRAME, Y, groups=MIXED),
        lambda: fit(jaxreg.Stream(lambda: [(FRAME, MIXED)])),
        lambda: fit(FRAME, Y, offset=ONES).predict(FRAME, offset=MIXED),
        lambda: jaxreg.solve(FRAME, MIXED, 1),
        lambda: jaxreg.check_gradient(abs, FRAME, MIXED, 1),
        lambda: GLMClassifier().fit(FRAME, MIXED),
        lambda: GLMRegressorCV().fit(FRAME, Y, sample_weight=MIXED),
        lambda: GLMRegressor().fit(FRAME, Y).score(FRAME, MIXED),
    ],
)
def test_an_index_in_another_order_is_refused(call):
    with pytest.raises(ValueError, match=r"another order.*\.loc\["):
        call()


def test_other_indexes_are_refused():
    with pytest.raises(ValueError, match=r"other labels.*to_numpy"):
        fit(FRAME.set_axis(range(7, 507)), TARGET)


@pytest.mark.parametrize("names", [[0, 1, 2, 3], [0.5, "b", 2, 3], [("u", i) for i in range(4)]])
def test_names_that_are_not_text(names):
    frame = pd.DataFrame(np.c_[X[:, :2], Y, 1 + BAND]).set_axis(pd.Index(names), axis=1)
    penalty = jaxreg.L2(factor={names[0]: 0, names[1]: 9})
    model = fit(frame, names[2], 50, weights=names[3], penalty=penalty, standardize=False)
    truth = optimum(X[:, :2], Y, 50, factor=[0, 9], weights=1.0 + BAND)
    assert_allclose(model.predict(frame), truth[0] + X[:, :2] @ truth[1:], atol=1e-7)
    for target in (frame[names[2]], frame[names[1:3]]):
        with pytest.raises(ValueError, match="also a column"):
            fit(frame, target)
    with pytest.raises(ValueError, match="predict itself"):
        fit(frame, Y)


def test_weights_offset_and_groups_by_name():
    frame = FRAME.assign(y=Y, w=1 + BAND, o=X[:, 3], g=np.arange(500) // 9)
    named = fit_cv(frame, "y", weights="w", offset="o", groups="g")
    given = fit_cv(X[:, :2], Y, weights=frame.w, offset=frame.o, groups=frame.g, standardize=True)
    assert named.feature_names == ["a", "b"]
    assert_allclose(named.cv.mean, given.cv.mean)
    assert_allclose(named.predict(frame), given.predict(X[:, :2], offset=frame.o))


LEVELS = ["low", "mid", "high"]
BANDS = pd.DataFrame({"band": pd.Categorical.from_codes(BAND, LEVELS)})


@pytest.mark.parametrize(
    "frame",
    [
        BANDS,
        pa.table(BANDS),
        pa.table(BANDS).to_pandas(types_mapper=pd.ArrowDtype),
        pl.DataFrame({"band": pl.Series(list(BANDS.band), dtype=pl.Enum(LEVELS))}),
    ],
)
def test_the_declared_order_chooses_the_base(frame):
    model, means = fit(frame, Y, 0), TARGET.groupby(BAND).mean()
    assert model.feature_names == ["band=mid", "band=high"]
    assert_allclose(model.theta, means - [0, means[0], means[0]])
    assert_allclose(fit(frame, Y, 0, intercept=False).coef, means)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("kind", [jaxreg.L1, jaxreg.L2])
def test_indicators_alone_are_not_ill_posed(kind, family):
    frame, y = FRAME.assign(band=BANDS.band), problem(family)[1]
    plain, options = np.c_[X[:, :2], BAND == 1, BAND == 2], {"family": family}
    options["standardize"] = False
    path = fit_path(frame, y, [5, 0], penalty=kind(), **options)
    assert_allclose(np.delete(path.theta[1], 3), optimum(plain, y, 0, family), atol=1e-6)
    assert_allclose(path.theta[0], fit(frame, y, 5, penalty=kind(), **options).theta, atol=1e-5)
    free = fit_cv(frame, y, [5], penalty=kind(factor={"band": 0}), **options)
    truth = optimum(plain, y, 5, family, kind is jaxreg.L1, factor=[1, 1, 0, 0])
    assert_allclose(np.delete(free.theta, 3), truth, atol=1e-6)
    fit_cv(frame, y, [5, 0], penalty=kind(), **options)
    with pytest.warns(jaxreg.ConvergenceWarning, match="not unique"):
        fit_path(frame.assign(twin=frame.a), y, [5, 0], penalty=kind(), **options)


@pytest.mark.parametrize(
    ("frame", "y", "message"),
    [
        (np.r_[X, [X.sum(0)]], np.r_[Y, Y.sum()], "row of totals"),
        (np.r_[X, [X.sum(0), X.mean(0)]], np.r_[Y, Y.sum(), Y.mean()], "row 501"),
        (FRAME[:-1], MIXED[:-1], "other labels"),
        (FRAME.assign(town=[*"ab" * 249, "a", "Total"]), Y, "labelled 'Total'"),
        (pd.DataFrame({"g": [*"ab" * 250, "Average"]}), np.r_[Y, Y.mean()], "'Average'"),
        (FRAME.assign(n=range(1, 501)), Y, "row numbers.*'n'"),
        (FRAME.assign(n=MIXED.index), Y, "row numbers.*'n'"),
        (FRAME.assign(**{"Unnamed: 0": X[:, 3], "row.names": X[:, 4]}), Y, "'Unnamed: 0', 'row.n"),
        (np.r_[X[:99], [X.sum(0)], X[99:]], np.r_[Y[:99], Y.sum(), Y[99:]], "row 100"),
        (FRAME.assign(town=["Ely", "ely"] * 250), Y, "letter case"),
        (FRAME.assign(on=["2024-01-05", "2024-02-05"] * 250), Y, "dates"),
        (FRAME.assign(on=["5 Jan 2024", "5 Feb 2024"] * 250), Y, "dates"),
        (FRAME.assign(span=["1 days 02:00:00", "0 days 03:00:00"] * 250), Y, "durations"),
        (FRAME.assign(mass=[f"{i % 40} kg" for i in range(500)]), Y, "numbers"),
        (FRAME.assign(town=["Ely"] * 499 + ["#REF!"]), Y, "the error '#REF!'"),
    ],
)
def test_suspects_are_refused(frame, y, message):
    with pytest.raises(ValueError, match=message):
        fit(frame, y)


def test_a_counter_that_is_meant_is_kept():
    frame = FRAME.assign(n=range(500), y=Y)
    named = fit(frame, formula="y ~ a + b + n")
    assert_allclose(fit(frame.rename(columns={"n": "day"}), "y").theta, named.theta)
    assert "g=Average" in fit(FRAME.assign(g=[*"ab" * 249, "a", "Average"]), Y).feature_names
    doubling = 2.0 ** np.arange(15)
    assert_allclose(fit(doubling[:, None], 3 * doubling, 0).coef, 3)


@pytest.mark.parametrize("twins", [("caf\u00e9", "cafe\u0301"), ("St Ives", "St\u00a0Ives\u200b ")])
def test_one_label_in_two_forms_is_one_level(twins):
    towns, clean = (np.array(["Ayr", *pair])[BAND] for pair in (twins, twins[:1] * 2))
    model, same = (fit(FRAME.assign(town=each), Y) for each in (towns, clean))
    assert_allclose(model.theta, same.theta)
    shouted = FRAME.assign(town=np.char.upper(towns))
    assert_allclose(model.predict(shouted), same.predict(FRAME.assign(town=clean)))
    for call in (lambda: fit(X, towns, family="multinomial"), lambda: fit_cv(X, Y, groups=towns)):
        with pytest.raises(ValueError, match="Unicode form"):
            call()


@pytest.mark.parametrize("lam", [0, 3])
@pytest.mark.parametrize(
    "formula", [None, "y ~ a * g * C(k) + b", "y ~ a + C(g, contr.sum) * C(k)"]
)
def test_an_unseen_level_gets_the_average(formula, lam):
    frame = FRAME.assign(g=np.array([*"uvw"])[BAND], k=np.arange(500) % 2, y=Y + BAND)
    options = {"formula": formula} if formula else {"y": "y"}
    model, new = fit(frame, lam=lam, penalty="l1", **options), frame[:4]
    levels = [new.assign(g=g, k=k) for g in "uvw" for k in ([new.k] if not formula else [0, 1])]
    with pytest.warns(UserWarning, match="average"):
        found = model.predict(pd.concat([new.assign(g="new", k=7 if formula else new.k), new]))
    assert_allclose(found, np.r_[np.mean(list(map(model.predict, levels)), 0), model.predict(new)])


def test_the_default_does_not_depend_on_units():
    frame = FRAME.assign(flag=BAND == 1, g=np.array([*"uvw"])[BAND])
    model = fit(frame.assign(a=1e4 * frame.a), Y, 20, penalty="l1")
    plain = np.c_[X[:, :2], BAND == 1, np.eye(3)[BAND]]
    truth = fit(plain, Y, 20, penalty=jaxreg.L1(factor=[*X[:, :2].std(0), 1, 1, 1, 1]))
    assert_allclose(model.theta * [1, 1e4, 1, 1, 1, 1, 1], truth.theta, atol=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_ordinary_tables_raise_no_suspicion(seed):
    rng = np.random.default_rng(seed)
    for rows in rng.integers(12, 60, 20):
        table = np.c_[rng.normal(size=(rows, 2)), rng.poisson(3, rows), rng.lognormal(size=rows)]
        assert fit(pd.DataFrame(table), 3).status == jaxreg.Status.CONVERGED


def test_ids_are_named_together_by_the_documented_rule():
    ids = [f"id{i}" for i in range(500)]
    with pytest.raises(ValueError, match=r"'p' \(500\), 'q' \(500\)"):
        fit(FRAME.assign(p=ids, q=ids), Y)
    assert len(fit(FRAME.assign(cabin=ids[:100] + [None] * 400), Y).coef) == 103
    assert len(fit(FRAME.assign(p=pd.Categorical(ids)), Y).coef) == 502


@pytest.mark.parametrize(
    "make",
    [
        lambda labels: pa.array(labels, pa.string_view()),
        lambda labels: pa.array(labels).dictionary_encode(),
        lambda labels: pa.array(labels).dictionary_encode(null_encoding="encode"),
        lambda labels: pa.table(pl.DataFrame({"k": labels}).cast(pl.Categorical))["k"],
    ],
)
def test_arrow_text_with_nulls(make):
    labels = [["a", "b", None][band] for band in BAND]
    table = pa.table({"k": make(labels), "y": Y})
    truth = optimum(np.eye(3)[BAND], Y, 1)
    assert_allclose(fit(table, "y").predict(table), truth[0] + truth[1:][BAND], atol=1e-8)


def test_codes_are_one_level_however_they_are_spelled():
    codes = [f"{band}{'.0' * (i % 2)}" for i, band in enumerate(BAND)]
    model = fit(pd.DataFrame({"k": pd.Categorical(codes)}), Y)
    assert_allclose(model.theta, optimum(np.eye(3)[BAND], Y, 1), atol=1e-8)
    for given in ([1], [1.0], ["1.00"]):
        assert model.predict(pd.DataFrame({"k": given})) == model.intercept + model.coef[1]


def test_counts_of_successes_and_failures_point_to_weights():
    with pytest.raises(ValueError, match=r"proportions.*weights="):
        fit(X, np.c_[BAND, 5 - BAND], family="logistic")


def test_the_textbooks_names():
    y = problem("binomial")[1]
    assert_allclose(fit(X, Y, family="linear", penalty="ridge").theta, optimum(X, Y, 1))
    truth = optimum(X, y, 9, "binomial", 1)
    assert_allclose(fit(X, y, 9, family="Logistic", penalty="lasso").theta, truth, atol=1e-7)


@pytest.mark.parametrize("complete", [False, True])
def test_the_separating_columns_are_named(complete):
    y = problem("binomial")[1]
    frame = FRAME.assign(leak=2 * y if complete else y * (np.arange(500) < 20))
    with pytest.warns(jaxreg.ConvergenceWarning, match=r"column\(s\) 'leak' predict"):
        fit(frame, y, 0, family="binomial")


def test_uneven_scales_suggest_standardizing():
    uneven = X * [1000, 1, 1, 1, 1, 1]
    assert "standardize=True" in fit(uneven, Y).summary()
    assert (
        "standardize=True" not in fit(uneven, Y, standardize=True).summary() + fit(X, Y).summary()
    )
    with pytest.warns(jaxreg.ConvergenceWarning, match=r"edge of the grid.*standardize=True"):
        fit_cv(uneven, Y, [1e4, 1e5])


def test_the_path_is_drawn_by_standardized_effect():
    frame = pd.DataFrame({"rare": X[:, 0] / 1000, "strong": X[:, 1]})
    model = fit_cv(frame, X[:, 0] + 5 * X[:, 1] + X[:, 2], penalty="l1", standardize=True)
    ax = model.cv.path.plot(plt.Figure().subplots())
    labels = [text.get_text().strip() for text in ax.get_legend().texts]
    assert labels == ["strong", "rare", f"chosen lam = {model.lam:.3g}"]
    assert ax.lines[1].get_ydata()[0] == pytest.approx(1, abs=0.2)
    assert [t.get_text() for t in ax.child_axes[0].get_xticklabels()][::8] == ["2", "0"]


def test_a_bounded_category_keeps_its_first_level():
    y = 3.0 * (BAND == 0)
    with warnings.catch_warnings(action="ignore", category=jaxreg.ConvergenceWarning):
        model = fit(BANDS, y, 0, penalty=jaxreg.L2(lower=0))
    assert_allclose(model.predict(BANDS), y, atol=1e-7)
