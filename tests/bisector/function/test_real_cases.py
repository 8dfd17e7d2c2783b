"""Differences that XLA really produces, on every supported version of JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fnlib.bisector import Verdict, bisect
from tests.bisector.faults import require_fused_multiply_add, require_platform


def count_bins(x):
    return jnp.floor(x / 41.0)


def scale_by_total(x):
    return x * jnp.sum(jnp.asarray(np.float32([3e8, 2, -3e8, 2])))


def accumulate_balance(rows, price):
    def step(balance, row):
        return balance + (row[0] * price + row[1] * price), None

    return lax.scan(step, jnp.zeros_like(price), rows)[0]


@pytest.mark.parametrize(
    ("fn", "args", "source", "xla_pass"),
    [
        # The division becomes a multiplication by the rounded reciprocal.
        (count_bins, (np.float32(41),), "x / 41.0", "algsimp"),
        # The constant folder sums in double precision.
        (scale_by_total, (np.float32(2),), "jnp.sum", "constant_folding"),
        # One of two opposite products is contracted into their sum.
        (accumulate_balance, (np.float32([[1, 2], [5e14, -5e14]]), 3e9), "row[0] * price", None),
    ],
)
def test_bisect_traces_cpu_difference_to_line_and_pass(fn, args, source, xla_pass):
    require_platform("cpu", "these differences come from XLA:CPU's passes")
    if xla_pass is None:
        require_fused_multiply_add()
    diagnosis = bisect(fn, *args)
    assert diagnosis.verdict is Verdict.ROUNDING
    assert source in diagnosis.culprit.text
    assert diagnosis.passes == (xla_pass,) if xla_pass else diagnosis.remedies
    assert diagnosis.reproducer.confirmed or fn is count_bins  # Generated inputs miss 41.
    with jax.disable_jit():  # A plain call would still compile the body of a loop.
        expected = fn(*args)
    np.testing.assert_allclose(diagnosis.workaround(*args), expected, rtol=1e-5, atol=1e-5)


def test_bisect_traces_tf32_to_its_product():
    require_platform("gpu", "only GPUs use TF32")

    def project(x, weights):
        hidden = jnp.tanh(x)
        return hidden @ weights + 1

    x, weights = np.random.default_rng(0).normal(size=(2, 256, 256)).astype("f")
    expected = np.tanh(x.astype(float)) @ weights + 1
    diagnosis = bisect(project, x, weights, reference=expected)
    assert diagnosis.verdict is Verdict.WRONG_WITHOUT_JIT
    assert diagnosis.culprit.operation == "dot_general"
    assert diagnosis.remedies == ({"jax_default_matmul_precision": "highest"},)
    assert diagnosis.reproducer.confirmed
    np.testing.assert_allclose(diagnosis.workaround(x, weights), expected, atol=1e-4)


def test_bisect_traces_approximate_division():
    require_platform("gpu", "only XLA:GPU divides with div.full")

    def count_parts(total, size):
        ratio = total / size
        return jnp.floor(ratio)

    size = np.arange(1, 4097, dtype="f")
    diagnosis = bisect(count_parts, 7 * size, size, reference=np.full(size.shape, 7))
    assert diagnosis.verdict is Verdict.WRONG_WITHOUT_JIT
    assert (diagnosis.culprit.operation, diagnosis.culprit.text) == ("div", "ratio = total / size")
    assert (diagnosis.difference.jitted, diagnosis.difference.float64) == ("6.0", "7.0")
