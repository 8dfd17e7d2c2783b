import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from fnlib.jaxprs import inline_calls
from fnlib.jaxprs.primitives import TRANSCENDENTAL_COST, get_elementwise_cost

# A new process, because other tests import libraries that define their own primitives.
LIST_UNCLASSIFIED = """
import gc
import jax.ad_checkpoint, jax.experimental.checkify, jax.nn, jax.scipy.linalg, jax.scipy.special
from jax.extend.core import Primitive
from fnlib.jaxprs.primitives import is_registered

names = {value.name for value in gc.get_objects() if isinstance(value, Primitive)}
assert {"add", "scan", "threefry2x32"} <= names
print(*sorted(name for name in names if not is_registered(name)))
"""


def test_table_classifies_every_jax_primitive():
    output = subprocess.check_output([sys.executable, "-c", LIST_UNCLASSIFIED], text=True)
    assert output.split() == []


@pytest.mark.parametrize(
    ("function", "expected"),
    [(jnp.negative, 1), (jnp.sin, TRANSCENDENTAL_COST), (jax.nn.relu, 1), (jnp.sum, None)],
)
def test_elementwise_cost(function, expected):
    (eqn,) = inline_calls(jax.make_jaxpr(function)(jnp.ones(3))).eqns
    assert get_elementwise_cost(eqn) == expected
