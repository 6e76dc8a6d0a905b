"""Time `fit_cv` and `cv.glmnet` on one real table, both at their defaults."""

import pathlib
import pickle
import sys
import tempfile

import numpy as np

from bench.optimality import worst_breach
from bench.processes import PATIENCE, fastest, r_command, started, write_arrays
from bench.results import Peers, Timing
from bench.tables import Matrix

# The default tol leaves 1e-6 of the largest slope, which correlated columns magnify in a gradient.
BREACH = 1e-5


def time_jaxreg(X: Matrix, y: np.ndarray, family: str, penalty: str) -> Timing | str:
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "table").write_bytes(pickle.dumps((X, y)))
        try:
            with started(
                [sys.executable, "-m", "bench.table_worker", folder, family, penalty]
            ) as run:
                first, peak = run(0, PATIENCE)
                warm = fastest(run, 0, run(0, PATIENCE)[0])
        except (TimeoutError, ChildProcessError) as error:
            return str(error)
        with np.load(f"{folder}/path.npz") as path:
            breach = worst_breach(X, y, family, penalty, path["lams"], path["theta"])
            unconverged = np.count_nonzero(~path["converged"])
    fault = "" if breach <= BREACH else "not optimal"
    return Timing(first, warm, peak, breach, f"{unconverged} unconverged" if unconverged else fault)


def time_peers(X: Matrix, y: np.ndarray, family: str, penalty: str, limit: float) -> Peers:
    with tempfile.TemporaryDirectory() as folder:
        command = r_command("cv_glmnet.R", folder, family, penalty, str(X.shape[1]))
        if not command:
            return {"glmnet": "absent"}
        write_arrays(folder, X, y=y.astype(float))
        try:
            with started(command) as run:
                return {"glmnet": fastest(run, 0, run(0, limit)[0])}
        except (TimeoutError, ChildProcessError) as error:
            return {"glmnet": str(error)}
