"""`pytest --device`: the tests of answers, with each fit on a device, which is checked."""

import zlib
from itertools import groupby

import jax

from jaxreg.design import device_sparse, on_device
from jaxreg.workflows.data import devices, placement

ANSWERS = (
    "tests/extensions/", "tests/inference/", "tests/paths/", "tests/tables/", "tests/workflows/",
    "tests/test_gpu.py", "tests/test_peers.py", "tests/test_published.py", "tests/test_sklearn.py",
    "tests/using/", "tests/test_package.py::test_examples_in_the_docs",
)  # fmt: skip
SAMPLED = 1 / 50  # of each file, and at least one test


def device():
    """The last, so that with several it is not the one that JAX would use anyway."""
    return jax.local_devices()[-1]


def chosen(items, sample):
    kept = [i for i in items if i.nodeid.startswith(ANSWERS) and not i.get_closest_marker("host")]
    if not sample:
        return kept
    picked = []
    for _, tests in groupby(kept, key=lambda item: item.path):
        quick = [item for item in tests if not item.get_closest_marker("slow")]
        quick.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        picked += quick[: max(round(SAMPLED * len(quick)), 1)]
    return picked


def force(monkeypatch):
    """A fit that names no device or mesh gets one. Cox runs on the host alone, and stays there."""
    checked, place, fetched = devices.checked, placement.place, on_device.fetched
    forced = False

    def forcing(given, mesh, family, dtype):
        nonlocal forced
        forced = given is None and mesh is None and not family.couples_rows
        return checked(device() if forced else given, mesh, family, dtype)

    def placing(source, family, plan, mesh):
        assert plan.place == "device" or not forced
        return place(source, family, plan, mesh)

    def fetching(sums):
        assert not forced or all(a.devices() == {device()} for a in jax.tree.leaves(sums))
        return fetched(sums)

    monkeypatch.setattr(devices, "checked", forcing)
    monkeypatch.setattr(placement, "place", placing)
    monkeypatch.setattr(on_device, "fetched", fetching)
    monkeypatch.setattr(device_sparse, "fetched", fetching)
