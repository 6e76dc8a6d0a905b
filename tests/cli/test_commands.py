import csv
import io
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.reference import optimum, problem, survival

pytest.importorskip("duckdb")
pd = pytest.importorskip("pandas")

X, Y = (a.round(3) for a in problem())
KIND = np.array(["None", "brick", "wood"])[np.arange(500) % 3]
LINES = ["size,age,kind,price"]
LINES += [f"{x[0]},{x[1]},{kind},{y}" for x, kind, y in zip(X, KIND, Y, strict=True)]
CLEAN = "\n".join(LINES) + "\n"
AS_R_WRITES = '"size" "age" "kind" "price"\n' + "".join(
    '"{}" {} {} "{}" {}\n'.format(i, *line.split(",")) for i, line in enumerate(LINES[1:])
)
PLAIN = np.c_[X[:, :2], np.eye(3)[np.arange(500) % 3]]
TRUTH = optimum(PLAIN, Y, 2, factor=[*PLAIN.var(0)[:2], 1, 1, 1])


def theta_of(output):
    model = json.loads(output)
    return [model["intercept"], *model["coef"].values()]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, ""),
        (CLEAN, "--stream"),
        (CLEAN.replace(",", ";"), ""),
        (CLEAN.replace(",", "\t"), ""),
        (CLEAN.replace(",", ";").replace(".", ","), "--decimal ,"),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), ""),
        ("House prices\n\n" + CLEAN, ""),
        ("House prices,,,\n,,,\n" + CLEAN, ""),
        (CLEAN.replace("\n", "\n\n,,,\n", 9), ""),
        (CLEAN.replace(",", " , "), ""),
        (CLEAN.replace("\n", ",,\n"), ""),
        (CLEAN.replace("price", "PRICE") + "1,1,wood,\n", ""),
        ("".join(f"{i or ''},{line}\n" for i, line in enumerate(LINES)), ""),
        (LINES[0] + "\n" + "".join(f"{i},{line}\n" for i, line in enumerate(LINES[1:])), ""),
        (AS_R_WRITES, ""),
        (CLEAN.replace(",", "   ").replace("\n", " \n  "), ""),
        (CLEAN.replace("\n", "\n   \n", 3), ""),
        (CLEAN.replace("\n", "\r\n", 200).replace("\r\n", "\r", 9), ""),
        (CLEAN.replace("age", "size"), ""),
        (CLEAN.replace(LINES[99], f"{LINES[0]}\n{LINES[99]}"), ""),
        ("\n".join(LINES[1:]), "--no-header --target 3"),
        (
            CLEAN.replace("None", "1")
            .replace("brick", "2")
            .replace("wood", "3")
            .replace(",3,", ",3.0,", 50),
            "--categorical kind",
        ),
    ],
    ids=range(22),
)
def test_a_table_however_it_is_saved(run, text, options):
    output = run(f"fit t.csv --target price --lam 2 --json {options}", text)
    assert_allclose(theta_of(output), TRUTH, atol=1e-8)


def test_from_file_to_predictions(run, tmp_path):
    printed = run("fit t.csv --target price -o m --plot cv.png", CLEAN)
    assert "Using the gaussian family" in printed and printed == run("show m")
    assert (tmp_path / "cv.png").read_bytes().startswith(b"\x89PNG")
    frame = pd.read_csv("t.csv", keep_default_na=False)
    frame.iloc[:, ::-1].to_parquet("t.parquet")
    expected = jaxreg.fit_cv(frame, "price").predict(frame)
    for name in ("t.csv", "t.parquet"):
        assert_allclose(pd.read_csv(io.StringIO(run(f"predict m {name}"))).prediction, expected)


@pytest.mark.parametrize(
    ("line", "text", "message"),
    [
        ("fit t.csv --target prise", CLEAN, "Did you mean 'price'"),
        ("fit t.csv --target price", CLEAN.replace(",", ";").replace(".", ","), "--decimal"),
        ("fit t.csv --target price", CLEAN + " ?,1,wood,1\n", "--na '?'"),
        ("fit t.csv --target price", CLEAN + "1,1,wood,1,1,1\n", "rows differ"),
        ("fit t.csv --target price", CLEAN + "1,1\n", "Line 502"),
        ("fit t.csv --target y", "x,y\n" + "1,0\n2,1\n3,?\n" * 9, "--na '?'"),
        ("fit t.csv --target y", 'x,y\n1,"85,610"\n2,"9,100"\n', "thousands"),
        ("fit t.csv --target price --exposure age --family gaussian", CLEAN, "with --exposure"),
        ("fit t.csv --target price --folds x", CLEAN, "--folds"),
        ("fit t.csv --target price --family poisson", CLEAN, "0 or more"),
        ("fit t.csv --target price", "", "empty"),
        ("fit absent.csv --target price", CLEAN, "not a local file"),
        ("fit t.csv", CLEAN, "--target"),
        ("predict t.csv t.csv", CLEAN, "not a jaxreg model"),
        ("fit t.csv --target price", "\n".join(LINES[1:]), "--no-header"),
        ("fit t.csv --target 1", "6,NA,1\n8,2,0\n5,3,1\n", "looks like data"),
        ("fit t.csv --target 33.6", "148,33.6\n85,26.6\n183,23.3\n", "looks like data"),
        ("fit t.csv --target price", CLEAN.replace("age", "price"), "repeats the name 'price'"),
        ("fit t.csv --target price", CLEAN + '1,1,wood,"1\n2,2,wood,2\n', "Line 502"),
        ("fit t.csv --target price", CLEAN + "Total,1,,1\n", "row of totals"),
        ("fit t.csv --target kind --family logistic", CLEAN, "--family multinomial"),
        ("fit t.csv --target price --folds 900", CLEAN, "Lower --folds"),
    ],
    ids=range(22),
)
def test_errors_are_one_line_and_spare_the_output(run, tmp_path, line, text, message):
    (tmp_path / "out").write_text("old")
    run(f"{line} -o out", text, fails=message)
    assert (tmp_path / "out").read_text() == "old"


def test_dates_in_any_spelling(run):
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta((50 * X[:, 0]).round(), "D")
    expected = optimum((days - pd.Timestamp(0)).days.to_numpy(float)[:, None], Y, 0)
    for form in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y"):
        text = pd.DataFrame({"day": days.strftime(form), "y": Y}).to_csv(index=False)
        assert_allclose(theta_of(run("fit t.csv --target y --lam 0 --json", text)), expected)
    run("fit t.csv --target y --lam 0", "d,y\n01/02/2020,1\n03/04/2020,2\n", fails="--date-format")


def test_na_as_a_class(run):
    line, text = "fit t.csv --target kind --lam 1", CLEAN.replace("None", "NA")
    assert "167 row(s) with no target. If NA" in run(line, text)
    assert json.loads(run(f"{line} --json --categorical kind"))["classes"][0] == "NA"


def test_text_stays_text(run):
    text = CLEAN.replace("size", '"s\x1b[2J""); --"').replace("wood", "=1+1")
    assert "\x1b" not in run("fit t.csv --target kind --lam 1 -o m", text)
    rows = list(csv.reader(io.StringIO(run("predict m t.csv"))))
    assert len(rows) == 501 and {row[0] for row in rows[1:]} == {"'=1+1", "None", "brick"}


def test_claims_with_exposure_equal_statsmodels(run, public):
    from statsmodels.api import families, formula

    path = public / "car_insurance.csv"
    table = pd.read_csv(path)
    peer = formula.glm(
        "numclaims ~ veh_value + veh_body + veh_age + gender + area + agecat", table,
        family=families.Poisson(), exposure=table.exposure,
    ).fit(tol=1e-12)  # fmt: skip
    options = "--target numclaims --exposure exposure --drop clm,claimcst0 --lam 0 -o m"
    run(["fit", path, *options.split()])
    run(["predict", "m", path, "-o", "p.csv"])
    assert_allclose(pd.read_csv("p.csv").prediction, peer.fittedvalues, rtol=1e-6)
    run("predict m t.csv", table.drop(columns="exposure").to_csv(), fails="'exposure'")


@pytest.mark.parametrize(
    ("name", "options", "rows", "worst"),
    [
        ("ames.csv", "--target SalePrice --drop Order,PID", 2930, 1e9),
        ("raw/winequality-red.csv", "--target quality", 1599, 0.44),
        ("raw/adult.test", "--target income --na ? --folds 2", 16281, 0.67),
        ("raw/AirQualityUCI.csv", "--target C6H6(GT) --decimal , --na -200", 9471, 1.5),
    ],
)
@pytest.mark.slow
def test_real_files(run, public, name, options, rows, worst):
    model = json.loads(run(["fit", public / name, "-o", "m", "--json", *options.split()]))
    assert model["status"] == "CONVERGED" and model["cv"]["mean"] < worst
    assert len(run(["predict", "m", public / name]).splitlines()) == rows + 1


def test_the_demo(run):
    output = run("demo")
    assert output.count("matches autodiff") == 2 and "device" in output


def test_a_header_of_years_is_a_header(run):
    text = CLEAN.replace(LINES[0], "2010,2020,kind,2021")
    assert_allclose(theta_of(run("fit t.csv --target 2021 --lam 2 --json", text)), TRUTH, atol=1e-8)


def test_a_workbook(run):
    frame = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False).assign(size=X[:, 0] / 3e9)
    frame.to_excel("t.xlsx", index=False, startrow=2, startcol=1)
    theta = theta_of(run("fit t.xlsx --target price --lam 2 --json"))
    assert_allclose(theta, TRUTH * [1, 3e9, 1, 1, 1, 1], rtol=1e-7)
    with pd.ExcelWriter("t.xlsx", mode="a") as book:
        frame[:9].to_excel(book, sheet_name="Few", index=False)
    run("fit t.xlsx --target price", fails="--sheet")
    assert json.loads(run("fit t.xlsx --target price --lam 2 --json --sheet few"))["rows"] == 9


def test_parquet_keeps_a_declared_order(run):
    pd.DataFrame({"k": pd.Categorical(KIND, ["wood", "None", "brick"]), "y": Y}).to_parquet("t.pq")
    model = json.loads(run("fit t.pq --target y --lam 0 --json"))
    assert list(model["coef"]) == ["k=None", "k=brick"]


def test_kept_columns_are_copied_as_text(run):
    ids = ["id", "=1+1", "-7", *(f"{i:04}" for i in range(498))]
    text = "".join(f"{a},{line}\n" for a, line in zip(ids, LINES, strict=True))
    run("fit t.csv --target price --lam 2 --drop id -o m", text)
    rows = list(csv.reader(io.StringIO(run("predict m t.csv --keep ID,price"))))
    assert [row[0] for row in rows] == ["id", "'=1+1", *ids[2:]]
    assert [float(row[1]) for row in rows[1:]] == Y.tolist()
    assert_allclose([float(row[2]) for row in rows[1:]], TRUTH[0] + PLAIN @ TRUTH[1:], atol=1e-7)


def test_names_that_differ_only_in_case(run):
    run("fit t.csv --target y --lam 0 -o m", "T,t,Y,y\n1,0,0,2\n0,1,0,5\n0,0,0,0\n0,0,1,0\n")
    for text in ("T,t,Y\n1,0,0\n", "t,Y,T\n0,0,1\n"):
        assert float(run("predict m t.csv", text).split()[1]) == pytest.approx(2)


def test_a_file_of_many_batches(run, monkeypatch):
    monkeypatch.setattr("jaxreg.tables.files.staging.CELLS_PER_BATCH", 64)
    assert_allclose(
        theta_of(run("fit t.csv --target price --lam 2 --json", CLEAN)), TRUTH, atol=1e-8
    )
    assert "500 rows" in run("fit t.csv --target price --groups age")


@pytest.mark.filterwarnings("ignore:.*edge of the grid")
@pytest.mark.parametrize(
    ("options", "same"),
    [
        (
            "--event dead --ties breslow --penalty mcp --gamma 9",
            {"family": jaxreg.Cox("breslow"), "penalty": jaxreg.MCP(9)},
        ),
        (
            "--drop dead --family negbin --dispersion 2 --penalty group",
            {"family": jaxreg.NegativeBinomial(2), "penalty": "group"},
        ),
        (
            "--drop dead --penalty lasso,scad --relax --scale-lam",
            {"penalty": ["l1", "scad"], "relax": True, "scale_lam": True},
        ),
        ("--drop dead --penalty banded", {"penalty": "banded"}),
    ],
)
def test_further_families_and_penalties(run, options, same):
    frame = pd.DataFrame(
        {"x": X[:, 0], "kind": KIND, "y": np.exp(-Y).round(), "dead": 1 * (X[:, 5] < 1)}
    )
    output = run(f"fit t.csv --target y --folds 2 --json -o m {options}", frame.to_csv(index=False))
    y = frame[["y", "dead"]] if "--event" in options else frame.y
    model = jaxreg.fit_cv(frame[["x", "kind"]], y, cv=2, **same)
    assert_allclose(theta_of(output), model.theta, atol=1e-8)
    assert_allclose(
        pd.read_csv(io.StringIO(run("predict m t.csv"))).prediction, model.predict(frame)
    )


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--errors", {"covariance": "model"}),
        ("--covariance sandwich", {"covariance": "sandwich"}),
        ("--errors --groups g", {"covariance": "sandwich", "groups": np.arange(500) % 25}),
    ],
)
def test_errors(run, flags, options):
    frame = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False)
    table = frame.assign(g=options["groups"]) if "groups" in options else frame
    printed = run(f"fit t.csv --target price --lam 0 {flags} -o m", table.to_csv(index=False))
    assert "standard errors" in printed and "97.5%" in printed
    shown, model = json.loads(run("show m --json")), jaxreg.fit(frame, "price", 0, **options)
    assert_allclose(shown["table"]["se"], model.table()["se"])
    assert_allclose(shown["aic"], model.aic)


@pytest.mark.parametrize(
    ("formula", "flags", "options"),
    [
        ("price ~ bs(size, df=4) + kind * age", [], {}),
        ("exp(price) ~ . - age", [], {}),
        ("I(price - age) ~ size", [], {}),
        ("kind ~ price", [], {"family": "multinomial"}),
        ("I(price > 0) ~ size", ["--family", "logistic"], {"family": "binomial"}),
        ("poly(size, 2)", ["--target", "price"], {"y": "price"}),
        ("price ~ 1", [], {}),
    ],
)
def test_a_formula(run, formula, flags, options):
    frame = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False)
    text = CLEAN if "." in formula else CLEAN.replace("size", "SIZE").replace("price", "Price")
    run(["fit", "t.csv", "--formula", formula, "--lam", 2, "-o", "m", *flags], text)
    model = jaxreg.fit(frame, formula=formula, lam=2, **options)
    assert_allclose(jaxreg.load("m").theta, model.theta, atol=1e-9)
    predicted = pd.read_csv(io.StringIO(run("predict m t.csv"))).iloc[:, -1]
    assert_allclose(predicted, model.predict(frame).reshape(500, -1)[:, -1], atol=1e-9)


def test_a_removed_column_is_found_in_any_letter_case(run):
    shown = run("fit t.csv --formula price~.-AGE-kind --lam 1 --json", CLEAN)
    assert list(json.loads(shown)["coef"]) == ["size"]


def test_survival_by_a_formula(run):
    X, y = survival()
    text = pd.DataFrame({"x": X[:, 0], "t": y[:, 0], "dead": y[:, 1]}).to_csv(index=False)
    shown = run("fit t.csv --formula t+dead~x --family cox --lam 0 --errors --json", text)
    expected = jaxreg.fit(X[:, :1], y, 0, family="cox", covariance="model").table()["se"][1]
    assert json.loads(shown)["table"]["se"] == [None, pytest.approx(expected)]
    run("fit t.csv --formula t+dead~x", fails="--family cox")


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ("", "--target"),
        ("--formula size", "target once"),
        ("--formula price~size --target price", "target once"),
        ("--formula price~sise", "size"),
        ("--formula price~.-sise", "size"),
        ("--formula price~size --drop size", "Take it out of one"),
        ("--formula price~print(size)", "runs no code"),
        ("--formula price~size --stream", "leave out --stream"),
        ("--formula price-age~size", "I(price - age)"),
        ("--target price --covariance robust", "--covariance must"),
    ],
)
def test_mistakes_with_formulas_and_errors(run, options, cure):
    run(f"fit t.csv {options}", CLEAN, fails=cure)


AMOUNTS = (1000 * X[:, 0]).round()
SLOPE = np.polyfit(AMOUNTS, Y, 1)[0]


def with_amounts(spell):
    frame = pd.DataFrame({"x": list(map(spell, AMOUNTS)), "y": Y})
    return frame.to_csv(index=False)


@pytest.mark.parametrize(
    ("spell", "unit"),
    [
        (lambda v: f"{v:,.0f}", 1),
        (lambda v: f"{v:,.0f}".replace(",", "\u00a0"), 1),
        (lambda v: f"${v:,.2f}", 1),
        (lambda v: f"(£{-v:,.0f})" if v < 0 else f"£{v:,.0f}", 1),
        (lambda v: f"{v:.0f} €", 1),
        (lambda v: f"{v:.0f}%", 0.01),
        (lambda v: f"{(v + 9000) // 60:.0f}:{(v + 9000) % 60:02.0f}:00", 1 / 1440),
    ],
    ids=range(7),
)
def test_amounts_as_a_spreadsheet_shows_them(run, spell, unit):
    output = run("fit t.csv --target y --lam 0 --json -o m", with_amounts(spell))
    assert_allclose(theta_of(output)[1] * unit, SLOPE)
    predicted = pd.read_csv(io.StringIO(run("predict m t.csv"))).prediction
    assert_allclose(predicted, np.polyval(np.polyfit(AMOUNTS, Y, 1), AMOUNTS))


@pytest.mark.parametrize(
    ("cells", "cure"),
    [
        (["1,234", "2,500", "17"], "--decimal . for thousands"),
        (["1.250", "2.500", "999"], "--decimal , for thousands"),
        (["59:59", "1:00:01", "58:10"], "'x'"),
        (["$1", "2 €", "$3"], "one way"),
        (["5%", "0.1", "7%"], "one way"),
        (["20-Mar-55", "20-Mar-85", "20-Mar-90"], "four digits"),
        (["1", "#DIV/0!", "3"], "--na '#DIV/0!'"),
    ],
)
def test_doubtful_cells_are_refused(run, cells, cure):
    frame = pd.DataFrame({"x": cells * 9, "y": np.arange(27) % 7})
    run("fit t.csv --target y --lam 0", frame.to_csv(index=False), fails=cure)


@pytest.mark.parametrize(("old", "new"), [("", "%"), ("%", ""), ("$", "¥")])
def test_a_column_keeps_its_unit(run, old, new):
    run("fit t.csv --target y --lam 0 -o m", with_amounts(lambda v: f"{v:.0f}{old}"))
    run("predict m t.csv", with_amounts(lambda v: f"{v:.0f}{new}"), fails="in training")


@pytest.mark.parametrize(
    ("encoding", "options"),
    [("utf-8", ""), ("cp1252", ""), ("utf-16", ""), ("mac-roman", "--encoding mac-roman")],
)
def test_encodings_and_users_text(run, tmp_path, encoding, options):
    text = CLEAN.replace("brick", "St\u00a0Andr\u00e9").replace("wood", "18_24")
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    output = run(f"fit t.csv --target price --lam 2 --json -o m {options}")
    assert_allclose(sorted(theta_of(output)), sorted(TRUTH), atol=1e-8)
    run(f"predict m t.csv --keep kind -o out.csv {options}")
    kept = pd.read_csv("out.csv", keep_default_na=False).kind
    assert kept[:3].tolist() == ["None", "St\u00a0Andr\u00e9", "18_24"]


def test_merged_cells_and_errors_in_a_workbook(run):
    book = pytest.importorskip("openpyxl").Workbook()
    sheet = book.active
    for row in [
        ["Sales"],
        ["site", "x", "y"],
        *([i // 9 * "a" + "b", i % 4, i // 9 + i % 4] for i in range(18)),
    ]:
        sheet.append(row)
    for cells in ("A1:C1", "A3:A11", "A12:A20"):
        sheet.merge_cells(cells)
    book.save("t.xlsx")
    assert_allclose(theta_of(run("fit t.xlsx --target y --lam 0 --json")), [1, -1, 1])
    sheet["B9"] = "#DIV/0!"
    book.save("t.xlsx")
    run("fit t.xlsx --target y", fails="--na '#DIV/0!'")
    sheet.merge_cells("B5:C5")
    book.save("t.xlsx")
    run("fit t.xlsx --target y", fails="Line 5 has cells merged")


def test_another_programs_file_is_named(run, tmp_path):
    (tmp_path / "t.sav").write_bytes(b"$FL2")
    run("fit t.sav --target y", fails="SPSS")


def test_errors_use_complete_rows_at_lam_0(run):
    frame = pd.DataFrame({"x": np.where(X[:, 1] > 1, np.nan, X[:, 0]), "y": Y, "w": 2})
    line = "fit t.csv --target y --errors --json --weights w"
    run(line, frame.to_csv(index=False), fails="--weight-kind frequency")
    found = json.loads(run(f"{line} --weight-kind precision"))
    table = jaxreg.fit(frame.dropna()[["x", "y"]], "y", covariance="model").table()
    assert_allclose(found["table"]["se"], table["se"])
    assert f"Dropped {frame.x.isna().sum()} of 500" in found["assumed"][-1] and found["lam"] == 0


def test_which_value_is_the_event(run):
    x, y = survival()
    frame = pd.DataFrame({"x": x[:, 0], "time": y[:, 0], "status": 1 + y[:, 1]})
    truth, line = jaxreg.fit(x[:, :1], y, 0, family="cox").theta, "fit t.csv --lam 0 --json"
    run(f"{line} --target time --event status", frame.to_csv(index=False), fails="--event status=2")
    for options in ("--target time --event status=2", "--family cox --formula time+I(status==2)~x"):
        assert_allclose(theta_of(run(f"{line} {options}")), truth)
    frame["status"] = frame.status.astype(object).where(frame.index >= 9, "?")
    line += " --target time --event status=2"
    run(line, frame.to_csv(index=False), fails="--na")
    assert json.loads(run(f"{line} --na ?"))["rows"] == len(frame) - 9
