"""A plugin that skips a test, or a whole file, which needs an extra that is not installed.

So tests import what they need in the usual way, and a machine with a GPU needs only jax, optax,
scikit-learn and pytest. Any other failure to import is still a failure.
"""

from importlib.util import find_spec

import pytest

EXTRAS = (
    "charset_normalizer", "duckdb", "formulaic", "matplotlib", "narwhals", "openpyxl", "pandas",
    "polars", "pyarrow", "python_calamine", "rich", "statsmodels", "typer",
)  # fmt: skip
# This is settled before any test runs, since a test may hide an extra that is installed.
ABSENT = {name for name in EXTRAS if find_spec(name) is None}


def absent_extra(error: BaseException | None) -> str | None:
    """The extra whose absence has led to this error, if there is one."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError):
            package = (error.name or "").partition(".")[0]
            return package if package in ABSENT else None
        error = error.__cause__
    return None


def _skip_if_an_extra_is_absent(report, error, path):
    if report.failed and (package := absent_extra(error)):
        report.outcome = "skipped"
        report.longrepr = (str(path), 0, f"Skipped: {package} is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed:
        _skip_if_an_extra_is_absent(report, report.call.excinfo.value, collector.path)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo is not None:
        _skip_if_an_extra_is_absent(report, call.excinfo.value, item.path)
    return report
