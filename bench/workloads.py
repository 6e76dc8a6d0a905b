"""The synthetic problems, their goals and their data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.signal import lfilter
from scipy.special import expit

from bench.brief import usually

GROUP_SIZE, GAMMA = 5, 3  # of the group lasso, and of MCP
DRAWS = usually(200, brief=20)
# The longest side of X in a brief run. It is past the largest matrix that jaxreg factors.
_BRIEF_SIDE = 5000


@dataclass(frozen=True)
class Workload:
    name: str
    m: int
    n: int
    goal: float  # the fastest peer's time over jaxreg's warm time; 0 sets no goals
    peers: tuple[str, ...]  # the likeliest to win first, which cuts the others short
    task: str = "path"  # or "one", "loo", "5fold", "bootstrap"
    family: str = "gaussian"
    penalty: str = "l2"
    grid: tuple[float, float, int] = (1, 1, 1)  # for L1, as shares of lam_max
    rho: float = 0.5
    targets: int = 1
    stored: int = 0  # a sparse matrix's non-zeros in each row
    unscaled: bool = False
    first_goal: float = 1  # the same ratio for the first call
    first_within: float = 0  # seconds allowed for the first call, in place of the peer's time

    def data(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """X, y and lams."""
        rng, (m, n) = np.random.default_rng(0), (self.m, self.n)
        if self.stored:  # word counts: the columns' frequencies follow Zipf's law
            shares = 1 / np.arange(20, n + 20)
            columns = rng.choice(n, m * self.stored, p=shares / shares.sum())
            rows = np.arange(m).repeat(self.stored)
            X = sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), (m, n))
        else:
            X = rng.standard_normal((m, n))
            X[:, 1:] *= (1 - self.rho**2) ** 0.5
            X = lfilter([1], [1, -self.rho], X)
            X -= X.mean(0)
            X /= np.sqrt(np.einsum("ij,ij->j", X, X) / m)
        coef = rng.standard_normal((n, self.targets))
        if self.penalty == "group":
            coef *= np.isin(self.groups, rng.choice(n // GROUP_SIZE, 4, False))[:, None]
        elif self.penalty != "l2":
            pool, count = (2000, 200) if self.stored else (n, 20)
            coef *= np.isin(np.arange(n), rng.choice(min(pool, n), min(count, n), False))[:, None]
        signal = X @ coef
        signal = (signal - signal.mean(0)) / signal.std(0)
        if self.family == "gaussian":
            y = signal + rng.standard_normal(signal.shape) / 3
        elif self.family == "cox":
            return X, *self._survival(X, signal[:, 0], rng)
        else:
            y = 1.0 * (rng.random(signal.shape) < expit(2 * signal))
        y = y if self.targets > 1 else y[:, 0]
        if self.unscaled:
            X += rng.uniform(-3, 3, n)
            X *= 10 ** rng.uniform(-2, 2, n)
        pull = abs(X.T @ (y - y.mean()))
        if self.penalty == "group":
            pull = np.sqrt(np.bincount(self.groups, pull**2) / GROUP_SIZE)
        return X, y, (1 if self.penalty == "l2" else pull.max()) * np.geomspace(*self.grid)

    @property
    def groups(self) -> np.ndarray:
        return np.arange(self.n) // GROUP_SIZE

    def counts(self) -> np.ndarray:
        """How often each bootstrap sample holds each row. They are those of `jaxreg.resample`."""
        drawn = (np.random.default_rng([0, k]).integers(self.m, size=self.m) for k in range(DRAWS))
        return np.array([np.bincount(rows, minlength=self.m) for rows in drawn], float)

    def _survival(
        self, X: np.ndarray, signal: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Times with no ties, of which a third are censored, and lams."""
        time, end = rng.exponential(np.exp(-signal)), rng.exponential(2, self.m)
        y, order = np.c_[np.minimum(time, end), time < end], np.minimum(time, end).argsort()
        expected = (y[order, 1] / np.arange(self.m, 0, -1)).cumsum()
        return y, abs((y[order, 1] - expected) @ X[order]).max() * np.geomspace(*self.grid)


_L1 = {"penalty": "l1", "grid": (1, 1e-2, 100)}
_TO_1E3 = {"penalty": "l1", "grid": (1, 1e-3, 100)}
_LOGISTIC = {"family": "binomial"}
_RIDGE = (1e5, 1e-2, 100)
_SKLEARN_FIRST = ("scikit-learn", "adelie", "glmnet", "glum", "skglm")
_ADELIE_FIRST = ("adelie", "glmnet", "scikit-learn", "glum", "skglm")
_LOOPS, _L1_LOOPS = (
    ("scikit-learn", "glmnet", "adelie"),
    ("adelie", "scikit-learn", "skglm", "glmnet"),
)
_L2_DRAWS = {"task": "bootstrap", "first_goal": 5}
_L1_DRAWS = {"task": "bootstrap", "first_goal": 2, "penalty": "l1"}

STANDARD = [
    Workload("logistic-l2-path", 50_000, 200, 10, _SKLEARN_FIRST,
             grid=(1e4, 1e-2, 100), rho=0.8, **_LOGISTIC),
    Workload("ridge-one", 100_000, 300, 1, _SKLEARN_FIRST, "one"),
    Workload("logistic-one", 200_000, 200, 1.5, _SKLEARN_FIRST, "one", rho=0.8, **_LOGISTIC),
    Workload("small", 506, 13, 1, ("scikit-learn", "himalaya", "glmnet", "adelie"), "one",
             first_within=0.02),
    Workload("lasso-tall-path", 20_000, 500, 1, _SKLEARN_FIRST, **_TO_1E3),
    Workload("lasso-tall-path/rho-0.95", 20_000, 500, 1, _SKLEARN_FIRST, rho=0.95, **_TO_1E3),
    Workload("lasso-wide-path", 500, 20_000, 1, _ADELIE_FIRST, **_L1),
    Workload("logistic-l1-path", 10_000, 500, 1, _ADELIE_FIRST, **_L1, **_LOGISTIC),
    Workload("ridge-loo", 100_000, 300, 12, ("scikit-learn",), "loo", grid=_RIDGE),
    Workload("ridge-5fold", 100_000, 300, 50, ("glmnet", "scikit-learn"), "5fold", grid=_RIDGE),
    Workload("lasso-5fold", 100_000, 300, 4, ("scikit-learn", "glmnet"), "5fold", **_TO_1E3),
    Workload("many-targets", 5000, 1000, 8, ("himalaya",), "5fold",
             grid=(1e5, 1e-2, 20), targets=1000),
    Workload("sparse-l1-path", 20_000, 50_000, 1, ("glmnet", "skglm", "scikit-learn"),
             stored=50, **_L1, **_LOGISTIC),
    Workload("group-logistic-path", 10_000, 500, 1, ("adelie", "skglm"),
             penalty="group", grid=(1, 1e-2, 100), **_LOGISTIC),
    Workload("group-wide-path", 500, 10_000, 1, ("adelie", "skglm"),
             penalty="group", grid=(1, 1e-2, 100)),
    Workload("mcp-tall-path", 20_000, 500, 1, ("skglm",), penalty="mcp", grid=(1, 1e-3, 100)),
    Workload("mcp-wide-path", 500, 20_000, 1, ("skglm",), penalty="mcp", grid=(1, 0.1, 100)),
    Workload("cox-l1-path", 5000, 200, 1, ("adelie", "glmnet", "skglm"), family="cox", **_L1),
    Workload("bootstrap-ridge", 20_000, 200, 5, _LOOPS, **_L2_DRAWS),
    Workload("bootstrap-ridge-wide", 500, 5000, 5, _LOOPS, **_L2_DRAWS, grid=(1e3, 1e3, 1)),
    Workload("bootstrap-logistic", 20_000, 100, 5, _LOOPS, rho=0.8, **_L2_DRAWS, **_LOGISTIC),
    Workload("bootstrap-lasso-tall", 20_000, 500, 2, _L1_LOOPS, **_L1_DRAWS, grid=(0.01, 0.01, 1)),
    Workload("bootstrap-lasso-wide", 500, 20_000, 2, _L1_LOOPS, **_L1_DRAWS, grid=(0.1, 0.1, 1)),
    Workload("bootstrap-logistic-l1", 10_000, 500, 2, _L1_LOOPS, **_L1_DRAWS, **_LOGISTIC,
             grid=(0.05, 0.05, 1)),
]  # fmt: skip


def _shortened(work: Workload) -> Workload:
    return replace(work, m=min(work.m, _BRIEF_SIDE), n=min(work.n, _BRIEF_SIDE))


STANDARD = usually(STANDARD, brief=[_shortened(work) for work in STANDARD])
STRESSED = [
    replace(work, name=f"{work.name}/{label}", goal=0, peers=work.peers[:3], **change)
    for work in STANDARD
    if work.task == "path" and not work.stored and "/" not in work.name
    if work.penalty in ("l1", "l2") and work.family != "cox"
    for label, change in {
        "rho-0.95": {"rho": 0.95},
        "unscaled": {"unscaled": True},
        "rows-x10": {"m": 10 * work.m},
    }.items()
    if all(f"{work.name}/{label}" != other.name for other in STANDARD)
]
