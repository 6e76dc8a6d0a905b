"""Real tables as arrays: an indicator for each level, means for gaps, no constant columns.

Those that scikit-learn does not ship are read from the folder that JAXREG_DATA names.
"""

import os
import pathlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import datasets

Matrix = np.ndarray | sparse.csr_matrix
Table = tuple[Matrix, np.ndarray]


def _file(name: str) -> pathlib.Path:
    folder = os.environ.get("JAXREG_DATA")
    if not folder or not (path := pathlib.Path(folder, name)).is_file():
        raise FileNotFoundError(f"{name} is not in the folder that JAXREG_DATA names.")
    return path


def _csv(name: str, target: str, drop: tuple[str, ...] = (), **options: Any) -> Table:
    import pandas as pd  # The tests for a card list these tables where pandas may be absent.

    frame = pd.read_csv(_file(name), **options)
    X = pd.get_dummies(frame.drop(columns=[target, *drop])).to_numpy(float)
    return np.where(np.isnan(X), np.nanmean(X, 0), X), frame[target].to_numpy()


def _ames() -> Table:
    X, price = _csv("ames.csv", "SalePrice", ("Order", "PID"))
    return X, np.log(price)


def _car_insurance() -> Table:
    """Exposure is a column like any other; the two dropped ones leak the target."""
    ages = {"veh_age": str, "agecat": str}
    return _csv("car_insurance.csv", "numclaims", ("clm", "claimcst0"), dtype=ages)


def _sms_counts() -> Table:
    X, y = datasets.load_svmlight_file(_file("sms_counts.svmlight"))
    return sparse.csr_matrix(X), y


# The speed target is set on these. Each has a reader and a family.
MAIN: dict[str, tuple[Callable[[], Table], str]] = {
    "diabetes": (partial(datasets.load_diabetes, return_X_y=True), "gaussian"),
    "breast-cancer": (partial(datasets.load_breast_cancer, return_X_y=True), "binomial"),
    "digits": (partial(datasets.load_digits, return_X_y=True), "multinomial"),
    "ames": (_ames, "gaussian"),
    "vowel": (partial(_csv, "vowel.csv", "y", ("train",)), "multinomial"),
    "nci60": (partial(_csv, "nci60.csv.gz", "tissue"), "multinomial"),
    "adult": (partial(_csv, "raw/adult.test", "income", skipinitialspace=True), "binomial"),
    "car-insurance": (_car_insurance, "poisson"),
}
# More of the same kinds, which show whether the speed carries over.
OTHERS: dict[str, tuple[Callable[[], Table], str]] = {
    "wine-quality": (partial(_csv, "raw/winequality-red.csv", "quality", sep=";"), "gaussian"),
    "boston": (partial(_csv, "boston.csv", "medv"), "gaussian"),
    "saheart": (partial(_csv, "saheart.csv", "chd"), "binomial"),
    "sms-counts": (_sms_counts, "binomial"),
}


def load(name: str) -> tuple[Matrix, np.ndarray, str]:
    """X, y and the family, with classes numbered from 0. An absent file is a FileNotFoundError."""
    read, family = (MAIN | OTHERS)[name]
    X, y = read()
    if family in ("binomial", "multinomial"):
        y = np.unique(y, return_inverse=True)[1]
    else:
        y = y.astype(float)
    if sparse.issparse(X):
        return X[:, (X.max(0) - X.min(0)).toarray().ravel() > 0], y, family
    return np.ascontiguousarray(X[:, np.ptp(X, axis=0) > 0], float), y, family
