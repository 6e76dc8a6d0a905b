"""`pytest --device`: the tests of answers, with each fit on a device, which is checked."""

import jax

from jaxreg.data import devices, placement
from jaxreg.design import device_sparse, on_device
from tests.sampling import sample

ANSWERS = (
    "tests/extensions/", "tests/inference/", "tests/paths/", "tests/tables/", "tests/workflows/",
    "tests/test_gpu.py", "tests/test_peers.py", "tests/test_published.py", "tests/test_sklearn.py",
    "tests/using/", "tests/test_docs.py::test_examples_in_the_docs",
)  # fmt: skip
# The share of each file that a selection runs. That for a card takes 150 s on a CPU with XLA's
# defaults. It ends within ten minutes on a card, where compiling takes up to three times as long.
SHARES = {"sample": 1 / 50, "card": 1 / 20}


def device():
    """The last, so that with several it is not the one that JAX would use anyway."""
    return jax.local_devices()[-1]


def chosen(items, selection):
    kept = [i for i in items if i.nodeid.startswith(ANSWERS) and not i.get_closest_marker("host")]
    if selection == "all":
        return kept
    picked = sample(kept, SHARES[selection])
    if selection == "card":
        # No other test runs the pure functions there, so each of them goes first.
        first = [item for item in kept if item.get_closest_marker("on_every_card")]
        return first + [item for item in picked if item not in first]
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
