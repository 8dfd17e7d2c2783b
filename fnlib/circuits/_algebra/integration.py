"""Marginalize variables out of a circuit's structure."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fnlib.circuits._algebra.builder import CircuitBuilder
from fnlib.circuits._algebra.log_weights import (
    LogMatrix,
    SumProductForm,
    multiply_log_matrices,
    to_log_weights,
)
from fnlib.circuits._model.circuit import Circuit, check_monotone, replace_schema
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import Mixing
from fnlib.circuits._nodes.multivariate.gaussian import MultivariateGaussian


class _MarginalNode(NamedTuple):
    """A node of the result, and an optional sum over it that its parent absorbs."""

    index: int
    pending_sum: LogMatrix | None = None


def integrate(circuit: Circuit, variables: Any) -> Circuit:
    """Marginalize `variables` out of a circuit.

    >>> import jax, fnlib.circuits as fc
    >>> joint = fc.build(fc.linear_tree(5), fc.Bernoulli(), fc.CP(), units=2, key=jax.random.key(0))
    >>> integrate(joint, [0, 3]).graph.shape
    (3,)

    Args:
        circuit: A monotone circuit of built-in layers.
        variables: The variables to remove: indices, column names or a boolean mask.

    Returns:
        A smaller circuit over flat rows of the other variables, in their original order.

    Raises:
        ValueError: If a variable is unknown or repeated, or none would remain.
    """
    check_monotone(circuit, "integrate")
    network, retained = circuit.plan.network, _find_retained_variables(circuit, variables)
    new_variables = {variable: index for index, variable in enumerate(retained)}
    builder = CircuitBuilder()
    # None stands for a node with no remaining variable, whose units all equal 1.
    marginals: list[_MarginalNode | None] = []
    for node, weights in zip(network.nodes, circuit.node_weights(), strict=True):
        signature, inputs = node.signature, [marginals[index] for index in node.inputs]
        operation = network.operations[signature.operation]
        scope = {i: new_variables[v] for i, v in enumerate(node.variables) if v in new_variables}
        if isinstance(operation, Input) and scope:
            if isinstance(operation, MultivariateGaussian):
                operation, weights = operation.select_variables(weights, list(scope))
            variable = tuple(scope.values()) if len(scope) > 1 else next(iter(scope.values()))
            index = builder.add_input(operation, variable, signature.units, weights)
            marginals.append(_MarginalNode(index))
        elif not any(inputs):
            marginals.append(None)
        elif isinstance(operation, Mixing):
            indices = [_add_pending_sum(builder, part) for part in inputs if part]
            index = builder.add_mixture(to_log_weights(weights["weight"]), indices)
            marginals.append(_MarginalNode(index))
        else:
            form = SumProductForm.from_layer(operation, weights)
            marginals.append(_marginalize_product(builder, form, inputs, signature.input_units))
    assert marginals[-1] is not None
    _add_pending_sum(builder, marginals[-1])

    schema = circuit.schema and dataclasses.replace(
        circuit.schema, variables=tuple(circuit.schema.variables[index] for index in retained)
    )
    result = builder.build_circuit((len(retained),), replace_schema(circuit, None))
    return replace_schema(result, schema)


def _marginalize_product(
    builder: CircuitBuilder,
    form: SumProductForm,
    inputs: Sequence[_MarginalNode | None],
    unit_count: int,
) -> _MarginalNode:
    down, is_kronecker, up = form
    remaining = [part for part in inputs if part]
    if down is not None:
        down = [
            matrix if part.pending_sum is None else multiply_log_matrices(part.pending_sum, matrix)
            for part, matrix in zip(inputs, down, strict=True)
            if part
        ]
    elif is_kronecker and up is not None:
        core = up.reshape(*[unit_count] * len(inputs), -1)
        for axis, part in reversed(list(enumerate(inputs))):
            if part is None:
                core = special.logsumexp(core, axis)
            elif part.pending_sum is not None:
                transposed = np.moveaxis(core, axis, 0)
                product = multiply_log_matrices(
                    part.pending_sum, transposed.reshape(unit_count, -1)
                )
                core = np.moveaxis(product.reshape(transposed.shape), 0, axis)
        up = core.reshape(-1, up.shape[-1])
    else:
        indices = [_add_pending_sum(builder, part) for part in remaining]
        is_identity = up is None and len(indices) == 1
        return _MarginalNode(indices[0] if is_identity else builder.add_product(form, indices))
    form = SumProductForm(down, is_kronecker, up)
    # A separate node for a unary sum would split the loop that a deep chain compiles to.
    if len(remaining) == 1 and (matrix := form.to_matrix(unit_count)).shape == (unit_count,) * 2:
        return _MarginalNode(remaining[0].index, matrix)
    return _MarginalNode(builder.add_product(form, [part.index for part in remaining]))


def _add_pending_sum(builder: CircuitBuilder, node: _MarginalNode) -> int:
    if node.pending_sum is None:
        return node.index
    return builder.add_product(SumProductForm(None, False, node.pending_sum), [node.index])


def _find_retained_variables(circuit: Circuit, variables: Any) -> list[int]:
    variable_count, names = circuit.graph.variables, circuit.columns or ()
    if hasattr(variables, "iloc") and variables.dtype == bool:
        variables = variables.index[variables]
    variables = list(variables) if isinstance(variables, set) else variables
    entries = np.asarray(variables, object).ravel().tolist()
    indices: dict[Any, int] = {name: index for index, name in enumerate(names)}
    # If some column names are integers, an integer entry is a name and not an index.
    if all(type(name) is str for name in names):
        indices.update((index, index) for index in range(variable_count))
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != variable_count:
            raise ValueError(
                f"A mask for variables must have {variable_count} entries, got {len(entries)}."
            )
        removed = set(np.flatnonzero(entries).tolist())
    elif unknown := [entry for entry in entries if entry not in indices]:
        raise ValueError(f"The circuit has no variable {unknown[0]!r}.")
    elif len(removed := {indices[entry] for entry in entries}) < len(entries):
        raise ValueError(
            "variables lists a variable twice. A mask must contain True and False, not 1 and 0."
        )
    if len(removed) == variable_count:
        raise ValueError(f"variables must leave at least one variable, got all {variable_count}.")
    return sorted(set(range(variable_count)) - removed)
