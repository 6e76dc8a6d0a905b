"""Device rows as the path driver sees them: only the products run in JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial

from jaxreg.design.block import Block
from jaxreg.design.device import DeviceRows, device_moments, sum_blocks
from jaxreg.design.moments import Moments
from jaxreg.design.protocol import BlockFunction, Sums, added
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.programs import kernel, on_cpu

T = TypeVar("T")


def power_of_two(count: int) -> int:
    """Sizes come from a short list, so that few programs are compiled."""
    return 1 if count == 1 else max(1 << (count - 1).bit_length(), 16)


@dataclass(frozen=True)
class DeviceDesign:
    """A `Design` on one device or a mesh."""

    rows: DeviceRows
    scaling: Standardization | None = None

    def moments(self, with_gram: bool) -> Moments:
        moments = jax.device_get(device_moments(self.rows, with_gram))
        return jax.tree.map(lambda a: np.asarray(a, np.float64)[()], moments)

    def standardized(self, scaling: Standardization) -> Self:
        return replace(self, scaling=scaling)

    def take(self, columns: np.ndarray) -> Self:
        assert self.scaling is not None
        scaling = self.scaling._replace(
            centre=self.scaling.centre[columns],
            inv_scale=self.scaling.inv_scale[np.append(0, columns + 1)],
        )
        return type(self)(self.rows._replace(x=_columns(self.rows.x, columns)), scaling)

    def sums(self, jobs: Sequence[BlockFunction]) -> list[Sums]:
        # A block's linear predictors take at most 16 MB on a CPU, and 512 MB on an accelerator.
        room = 2**21 if on_cpu() else 2**26
        results = [
            sum_blocks(
                _standardized_call,
                self.rows,
                Partial(function),
                *self._in_dtype((self.scaling, args)),
                most_rows=max(room // outputs, 64),
            )
            for function, args, outputs in jobs
        ]
        return [added(None, result) for result in jax.device_get(results)]

    def operator(
        self, prepare: BlockFunction, apply: Callable[..., tuple[Array, ...]]
    ) -> Callable[[np.ndarray], Sums]:
        def product(v: np.ndarray) -> Sums:
            args = Partial(prepare.function), prepare.args, Partial(apply), v
            return self.sums([BlockFunction(_prepared_call, args, prepare.outputs)])[0]

        return product

    def bucket(self, count: int) -> int:
        return power_of_two(count)

    def _in_dtype(self, tree: T) -> T:
        def cast(leaf: Array | float) -> np.ndarray:
            array = np.asarray(leaf)
            return array.astype(self.rows.y.dtype) if array.dtype.kind == "f" else array

        return jax.tree.map(cast, tree)


@kernel()
def _columns(x: Array, columns: Array) -> Array:
    return x[:, columns]


def _standardized_call(
    block: Block, function: Callable[..., T], scaling: Standardization, args: tuple[object, ...]
) -> T:
    return function(scaling.block(block), *args)


def _prepared_call(
    block: Block,
    prepare: Callable[..., tuple[Array, ...]],
    args: tuple[object, ...],
    apply: Callable[..., T],
    v: Array,
) -> T:
    return apply(block, v, *prepare(block, *args))
