import json
import pathlib
import pickle
import re
import zipfile

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal

import jaxreg
from tests.reference import FAMILIES, problem

DATA = pathlib.Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("name", ["gaussian", "tweedie", "huber", "multinomial"])
def test_a_round_trip_is_exact(name, tmp_path):
    X, y = problem(name)
    model = jaxreg.fit_cv(X, y, [0, 3, 1e9], family=FAMILIES[name])
    model.save(tmp_path / "model")
    loaded = jaxreg.load(tmp_path / "model")
    assert_equal(loaded.predict(X), model.predict(X))
    assert_equal(*((m.cv.mean, m.cv.se, m.cv.path.coef, m.cv.lam_1se) for m in (loaded, model)))
    assert loaded.summary() == model.summary()


def test_a_version_1_file_opens_whole():
    frame = pytest.importorskip("pandas").DataFrame
    model, saved = jaxreg.load(DATA / "v1.jaxreg"), json.loads((DATA / "v1.json").read_text())
    rows = frame(saved["rows"]).astype({"day": "datetime64[s]"})
    assert_allclose(model.predict(rows), saved["predictions"], rtol=1e-13)
    assert model.classes.tolist() == ["no", "yes"] and model.feature_names == saved["names"]
    assert model.cv.mean.tolist() == saved["mean"] and model.lam == saved["lam"]
    assert model.cv.path.coef.tolist() == saved["path"]


def test_a_version_2_file_opens_whole():
    model, saved = jaxreg.load(DATA / "v2.jaxreg"), json.loads((DATA / "v2.json").read_text())
    assert_allclose(model.predict(saved["rows"]), saved["predictions"], rtol=1e-13)
    assert model.cv.blend == saved["blend"] and model.dispersion == saved["dispersion"]
    assert model.cv.by_penalty.tolist() == saved["by_penalty"]


def test_a_version_2_file_keeps_its_formula_and_errors():
    model = jaxreg.load(DATA / "v2-formula.jaxreg")
    saved = json.loads((DATA / "v2-formula.json").read_text())
    assert_allclose(model.predict(pd.DataFrame(saved["rows"])), saved["predictions"], rtol=1e-12)
    assert_allclose(model.table()["se"], saved["se"], rtol=1e-13)
    assert model.aic == saved["aic"]


@pytest.mark.filterwarnings("ignore:.*unseen in training")
@pytest.mark.parametrize("name", ["cox", "terms"])
@pytest.mark.parametrize("version", [2, 3])
def test_each_format_keeps_its_rules_for_new_rows(version, name):
    """Unseen labels, Cox's baseline, a spline past its range, and sums of truth values."""
    saved = json.loads((DATA / f"v{version}-new-rows.json").read_text())
    model = jaxreg.load(DATA / f"v{version}-{name}.jaxreg")
    for each in (model, pickle.loads(pickle.dumps(model))):
        predictions = each.predict(pd.DataFrame(saved["rows"]))
        assert_allclose(predictions, saved[name]["predictions"], rtol=1e-8)
        assert_allclose(np.nan_to_num(each.table()["upper"]), saved[name]["upper"], rtol=1e-12)


@pytest.mark.parametrize(
    "damage",
    [
        {"features": None},
        {"features": {"g": ["g[Ash]"]}},
        {"levels": None},
        {"transforms": 3},
        {"terms": [[["I(x + ((x is x) + 8) ** 9999999999)", "python"]]]},
        {"terms": [[["I(C(9, levels=x) ** 9999999999)", "python"]]]},
        {"terms": [[["I(I([1]) * 9999999999)", "python"]]]},
        {"terms": [[["bs(x, df=99999 * 99999)", "python"]]]},
    ],
)
def test_a_damaged_or_endless_formula_is_refused_at_load(damage, tmp_path):
    with (
        zipfile.ZipFile(DATA / "v3-terms.jaxreg") as old,
        zipfile.ZipFile(tmp_path / "m", "w") as new,
    ):
        header = json.loads(old.read("model.json"))
        header["formula"] |= damage
        for name in old.namelist():
            new.writestr(name, json.dumps(header) if name == "model.json" else old.read(name))
    with pytest.raises(ValueError, match=r"damaged|listed"):
        jaxreg.load(tmp_path / "m")


def rewritten(source, target, change):
    """A copy of a model file, after `change(header, arrays)`."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        header = json.loads(old.read("model.json"))
        arrays = {name: np.load(old.open(f"{name}.npy")) for name in header["arrays"]}
        change(header, arrays)
        new.writestr("model.json", json.dumps(header | {"arrays": list(arrays)}))
        for name, array in arrays.items():
            with new.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    return target


@pytest.mark.parametrize(
    ("change", "place"),
    [
        (lambda header, _: header.update(rows=None), "model.json.rows holds None"),
        (lambda header, _: header.pop("status"), "lacks 'status'"),
        (lambda header, _: header["roles"].update(exposure=3), "roles.exposure holds 3"),
        (lambda header, _: header["schema"][0].update(span=[1]), "has no span"),
        (lambda header, _: header["cv"].update(metric=[]), "cv.metric holds"),
        (lambda _, arrays: arrays["theta"].fill(np.nan), "theta is not finite"),
        (lambda _, arrays: arrays.update(sd=arrays["sd"][1:]), "sd has the shape"),
        (lambda _, arrays: arrays.update(lam=np.array("1")), "lam holds <U1"),
        (lambda _, arrays: arrays.pop("fit.held_out_sd"), "lacks the array fit.held_out_sd"),
        (lambda _, arrays: arrays["path.status"].fill(99), "a status is unknown"),
    ],
)
def test_an_edited_file_is_refused_at_load(change, place, tmp_path):
    with pytest.raises(ValueError, match=f"damaged.*{re.escape(place)}"):
        jaxreg.load(rewritten(DATA / "v4-tariff.jaxreg", tmp_path / "m", change))


def test_the_text_of_a_file_stays_text(tmp_path):
    def change(header, _):
        header["penalty"] = header["cv"]["metric"] = header["notes"]["plan"] = "a\x1b[2J"

    model = jaxreg.load(rewritten(DATA / "v4-tariff.jaxreg", tmp_path / "m", change))
    for text in (model.summary(), repr(model), repr(model.cv), repr(model.cv.path)):
        assert "a\\x1b[2J" in text and "\x1b" not in text


def test_a_model_from_before_exposures_takes_the_log_as_its_offset(tmp_path):
    def change(header, _):
        header.update(offset=True, notes={"exposure": "years"})

    saved = json.loads((DATA / "v2-formula.json").read_text())
    rows = pd.DataFrame(saved["rows"])
    model = jaxreg.load(rewritten(DATA / "v2-formula.jaxreg", tmp_path / "m", change))
    for each in (model, pickle.loads(pickle.dumps(model))):
        offset = np.full(len(rows), np.log(3))
        assert_allclose(each.predict(rows, offset=offset), each.predict(rows.assign(years=3)))
        assert_allclose(each.predict(rows, offset=0 * offset), saved["predictions"])


@pytest.mark.filterwarnings("ignore:.*unseen in training")
def test_a_version_4_file_keeps_its_roles_and_intervals():
    saved = json.loads((DATA / "v4-tariff.json").read_text())
    model, rows = jaxreg.load(DATA / "v4-tariff.jaxreg"), pd.DataFrame(saved["rows"])
    assert_allclose(model.predict(rows), saved["predictions"])
    assert_allclose(model.score(rows), saved["score"])
    for of in ("observation", "mean"):
        assert_allclose(model.interval(rows, of=of), np.array(saved[of], float))


def test_a_path_pickled_in_format_3_keeps_its_exposure():
    saved = json.loads((DATA / "v3-path.json").read_text())
    path = pickle.loads((DATA / "v3-path.pickle").read_bytes())
    assert_allclose(path.predict(pd.DataFrame(saved["rows"])), saved["predictions"])


def test_a_formula_path_pickled_in_format_2_predicts_as_it_did():
    saved = json.loads((DATA / "v2-formula-cv.json").read_text())
    cv = pickle.loads((DATA / "v2-formula-cv.pickle").read_bytes())
    assert_allclose(cv.path.predict(pd.DataFrame(saved["rows"])), saved["predictions"])


def test_banded_scores_pickled_in_format_3_keep_their_groups():
    cv = pickle.loads((DATA / "v3-banded-cv.pickle").read_bytes())
    assert cv._bands.names == ["a", "k"]
    assert_equal(cv._bands.lams[0], cv.lam_min)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("data.sources", "Stream"),
        ("results.outcomes", "ConvergenceWarning"),
        ("results.model", "Model"),
    ],
)
def test_a_class_is_found_where_older_pickles_look_for_it(module, name):
    assert pickle.loads(f"cjaxreg.workflows.{module}\n{name}\n.".encode()) is getattr(jaxreg, name)


def test_damage_is_reported(tmp_path):
    whole, path = (DATA / "v1.jaxreg").read_bytes(), tmp_path / "model"
    for damaged in (b"", b"a,b\n1,2", whole[:-30], whole[:200] + b"x" + whole[201:]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            jaxreg.load(path)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("model.json", '{"format": "jaxreg", "version": 99}')
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        jaxreg.load(path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    model, path = jaxreg.fit(*problem()), tmp_path / "model"
    path.write_text("old")
    monkeypatch.setattr(np, "save", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_family_of_your_own_is_supplied_again(tmp_path):
    (X, y), own = problem("poisson"), jaxreg.Family(lambda e, y: jnp.exp(e) - y * e, jnp.exp)
    model = jaxreg.fit(X, y, family=own)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="family=Family"):
        jaxreg.load(tmp_path / "model")
    assert_equal(jaxreg.load(tmp_path / "model", family=own).predict(X), model.predict(X))


def test_a_model_is_pickled_through_its_file():
    X, y = problem("binomial")
    model = jaxreg.fit_cv(X, np.where(y, "yes", "no"), family="binomial")
    model.note = "mine"
    data = pickle.dumps(model)
    loaded = pickle.loads(data)
    assert b"model.json" in data and b"Context" not in data
    assert_equal((loaded.classify(X), loaded.cv.path.coef), (model.classify(X), model.cv.path.coef))
    assert loaded.summary() == model.summary() and loaded.note == "mine"


def test_new_pickles_name_one_loader():
    X, y = problem("poisson")
    frame = pd.DataFrame({"a": X[:, 0], "c": np.where(X[:, 1] > 0, "p", "q"), "y": y})
    options = {"formula": "y ~ bs(a, df=4) + c", "family": "poisson"}
    model, draws = jaxreg.fit_cv(frame, **options), jaxreg.resample(frame, draws=5, **options)
    sums = jaxreg.Moments.empty(2)
    stored = pickle.dumps([model, model.cv, draws, jaxreg.L1(lower=0), sums], protocol=2)
    assert set(re.findall(rb"cjaxreg[\w.]*\n\w+", stored)) == {
        b"cjaxreg.workflows.pickles\nrestored"
    }

    again, cv, redrawn, penalty, _ = pickle.loads(stored)
    assert_equal(again.predict(frame), model.predict(frame))
    assert_equal(cv.path.predict(frame), model.cv.path.predict(frame))
    assert_equal((redrawn.interval(), redrawn.rows(2)), (draws.interval(), draws.rows(2)))
    assert repr(penalty) == "L1(lower=0)"


@pytest.mark.parametrize(
    ("file", "call"),
    [
        ("v2-cox", lambda model, rows: model.survival(rows, [1])),
        ("v2-cox", lambda model, rows: model.effect(rows.columns[0])),
        ("v2", lambda model, _: model.interval(np.zeros(len(model.coef)))),
        ("v2", lambda model, _: model.effect(0)),
    ],
)
def test_a_method_that_an_old_file_cannot_serve_says_so(file, call):
    rows = pd.DataFrame(json.loads((DATA / "v2-new-rows.json").read_text())["rows"])
    with pytest.raises(ValueError, match="older file"):
        call(jaxreg.load(DATA / f"{file}.jaxreg"), rows)


def test_a_version_3_file_keeps_its_intervals_effects_and_curves():
    saved = json.loads((DATA / "v3-using.json").read_text())
    tariff, cox = (jaxreg.load(DATA / f"v3-{name}.jaxreg") for name in ("tariff", "strata"))
    rows = pd.DataFrame(saved["policies"])
    assert_allclose(tariff.interval(rows), saved["interval"])
    assert_allclose(tariff.score(rows), saved["score"])
    assert_allclose(tariff.effect("area").table()["ratio_upper"], saved["ratio_upper"])
    assert_allclose(cox.survival(pd.DataFrame(saved["patients"]), [3, 10.5]), saved["survival"])
