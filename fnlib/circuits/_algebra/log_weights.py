"""Arithmetic on the logarithms of sum weights, on the host and in float64."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from fnlib.circuits._model.layer_graph import Operation
from fnlib.circuits._model.parameters import NodeWeights
from fnlib.circuits._nodes.layers import CP, CPTransposed, Dense, Monarch, Product, Tucker

type LogMatrix = Float[np.ndarray, "input output"]

# Below this, a float64 matrix product may have lost terms to underflow.
_MIN_EXACT_LOG = -650.0


class SumProductForm(NamedTuple):
    """The common form of the built-in product layers: sums, a product and another sum.

    Attributes:
        down: The log weights of the sum over each input, or None for identities.
        is_kronecker: Whether the product is over all combinations of units, and not elementwise.
        up: The log weights of the sum over the product, or None for the identity.
    """

    down: list[LogMatrix] | None
    is_kronecker: bool
    up: LogMatrix | None

    @classmethod
    def from_layer(cls, layer: Operation, weights: NodeWeights) -> "SumProductForm":
        log_weights = {name: to_log_weights(logits) for name, logits in weights.items()}
        match layer:
            case CP():
                return cls(list(log_weights["weight"]), False, log_weights.get("up"))
            case Monarch() if "first" in log_weights:
                return cls(None, False, _expand_monarch(**log_weights))
            case CPTransposed() | Dense() | Monarch() | Tucker() | Product():
                return cls(None, isinstance(layer, Tucker), log_weights.get("weight"))
        raise ValueError(
            f"multiply and integrate support only the built-in layers, got {type(layer).__name__}."
        )

    def to_matrix(self, unit_count: int) -> LogMatrix:
        """Return the single sum that a node with one input computes."""
        if self.down is None:
            return create_log_identity(unit_count) if self.up is None else self.up
        (down,) = self.down
        return down if self.up is None else multiply_log_matrices(down, self.up)


def to_log_weights(logits: np.ndarray) -> Float[np.ndarray, "*any input output"]:
    return normalize_logits(np.asarray(logits, np.float64))[0]


def normalize_logits(logits: np.ndarray) -> tuple[np.ndarray, Float[np.ndarray, "*any output"]]:
    """Return the log-softmax over inputs and its normalizer. All-zero columns become uniform."""
    with np.errstate(divide="ignore"):
        normalizer = special.logsumexp(logits, -2, keepdims=True)
    is_zero = normalizer == -np.inf
    log_weights = logits - np.where(is_zero, 0, normalizer)
    return np.where(is_zero, -np.log(logits.shape[-2]), log_weights), normalizer.squeeze(-2)


def multiply_log_matrices(left: LogMatrix, right: LogMatrix) -> LogMatrix:
    """Return `log(exp(left) @ exp(right))` for entries of at most 0, without underflow."""
    with np.errstate(divide="ignore"):
        product = np.log(np.exp(left) @ np.exp(right))
    is_inexact = product < _MIN_EXACT_LOG
    if is_inexact.any():
        is_inexact &= np.isfinite(left).astype(float) @ np.isfinite(right) > 0
        for row in np.flatnonzero(is_inexact.any(1)):
            columns = is_inexact[row]
            product[row, columns] = special.logsumexp(left[row, :, None] + right[:, columns], 0)
    return product


def compute_log_kronecker(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `log(kron(exp(left), exp(right)))`."""
    odd_axes, even_axes = range(1, 2 * left.ndim, 2), range(0, 2 * left.ndim, 2)
    product = np.expand_dims(left, tuple(odd_axes)) + np.expand_dims(right, tuple(even_axes))
    return product.reshape(np.multiply(left.shape, right.shape))


def _expand_monarch(first: LogMatrix, second: LogMatrix) -> LogMatrix:
    """Return the dense form of `Semiring.monarch`, in which one path joins each pair of units."""
    p, q = len(first), len(second)
    return (first.reshape(p, q, p, 1) + second.reshape(q, p, q)).reshape(p * q, p * q)


def create_log_identity(unit_count: int) -> LogMatrix:
    return np.where(np.eye(unit_count, dtype=bool), 0.0, -np.inf)
