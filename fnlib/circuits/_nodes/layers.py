"""Layers, which compute a region's units from those of its child regions."""

import abc
import functools
import math
from typing import final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Inexact

from fnlib._common import check_integer
from fnlib.circuits._nodes.inputs import Shapes, Weights
from fnlib.circuits._nodes.semirings import Semiring

Inputs = Inexact[Array, "arity batch unit"]
Outputs = Inexact[Array, "batch output"]


class Layer(eqx.Module):
    """Define a type of layer. Its fields are hashable settings, never parameters.

    A subclass implements `shapes` and `apply` for one node, and applies only the semiring's
    operations to its inputs. It then supports folding and every query.
    """

    @abc.abstractmethod
    def shapes(self, arity: int, units: int, outputs: int) -> Shapes:
        """Return the shape of each parameter of a node with `arity` inputs of `units` units."""

    @abc.abstractmethod
    def apply(self, semiring: Semiring, weights: Weights, x: Inputs) -> Outputs:
        """Compute one node's value."""

    @property
    def ends_in_sum(self) -> bool:
        """Whether `outputs` may differ from `units`. If not, the root gets a `Dense` on top."""
        return False

    def neutral(self, semiring: Semiring) -> float | None:
        """Return the identity input, if there is one. It lets folds differ in arity."""
        return None

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Return a parameter's value before training."""
        return rng.standard_normal(shape, np.float32)

    def __call__(
        self, semiring: Semiring, weights: Weights, x: Inexact[Array, "fold arity batch unit"]
    ) -> Inexact[Array, "fold batch output"]:
        """Compute the values of many nodes. Each parameter has a leading fold axis."""
        return jax.vmap(functools.partial(semiring.node, self.apply))(weights, x)


@final
class CP(Layer):
    """Apply a separate dense sum to each input, and multiply the results.

    Args:
        rank: If given, the sums have this many units, and a final sum expands their product.
    """

    rank: int | None = eqx.field(
        static=True, default=None, converter=lambda r: r if r is None else check_integer("rank", r)
    )

    @property
    def ends_in_sum(self) -> bool:
        return self.rank is not None

    def shapes(self, arity: int, units: int, outputs: int) -> Shapes:
        if self.rank is None:
            return {"weight": (arity, units, outputs)}
        return {"weight": (arity, units, self.rank), "up": (self.rank, outputs)}

    def apply(self, semiring: Semiring, weights: Weights, x: Inputs) -> Outputs:
        product = semiring.product(semiring.dense(x, weights["weight"]))
        return product if self.rank is None else semiring.dense(product, weights["up"])


@final
class CPTransposed(Layer):
    """Multiply the inputs, and apply one dense sum."""

    @property
    def ends_in_sum(self) -> bool:
        return True

    def neutral(self, semiring: Semiring) -> float:
        # No weight belongs to an individual input, so padding needs no weight.
        return semiring.one

    def shapes(self, arity: int, units: int, outputs: int) -> Shapes:
        return {"weight": (units, outputs)}

    def apply(self, semiring: Semiring, weights: Weights, x: Inputs) -> Outputs:
        return semiring.dense(semiring.product(x), weights["weight"])


@final
class Monarch(Layer):
    """Multiply the inputs, and apply a sum with a Monarch matrix (Zhang et al., 2025).

    The units form a p x q grid that is as square as possible. One sum mixes each column, and a
    second each row. Every output depends on every input, with `units * (p + q)` weights in place of
    `units ** 2`. A prime number of units saves nothing. The root has an ordinary dense sum.
    """

    @property
    def ends_in_sum(self) -> bool:
        return True

    def neutral(self, semiring: Semiring) -> float:
        return semiring.one

    def shapes(self, arity: int, units: int, outputs: int) -> Shapes:
        if outputs != units:
            return {"weight": (units, outputs)}
        p = next(size for size in range(math.isqrt(units), 0, -1) if units % size == 0)
        return {"first": (p, units), "second": (units // p, units)}

    def apply(self, semiring: Semiring, weights: Weights, x: Inputs) -> Outputs:
        if "weight" in weights:
            return semiring.dense(semiring.product(x), weights["weight"])
        return semiring.monarch(semiring.product(x), weights["first"], weights["second"])


@final
class Tucker(Layer):
    """Apply a dense sum to all `units ** arity` products of one unit from each input."""

    @property
    def ends_in_sum(self) -> bool:
        return True

    def shapes(self, arity: int, units: int, outputs: int) -> Shapes:
        return {"weight": (units**arity, outputs)}

    def apply(self, semiring: Semiring, weights: Weights, x: Inputs) -> Outputs:
        return semiring.tucker(x, weights["weight"])


@final
class Product(Layer):
    """Multiply the inputs, unit by unit. It combines the variables of a leaf region."""

    def neutral(self, semiring: Semiring) -> float:
        return semiring.one

    def shapes(self, arity: int, units: int, outputs: int) -> Shapes:
        return {}

    def apply(self, semiring: Semiring, weights: Weights, x: Inputs) -> Outputs:
        return semiring.product(x)


@final
class Mixing(Layer):
    """Average the inputs with weights, unit by unit. It combines the partitions of a region."""

    def neutral(self, semiring: Semiring) -> float:
        return semiring.zero

    def shapes(self, arity: int, units: int, outputs: int) -> Shapes:
        return {"weight": (arity, units)}

    def apply(self, semiring: Semiring, weights: Weights, x: Inputs) -> Outputs:
        return semiring.mix(x, weights["weight"])


@final
class Dense(Layer):
    """Apply a dense sum to one input. It maps the root's units to the circuit's outputs."""

    @property
    def ends_in_sum(self) -> bool:
        return True

    def shapes(self, arity: int, units: int, outputs: int) -> Shapes:
        return {"weight": (units, outputs)}

    def apply(self, semiring: Semiring, weights: Weights, x: Inputs) -> Outputs:
        return semiring.dense(semiring.product(x), weights["weight"])


BUILT_IN_LAYERS = (CP, CPTransposed, Dense, Mixing, Monarch, Product, Tucker)
