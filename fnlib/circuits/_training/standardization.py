"""Train parametric inputs as if their columns were standardized, while they keep their own units.

`build` draws parameters for values near 0 with a spread near 1, and an Adam step moves a mean by
about the learning rate. Columns of that scale are left alone. Counts are standardized on the scale
of their parameter: a log rate, a logit, or a position in [-1, 1].
"""

import copy
import math
from collections.abc import Container
from typing import NamedTuple, TypeGuard

import equinox as eqx
import numpy as np
import optax
from jaxtyping import Float, Int, PyTree
from scipy import special

from fnlib.circuits._data.encoding import Table, compute_dtype
from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.parameters import NodeWeights
from fnlib.circuits._model.processes import gather_from_processes
from fnlib.circuits._nodes.discrete import Binomial
from fnlib.circuits._nodes.gaussian import Gaussian
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.logistic import INITIAL_LOG_SCALE, DiscretizedLogistic
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian
from fnlib.circuits._nodes.parametric import LogNormal, Poisson, StudentT
from fnlib.circuits._nodes.warped_gaussian import WarpedGaussian
from fnlib.circuits._training.initialise import SAMPLE_SIZE, fit_input_nodes, read_sample

_REAL_FAMILIES = Gaussian, LogNormal, MultivariateGaussian, StudentT, WarpedGaussian
_LOCATION_NAMES = "mean", "log_rate", "logit"
# With no more values than an 8-bit pixel, any data is within reach of the initial parameters.
_MAX_STANDARD_STATE_COUNT = 256
_MAX_STANDARD_LOCATION = 3.0
_STANDARD_SCALES = 1 / 32, 4.0
_MAX_COUNT_OFFSET = math.log(10)
_MIN_TAIL_PROBABILITY = 1e-9
_MAX_ROUNDING_FRACTION = 0.1
# Outside this range, the sum of a batch's squared deviations underflows or overflows in float32.
_FLOAT32_SCALES = 1e-18, 1e17


class Standardization(NamedTuple):
    """The location and the scale of the data of one input node."""

    location: Float[np.ndarray, "*variable 1"]
    scale: Float[np.ndarray, "*variable 1"]


def check_resolution(circuit: Circuit, table: Table) -> None:
    """Raise a `ValueError` if the circuit's dtype cannot represent a real column's variation."""
    is_real = circuit.plan.network.state_counts == 0
    if not is_real.any() or table.dtype == np.float64:
        return
    unrounded, rows = copy.copy(table), _select_sample_rows(table)
    unrounded.dtype = np.dtype(np.float64)
    exact = np.ma.masked_invalid(read_sample(unrounded, rows))
    spreads, errors = exact.std(0), (read_sample(table, rows) - exact).std(0)
    # A column that varies only by float64 rounding is a constant.
    is_varying = spreads > 16 * np.finfo(np.float64).eps * np.abs(exact).max(0)
    is_erased = np.ma.filled(
        is_real & is_varying & (errors > _MAX_ROUNDING_FRACTION * spreads), False
    )
    is_linear = [isinstance(f, Gaussian | StudentT) for f in circuit.plan.network.families]
    is_extreme = is_linear & is_varying & (np.clip(spreads, *_FLOAT32_SCALES) != spreads)
    for index in np.flatnonzero(is_erased | np.ma.filled(is_extreme, False)).tolist():
        name = repr(circuit.columns[index]) if circuit.columns else index
        fix = "Subtract an offset, use `learn`, which does so" if is_erased[index] else "Rescale it"
        raise ValueError(
            f"Column {name} has the mean {exact[:, index].mean():.6g} and the standard deviation "
            f"{spreads[index]:.3g}, which {table.dtype} cannot resolve. {fix}, or enable "
            "jax_enable_x64."
        )


def find_standardizations(
    circuit: Circuit, table: Table, skips_trained: bool
) -> dict[int, Standardization]:
    """Estimate the location and the scale of each input node whose data is far from standard."""
    network, results = circuit.plan.network, {}
    groups = [
        (family, nodes)
        for signature, nodes in network.nodes_by_signature.items()
        if _is_supported(family := network.operations[signature.operation])
    ]
    if groups and skips_trained:
        weights = circuit.node_weights()
        groups = [
            (family, nodes)
            for family, nodes in groups
            if not all(_is_trained(family, weights[node]) for node in nodes)
        ]
    if not groups:
        return results
    x = read_sample(table, _select_sample_rows(table)).astype(compute_dtype(circuit))
    for family, nodes in groups:
        if isinstance(family, _REAL_FAMILIES):
            fitted = fit_input_nodes(network, nodes, 1, x)
            estimates = np.stack([fitted["mean"], np.exp(fitted["log_scale"])])
        else:
            counts = x.T[[network.nodes[node].variables[0] for node in nodes]]
            estimates = np.stack(_estimate_from_counts(family, counts.astype(np.float64)))
        # All processes must start from the same parameters, so they use the first one's estimates.
        shared = gather_from_processes(circuit.mesh, *estimates.ravel().tolist())[0]
        location, scale = shared.reshape(estimates.shape)
        is_constant = scale <= 4 * np.finfo(x.dtype).eps * np.abs(location) + 1e-12
        scale = np.where(is_constant, 1, 2 ** np.round(np.log2(scale)))
        is_standard = (np.abs(location) <= _MAX_STANDARD_LOCATION) & (
            np.clip(scale, *_STANDARD_SCALES) == scale
        )
        for index, node in enumerate(nodes):
            if not is_standard[index].all():
                results[node] = Standardization(location[index], scale[index])
    return results


def move_untrained_inputs(
    circuit: Circuit, standardizations: dict[int, Standardization]
) -> Circuit:
    """Shift and scale the input nodes that still have the parameters that `build` drew."""
    if not standardizations:
        return circuit
    network, weights = circuit.plan.network, circuit.node_weights()
    for node, standardization in standardizations.items():
        family = network.operations[network.nodes[node].signature.operation]
        if not _is_trained(family, weights[node]):
            weights[node] = _move_node(weights[node], standardization)
    return circuit.with_node_weights(weights)


def scale_location_updates(
    optimizer: optax.GradientTransformationExtraArgs,
    circuit: Circuit,
    standardizations: dict[int, Standardization],
) -> optax.GradientTransformationExtraArgs:
    """Chain `optimizer` with a step that multiplies each location's update by its data's scale."""
    factors = {}
    for index, stage in enumerate(circuit.plan.stages if standardizations else ()):
        nodes = stage.nodes.ravel().tolist()
        if not standardizations.keys().isdisjoint(nodes):
            name = _get_location_name(stage.parameters)
            ones = np.ones((*stage.parameters[name].shape[:-1], 1))
            scales = [standardizations[n].scale if n in standardizations else ones for n in nodes]
            factor = np.reshape(scales, stage.nodes.shape + ones.shape)
            factors[index, name] = factor.astype(circuit.dtype)

    def scale_updates(updates: PyTree, _: PyTree) -> PyTree:
        scaled = [updates.weights[i][name] * factor for (i, name), factor in factors.items()]
        return eqx.tree_at(lambda c: [c.weights[i][name] for i, name in factors], updates, scaled)

    return optax.chain(optimizer, optax.stateless(scale_updates)) if factors else optimizer


def _select_sample_rows(table: Table) -> Int[np.ndarray, " row"]:
    return np.linspace(0, len(table) - 1, SAMPLE_SIZE).round().astype(int)


def _is_supported(operation: object) -> TypeGuard[Input]:
    if isinstance(operation, Binomial | DiscretizedLogistic):
        return operation.states > _MAX_STANDARD_STATE_COUNT
    return isinstance(operation, (*_REAL_FAMILIES, Poisson))


def _get_location_name(parameters: Container[str]) -> str:
    return next(name for name in _LOCATION_NAMES if name in parameters)


def _estimate_from_counts(
    family: Input, counts: Float[np.ndarray, "node row"]
) -> tuple[Float[np.ndarray, "node 1"], Float[np.ndarray, "node 1"]]:
    """Return the mean and the standard deviation of `counts`, on the scale of the parameter."""

    def average_rows(values: np.ndarray) -> np.ndarray:
        observed_count = np.isfinite(counts).sum(1, keepdims=True)
        return np.nansum(values, 1, keepdims=True) / np.maximum(observed_count, 1)

    def compute_log_counts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return finite logarithms, and the variance that sampling alone gives them."""
        mean = average_rows(counts)
        return np.log(counts + np.clip(mean, 1 / SAMPLE_SIZE, 0.5)), 1 / np.maximum(mean, 1)

    if isinstance(family, DiscretizedLogistic):
        values, min_variance = (2 * counts + 1) / family.states - 1, family.states**-2.0
    else:
        values, min_variance = compute_log_counts(counts)
        if isinstance(family, Binomial):
            log_failures, failure_variance = compute_log_counts(family.trials - counts)
            values, min_variance = values - log_failures, min_variance + failure_variance
    location = average_rows(values)
    return location, np.sqrt(np.maximum(average_rows((values - location) ** 2), min_variance))


def _is_trained(family: object, weights: NodeWeights) -> bool:
    """Return whether the node departs from the log scales and the locations that `build` draws."""
    if isinstance(family, DiscretizedLogistic):
        return bool((weights["log_scale"] != INITIAL_LOG_SCALE).any())
    locations = np.asarray(weights[_get_location_name(weights)], np.float64)
    tail_probability = special.chdtrc(locations.size, np.square(locations).sum())
    return bool(np.any(weights.get("log_scale", 0)) or tail_probability < _MIN_TAIL_PROBABILITY)


def _move_node(weights: NodeWeights, standardization: Standardization) -> NodeWeights:
    (location, scale), name = standardization, _get_location_name(weights)
    offsets = weights[name] - location
    if "log_scale" not in weights:
        # Trained values near 0 look like a draw, but they lie around the data's location.
        is_one_sided = offsets.min() > _MAX_COUNT_OFFSET or offsets.max() < -_MAX_COUNT_OFFSET
        is_far = is_one_sided or np.abs(offsets).min() > 2 * scale.item()
        return {name: location + scale * weights[name]} if is_far else weights
    is_closer = np.abs(offsets).mean() < np.abs(scale * weights[name]).mean()
    if is_closer and (np.clip(scale, *_STANDARD_SCALES) == scale).all():
        return weights
    log_scale = weights["log_scale"] + np.log(scale)
    return weights | {name: location + scale * weights[name], "log_scale": log_scale}
