import jax
import pytest


@pytest.fixture(autouse=True)
def use_full_precision():
    """A GPU's default matmul precision would exceed the tolerances of these tests."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True)
def disable_optimizations_by_default(request):
    if request.node.get_closest_marker("optimized") is None:
        request.getfixturevalue("disable_optimizations")
