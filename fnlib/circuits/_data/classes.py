"""Class labels and class priors, for circuits with several outputs."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fnlib.circuits._data.categories import is_missing, map_cells, to_label
from fnlib.circuits._data.containers import Data, is_traced
from fnlib.circuits._data.dataframes import to_numpy
from fnlib.circuits._data.encoding import compute_dtype
from fnlib.circuits._model.circuit import Circuit, get_variables, replace_schema
from fnlib.circuits._model.schema import Schema


class LogPrior(NamedTuple):
    """An internal `prior` that is already in the form that `compute_log_prior` returns."""

    values: Float[Array | np.ndarray, "row output"]


def adopt_classes(circuit: Circuit, labels: Data | None) -> Circuit:
    """Name the outputs of a circuit without classes after the sorted text values of `labels`.

    Raises:
        ValueError: If the number of distinct labels differs from the number of outputs.
    """
    if labels is None or circuit.classes or (array := to_numpy(labels)).dtype != object:
        return circuit
    classes = {to_label(label) for label in set(array.flat) if not is_missing(label)}
    if not any(isinstance(label, str) for label in classes):
        return circuit
    ordered = tuple(sorted(classes, key=lambda label: (isinstance(label, str), label)))
    if len(ordered) != circuit.outputs:
        raise ValueError(
            f"labels must have one distinct value per output: expected {circuit.outputs}, got "
            f"{len(ordered)}, starting with {ordered[:8]}."
        )
    schema = circuit.schema or Schema(get_variables(circuit))
    return replace_schema(circuit, dataclasses.replace(schema, classes=ordered))


def encode_classes(parameter: str, labels: Data, circuit: Circuit) -> Int[np.ndarray, "..."]:
    """Return the index of the output that each of `labels` names.

    Raises:
        ValueError: If a label is not a class of `circuit`.
    """
    array, classes = to_numpy(labels), circuit.classes or range(circuit.outputs)
    indices = {label: index for index, label in enumerate(classes)}
    codes = map_cells(lambda label: indices.get(to_label(label), math.nan), array.astype(object))
    if len(invalid_rows := np.flatnonzero(~np.isfinite(codes))):
        expected = f"one of {classes}" if circuit.classes else f"an integer from 0 to {classes[-1]}"
        raise ValueError(
            f"{parameter} has the value {array.item(invalid_rows[0])!r} in row {invalid_rows[0]}, "
            f"but with outputs={circuit.outputs} it must be {expected}."
        )
    return codes.astype(np.int32)


def compute_log_prior(
    circuit: Circuit, labels: Data | None, prior: Data | None, batch_shape: tuple[int, ...]
) -> Float[Array | np.ndarray, "row output"]:
    """Return each row's log-prior: from `labels`, `prior`, the circuit's own, or else uniform."""
    if isinstance(prior, LogPrior):
        return prior.values
    if labels is not None and prior is not None:
        raise ValueError("Expected at most one of labels and prior, got both.")
    class_count, parameter = circuit.outputs, "prior" if labels is None else "labels"
    xp: Any = jnp if is_traced((labels, prior)) else np
    if labels is not None:
        classes = xp.asarray(labels) if xp is jnp else encode_classes(parameter, labels, circuit)
        weights = classes[..., None] == np.arange(class_count)
    elif prior is not None:
        weights = xp.asarray(_order_by_class(prior, circuit), float)
    else:
        weights = np.array(circuit.class_prior or np.ones(class_count))
    if weights.shape[-1:] != (class_count,):
        raise ValueError(f"prior has shape {weights.shape}, but there are {class_count} classes.")
    if xp is np and not ((weights >= 0) & (weights < np.inf) & weights.any(-1)[..., None]).all():
        raise ValueError(f"prior must be finite, non-negative and not all zero, got {weights}.")
    with np.errstate(divide="ignore"):
        logits = xp.log(weights / weights.sum(-1, keepdims=True)).astype(compute_dtype(circuit))
    try:
        logits = xp.broadcast_to(logits, (*batch_shape, class_count))
    except ValueError:
        raise ValueError(
            f"{parameter} has batch shape {weights.shape[:-1]}, but the data has {batch_shape}."
        ) from None
    return logits.reshape(math.prod(batch_shape), class_count)


def _order_by_class(prior: Data, circuit: Circuit) -> Data:
    """Read a mapping or a Series by its keys, because `value_counts` orders them by frequency."""
    if not hasattr(prior, "items") or getattr(prior, "ndim", 1) != 1:
        return prior
    weights = {to_label(label): weight for label, weight in prior.items()}
    classes = circuit.classes or tuple(range(circuit.outputs))
    if unknown := [label for label in weights if label not in classes]:
        raise ValueError(f"prior has the class {unknown[0]!r}, but expected one of {classes}.")
    return [weights.get(label, 0) for label in classes]
