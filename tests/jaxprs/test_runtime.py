import jax
import numpy as np

from fnlib.jaxprs import jax_internals
from fnlib.jaxprs.runtime import use_x64_mode


def test_use_x64_mode_converts_constant_for_each_mode_and_restores_jax():
    original, constant = jax_internals.dtypes.canonicalize_value, np.array([0.1, 0.2])
    scale = jax.jit(lambda x: x * constant)
    np.testing.assert_array_equal(scale(np.ones(2)), constant.astype("float32"))
    with use_x64_mode(True):
        np.testing.assert_array_equal(scale(np.ones(2)), constant)
    assert jax_internals.dtypes.canonicalize_value is original
    np.testing.assert_array_equal(scale(np.ones(1)), constant.astype("float32"))
