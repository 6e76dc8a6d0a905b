"""Labels in formulas and in pictures."""

import io
from xml.dom import minidom

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxreg

RNG = np.random.default_rng(0)
STAGES = {"stage": ["4a", "2", "1", "3", "2", "1"] * 10, "y": RNG.normal(size=60)}


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_c_declares_text_to_be_levels(frame):
    model = jaxreg.fit(frame(STAGES), formula="y ~ C(stage)", lam=0)
    means = pd.DataFrame(STAGES).groupby("stage").y.mean()
    assert_allclose(model.theta, [means["1"], *(means[["2", "3", "4a"]] - means["1"])])
    assert_allclose(model.predict(frame(STAGES)), means[STAGES["stage"]])


@pytest.mark.parametrize("term", ["increasing(grade)", "bs(grade, df=3)", "log(grade)"])
def test_a_transform_of_levels_names_its_cure(term):
    grade = pd.Categorical(["lo", "mid", "hi"] * 20, ["lo", "mid", "hi"], ordered=True)
    with pytest.raises(ValueError, match="Number its levels in their order"):
        jaxreg.fit(pd.DataFrame({"grade": grade, "y": STAGES["y"]}), formula=f"y ~ {term}")


@pytest.mark.filterwarnings("ignore:.*edge of the grid")
def test_pictures_spell_out_control_characters():
    frame = pd.DataFrame({"a\x0bb": ["c\x1b", "d\uffff"] * 30, "y": STAGES["y"]})
    model = jaxreg.fit_cv(frame, "y", [1, 10], cv=2)
    figure = Figure()
    left, right = figure.subplots(1, 2)
    model.effect("a\x0bb").plot(left)
    model.cv.path.plot(right)
    figure.savefig(picture := io.BytesIO(), format="svg")
    assert left.get_xlabel() == r"a\x0bb"
    assert minidom.parseString(picture.getvalue())
