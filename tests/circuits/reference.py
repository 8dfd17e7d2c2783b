"""A reference implementation in float64 NumPy and SciPy, which evaluates one node at a time."""

import functools
import itertools

import jax
import numpy as np
from scipy import special, stats

import fnlib.circuits as fc


def log_density(family, weights, x):
    """(rows,) -> (rows, units)"""
    if isinstance(family, fc.Gaussian):
        return stats.norm.logpdf(x[:, None], weights["mean"], np.exp(weights["log_scale"]))
    if isinstance(family, fc.Categorical):
        return special.log_softmax(weights["logits"], 0)[x.astype(int)]
    return stats.binom.logpmf(x[:, None], family.states - 1, special.expit(weights["logit"]))


class Sum:
    reduce = staticmethod(special.logsumexp)
    times = np.add

    def sum_weighted(self, x, logits):
        """(rows, choices, units or 1), (choices, units) -> (rows, units)"""
        return self.reduce(x + special.log_softmax(logits, 0), axis=1)

    def input(self, family, weights, x):
        density = log_density(family, weights, np.nan_to_num(x))
        return np.where(np.isnan(x)[:, None], self.eliminate(family, weights), density)

    def eliminate(self, family, weights):
        return 0.0


class Max(Sum):
    reduce = staticmethod(np.max)

    def eliminate(self, family, weights):
        points = np.arange(family.states) if family.states else weights["mean"]
        return log_density(family, weights, points).max(0)


class Signed(Sum):
    """Linear-domain arithmetic with signed weights."""

    times = np.multiply

    def sum_weighted(self, x, weight):
        return (x * weight).sum(1)

    def input(self, family, weights, x):
        return np.exp(super().input(family, weights, x))


def evaluate_layer(arithmetic, layer, weights, inputs):
    def dense(x, weight):
        return arithmetic.sum_weighted(x[:, :, None], weight)

    def multiply_outer(left, right):
        return arithmetic.times(left[:, :, None], right[:, None]).reshape(len(left), -1)

    product = functools.partial(functools.reduce, arithmetic.times)
    match layer:
        case fc.CP():
            value = product(map(dense, inputs, weights["weight"]))
            return dense(value, weights["up"]) if layer.rank else value
        case fc.CPTransposed() | fc.Dense():
            return dense(product(inputs), weights["weight"])
        case fc.Tucker():
            return dense(functools.reduce(multiply_outer, inputs), weights["weight"])
        case SharedCP():
            return dense(product(dense(x, weights["down"]) for x in inputs), weights["up"])
        case fc.Product():
            return product(inputs)
        case fc.Mixing():
            return arithmetic.sum_weighted(np.stack(inputs, 1), weights["weight"])


def evaluate(circuit, x, arithmetic=None):
    arithmetic = arithmetic or Sum()
    network, x = circuit.plan.network, np.asarray(x, float)
    values = []
    for node, weights in zip(network.nodes, circuit.node_weights(), strict=True):
        operation = network.operations[node.signature.operation]
        weights = {name: array.astype(float) for name, array in weights.items()}
        if node.inputs:
            inputs = [values[i] for i in node.inputs]
            values.append(evaluate_layer(arithmetic, operation, weights, inputs))
        else:
            values.append(arithmetic.input(operation, weights, x[:, node.variable]))
    return values[-1][:, 0] if circuit.outputs == 1 else values[-1]


def enumerate_states(circuit):
    return np.array(list(itertools.product(*map(range, circuit.plan.network.state_counts))), float)


def match_states(states, row):
    """Return a mask of the `states` that have the values that `row` observes."""
    return ((states == row) | np.isnan(row)).all(1)


def create_random_rows(circuit, count, rng, missing=0.0):
    columns = [
        rng.integers(states, size=count) if states else rng.normal(size=count)
        for states in circuit.plan.network.state_counts
    ]
    rows = np.stack(columns, 1).astype(float)
    return np.where(rng.random(rows.shape) < missing, np.nan, rows)


def create_random_graph(variables, rng):
    """Vary the arities, partition counts and leaf sizes, and share some regions."""
    partitions = {}

    def split(scope):
        if scope in partitions or len(scope) == 1 or (len(scope) == 2 and rng.random() < 0.3):
            return
        partitions[scope] = []
        for _ in range(rng.integers(1, 4)):
            arity = rng.integers(2, min(len(scope), 3) + 1)
            split_indices = np.sort(rng.choice(np.arange(1, len(scope)), arity - 1, replace=False))
            parts = [
                tuple(sorted(part)) for part in np.split(rng.permutation(scope), split_indices)
            ]
            partitions[scope].append(parts)
            for part in parts:
                split(part)

    split(tuple(range(variables)))
    return fc.region_graph(partitions)


def build_circuit(graph, inputs=None, layer=None, units=3, seed=0, **options):
    inputs, layer = inputs or fc.Categorical(3), layer or fc.CP()
    return fc.build(graph, inputs, layer, units=units, key=jax.random.key(seed), **options)


def compute_posteriors(circuit, rows, log_prior=0.0):
    """Return all states, and the probability of each of them given each row."""
    states = enumerate_states(circuit)
    joint = evaluate(circuit, states).reshape(len(states), -1) + log_prior
    weights = np.exp(joint).sum(1) * [match_states(states, row) for row in rows]
    return states, weights / weights.sum(1, keepdims=True)


def compute_chi_squared_p_value(draws, states, probabilities):
    """Test the goodness of fit, with the rarest states pooled in one bin."""
    counts = (np.asarray(draws)[:, None] == states).all(-1).sum(0)
    assert counts[probabilities > 0].sum() == len(draws)
    expected = probabilities * len(draws)
    rare = expected < 10
    counts, expected = (np.append(a[~rare], a[rare].sum()) for a in (counts, expected))
    return stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue


def zero_random_weights(circuit, rng, fraction=0.4):
    """Set a fraction of the sum weights to zero, except the largest of each unit."""
    weights = circuit.node_weights()
    for node, arrays in zip(circuit.plan.network.nodes, weights, strict=True):
        for name, array in arrays.items() if node.inputs else ():
            drop = (rng.random(array.shape) < fraction) & (array < array.max(-2, keepdims=True))
            arrays[name] = np.where(drop, -np.inf, array)
    return circuit.with_node_weights(weights)


DISCRETE = [fc.Categorical(3), fc.Bernoulli(), fc.Binomial(2), fc.Categorical(2)]


def cycle_families(graph, families=DISCRETE):
    return [families[variable % len(families)] for variable in range(graph.variables)]


class SharedCP(fc.Layer):
    """A user's layer, with one matrix for all inputs and two sums in a row."""

    def shapes(self, arity, units, outputs):
        return {"down": (units, 2), "up": (2, outputs)}

    def apply(self, semiring, weights, x):
        return semiring.dense(semiring.product(semiring.dense(x, weights["down"])), weights["up"])


def compute_slope(circuit, direction, x, step=1e-4):
    """Return the central difference of the mean log-likelihood along the circuit `direction`."""

    def evaluate_at(offset):
        perturbed = jax.tree.map(lambda a, d: np.float64(a) + offset * d, circuit, direction)
        return evaluate(perturbed, x).mean()

    return (evaluate_at(step) - evaluate_at(-step)) / (2 * step)


def create_direction(circuit, rng):
    return jax.tree.map(lambda array: rng.normal(size=array.shape), circuit)


def compute_inner_product(first, second):
    return sum(jax.tree.leaves(jax.tree.map(lambda a, b: np.vdot(np.float64(a), b), first, second)))
