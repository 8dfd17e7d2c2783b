import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnlib.tuning import Choice, Tuner

requires_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="asserts the kernels that XLA generates for a CPU"
)


def create_arrays(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def get_loop_shapes(result):
    return [kernel.loop_shape for kernel in result.kernels]


def get_problems(result):
    return {finding.problem for finding in result.findings}


class FixedTuner(Tuner):
    """Selects the first candidate in `names`, or else the last candidate, without timing."""

    def __init__(self, *names):
        super().__init__()
        self.names = names
        self.candidate_lists = []
        self.keys = set()

    def fastest(self, key, candidates, args, margin=0.05):
        self.candidate_lists.append(list(candidates))
        self.keys.add(key)
        name = next((name for name in self.names if name in candidates), list(candidates)[-1])
        return Choice(name, "preferred")
