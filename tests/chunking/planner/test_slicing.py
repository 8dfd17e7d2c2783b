"""Every mapping with which the planner may split an equation reproduces its result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fnlib.chunking._loop.loop import INVARIANT
from fnlib.chunking._planner.canonicalize import _create_flat_indices, canonicalize
from fnlib.chunking._planner.slicing import bind_sliced, find_all_mappings
from fnlib.jaxprs import bind_equation, evaluate_jaxpr
from tests.chunking.helpers import assert_close, create_normal

X, LABELS = create_normal(4, 2, 6), np.array([1, 0, 0, 1])


def scan_channels(x):
    def update_state(carry, step):
        state = carry[0] * step + 1
        return (state, carry[1] + 1), (state.sum(1) + state.max(1)[0] * 0, state.sum(0), state.T)

    def update_sum(state, step):
        return state + step, (state.sum(0) - step.sum(0), state.max(1))

    return lax.scan(update_state, (x[0], 0), x), lax.scan(update_sum, x[0], x, reverse=True)


OPERATIONS = {
    "reshape": lambda x: [
        x.reshape(8, 6),
        x.reshape(2, 24),
        x.reshape(4, 1, 3, 4),
        lax.reshape(x, (6, 8), (2, 0, 1)),
    ],
    "layout": lambda x: [
        x.transpose(1, 2, 0),
        x[:, ::-1],
        jnp.stack([x, x], 1),
        jnp.unstack(x, axis=1),
        jnp.tile(x, (1, 2, 1)),
    ],
    "slices": lambda x: [x[:, 1:], x[..., ::2], lax.dynamic_slice(x, (1, 1, 1), (4, 1, 6))],
    "updates": lambda x: [
        lax.dynamic_update_slice(x, x[:, :1], (1, 1, 1)),
        lax.pad(x, 1.0, [(0, 0, 0), (0, 0, 0), (1, -1, 0)]),
        jnp.split(jnp.concatenate([x, x], 1), 2, 2),
    ],
    "sorts": lambda x: [jnp.argsort(x, 1), lax.top_k(x, 2), lax.approx_max_k(x, 2), x.argmax(1)],
    "gathers": lambda x: [x[:, LABELS], jnp.take_along_axis(x, LABELS[:, None, None], 1)],
    "scatters": lambda x: [
        getattr(x[:2].at[LABELS], name)(x) for name in ("add", "subtract", "max", "min", "multiply")
    ],
    "labels": lambda x: jax.value_and_grad(lambda x: (x[jnp.arange(4), LABELS] ** 2).sum())(x),
    "products": lambda x: [jnp.einsum("abc,dbc->bad", x, x), x[0].T @ x[1]],
    "linear_algebra": lambda x: [
        jnp.linalg.solve(x @ x.mT + jnp.eye(2), x),
        jnp.linalg.eigvalsh(x @ x.mT),
    ],
    "windows": lambda x: [
        lax.conv(x, x[:2, :, :3], (1,), "SAME"),
        lax.reduce_window(x, -np.inf, jnp.logaddexp, (1, 1, 2), (1, 1, 1), "SAME"),
        jax.grad(
            lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2), (1, 1, 2), "SAME").sum()
        )(x),
        lax.cumsum(x, 0),
        abs(jnp.fft.fft(x)),
    ],
    "integers": lambda x: [lax.bitcast_convert_type(x, jnp.uint8), jnp.tril(x[:, 0] > 0)],
    "scan": scan_channels,
}
REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min, "and": np.all, "or": np.any}


def combine_halves(halves, axis):
    if axis == INVARIANT:
        return halves[1]
    if isinstance(axis, int):
        return jnp.concatenate(halves, axis)
    return REDUCTIONS[axis](jnp.stack(halves), 0)


@pytest.mark.parametrize("name", OPERATIONS)
def test_two_slices_combine_to_unsliced_result(name):
    function = OPERATIONS[name]
    program = canonicalize(jax.make_jaxpr(function)(X), is_final=True)
    all_mappings = dict(zip(program.eqns, find_all_mappings(program.eqns), strict=True))

    @jax.jit
    def evaluate_cases(x):
        cases = []

        def compare_mappings(eqn, inputs):
            expected = bind_equation(eqn, inputs)
            for mapping in all_mappings[eqn]:
                pairs = zip([*inputs, *expected], mapping.inputs + mapping.outputs, strict=True)
                if all(x.shape[axis] % 2 == 0 for x, axis in pairs if isinstance(axis, int)):
                    splits = [
                        [x, x] if axis is None else jnp.split(x, 2, axis)
                        for x, axis in zip(inputs, mapping.inputs, strict=True)
                    ]
                    halves = [
                        bind_sliced(eqn, mapping, list(operands), lambda length: length // 2)
                        for operands in zip(*splits, strict=True)
                    ]
                    results = zip(*halves, strict=True)
                    cases.append((list(map(combine_halves, results, mapping.outputs)), expected))
            return expected

        outputs = evaluate_jaxpr(program, x, hook=compare_mappings)
        return [(outputs, jax.tree.leaves(function(x))), *cases]

    cases = evaluate_cases(X)
    assert len(cases) > 1
    for actual, expected in cases:
        assert_close(actual, expected)


@pytest.mark.parametrize("impl", ["threefry2x32", "philox4x32"])
def test_expanded_draws_have_identical_bits(impl):
    def draw(keys):
        bits = jax.vmap(lambda key: jax.random.bits(key, (40, 30), "uint16"))(keys)
        return bits, jax.random.key_data(jax.random.split(keys[0], (33, 32)))

    keys = jax.random.split(jax.random.key(1, impl=impl))
    program = canonicalize(jax.make_jaxpr(draw)(keys), is_final=True)
    assert not {"random_bits", "random_split"} & {eqn.primitive.name for eqn in program.eqns}
    actual = jax.jit(lambda keys: evaluate_jaxpr(program, keys))(keys)
    for actual_bits, expected_bits in zip(actual, jax.jit(draw)(keys), strict=True):
        np.testing.assert_array_equal(actual_bits, expected_bits)


@pytest.mark.optimized
def test_flat_indices_carry_into_high_word():
    shape, index = (3, 70_001, 70_003), (2, 61_000, 69_999)
    high, low = jax.jit(lambda: [words[index] for words in _create_flat_indices(shape)])()
    assert int(high) << 32 | int(low) == np.ravel_multi_index(index, shape)
