import gc

import hypothesis
import jax
import pytest

hypothesis.settings.register_profile("fnlib", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("fnlib")


def pytest_collection_finish():
    # Otherwise every full garbage collection traverses all modules of JAX and torch.
    gc.freeze()


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def disable_optimizations():
    """Skip LLVM's optimization passes, which dominate the duration of small tests."""
    previous = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", previous)
