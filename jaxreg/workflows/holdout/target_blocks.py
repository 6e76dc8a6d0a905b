"""Thousands of targets are cross-validated a block at a time, so that the memory stays bounded."""

from jaxreg.data.dataset import Dataset
from jaxreg.workflows.spec import Spec

# The most coefficients, over lams and targets, that are held at once while scoring (64 MB).
COEFFICIENTS_AT_ONCE = 2**23
# The most coefficients at one lam in a fold (16 MB). A ridge holds several arrays of this size.
_COEFFICIENTS_AT_ONE_LAM = 2**21


def in_a_fold(data: Dataset) -> int:
    """Return how many targets a fold fits at once. A stream is not read again for each block."""
    if data.plan.streamed:
        return data.targets
    return max(_COEFFICIENTS_AT_ONE_LAM // (data.features + 1), 1)


def slices(data: Dataset, spec: Spec, size: int) -> list[slice]:
    """Return blocks of at most `size` targets, or one block if the targets must stay together."""
    if data.source.resident is None or spec.penalty.traits.joint:
        size = data.targets
    return [slice(start, start + size) for start in range(0, data.targets, size)]
