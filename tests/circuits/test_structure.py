import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fnlib.circuits as fc
from tests.circuits.reference import build_circuit

SIDES = st.integers(1, 9)


@given(SIDES, SIDES, st.integers(1, 3), st.sampled_from([2, 4, "graph", "poon"]))
def test_image_regions_are_rectangles_with_all_channels(height, width, channels, kind):
    shape = (height, width, channels)
    if kind in (2, 4):
        graph = fc.quad_tree(shape, kind, channel_axis=-1)
        assert all(len(parts) <= kind for region in graph.regions for parts in region.partitions)
    else:
        graph = (fc.quad_graph if kind == "graph" else fc.poon_domingos)(shape, channel_axis=-1)
    assert graph.scope(-1) == tuple(range(np.prod(shape)))
    for region in range(len(graph.regions)):
        rows, columns, _ = np.unravel_index(graph.scope(region), shape)
        assert len(rows) == (np.ptp(rows) + 1) * (np.ptp(columns) + 1) * channels


def test_channel_axis_defaults_to_shorter_end():
    assert fc.quad_tree((3, 8, 8)).regions[0].variables == (0, 64, 128)
    assert fc.quad_tree((8, 8, 3)).regions[0].variables == (0, 1, 2)


def test_poon_domingos_has_every_rectangle():
    graph = fc.poon_domingos((3, 4), delta=1)
    assert len(graph.regions) == 6 * 10
    assert len(graph.regions[-1].partitions) == 2 + 3


def test_random_tree_repetitions_differ():
    graph = fc.random_tree(20, repetitions=3, key=jax.random.key(0))
    assert len({graph.scope(parts[0]) for parts in graph.regions[-1].partitions}) == 3


def create_leaf(*variables):
    return fc.Region(variables)


def create_inner_region(*partitions):
    return fc.Region(partitions=partitions)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fc.region_graph({(0, 1, 2): [[(0, 1), (1, 2)]]}), r"Not decomposable.*\{1\}"),
        (lambda: fc.region_graph({(0, 1, 2): [[(0,), (1,)]]}), r"Not smooth.*\{0, 1\}"),
        (lambda: fc.region_graph({(0, 5): [[(0,), (5,)]]}), "Variable 5 is outside"),
        (lambda: fc.region_graph({(0, 1): [[(0,), (1,)]], (2, 3): [[(2,), (3,)]]}), "not the root"),
        (
            lambda: fc.RegionGraph(
                2, [create_leaf(0), create_leaf(0, 1), create_inner_region((0, 1))]
            ),
            "share variable 0",
        ),
        (
            lambda: fc.RegionGraph(
                2, [create_leaf(0), create_leaf(1), create_inner_region((0, 1), (0,))]
            ),
            "Not smooth",
        ),
        (lambda: fc.RegionGraph(3, [create_leaf(0, 1)]), "covers 2 of the 3"),
        (lambda: fc.RegionGraph(1, [create_inner_region((0,))]), "come before it"),
        (lambda: fc.quad_tree((4, 4), arity=3), "arity must be 2 or 4"),
        (lambda: fc.quad_tree((4, 0)), "at least 1"),
        (lambda: fc.quad_graph((784,)), "two axes"),
        (lambda: fc.linear_tree(3, order=[0, 1, 1]), "once"),
        (lambda: fc.Categorical(0), "at least 1"),
        (lambda: build_circuit(fc.linear_tree(3), [fc.Bernoulli()] * 2), "expected 3, got 2"),
        (lambda: build_circuit(fc.linear_tree(3), units=0), "units must be at least 1"),
        (lambda: fc.poon_domingos((256, 256), delta=1), r"at least [\d,]{15} edges"),
        (lambda: fc.quad_tree((10**5, 10**5)), "edges"),
        (lambda: fc.linear_tree(10**9), "edges"),
        (lambda: fc.random_tree(100, repetitions=10**7, key=jax.random.key(0)), "edges"),
        (
            lambda: build_circuit(fc.quad_tree((28, 28), 4), None, fc.Tucker(), 256),
            r"take \d+\.\d TiB",
        ),
    ],
)
def test_invalid_structure_error_names_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_build_rejects_class_instead_of_instance():
    with pytest.raises(TypeError, match=r"like CP\(\)"):
        build_circuit(fc.linear_tree(2), None, fc.CP)
    with pytest.raises(TypeError, match="like Categorical"):
        build_circuit(fc.linear_tree(2), fc.Gaussian)


def test_equal_structures_have_equal_plans():
    graph = fc.quad_tree((4, 4))
    plan = build_circuit(graph).plan
    assert plan == build_circuit(fc.quad_tree((4, 4)), seed=1).plan
    assert hash(plan) == hash(build_circuit(graph).plan)
    others = (
        build_circuit(graph, fc.Categorical(4)),
        build_circuit(graph, fold=False),
        build_circuit(graph, None, fc.CP(3)),
    )
    assert all(plan != other.plan for other in others)
