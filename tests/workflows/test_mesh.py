import json
import os
import pathlib
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxreg
from tests.reference import extras, optimum, problem

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")


def cpu_mesh(kind=AxisType.Explicit):
    return jax.make_mesh((4,), ("rows",), axis_types=(kind,), devices=jax.devices("cpu"))


@pytest.mark.parametrize(("name", "penalty"), [("gaussian", "l1"), ("binomial", "l2")])
def test_a_mesh_takes_any_row_count(name, penalty):
    (X, y), options = problem(name, 503), {"family": name, "penalty": penalty, **extras(503)}
    model = jaxreg.fit_cv(X, y, [30, 3], mesh=cpu_mesh(), **options)
    truth = optimum(X, y, model.lam, name, penalty == "l1", **extras(503))
    assert_allclose(model.theta, truth, atol=1e-7)
    assert_allclose(model.cv.mean, jaxreg.fit_cv(X, y, [30, 3], **options).cv.mean)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "function",
    [
        lambda X, y: jaxreg.gradient(np.ones(7), X, y, 2.0),
        lambda X, y: jaxreg.predict(np.ones(7), X),
        lambda X, y: jaxreg.normal_equation(X, y, 2.0),
        lambda X, y: jaxreg.gradient_descent(X, y, 2.0, steps=9, family="binomial").theta,
        lambda X, y: jaxreg.solve(X, y, 2.0, family="binomial").theta,
    ],
    ids=["gradient", "predict", "normal_equation", "descent", "solve"],
)
def test_pure_functions_never_gather_rows(function, kind):
    data = problem("binomial")
    sharded = jax.device_put(data, NamedSharding(cpu_mesh(kind), PartitionSpec("rows")))
    program = jax.jit(function).lower(*sharded).compile()
    assert re.search(r"f64\[125,6\]", program.as_text())
    assert not re.search(r"all-gather|f64\[500,6\]", program.as_text())
    assert_allclose(program(*sharded), function(*data), atol=1e-9)


PROCESS = """
import json, sys
import jax

address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import jaxreg
from tests.reference import problem

mesh = jax.make_mesh((jax.device_count(),), ("rows",))
X, y = (a[:133] if rank else a[133:] for a in problem("binomial"))
model = jaxreg.fit_cv(X, y, [0, 3, 1e9], family="binomial", mesh=mesh)
result = {"theta": model.theta.tolist(), "lam": model.lam, "mean": model.cv.mean.tolist()}
result["errors"] = []
spoiled = X.copy()
spoiled[5, 2] = float("nan") if rank else 0
for bad in ((spoiled, y), (X, y[rank:]), (X[:, rank:], y)):
    try:
        jaxreg.fit(*bad, family="binomial", mesh=mesh)
    except ValueError as error:
        result["errors"].append(str(error))
print(json.dumps(result))
"""


def test_two_processes_agree_and_fail_together():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    settings = {"env": env, "stdout": subprocess.PIPE, "cwd": pathlib.Path(__file__).parents[2]}
    workers = [
        subprocess.Popen([sys.executable, "-c", PROCESS, address, r], **settings) for r in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    for errors in (first.pop("errors"), second.pop("errors")):
        for found, expected in zip(errors, ("row 5, column 2", "y must", "differ"), strict=True):
            assert expected in found
    assert first == second
    assert_allclose(
        first["theta"], optimum(*problem("binomial"), first["lam"], "binomial"), atol=1e-7
    )
