"""Z as a JAX array."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.products import matmul


class DeviceMatrix(NamedTuple):
    """A `Matrix`. Rows lie on the last axis of each product, which is XLA's fast form on a CPU."""

    z: Array  # (m, n + 1)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.z), self.z.shape[1] - 1

    def take(self, columns: np.ndarray) -> "DeviceMatrix":
        return DeviceMatrix(self.z[:, np.append(0, columns + 1)])

    def explicit(self) -> Array:
        return self.z

    def matvec(self, theta: Array) -> Array:
        return matmul(theta, self.z.T).T

    def rmatvec(self, s: Array) -> Array:
        return matmul(s.T, self.z)

    def gram(self, h: Array) -> Array:
        return self.rmatvec(self.z * h[:, None])

    def grams(self, h: Array) -> Array:
        return jax.vmap(self.gram, 1)(h)

    def gram_diagonal(self, h: Array) -> Array:
        return matmul(h.T, self.z**2)

    def class_gram(self, h: Array, coupling: Array | None, entries: Array | None) -> Array:
        width = self.z.shape[1]
        if h.shape[1] == 1:
            return DeviceMatrix(self.z if entries is None else self.z[:, entries]).gram(h[:, 0])
        entries = np.arange(h.shape[1] * width) if entries is None else entries
        classes, z = entries // width, self.z[:, entries % width]
        coupled = 0 * z[:1] if coupling is None else z * coupling[:, classes]
        within = matmul((z * h[:, classes]).T, z)
        return jnp.where(classes[:, None] == classes, within, -matmul(coupled.T, coupled))
