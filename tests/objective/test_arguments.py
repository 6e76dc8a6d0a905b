"""Soft labels in a narrow dtype, and the cure that a wrong shape of theta is given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import jaxreg

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
LOGITS = 3 * RNG.normal(size=(40, 10))
THETA = RNG.normal(size=(4, 10))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_soft_labels_may_miss_a_sum_of_one_by_their_rounding(dtype):
    teacher = jax.nn.softmax(jnp.asarray(LOGITS, dtype))
    chances = np.asarray(teacher, float)
    assert np.abs(chances.sum(1) - 1).max() > 1e-4
    chances /= chances.sum(1, keepdims=True)
    truth = -(chances * log_softmax(THETA[0] + X @ THETA[1:], 1)).sum(1).mean()
    assert_allclose(jaxreg.cost(THETA, X, teacher, 0.0, family="multinomial"), truth, rtol=1e-5)
    assert np.isnan(jaxreg.cost(THETA, X, 0.9 * teacher, 0.0, family="multinomial"))


@pytest.mark.parametrize(
    ("theta", "y", "cure"),
    [
        ((4,), (40, 1), r"y\.ravel"),
        ((4,), (40, 2), "one column for each target"),
        ((4, 1), (40,), "flat for a single target"),
        ((7,), (40,), "one row for each of X's 3 columns"),
        ((3,), (40,), "column of ones"),
    ],
)
def test_a_column_of_ones_is_blamed_only_where_it_could_be_at_fault(theta, y, cure):
    with pytest.raises(ValueError, match=cure) as error:
        jaxreg.cost(np.zeros(theta), X, np.zeros(y), 1.0)
    assert ("column of ones" in str(error.value)) == (theta == (3,))
