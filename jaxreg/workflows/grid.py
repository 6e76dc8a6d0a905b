"""The automatic grid of lams."""

import jax
import numpy as np

from jaxreg.objective.matrix import Dense
from jaxreg.objective.numerics import SQUARE_LIMIT, Array
from jaxreg.objective.rows import Rows
from jaxreg.solvers.losses import Point, block_diagonal, block_product
from jaxreg.solvers.routes import Posed, optimum
from jaxreg.solvers.task import Task
from jaxreg.solvers.working_set import entry_lams
from jaxreg.workflows.job import Job

POINTS = 100


def _rows(posed: Posed) -> float:
    """The number of rows, counted so that whole weights equal repeated rows."""
    return max(posed.moments.count, posed.moments.weight)


def _lam_max(job: Job, posed: Posed, task: Task) -> float:
    """The least lam at which every penalized coefficient is 0, over the total weight."""
    target, dtype, l1 = np.arange(job.targets, dtype=np.int32), job.encoding.dtype, job.terms.l1
    plain = job.family.location or not job.encoding.offset
    if l1.all() and plain and job.terms.lower is None and not job.family.flat:
        theta = task.null(target)
    else:
        huge = np.full((1, 1), np.finfo(dtype).max ** 0.25, dtype) * posed.moments.weight
        theta = task.coordinates.express(optimum(posed, huge).theta[0]).reshape(len(target), -1)
    gradient = posed.loss(task).values(task, Point(theta, target, np.zeros((), dtype))).gradient
    return entry_lams(*jax.device_get((task, theta, gradient)))[:, l1 > 0].max()


def _spectrum(job: Job, posed: Posed, task: Task) -> tuple[Array, Array]:
    """The ends of the null model's spectrum, relative to the L2 penalty."""
    target, l2 = np.zeros(1, np.int32), np.asarray(task.terms.l2)
    point, penalized = Point(task.null(target), target, np.ones((), l2.dtype)), l2 > 0
    root = np.where(penalized, l2, np.inf) ** -0.5
    m, n = _rows(posed), posed.data.shape[1]
    dense = isinstance(getattr(posed.data, "X", None), Dense)
    if not isinstance(posed.data, Rows) or (len(l2) <= SQUARE_LIMIT // 4 and dense):
        hessian = np.asarray(posed.loss(task).hessian(task, point))[np.ix_(penalized, penalized)]
        diagonal, sd = hessian.diagonal() / l2[penalized], np.sqrt(hessian.diagonal())
        # Eigenvalues of the correlations are accurate whatever the scales of the columns.
        values = np.linalg.eigvalsh(hessian / sd / sd[:, None])
        least = values[values > np.finfo(l2.dtype).eps ** 0.75 * values[-1]][0]
        return min(values[-1] * diagonal.max(), diagonal.sum()), least * diagonal.min()
    diagonal = np.asarray(posed.data.sums((block_diagonal, task, point))[0])[0] * root**2
    v = np.sqrt(diagonal) * np.cos(np.arange(len(l2), dtype=l2.dtype) ** 2)
    for _ in range(8):
        product = block_product, task, point, (root * v / np.linalg.norm(v))[None]
        v = root * np.asarray(posed.data.sums(product)[0])[0]
    return max(np.linalg.norm(v), diagonal.max()), np.median(diagonal[penalized]) * max(n / m, 0.1)


def automatic_lams(job: Job) -> np.ndarray:
    """A geometric grid that falls from the null model to nearly no penalty."""
    posed = job.posed()
    task = posed.task()
    if job.terms.l1 is not None:
        top = float(_lam_max(job, posed, task)) * (1 + 1e-10)
        bottom = top * (1e-4 if _rows(posed) > job.encoding.features else 1e-2)
    elif np.asarray(task.terms.l2).any():
        largest, least = map(float, _spectrum(job, posed, task))
        top, bottom = 1e3 * largest, max(1e-4 * least, 1e-20 * largest)
    else:
        top = bottom = 0.0
    if not 0 < top < np.inf:  # no lam changes the fit
        return np.geomspace(1, 1e-4, POINTS)
    return np.geomspace(top, bottom, POINTS) * float(posed.moments.weight)
