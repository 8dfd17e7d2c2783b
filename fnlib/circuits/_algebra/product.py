"""Multiply two circuits. The result has one unit for each pair of their units."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from fnlib.circuits._algebra.builder import CircuitBuilder
from fnlib.circuits._algebra.log_weights import (
    LogMatrix,
    SumProductForm,
    compute_log_kronecker,
    create_log_identity,
    multiply_log_matrices,
    normalize_logits,
    to_log_weights,
)
from fnlib.circuits._algebra.pairing import NodePair, pair_nodes
from fnlib.circuits._data.categories import get_categories, get_numeric_categories
from fnlib.circuits._model.circuit import Circuit, check_monotone, get_variables
from fnlib.circuits._model.layer_graph import Node, Operation
from fnlib.circuits._model.parameters import NodeWeights
from fnlib.circuits._nodes.discrete import Categorical
from fnlib.circuits._nodes.gaussian import Gaussian
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import Mixing, Tucker
from fnlib.tuning import format_bytes, free_memory

# The logarithm of each unit's integral before normalization.
type _LogMass = Float[np.ndarray, " unit"]


class Scaled(NamedTuple):
    """The unnormalized function `exp(log_prob(circuit, x) + log_scale)`.

    Attributes:
        circuit: The normalized circuit.
        log_scale: The logarithm of the function's integral, per output if there are several.
    """

    circuit: Circuit
    log_scale: Float[Array, ""] | Float[Array, " output"]


class _Factor(NamedTuple):
    """One node of one operand."""

    node: Node
    operation: Operation
    weights: NodeWeights

    def to_form(self) -> SumProductForm:
        return SumProductForm.from_layer(self.operation, self.weights)


def multiply(first: Circuit, second: Circuit) -> Scaled:
    """Multiply two circuits, and normalize the product.

    Args:
        first: A monotone circuit of built-in layers.
        second: Another, which splits each region as `first` does. Layers and units may differ.

    Returns:
        The normalized product and the logarithm of its integral. The product has one unit for each
        pair of units, and one output for each pair of outputs.

    Raises:
        ValueError: If the circuits are incompatible, or the product does not fit in memory.
    """
    template = _merge_variables(first, second)
    input_pairs = pair_nodes(first.plan.network, second.plan.network)
    first_factors, second_factors = map(_list_factors, (first, second))
    factors = {pair: (first_factors[pair[0]], second_factors[pair[1]]) for pair in input_pairs}
    _check_product_memory(list(factors.values()))
    builder = CircuitBuilder()
    nodes: dict[NodePair, int] = {}
    masses: dict[NodePair, _LogMass] = {}
    for pair, (left, right) in factors.items():
        inputs = [nodes[input_pair] for input_pair in input_pairs[pair]]
        input_masses = [masses[input_pair] for input_pair in input_pairs[pair]]
        if not inputs:
            nodes[pair], masses[pair] = _multiply_inputs(builder, left, right)
        elif isinstance(left.operation, Mixing) or isinstance(right.operation, Mixing):
            weight = compute_log_kronecker(_to_mixing_weight(left), _to_mixing_weight(right))
            weight, masses[pair] = normalize_logits(weight + np.stack(input_masses))
            nodes[pair] = builder.add_mixture(weight, inputs)
        else:
            form = _multiply_forms(left, right, input_pairs[pair])
            form, masses[pair] = _absorb_masses(form, input_masses)
            nodes[pair] = builder.add_product(form, inputs)
    log_scale = masses[max(input_pairs)]
    if np.isneginf(log_scale).any():
        raise ValueError("The product is zero everywhere: no state is possible in both circuits.")
    template = dataclasses.replace(template, class_prior=_multiply_priors(first, second, log_scale))
    circuit = builder.build_circuit(first.graph.shape, template)
    return Scaled(circuit, jnp.asarray(log_scale[0] if len(log_scale) == 1 else log_scale))


def _list_factors(circuit: Circuit) -> list[_Factor]:
    network = circuit.plan.network
    return [
        _Factor(node, network.operations[node.signature.operation], weights)
        for node, weights in zip(network.nodes, circuit.node_weights(), strict=True)
    ]


def _multiply_inputs(
    builder: CircuitBuilder, left: _Factor, right: _Factor
) -> tuple[int, _LogMass]:
    family, right_family, variable = left.operation, right.operation, left.node.variable
    assert isinstance(family, Input) and isinstance(right_family, Input) and variable is not None
    unit_count = left.node.signature.units * right.node.signature.units
    left_weights, right_weights = (
        {name: jnp.asarray(array) for name, array in factor.weights.items()}
        for factor in (left, right)
    )
    if isinstance(family, Gaussian) and isinstance(right_family, Gaussian):
        product, mass = family.multiply(left_weights, right_weights)
        weights = {name: np.asarray(array).ravel() for name, array in product.items()}
        mass = np.asarray(mass, float).ravel()
    elif family.states is not None and family.states == right_family.states:
        left_table = np.asarray(family.log_table(left_weights), float)
        right_table = np.asarray(right_family.log_table(right_weights), float)
        table = (left_table[:, :, None] + right_table[:, None]).reshape(-1, unit_count)
        logits, mass = normalize_logits(table)
        family, weights = Categorical(family.states), {"logits": logits}
    else:
        raise ValueError(
            f"Variable {variable} is {family} in first and {right_family} in second, but multiply "
            "needs two Gaussians or two discrete families with the same number of values."
        )
    return builder.add_input(family, variable, unit_count, weights), mass


def _to_mixing_weight(factor: _Factor) -> Float[np.ndarray, "arity unit"]:
    if isinstance(factor.operation, Mixing):
        return to_log_weights(factor.weights["weight"])
    return np.zeros((1, factor.node.signature.units))


def _multiply_forms(
    left: _Factor, right: _Factor, input_pairs: Sequence[NodePair]
) -> SumProductForm:
    arity = len(input_pairs)
    if arity == 1:
        weight = compute_log_kronecker(_to_sum_weight(left), _to_sum_weight(right))
        return SumProductForm(None, False, weight)
    right_order = [right.node.inputs.index(node) for _, node in input_pairs]
    left_form, right_form = left.to_form(), right.to_form()
    if left_form.is_kronecker or right_form.is_kronecker:
        right_core = _to_tucker_core(right_form, right).transpose(*right_order, arity)
        core = compute_log_kronecker(_to_tucker_core(left_form, left), right_core)
        return SumProductForm(None, True, core.reshape(-1, core.shape[-1]))
    down = up = None
    if left_form.down or right_form.down:
        left_down, right_down = (
            _get_down_weights(left_form, left),
            _get_down_weights(right_form, right),
        )
        down = list(map(compute_log_kronecker, left_down, [right_down[i] for i in right_order]))
    if left_form.up is not None or right_form.up is not None:
        up = compute_log_kronecker(
            _get_up_weight(left_form, left), _get_up_weight(right_form, right)
        )
    return SumProductForm(down, False, up)


def _to_sum_weight(factor: _Factor) -> LogMatrix:
    """Return a unary node's weights, or the identity for a node that is expanded later."""
    signature = factor.node.signature
    if signature.arity == 1:
        return factor.to_form().to_matrix(signature.input_units)
    return create_log_identity(signature.units)


def _get_down_weights(form: SumProductForm, factor: _Factor) -> list[LogMatrix]:
    signature = factor.node.signature
    return form.down or [create_log_identity(signature.input_units)] * signature.arity


def _get_up_weight(form: SumProductForm, factor: _Factor) -> LogMatrix:
    return create_log_identity(factor.node.signature.units) if form.up is None else form.up


def _to_tucker_core(form: SumProductForm, factor: _Factor) -> Float[np.ndarray, "*inputs output"]:
    """Return the log weight of each combination of one unit per input."""
    core, signature = _get_up_weight(form, factor), factor.node.signature
    if not form.is_kronecker:
        khatri_rao_product = functools.reduce(
            lambda left, right: (left[:, None] + right).reshape(-1, right.shape[1]),
            _get_down_weights(form, factor),
        )
        core = multiply_log_matrices(khatri_rao_product, core)
    return core.reshape(*[signature.input_units] * signature.arity, -1)


def _absorb_masses(
    form: SumProductForm, input_masses: Sequence[_LogMass]
) -> tuple[SumProductForm, _LogMass]:
    """Multiply the inputs' masses into the weights, renormalize, and return the node's mass."""
    down, is_kronecker, up = form
    if down is not None:
        normalized = [
            normalize_logits(matrix + mass[:, None])
            for matrix, mass in zip(down, input_masses, strict=True)
        ]
        down, input_masses = map(list, zip(*normalized, strict=True))
    mass = functools.reduce(compute_log_kronecker if is_kronecker else np.add, input_masses)
    if up is not None:
        up, mass = normalize_logits(up + mass[:, None])
    return SumProductForm(down, is_kronecker, up), mass


def _multiply_priors(
    first: Circuit, second: Circuit, log_scale: _LogMass
) -> tuple[float, ...] | None:
    """Return the class prior of the normalized product of the two joint distributions."""
    if first.class_prior is None and second.class_prior is None:
        return None
    priors = (circuit.class_prior or np.ones(circuit.outputs) for circuit in (first, second))
    with np.errstate(divide="ignore"):
        return tuple(special.softmax(np.log(np.kron(*priors)) + log_scale).tolist())


def _merge_variables(first: Circuit, second: Circuit) -> Circuit:
    """Return `first` with the column names and categories that either circuit has."""
    for circuit in (first, second):
        check_monotone(circuit, "multiply")
        if any(len(node.variables) > 1 for node in circuit.plan.network.nodes):
            raise ValueError("multiply requires univariate inputs, got a multivariate one.")
    if (variable_count := first.graph.variables) != second.graph.variables:
        raise ValueError(
            f"first and second must have the same variables, got {variable_count} and "
            f"{second.graph.variables} variables."
        )
    for left, right in zip(first.columns or (), second.columns or (), strict=False):
        if left != right:
            raise ValueError(f"first has the column {left!r} where second has {right!r}.")
    levels, numeric_variables = [], get_numeric_categories(first) | get_numeric_categories(second)
    categories = zip(get_categories(first), get_categories(second), strict=True)
    for variable, (left, right) in enumerate(categories):
        # A circuit without categories can read text by its codes, but reads a number as itself.
        if left != right and ((left and right) or variable in numeric_variables):
            left, right = (values or "0, 1, ..." for values in (left, right))
            raise ValueError(
                f"Variable {variable} has the categories {left} in first, but {right} in second."
            )
        levels.append(left or right)
    for variable, (left, right) in enumerate(
        zip(*map(get_variables, (first, second)), strict=True)
    ):
        if left.origin != right.origin or (left.type and right.type and left.type != right.type):
            raise ValueError(
                f"Variable {variable} is encoded differently: as {left.type} from {left.origin} in "
                f"first, but as {right.type} from {right.origin} in second."
            )
    # Class labels name the product's outputs only if the other operand has a single output.
    labeled = first if second.outputs == 1 else second if first.outputs == 1 else None
    classes = labeled.schema.classes if labeled and labeled.schema else None
    schema = first.schema or second.schema
    return dataclasses.replace(
        first,
        schema=schema and dataclasses.replace(schema, classes=classes),
        columns=first.columns or second.columns,
        levels=tuple(levels) if any(levels) else None,
    )


def _check_product_memory(factors: Sequence[tuple[_Factor, _Factor]]) -> None:
    def count_parameters(left: _Factor, right: _Factor) -> int:
        arity = left.node.signature.arity
        unit_count = left.node.signature.units * right.node.signature.units
        if isinstance(left.operation, Input):
            return (left.operation.states or 2) * unit_count
        input_count = left.node.signature.input_units * right.node.signature.input_units
        is_tucker = isinstance(left.operation, Tucker) or isinstance(right.operation, Tucker)
        return (input_count**arity if is_tucker else input_count * arity) * unit_count

    # Each parameter exists in float64, in a stacked float32 array and on the device.
    required_bytes = 16 * sum(count_parameters(*pair) for pair in factors)
    if required_bytes > (free_bytes := free_memory()):
        raise ValueError(
            f"This product requires about {format_bytes(required_bytes)}, but only "
            f"{format_bytes(free_bytes)} is free. It has one unit per pair of the circuits' units."
        )
