"""Run correct programs at every fusion limit, and print the kinds of their steps as JSON.

This is a script because it needs two CPU devices and replaces JAX's compiler.
"""

import json
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fnlib.bisector._command.compilation import Compilation
from fnlib.bisector._command.unfuse import limit_fusion
from fnlib.jaxprs import jax_internals

jax.config.update("jax_num_cpu_devices", 2)
# XLA:CPU then creates multi-output fusions, as XLA:GPU does by default.
os.environ["XLA_FLAGS"] = "--xla_backend_extra_options=xla_cpu_use_multi_output_fusion=true"
ROW_SHARDING = NamedSharding(Mesh(jax.devices()[:2], "rows"), PartitionSpec("rows"))
X = np.random.default_rng(0).normal(size=(8, 8)).astype("f")


def update_donated(x):
    return lax.dynamic_update_slice(x, x[4:6] * 2 + 1, (1, 0)), x[::-1].sum(0)


def update_twice(x):
    once = lax.dynamic_update_slice(x, x[:2] * 3, (3, 0))
    return once * x + 1, lax.dynamic_update_slice(x + 2, once[2:4], (0, 0))


def scatter_rows(x):
    return (x * 2).at[np.int32([1, 1, 5])].add(x[:3] + 1)


def update_in_loop(x):
    def step(index, state):
        a, b = state
        return lax.dynamic_update_slice(a, b[:1] + a[7:] * 0.5, (index, 0)), b * 0.5 + a

    return lax.fori_loop(0, 3, step, (x, x.T))


def rotate_loop_state(x):
    """A multi-output fusion computes both states, each in the buffer of an operand."""

    def step(_, state):
        product = state[0] * state[1]
        return jnp.sin(product + state[1]), jnp.cos(product - state[0])

    wide = jnp.tile(x, (16, 16))
    return lax.fori_loop(0, 3, step, (wide, wide.T))


def scan_scalars(x):
    return lax.scan(lambda carry, row: (carry * 0.5 + row, carry - row), x[0, 0], x[1, :3])


def reduce_across_devices(x):
    x = lax.with_sharding_constraint(x, ROW_SHARDING)
    return lax.with_sharding_constraint(x * x.sum(0) + 1, ROW_SHARDING)


def change_layouts(x):
    return jnp.argmax(x.T * 2, 1), (x.reshape(2, 4, 8).transpose(2, 0, 1) + 1).ravel()


def multiply_matrices(x):
    wide = jnp.tile(jnp.round(x), (32, 16))  # Small integers are exact in TF32.
    return jnp.sum(((wide * 2) @ wide.T) ** 2, 1)


def normalize_rows(x):
    return jax.nn.softmax(lax.optimization_barrier(jnp.tile(x, (32, 32))))


def select_subnormal(x):
    return lax.bitcast_convert_type(jnp.where(x > 0, np.float32(1e-42), -x), jnp.int32)


PROGRAMS = [
    update_donated,
    update_twice,
    scatter_rows,
    update_in_loop,
    rotate_loop_state,
    scan_scalars,
    reduce_across_devices,
    change_layouts,
    multiply_matrices,
    normalize_rows,
    select_subnormal,
]
DONATING_PROGRAMS = (update_donated, update_in_loop, scatter_rows)


def run_at_limit(program, limit):
    """Return the outputs of `program`, and its fusion steps."""
    steps = []

    def edit_module(module):
        edited, steps[:] = limit_fusion(module, limit)
        # Duplicated instructions count twice in what replaces a multi-output fusion.
        if edited and all(step.kind in ("loop", "library", "small call") for step in steps):
            assert len(limit_fusion(edited, None)[1]) == limit
        return edited

    def compile_module(*args, **kwargs):
        return Compilation(*args, **kwargs).run(edit_module)

    x = jax.device_put(X.copy(), ROW_SHARDING if program is reduce_across_devices else None)
    is_donated = program in DONATING_PROGRAMS
    jitted = jax.jit(lambda x: program(x), donate_argnums=(0,) if is_donated else ())
    with mock.patch.object(jax_internals.compiler, "compile_or_get_cached", compile_module):
        outputs = jax.tree.leaves(jitted(x))
    if not is_donated:
        np.testing.assert_array_equal(x, X)
    return outputs, steps


def check_every_limit(program):
    """Compare `program` at each limit with plain `jit`, and return the kinds of its steps."""
    expected_outputs, (_, steps) = jax.tree.leaves(jax.jit(program)(X)), run_at_limit(program, None)
    for limit in range(len(steps)):
        for actual, expected in zip(run_at_limit(program, limit)[0], expected_outputs, strict=True):
            tolerance = 1e-5 * (actual.dtype == np.float32)
            message = f"{program.__name__} at limit {limit}"
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=message)
            assert program is not reduce_across_devices or actual.sharding == ROW_SHARDING, message
    return [step.kind for step in steps]


if __name__ == "__main__":
    print(json.dumps({program.__name__: check_every_limit(program) for program in PROGRAMS}))
