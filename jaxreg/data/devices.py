"""The `device` argument: whether it can be served, and which device a fit then works on."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh

from jaxreg.data.inputs import Features
from jaxreg.linalg.programs import beside, has_fast_float64
from jaxreg.objective.families import BaseFamily

DeviceChoice: TypeAlias = jax.Device | Literal["host"] | None  # type: ignore[valid-type]


def checked(
    device: DeviceChoice, mesh: Mesh | None, family: BaseFamily, dtype: np.dtype
) -> DeviceChoice:
    if device is None:
        return None
    if not isinstance(device, jax.Device) and not (isinstance(device, str) and device == "host"):
        raise ValueError(
            f"device must be None, 'host' or a jax.Device, such as jax.devices('gpu')[0]; "
            f"got {device!r}."
        )
    if mesh is not None:
        raise ValueError("device and mesh both say where the fit runs. Leave one out.")
    if device == "host":
        return device
    if family.couples_rows:
        raise ValueError(
            f"The fit calls run the {family.name} family on the host, and not on a device. Leave "
            "out device, or use jaxreg.solve or jaxreg.sweep."
        )
    with jax.default_device(device):
        if dtype == np.float64 and not has_fast_float64():
            raise ValueError(
                f"The device {device} has no fast float64. Pass dtype='float32', or leave out "
                "device to fit on the host."
            )
    return device


def fetched_if_misplaced(
    X: Features, device: DeviceChoice, mesh: Mesh | None, dtype: np.dtype
) -> Features:
    """A JAX array comes to the host, unless the fit can run where it lies."""
    if not isinstance(X, jax.Array) or mesh is not None:
        return X
    if device is not None:
        return X if X.devices() == {device} else np.asarray(X)
    with beside(X):
        return X if dtype != np.float64 or has_fast_float64() else np.asarray(X)


def as_default(
    device: DeviceChoice, X: Features, mesh: Mesh | None
) -> AbstractContextManager[object]:
    """Makes the named device JAX's default, or else the one that holds X."""
    if isinstance(device, jax.Device):
        return jax.default_device(device)
    return beside(X) if mesh is None else nullcontext()


def find(platform: str, number: int) -> DeviceChoice:
    """The device that a pickle names, or None on a machine that lacks it."""
    try:
        return next((d for d in jax.local_devices(backend=platform) if d.id == number), None)
    except RuntimeError:
        return None
