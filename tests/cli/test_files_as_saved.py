"""A file as users save it gives the results of a clean one, and can be predicted and scored."""

import datetime
import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.tables.files.delimited import encoding_of

pytest.importorskip("duckdb")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "a": RNG.uniform(1, 9, 60).round(3),
        "sky": ["sun", "rain", "fog"] * 20,
        "y": RNG.normal(size=60).round(3),
    }
)
FIT = "fit t.csv --target y --lam 0 -o m"


def least_squares(*columns):
    X = np.column_stack([np.ones(len(TABLE)), *columns])
    return X @ np.linalg.lstsq(X, TABLE.y)[0]


FITTED = least_squares(TABLE.a, TABLE.sky == "sun", TABLE.sky == "rain")


def predictions(output):
    return pd.read_csv(io.StringIO(output)).prediction


def assert_is_the_clean_fit(run, name="t.csv"):
    assert_allclose(predictions(run(f"predict m {name}")).dropna(), FITTED, atol=1e-8)
    scores = json.loads(run(f"score m {name} --json"))
    assert scores["rows"] == len(TABLE)
    assert_allclose(scores["mae"], abs(FITTED - TABLE.y).mean())


@pytest.mark.parametrize(
    ("order", "notes"),
    [
        (["a", "sky", "y"], ["Note:,see table 2,", "* rounded, 2024", "-----,,"]),
        (["y", "a", "sky"], ["1) An estimate", "From Ayr, Ely, Rye, and Wye"]),
        (["sky", "a", "y"], ["Rounded, as printed"]),
    ],
)
def test_footnotes_and_section_titles(run, order, notes):
    lines = TABLE[order].to_csv(index=False).splitlines()
    rows = [lines[0], "North,,", *lines[1:31], "South", *lines[31:], "Source: our survey,,", *notes]
    assert f"Dropped {3 + len(notes)} row(s) with no target" in run(FIT, "\n".join(rows))
    assert_is_the_clean_fit(run)
    assert len(predictions(run("predict m t.csv"))) == len(rows) - 1


def test_new_rows_with_gaps_are_no_footnotes(run):
    run("fit t.csv --formula y~sky --lam 0 -o m", TABLE.to_csv(index=False))
    means = TABLE.groupby("sky").y.mean()
    for text in ("sky,y\nsun,1\nfog,\n", "sky,a,y\nsun,1,\nfog,,\n"):
        assert_allclose(predictions(run("predict m t.csv", text)), means[["sun", "fog"]])


def test_a_footnote_is_no_class(run):
    text = TABLE[["sky", "a"]].to_csv(index=False) + "Source: our survey,\n"
    model = json.loads(run("fit t.csv --target sky --lam 1 --json -o m", text))
    assert model["classes"] == ["fog", "rain", "sun"]
    assert json.loads(run("score m t.csv --json"))["rows"] == len(TABLE)


@pytest.mark.parametrize("row", ["lost,sun,1.5", "lost,,1.5"])
def test_a_word_in_a_row_of_data_is_no_footnote(run, row):
    run(FIT, TABLE.to_csv(index=False) + row, fails="--na 'lost'")


@pytest.mark.parametrize(
    "above",
    [
        "# note, continued\n" * 300 + "\n# columns: a,sky,y\n",
        "".join(f"Setting {number}: on\n" for number in range(40)),
        "# Saved by NumPy\n" * 40 + "# ",
    ],
    ids=["comments", "settings", "commented header"],
)
def test_many_lines_above_the_header(run, above):
    run(FIT, above + TABLE.to_csv(index=False))
    assert_is_the_clean_fit(run)


def test_lines_keep_their_numbers_below_comments(run):
    run(FIT, "# note\n" * 40 + TABLE.to_csv(index=False) + "1,2\n", fails="Line 102 ")


def test_rows_that_start_with_a_hash_are_data(run):
    table = TABLE.set_axis([f"#{number}" for number in TABLE.index]).rename_axis("#")
    run(f"{FIT} --drop #", table.to_csv())
    assert_is_the_clean_fit(run)


def test_a_repeated_name_is_settled_by_the_fit(run):
    text = TABLE.assign(flag=8).to_csv(index=False).replace("flag", "a")
    run(f"{FIT} --drop a_1", text)
    assert_is_the_clean_fit(run)
    run(FIT, TABLE.to_csv(index=False))
    run("predict m t.csv", text, fails="repeats the name 'a'")


def test_labels_in_two_cases_are_one_level(run):
    text = TABLE.to_csv(index=False).replace("sun", "Sun", 3).replace("rain", "RAIN\0", 1)
    assert "sky: Sun as sun" in run(FIT, text)
    assert_is_the_clean_fit(run)
    model = json.loads(run("fit t.csv --target sky --lam 1 --json"))
    assert model["classes"] == ["fog", "rain", "sun"]


def test_events_in_two_cases_are_scored(run):
    text = TABLE.to_csv(index=False)
    line = "fit t.csv --formula a+I(sky=='sun')~y --family cox --lam 0 -o m"
    run(line, text)
    clean = run("score m t.csv")
    run(line, text.replace("sun", "Sun", 3))
    assert run("score m t.csv") == clean


@pytest.mark.parametrize("model", ["--target y", "--formula y~a+sky"])
@pytest.mark.parametrize("labels", [["AA", "Aa", "aa"], ["AAA", "Aaa", "unknown"]])
def test_labels_that_case_tells_apart_are_not_merged(run, labels, model):
    line = f"fit t.csv {model} --lam 0 -o m"
    run(line, TABLE.assign(sky=labels * 20).to_csv(index=False), fails="--categorical 'sky'")
    run(f"{line} --categorical sky")
    assert_is_the_clean_fit(run)


@pytest.mark.parametrize("labels", [["no", "yes", "No"], ["m", "F", "M"]])
def test_short_words_in_two_cases(run, labels):
    run(FIT, TABLE.assign(sky=labels * 20).to_csv(index=False))
    expected = least_squares(TABLE.a, TABLE.sky == "rain")
    assert_allclose(predictions(run("predict m t.csv")), expected, atol=1e-8)


def test_groups_and_strata_are_never_merged(run):
    text = TABLE.assign(sky=["sun", "Sun", "fog"] * 20, died=1).to_csv(index=False)
    line = "fit t.csv --target y --drop died --groups sky --errors"
    run(line, text, fails="--categorical 'sky'")
    assert "in 3 groups" in run(f"{line} --categorical sky")
    run("fit t.csv --target a --event died --strata sky --lam 1", fails="letter case")


@pytest.mark.parametrize("order", [["sky", "a", "y"], ["a", "sky", "y"], ["y", "sky", "a"]])
def test_footnotes_below_a_blank_line(run, order):
    notes = ["Source: ONS, 2021", "Note:,rounded,", "* p < 0.05,,", "n = 400,,", "May,,"]
    run(FIT, TABLE[order].to_csv(index=False) + "\n" + "\n".join(notes))
    assert_is_the_clean_fit(run)
    assert run(f"predict m t.csv --keep {order[0]}").endswith("n = 400,\nMay,\n")


def test_a_footnote_that_fills_a_row_is_no_data(run):
    text = TABLE[["sky", "y"]].to_csv(index=False)
    for last, rows in [("Source: ONS, 2021", 60), ("sun,2021", 61)]:
        assert json.loads(run(f"{FIT} --json", f"{text}\n{last}"))["rows"] == rows
    run(FIT, f"{text}\nCensus, 2021", fails="Line 63 ")


def test_rows_with_no_target_are_predicted(run):
    run(FIT, TABLE.to_csv(index=False))
    first = f"{TABLE.a[0]},sun"
    text = f"id,a,sky,y\n1,{first},1\n2,{first},1\nNEW-1,{first},\n\nAB4,{first},\n"
    found = pd.read_csv(io.StringIO(run("predict m t.csv --keep id", text)))
    assert list(found.id) == ["1", "2", "NEW-1", "AB4"]
    assert_allclose(found.prediction, FITTED[0])
    run("predict m t.csv", "a,sky,y\n1,sun,1\n2,sun,1\nmissing,fog,\n", fails="'missing'")


def test_rows_count_equally_without_the_weights_of_the_fit(run):
    run(f"{FIT} --weights w", TABLE.assign(w=0.5).to_csv(index=False))
    run("score m t.csv --weights w", TABLE.to_csv(index=False), fails="'w'")
    assert_is_the_clean_fit(run)


def test_stages_in_a_formula(run):
    stages = TABLE.replace({"sun": "1", "rain": "2", "fog": "4a"})
    run("fit t.csv --formula y~a+C(sky) --lam 0 -o m", stages.to_csv(index=False))
    assert_is_the_clean_fit(run)


def test_a_date_format_is_remembered(run):
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta((TABLE.a * 1000).round(), "D")
    text = TABLE.assign(a=days.dt.strftime("%Y_%j")).to_csv(index=False)
    run(f"{FIT} --date-format %Y_%j", text)
    assert_is_the_clean_fit(run)


@pytest.mark.parametrize("mark", ["\u2212", "\u20ac", "\u2265", "\u00b5", "\u00d7"])
def test_valid_utf_8_is_utf_8(tmp_path, mark):
    for text in (f"x,age\n1,{mark}65\n2,<65\n3,<40\n", f"# charset=cp1252\nx\n{mark}1\n", mark):
        (tmp_path / "t.csv").write_bytes(text.encode())
        assert encoding_of(tmp_path / "t.csv") == "utf_8"


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_stored_numbers_ignore_the_decimal_mark(run, name):
    run(f"{FIT} --decimal ,", TABLE.to_csv(index=False, sep=";", decimal=","))
    save = TABLE.to_excel if name == "t.xlsx" else TABLE.to_parquet
    save(name, index=False)
    assert_is_the_clean_fit(run, name)


def test_stored_numbers_beside_text_in_a_workbook(run):
    table = TABLE.astype({"a": object})
    table.loc[0, "a"] = str(TABLE.a[0]).replace(".", ",")
    table.loc[len(table)] = ["Source: our survey", None, None]
    table.to_excel("t.xlsx", index=False)
    run("fit t.xlsx --target y --lam 0 --decimal , -o m")
    assert_is_the_clean_fit(run, "t.xlsx")


def test_a_sheet_without_the_columns_is_set_aside(run):
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"About": ["Our survey"]}).to_excel(book, sheet_name="Read me")
        TABLE.to_excel(book, sheet_name="Data", index=False)
    run("fit t.xlsx --target y --lam 0 -o m")
    assert_is_the_clean_fit(run, "t.xlsx")


def test_a_stored_point_never_marks_thousands(run):
    x = np.array([1.125, 999, 2.375])
    pd.DataFrame({"x": x, "y": 3 * x}).to_excel("t.xlsx", index=False)
    assert json.loads(run("fit t.xlsx --target y --lam 0 --json"))["coef"]["x"] == pytest.approx(3)


def test_stored_dates_ignore_the_date_format(run):
    days = [datetime.date(2020, 1, day) for day in range(1, 7)]
    pd.DataFrame({"on": days, "y": range(6)}).to_excel("t.xlsx", index=False)
    model = json.loads(run("fit t.xlsx --target y --lam 0 --json --date-format %Y-%d-%m"))
    assert model["coef"]["on"] == pytest.approx(1)


@pytest.mark.parametrize("time", ["9:30 PM", "21.30.00"])
def test_an_iso_day_may_be_followed_by_any_spelling_of_the_time(run, time):
    text = "on,y\n" + "".join(f"2024-01-{day} {time},{day}\n" for day in range(13, 19))
    model = json.loads(run("fit t.csv --target y --lam 0 --json", text))
    assert model["coef"]["on"] == pytest.approx(1)


def test_a_stored_code_matches_a_mark_for_a_gap(run):
    TABLE.assign(sky=[1.0, 2.0, -9.0] * 20).to_parquet("t.parquet")
    line = "fit t.parquet --target y --categorical sky --na -9 --decimal , --errors --json"
    assert json.loads(run(line))["rows"] == 40


def test_a_row_with_no_exposure_gets_no_prediction(run):
    text = "x,years,n\n0,1,2\n0,3,6\n1,,\n1,2,8\n1,1,4\n"
    run("fit t.csv --target n --exposure years --lam 0 -o m", text)
    assert_allclose(predictions(run("predict m t.csv")), [2, 6, np.nan, 8, 4], rtol=1e-6)


def test_unknown_limits_are_empty_cells(run, monkeypatch):
    run(FIT, TABLE.to_csv(index=False))
    limits = np.where(TABLE.index == 1, np.nan, 0)
    monkeypatch.setattr(jaxreg.Model, "interval", lambda *_, **__: (limits, limits))
    lines = run("predict m t.csv --interval 0.9").splitlines()
    assert lines[1].endswith(",0.0,0.0") and lines[2].endswith(",,")
