"""Construct an `HMM`, and convert its parameters to and from plain arrays."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from fnlib._common import check_integer
from fnlib.circuits._graphs.regions import Region, RegionGraph
from fnlib.circuits._model.build import (
    InputFamilies,
    check_parameter_memory,
    get_column_names,
    to_family_list,
)
from fnlib.circuits._model.fold_plan import create_fold_plan
from fnlib.circuits._model.hmm import HMM, SumNode, check_hmm, get_sum_nodes
from fnlib.circuits._model.layer_graph import LayerGraphBuilder, Operation, join_multivariate_inputs
from fnlib.circuits._model.parameters import NodeWeights, create_initial_weights
from fnlib.circuits._nodes.discrete import Categorical
from fnlib.circuits._nodes.layers import Dense, Layer, Product
from fnlib.circuits._nodes.logspace import softmax
from fnlib.circuits._nodes.semirings import LinearSemiring

_NORMALIZATION_TOLERANCE = 1e-3


class HMMArrays(NamedTuple):
    """The parameters of an `HMM` as NumPy arrays, with the state on the first axis.

    Attributes:
        initial: The distribution of the first state.
        transition: Row `i` is the distribution of the state that follows state `i`.
        emissions: For a `Categorical` input, probabilities of the shape `(state, category)`. For
            another family, its parameters by name. For several inputs, a list with one entry for
            each, in which all `MultivariateGaussian` variables together form the last.
    """

    initial: Float[np.ndarray, " state"]
    transition: Float[np.ndarray, "state state"]
    emissions: Any


def build_hmm(
    inputs: InputFamilies, *, units: int, transition: Layer | None = None, key: PRNGKeyArray
) -> HMM:
    """Build a homogeneous hidden Markov model with randomly initialized parameters.

    >>> import jax, fnlib.circuits as fc
    >>> build_hmm(fc.Categorical(27), units=8, key=jax.random.key(0))
    HMM(shape=(1,), Categorical + Dense, 8 units, 288 parameters)

    Args:
        inputs: The input family of a step's one variable, a list with a family for each of its
            variables, or a mapping from column names to families.
        units: The number of hidden states.
        transition: The layer that represents the transition matrix. The default is `Dense()`.
            `Monarch()` costs far less for many states.
        key: Seeds the parameters.

    Returns:
        A distribution over the sequences of each length.

    Raises:
        ValueError: If `transition` has no sum, or the parameters do not fit in memory.
    """
    transition = Dense() if transition is None else transition
    if not isinstance(transition, Layer):
        raise TypeError(f"transition must be a layer like Dense(), got {transition!r}.")
    if not transition.ends_in_sum:
        raise ValueError(f"transition must be a layer that ends in a sum, got {transition!r}.")
    variable_count = len(inputs) if isinstance(inputs, Mapping | list | tuple) else 1
    if not variable_count:
        raise ValueError(f"inputs must have at least one family, got {inputs!r}.")
    columns, families = get_column_names(inputs), to_family_list(inputs, variable_count)
    units, variables = check_integer("units", units), tuple(range(variable_count))

    builder = LayerGraphBuilder(RegionGraph((variable_count,), (Region(variables),)))
    scopes = join_multivariate_inputs(families, variables)
    leaves = [builder.input(family, 0, scope, units) for scope, family in scopes]
    emission = leaves[0] if len(leaves) == 1 else builder.layer(Product(), 0, leaves, units)
    builder.layer(transition, 0, [emission], units)
    builder.layer(Dense(), 0, [emission], 1)
    network = builder.finish()
    check_parameter_memory(network, jnp.result_type(float))
    plan = create_fold_plan(network, fold=True)
    return HMM(create_initial_weights(plan, key, None), plan, columns)


def get_hmm_arrays(hmm: HMM) -> HMMArrays:
    """Return the initial distribution, the transition matrix and the emission parameters.

    Args:
        hmm: A model from `build_hmm`. A structured transition layer is expanded to a matrix.

    Returns:
        Arrays that `replace_hmm_arrays` accepts.

    Raises:
        TypeError: If `hmm` is not an `HMM`.
    """
    check_hmm(hmm)
    transition, initial = (_expand_sum(node, hmm.state_count) for node in get_sum_nodes(hmm))
    emissions = [
        np.asarray(softmax(weights["logits"])).T
        if isinstance(family, Categorical)
        else {name: np.moveaxis(array, -1, 0) for name, array in weights.items()}
        for family, weights in zip(_list_families(hmm), hmm.node_weights(), strict=False)
    ]
    return HMMArrays(initial[0], transition, emissions if len(emissions) > 1 else emissions[0])


def replace_hmm_arrays(
    hmm: HMM,
    initial: ArrayLike | None = None,
    transition: ArrayLike | None = None,
    emissions: Any = None,
) -> HMM:
    """Return `hmm` with some of its parameters replaced. Zero probabilities stay zero in training.

    Args:
        hmm: A model from `build_hmm`, which is not modified.
        initial: As in `HMMArrays`.
        transition: As in `HMMArrays`. The model's transition layer must be `Dense`.
        emissions: As in `HMMArrays`.

    Returns:
        A model with the same structure.

    Raises:
        ValueError: If an array has the wrong shape, or a distribution does not sum to one.
    """
    check_hmm(hmm)
    weights, state_count, families = hmm.node_weights(), hmm.state_count, _list_families(hmm)
    if initial is not None:
        weights[-1] = {"weight": _to_logits("initial", initial, (state_count,))[:, None]}
    if transition is not None:
        if not isinstance(layer := get_sum_nodes(hmm)[0].layer, Dense):
            raise ValueError(f"`transition` requires a Dense transition layer, got {layer!r}.")
        weights[-2] = {"weight": _to_logits("transition", transition, (state_count,) * 2)}
    if emissions is not None:
        entries = emissions if len(families) > 1 else [emissions]
        if len(entries) != len(families):
            raise ValueError(
                f"`emissions` must have one entry per input: expected {len(families)}, got "
                f"{len(entries)}."
            )
        for index, (family, entry) in enumerate(zip(families, entries, strict=True)):
            name = f"emissions[{index}]" if len(families) > 1 else "emissions"
            weights[index] = _to_input_weights(name, family, entry, weights[index])
    return hmm.with_node_weights(weights)


def _list_families(hmm: HMM) -> list[Operation]:
    """Return the family of each input node. These are the first nodes."""
    network = hmm.plan.network
    return [network.operations[n.signature.operation] for n in network.nodes if not n.inputs]


def _expand_sum(node: SumNode, state_count: int) -> Float[np.ndarray, "output state"]:
    weights = jax.tree.map(softmax, node.weights)
    identity = jnp.eye(state_count, dtype=jnp.result_type(*weights.values()))
    return np.asarray(node.layer.apply(LinearSemiring("highest"), weights, identity[None])).T


def _to_input_weights(name: str, family: Operation, entry: Any, old: NodeWeights) -> NodeWeights:
    if isinstance(family, Categorical):
        return {"logits": _to_logits(name, entry, old["logits"].shape[::-1])}
    expected = {key: np.moveaxis(array, -1, 0).shape for key, array in old.items()}
    actual = {k: np.shape(v) for k, v in entry.items()} if isinstance(entry, Mapping) else None
    if actual != expected:
        raise ValueError(
            f"`{name}` must be a dict of arrays with the shapes {expected}, got "
            f"{actual or type(entry).__name__}."
        )
    return {key: np.moveaxis(np.asarray(array), 0, -1) for key, array in entry.items()}


def _to_logits(name: str, probabilities: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Validate distributions over the last axis, and return their transposed logarithms."""
    array = np.asarray(probabilities, float)
    if array.shape != shape:
        raise ValueError(f"`{name}` must have the shape {shape}, got {array.shape}.")
    if not (is_valid := (array >= 0) & (array < math.inf)).all():
        raise ValueError(f"`{name}` must hold probabilities, got {array[~is_valid][0]}.")
    sums = array.sum(-1, keepdims=True)
    if (is_invalid := np.abs(sums - 1) > _NORMALIZATION_TOLERANCE).any():
        raise ValueError(
            f"`{name}` must sum to 1 over its last axis, got the sum {sums[is_invalid][0]:.6g}."
        )
    with np.errstate(divide="ignore"):
        return np.log(array).T
