"""Functions that go wrong when they are compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

X = np.linspace(0.11, 0.93, 8, dtype="f")


def compute_leg(a, b):
    return jnp.sqrt(a * a - b * b)


LEG_LINE = compute_leg.__code__.co_firstlineno + 1


def get_fusion_pass():
    return "fusion" if jax.default_backend() == "cpu" else "priority-fusion"


def require_platform(platform, reason):
    if jax.default_backend() != platform:
        pytest.skip(reason)


def require_fused_multiply_add():
    if not np.any(jax.jit(compute_leg)(X, X)):
        pytest.skip("this device does not contract a product into a sum")


def create_faulty_identity(compiled):
    """Create a primitive that is the identity op by op, and `compiled` under jit."""
    primitive = Primitive("faulty")
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(compiled, multiple_results=False))
    return primitive.bind


def add_one_percent(x):
    return x * 1.01


def raise_error(x):
    raise NotImplementedError("no kernel")
