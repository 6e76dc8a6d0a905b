"""Objects pickled by release 0.1.0 load, and say what they said then."""

import pickle
import re

import numpy as np
import pytest
from sklearn.base import clone

import jaxreg
from tests.release.cases import observe, rows, unpickled
from tests.release.surface import recorded

DATA, CASES = recorded("data"), recorded("pickles")
ESTIMATORS = [name for name, case in CASES.items() if "model_" in case["expected"]]
MODELS = [name for name, case in CASES.items() if "summary" in case["expected"]]


# The lines of a recorded summary that have other words today. Their numbers must still agree.
REWORDED = {
    r" on standardized columns,": " (all columns standardized),",
    r"(status \w+), residual ": r"\1, estimated relative error of the coefficients ",
    r"^(held-out \w+ \S+) \+/- (\S+) \((\d+-fold)\)$": lambda match: (
        f"mean {match[1]}, standard error {float(match[2]):g} ({match[3]} cross-validation)"
    ),
    r"\b1 coefficients of 0": "1 coefficient that is 0",
    r"coefficients of 0": "coefficients that are 0",
}


def reworded(line):
    for pattern, replacement in REWORDED.items():
        line = re.sub(pattern, replacement, line)
    return line


def assert_same(seen, expected, *, ignore=(), tol=1e-12, where=""):
    for key in expected.keys() - set(ignore):
        new, old, name = seen[key], expected[key], where + key
        if isinstance(old, dict):
            assert_same(new, old, ignore=ignore, tol=tol, where=f"{name}.")
        elif key == "summary":  # later releases may add lines
            old = [reworded(line) for line in old]
            assert [line for line in new if line in old] == old, name
        elif np.asarray(old).dtype.kind == "f":
            assert np.shape(new) == np.shape(old), name
            np.testing.assert_allclose(new, old, rtol=tol, atol=tol, err_msg=name)
        else:
            assert new == old, name


@pytest.mark.parametrize("name", CASES)
def test_a_pickle_gives_its_recorded_answers(name):
    assert_same(observe(unpickled(name), DATA, CASES[name]), CASES[name]["expected"])


@pytest.mark.parametrize("name", CASES)
def test_a_pickle_can_be_pickled_again(name):
    again = pickle.loads(pickle.dumps(unpickled(name)))
    assert_same(observe(again, DATA, CASES[name]), CASES[name]["expected"])


@pytest.mark.parametrize("name", MODELS + ESTIMATORS)
def test_a_pickled_model_goes_through_a_model_file(name, tmp_path):
    model, expected = unpickled(name), CASES[name]["expected"]
    if name in ESTIMATORS:
        model, expected = model.model_, expected["model_"]
    model.save(tmp_path / "model.jaxreg")
    seen = observe(jaxreg.load(tmp_path / "model.jaxreg"), DATA, CASES[name])
    assert_same(seen, expected, ignore=["path"])  # a file does not keep cv.path


def test_a_model_of_a_pickled_path_goes_through_a_model_file(tmp_path):
    unpickled("path")[2].save(tmp_path / "model.jaxreg")
    seen = observe(jaxreg.load(tmp_path / "model.jaxreg"), DATA, CASES["path"])
    assert_same(seen, {key: CASES["path"]["expected"][key][2] for key in ("coef", "predict")})


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_pickled_estimator_clones_and_refits(name):
    case = CASES[name]
    refit = clone(unpickled(name)).fit(rows(DATA, case), np.array(DATA[case["y"]]))
    seen = observe(refit, DATA, case)
    assert_same(seen, case["expected"], ignore=["summary", "residual"], tol=1e-4)
