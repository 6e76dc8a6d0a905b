import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import fit
from tests.reference import extras, optimum, problem


def spoiled(array, index, value):
    array = array.copy()
    array[index] = value
    return array


X, Y = problem("binomial")
ONES = np.ones(500)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": spoiled(X, (7, 2), np.nan)}, "X holds NaN at row 7, column 2"),
        ({"X": spoiled(X, (7, 2), np.inf), "family": "binomial"}, "inf at row 7, column 2"),
        ({"X": X * 1e200}, "Rescale"),
        ({"X": X[:, 0]}, "Reshape"),
        ({"X": np.broadcast_to(0.0, (10**7, 10**5))}, "8,000.0 GB.*Stream"),
        ({"X": X + 1e9, "dtype": np.float32}, "float32 cannot hold column 0"),
        ({"y": spoiled(Y, 7, np.nan)}, "y holds NaN at row 7"),
        ({"y": Y[1:]}, "y must have shape"),
        ({"y": np.where(Y, "a", "b")}, "family='binomial'"),
        ({"weights": spoiled(ONES, 7, -1)}, "weights holds -1.0 at row 7"),
        ({"weights": spoiled(ONES, 7, np.nan)}, "weights holds NaN at row 7"),
        ({"weights": 0 * ONES}, "weights are zero"),
        ({"offset": spoiled(ONES, 7, np.inf)}, "offset holds inf at row 7"),
        ({"lam": -1}, "lam must be finite"),
        ({"lam": np.nan}, "lam must be finite"),
        ({"lam": [1, 2]}, "fit_path"),
        ({"y": ONES, "family": "binomial"}, "one class"),
        ({"y": spoiled(Y, 7, 2), "family": "binomial"}, "out of range"),
        ({"y": 0 * Y, "family": "poisson"}, "all zero"),
        ({"y": spoiled(Y, 7, -1), "family": "poisson"}, "row 7.*0 or more"),
        ({"family": "gamma"}, "above 0"),
        ({"penalty": jaxreg.ElasticNet(2)}, "l1_ratio"),
        ({"penalty": jaxreg.L2(lower=1, upper=0)}, "lower bound"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"X": X, "y": Y, **change})


@pytest.mark.parametrize("labels", [("no", "yes"), (1, 2), (False, True), (-1, 1)])
def test_labels_of_any_type(labels):
    y = np.array(labels)[Y.astype(int)]
    model = fit(X, y.tolist(), family="binomial")
    assert_allclose(model.theta, optimum(X, Y, 1, "binomial"), atol=1e-8)
    assert model.classes.tolist() == list(labels)
    assert (model.classify(X) == np.where(model.predict(X) > 0.5, *labels[::-1])).all()


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_arrays_of_any_kind_are_left_unchanged(family):
    clean = 1.0 * (X > 0)
    frozen, weights = clean.copy(), extras()["weights"]
    frozen.flags.writeable = weights.flags.writeable = False
    truth = optimum(clean, Y, 1, family, weights=weights)
    for given in (X > 0, clean.astype(np.int8), clean.tolist(), np.asfortranarray(clean), frozen):
        assert_allclose(fit(given, Y, family=family, weights=weights).theta, truth, atol=1e-8)
        assert (np.asarray(given) == (X > 0)).all()


def test_standardize_uses_the_weighted_sd():
    raw, w = X * np.geomspace(0.01, 100, 6), extras()["weights"]
    sd = np.sqrt(np.cov(raw.T, aweights=w, ddof=0).diagonal())
    model = fit(raw, Y, 9, standardize=True, weights=w, penalty=jaxreg.ElasticNet(0.5))
    assert_allclose(model.coef * sd, optimum(raw / sd, Y, 9, ratio=0.5, weights=w)[1:], atol=1e-9)


def test_an_offset_is_needed_again():
    offset = extras()["offset"]
    model = fit(X, Y, family="poisson", offset=offset)
    assert_allclose(model.predict(X, offset=offset).sum(), Y.sum())
    with pytest.raises(ValueError, match="offset"):
        model.predict(X)


def test_a_solver_at_its_cap_warns():
    with pytest.warns(jaxreg.ConvergenceWarning, match="did not converge"):
        assert fit(X, Y, family="binomial", max_steps=1).status == jaxreg.Status.MAX_STEPS


def test_a_missing_label_from_pandas_is_named_with_its_column_and_row():
    pandas = pytest.importorskip("pandas")
    labels = pandas.Series(["a", "b", None, "b"], dtype="string")
    frame = pandas.DataFrame({"x": [0.0, 1.0, 3.0, 2.0], "kind": labels})
    with pytest.raises(ValueError, match=r"'kind'.*row 2"):
        jaxreg.fit(frame, "kind", family="binomial")


def test_a_formula_in_place_of_x_is_sent_to_its_keyword():
    with pytest.raises(ValueError, match="formula="):
        fit("y ~ x", [0.0, 1.0])
