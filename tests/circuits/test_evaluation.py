import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import simpson
from scipy.special import logsumexp

import fnlib.circuits as fc
from fnlib.circuits._model.fallback import create_tiers
from fnlib.circuits._model.indexing import PADDING
from fnlib.circuits._model.tiling import Tiling
from fnlib.circuits._queries.batching import Rows, run_in_tiles
from fnlib.circuits._queries.likelihood import ValueQuery
from fnlib.tuning import working_memory
from tests.circuits import reference
from tests.circuits.reference import (
    DISCRETE,
    build_circuit,
    create_random_graph,
    create_random_rows,
    cycle_families,
)
from tests.marks import mark_slow_except

KEY = jax.random.key(0)
GRAPHS = {
    "quad tree 2": lambda: fc.quad_tree((3, 2)),
    "quad tree 4": lambda: fc.quad_tree((2, 3), arity=4),
    "channels": lambda: fc.quad_tree((2, 1, 3), channel_axis=2),
    "quad graph": lambda: fc.quad_graph((2, 3)),
    "poon domingos": lambda: fc.poon_domingos((2, 3), delta=1),
    "random trees": lambda: fc.random_tree(5, repetitions=2, depth=2, key=KEY),
    "linear tree": lambda: fc.linear_tree(4, order=[2, 0, 3, 1]),
    "custom": lambda: create_random_graph(5, np.random.default_rng(1)),
    "one variable": lambda: fc.linear_tree(1),
}
LAYERS = [fc.CP(), fc.CP(rank=2), fc.CPTransposed(), fc.Tucker(), fc.Product()]


def sum_log_probs(circuit, x):
    return fc.log_prob(circuit, x).sum()


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        pytest.param(name, layer, marks=() if row % len(LAYERS) == column else pytest.mark.slow)
        for row, name in enumerate(GRAPHS)
        for column, layer in enumerate(LAYERS)
    ],
    ids=str,
)
def test_every_semiring_matches_enumeration(name, layer):
    graph = GRAPHS[name]()
    circuit = build_circuit(graph, cycle_families(graph), layer, units=2)
    states = reference.enumerate_states(circuit)
    partial = create_random_rows(circuit, 12, np.random.default_rng(0), missing=0.5)
    rows = np.concatenate([states, partial])
    completions = [reference.match_states(states, row) for row in partial]
    semirings = fc.SumProduct(), fc.MaxProduct(), fc.Signed()

    run = jax.jit(lambda c, x: [fc.evaluate(c, x, semiring) for semiring in semirings])
    summed, maxed, signed = (np.asarray(values) for values in run(circuit, rows))

    assert_allclose(np.exp(summed[: len(states)]).sum(), 1, rtol=1e-5)
    signed = np.exp(signed).real
    for values, arithmetic, reduce in [
        (summed, reference.Sum(), logsumexp),
        (maxed, reference.Max(), np.max),
        (signed, reference.Signed(), np.sum),
    ]:
        joint = reference.evaluate(circuit, states, arithmetic)
        expected = [*joint, *(reduce(joint[mask]) for mask in completions)]
        assert_allclose(values, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("seed", mark_slow_except(range(len(LAYERS)), 0))
def test_folded_equals_unfolded_in_values_and_gradients(seed):
    rng = np.random.default_rng(seed)
    graph = create_random_graph(5, rng)
    inputs = cycle_families(graph, [fc.Gaussian(), *DISCRETE[:2]])
    folded, unfolded = (
        build_circuit(graph, inputs, LAYERS[seed], units=2, outputs=2, fold=fold)
        for fold in (True, False)
    )
    x = create_random_rows(folded, 6, rng, missing=0.3)

    assert all(stage.nodes.size == 1 for stage in unfolded.plan.stages)
    assert not any(PADDING in s.wiring.slots for s in unfolded.plan.stages if hasattr(s, "wiring"))
    assert len(folded.plan.stages) < len(unfolded.plan.stages)
    assert sum(leaf.size for leaf in jax.tree.leaves(folded)) == folded.parameter_count
    results = [jax.jit(jax.value_and_grad(sum_log_probs))(c, x) for c in (folded, unfolded)]
    for value, _ in results:
        assert_allclose(value, reference.evaluate(folded, x).sum(), rtol=1e-5)
    gradients = [jax.tree.leaves(gradient.node_weights()) for _, gradient in results]
    for actual, expected in zip(*gradients, strict=True):
        assert_allclose(actual, expected, atol=2e-5)


def test_padding_takes_no_probability():
    two, three = ((0, 1), (1, 0)), ((2, 3), (3, 2), (2, 3))
    inner = [fc.Region(partitions=partitions) for partitions in (two, three, ((4, 5),))]
    graph = fc.RegionGraph(4, [*(fc.Region((variable,)) for variable in range(4)), *inner])
    circuit = build_circuit(graph, fc.Bernoulli(), fc.CPTransposed(), units=2)
    mixing = [s for s in circuit.plan.stages if isinstance(s.operation, fc.Mixing)]
    assert any(PADDING in stage.wiring.slots for stage in mixing)
    assert_allclose(
        np.exp(fc.log_prob(circuit, reference.enumerate_states(circuit))).sum(), 1, rtol=1e-5
    )


def test_gaussian_marginal_is_the_integral():
    circuit = build_circuit(fc.linear_tree(2), [fc.Gaussian(), fc.Categorical(3)])
    grid = np.linspace(-10, 10, 401)
    joint = np.exp(fc.log_prob(circuit, np.stack([grid, np.ones_like(grid)], 1)))
    assert_allclose(simpson(joint, x=grid), np.exp(fc.log_prob(circuit, [np.nan, 1])), rtol=1e-5)


@pytest.mark.parametrize(
    ("graph", "layer"),
    [(fc.quad_tree, fc.CP()), (fc.quad_graph, fc.Tucker())],
    ids=["tree", "graph"],
)
@pytest.mark.optimized
def test_28x28_agrees_with_float64(graph, layer):
    circuit = build_circuit(graph((28, 28)), fc.Categorical(256), layer, units=4)
    x = create_random_rows(circuit, 4, np.random.default_rng(0), missing=0.1)
    expected = reference.evaluate(circuit, x)
    assert expected.max() < -3000
    assert_allclose(fc.log_prob(circuit, x), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "graph", mark_slow_except([fc.quad_graph((6, 7)), fc.quad_tree((5, 6, 2), 4)], 1), ids=repr
)
def test_tiles_change_neither_values_nor_gradients(graph):
    circuit = build_circuit(graph, units=2)
    x = jnp.asarray(create_random_rows(circuit, 7, np.random.default_rng(0), missing=0.2))
    assert len(circuit.plan.patch.variables) % 4

    def run(tiling):
        def sum_values(weights):
            changed = circuit.with_weights(weights)
            return run_in_tiles(
                tiling, 0, ValueQuery(create_tiers(circuit, fc.SumProduct())[0]), changed, Rows(x)
            ).sum()

        return jax.jit(jax.value_and_grad(sum_values))(circuit.weights)

    untiled, tiled = run(Tiling(7, 100)), run(Tiling(3, 4))
    assert_allclose(untiled[0], reference.evaluate(circuit, x).sum(), rtol=1e-5)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-5), untiled, tiled)


def create_branched_chain(length, rng):
    """A deep tree with side branches and uneven arity."""
    regions, pending = [], []
    for variable in range(length):
        regions.append(fc.Region((variable,)))
        pending.append(len(regions) - 1)
        while len(pending) > 1 and (rng.random() < 0.45 or variable == length - 1):
            arity = min(len(pending), rng.integers(2, 4))
            regions.append(fc.Region(partitions=(tuple(pending[-arity:]),)))
            pending[-arity:] = [len(regions) - 1]
    return fc.RegionGraph((length,), tuple(regions))


@pytest.mark.parametrize(
    ("graph", "layer"),
    [
        (fc.linear_tree(1024), fc.CP()),
        (create_branched_chain(150, np.random.default_rng(0)), fc.CPTransposed()),
    ],
    ids=["chain", "branched"],
)
def test_deep_circuits_run_in_a_loop(graph, layer):
    circuit = build_circuit(graph, fc.Bernoulli(), layer)
    x = create_random_rows(circuit, 3, np.random.default_rng(0), missing=0.2)
    assert len(circuit.plan.stages) < 12
    assert any(getattr(stage, "recurrence", None) for stage in circuit.plan.stages)
    assert_allclose(fc.log_prob(circuit, x), reference.evaluate(circuit, x), rtol=1e-5)


@pytest.mark.slow
def test_first_and_second_derivatives_match_differences(float64):
    circuit = build_circuit(fc.quad_graph((2, 2)), [fc.Gaussian(), *DISCRETE[:3]], units=8)
    rng = np.random.default_rng(0)
    x = create_random_rows(circuit, 4, rng, missing=0.3)
    direction = jax.tree.map(lambda array: rng.normal(size=array.shape), circuit)

    def perturb_circuit(step):
        return jax.tree.map(lambda array, change: array + step * change, circuit, direction)

    def compute_slope(step):
        return jax.jvp(lambda step: sum_log_probs(perturb_circuit(step), x), (step,), (1.0,))[1]

    low, middle, high = (reference.evaluate(perturb_circuit(h), x).sum() for h in (-1e-4, 0, 1e-4))
    first, second = jax.jit(jax.value_and_grad(compute_slope))(0.0)
    assert_allclose(first, (high - low) / 2e-4, rtol=1e-6)
    assert_allclose(second, (high - 2 * middle + low) / 1e-8, rtol=1e-4)


@pytest.mark.parametrize("layer", mark_slow_except([fc.CP(), fc.Tucker()], 0), ids=repr)
@pytest.mark.optimized
def test_impossible_and_missing_data_give_no_nan(layer):
    graph = fc.quad_graph((2, 2))
    circuit = build_circuit(
        graph, [fc.Categorical(3), fc.Bernoulli(), fc.Gaussian(), fc.Binomial(2)], layer
    )
    for stage, weights in zip(circuit.plan.stages, circuit.weights, strict=True):
        match stage.operation:
            case fc.Categorical():
                weights["logits"] = weights["logits"].at[:, 2].set(-jnp.inf)
            case fc.Bernoulli():
                weights["logit"] = weights["logit"].at[:].set(jnp.inf)
            case fc.CP() | fc.Tucker():
                weights["weight"] = weights["weight"].at[..., 0, :].set(-jnp.inf)
    x = np.array(
        [[2, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1e30, 0], [0, 1, 0, 0], [np.nan, 1, np.nan, np.nan]]
    )

    values = fc.log_prob(circuit, x)
    gradient = eqx.filter_grad(sum_log_probs)(circuit, x)

    assert values[:3].tolist() == [-np.inf] * 3
    assert_allclose(values[3:], reference.evaluate(circuit, x[3:]), atol=1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_build_and_log_prob_work_under_vmap():
    graph, keys = fc.quad_tree((2, 2)), jax.random.split(KEY, 2)

    def build(key):
        return fc.build(graph, fc.Bernoulli(), fc.CP(), units=2, key=key)

    x = np.eye(4)
    values = jax.vmap(fc.log_prob, (0, None))(jax.vmap(build)(keys), x)
    assert_allclose(values, [reference.evaluate(build(key), x) for key in keys], rtol=1e-5)
    assert not np.allclose(*values)


def test_half_precision_parameters_are_evaluated_in_float32():
    circuit = jax.tree.map(lambda a: a.astype(jnp.bfloat16), build_circuit(fc.quad_tree((2, 2))))
    x = np.eye(4)
    assert_allclose(fc.log_prob(circuit, x), reference.evaluate(circuit, x), rtol=1e-5)


@pytest.mark.slow
def test_budget_bounds_working_memory():
    circuit = build_circuit(fc.linear_tree(20), fc.Bernoulli(), units=16)
    x = create_random_rows(circuit, 400, np.random.default_rng(0))

    def compile_log_prob(budget):
        return jax.jit(lambda c, x: fc.log_prob(c, x, budget=budget)).lower(circuit, x).compile()

    bounded = compile_log_prob("512KiB")
    assert working_memory(bounded) <= 2**19 < working_memory(compile_log_prob(None))
    assert_allclose(bounded(circuit, x), reference.evaluate(circuit, x), rtol=1e-5)


@pytest.mark.parametrize("trials", [2, 255, 10**6])
def test_binomials_are_accurate_for_any_number_of_trials(trials):
    circuit = build_circuit(fc.linear_tree(1), fc.Binomial(trials), units=1)
    counts = np.arange(trials + 1)[:, None]
    values, expected = fc.log_prob(circuit, counts), reference.evaluate(circuit, counts)
    assert_allclose(np.exp(np.float64(values)).sum(), 1, rtol=1e-4)
    assert_allclose(values, expected, rtol=1e-3)


def test_collapsed_gaussian_gives_no_nan():
    circuit = build_circuit(fc.linear_tree(1), fc.Gaussian(), units=1)
    collapsed = circuit.with_node_weights([{"mean": [2], "log_scale": [-200]}, {"weight": [[0]]}])
    at_mean, away = fc.log_prob(collapsed, [[2], [30]])
    assert 40 < at_mean < np.inf
    assert away == -np.inf
