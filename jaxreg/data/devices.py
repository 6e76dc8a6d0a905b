"""Check the `device` argument of a fit call, and prepare X and JAX for that device.

The argument is a `jax.Device`, "host" for NumPy on the CPU, or None to leave the choice to the plan
(`paths/plan.py`). Nothing here sends rows to a device. `placement.py` does that.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh

from jaxreg.data.inputs import Features
from jaxreg.linalg.programs import has_fast_float64, on_device_of
from jaxreg.objective.families import BaseFamily

DeviceChoice: TypeAlias = jax.Device | Literal["host"] | None  # type: ignore[valid-type]


def checked(
    device: DeviceChoice, mesh: Mesh | None, family: BaseFamily, dtype: np.dtype
) -> DeviceChoice:
    """Return `device`, after checking that a fit of this family and dtype can run on it."""
    if device is None:
        return None

    is_host = isinstance(device, str) and device == "host"
    if not is_host and not isinstance(device, jax.Device):
        raise ValueError(
            "device must be None, 'host' or a jax.Device, such as jax.devices('gpu')[0]; "
            f"got {device!r}."
        )
    if mesh is not None:
        raise ValueError("device and mesh both say where the fit runs. Leave one out.")
    if is_host:
        return device

    if family.couples_rows:
        raise ValueError(
            f"The fit calls run the {family.name} family on the host, and not on a device. Leave "
            "out device, or use jaxreg.solve or jaxreg.sweep."
        )
    with jax.default_device(device):
        if not _default_device_supports(dtype):
            raise ValueError(
                f"The device {device} has no fast float64. Pass dtype='float32', or leave out "
                "device to fit on the host."
            )
    return device


def _default_device_supports(dtype: np.dtype) -> bool:
    return dtype != np.float64 or has_fast_float64()


def fetched_if_misplaced(
    X: Features, device: DeviceChoice, mesh: Mesh | None, dtype: np.dtype
) -> Features:
    """Copy a JAX array to the host, unless the fit can run on the device that holds it."""
    if not isinstance(X, jax.Array) or mesh is not None:
        return X

    if device is not None:
        can_stay = X.devices() == {device}
    else:
        with on_device_of(X):
            can_stay = _default_device_supports(dtype)
    return X if can_stay else np.asarray(X)


def as_default(
    device: DeviceChoice, X: Features, mesh: Mesh | None
) -> AbstractContextManager[object]:
    """Return a context in which JAX's default device is `device`, or else the one that holds X."""
    if isinstance(device, jax.Device):
        return jax.default_device(device)
    if mesh is not None:
        return nullcontext()
    return on_device_of(X)


def find(platform: str, number: int) -> DeviceChoice:
    """Return the device that a pickled estimator names, or None if this machine lacks it."""
    try:
        local_devices = jax.local_devices(backend=platform)
    except RuntimeError:  # JAX has no backend for that platform here.
        return None
    return next((device for device in local_devices if device.id == number), None)
