import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnlib.bisector._function.program import TracedProgram
from fnlib.bisector._function.reproducer import create_reproducer
from fnlib.bisector._function.runner import Runner


def import_reproducer(modules, inputs, include_data=False):
    reproducer = create_reproducer(
        modules, inputs, {}, rtol=0, include_data=include_data, environment="", shows_fault=bool
    )
    namespace = {"__name__": "reproducer"}
    exec(reproducer.script, namespace)
    return namespace


@pytest.mark.parametrize(
    ("secret", "expected"),
    [
        (np.float32(7654.321), 7000),
        (np.float32(-76543216), -7e7),  # MLIR prints this value in hexadecimal.
        (np.full(4, 0.7654321, "f"), 0.7),
        (np.int32(76543210), 70000000),
        (np.int32(76), 76),
        (np.float32(-np.inf), -np.inf),
        (np.float16(7.654), 7),
    ],
)
def test_reproducer_truncates_scalar_constant_to_one_digit(secret, expected):
    x = np.zeros(4, secret.dtype)
    namespace = import_reproducer([jax.jit(lambda x: (x, x + secret)).lower(x).as_text()], [x])
    namespace["load_module"] = lambda: (namespace["MODULE"], [x])
    np.testing.assert_allclose(namespace["run_module"]()[1], expected, rtol=1e-6)


@pytest.mark.parametrize("include_data", [False, True])
def test_reproducer_holds_inputs_and_constants_only_on_request(include_data):
    small, large = np.float32([123.5, 77.25]), np.arange(400, dtype="f") + 0.5
    mask, x = np.array([True, False]), np.float32([4321.5, 8765.25])
    program = TracedProgram.from_function(
        lambda x: jnp.where(mask, x * small, jnp.sum(large)), (x,)
    )
    runner = Runner(program.traced.jaxpr, program.inlined_jaxpr, [x], jax.sharding.get_mesh())
    modules, inputs = runner.export_window(range(len(program.inlined_jaxpr.eqns)), False)
    namespace = import_reproducer(modules, inputs, include_data)
    module, loaded_inputs = namespace["load_module"]()
    secrets = ("1.235000e+02", large.tobytes().hex().upper(), "[true, false]")
    assert [secret in module for secret in secrets] == [include_data] * 3
    assert np.array_equal(loaded_inputs[0], x) == include_data
    assert namespace["run_module"]()[0].shape == (2,)


def test_reproducer_applies_matmul_precision_option():
    x = np.eye(64, dtype="f") * np.float32(1.0001)  # TF32 rounds this to the identity.
    module = jax.jit(lambda x: x @ x).lower(x).as_text()
    assert "DEFAULT" in module
    run_module = import_reproducer([module], [x], include_data=True)["run_module"]
    np.testing.assert_allclose(run_module(jax_default_matmul_precision="highest")[0], x @ x, 1e-6)
