"""The forward pass and flow pass of a deep forest of `CPTransposed` nodes on scaled probabilities.

Node `i` multiplies its external input by its children's messages, and sends its parent the message
`product @ weights[i]`, divided by the product's row maximum. Two drivers share that arithmetic:
one kernel sequence per level for accelerators, and a loop over a few nodes at a time, which
compiles quickly at any depth and keeps a CPU's working set in its cache.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from fnlib.circuits._model.fold_plan import Recurrence
from fnlib.circuits._model.indexing import PADDING, take
from fnlib.circuits._model.recurrence import find_step_bounds
from fnlib.circuits._nodes.scaled import ScaledValues, compute_row_max, rescale_sums
from fnlib.jaxprs.boundary import boundary
from fnlib.tuning import current_platform

_MAX_UNROLLED_DEPTH = 128

type Values = Float[Array, "node batch unit"]
type Matrices = Float[Array, "node unit unit"]
type RowMaxima = Float[Array, "node batch"]


def is_forest(recurrence: Recurrence) -> bool:
    """Return whether each fold has exactly one reader, inside the stage or outside it."""
    reads = np.append(recurrence.children[recurrence.children != PADDING], recurrence.exported)
    return len(reads) == len(recurrence.children)


def should_unroll(recurrence: Recurrence) -> bool:
    return current_platform().name != "cpu" and len(recurrence.level_sizes) <= _MAX_UNROLLED_DEPTH


def run_tree_pass(
    recurrence: Recurrence,
    inputs: ScaledValues,
    weights: Matrices,
    precision: lax.PrecisionLike,
    lane_count: int,
) -> ScaledValues:
    """Return the values of the roots. Only first-order reverse-mode derivatives are defined.

    Args:
        recurrence: A forest.
        inputs: The product of each node's external inputs.
        weights: Normalized weights, in the dtype of `inputs.values`.
        precision: The precision of matrix products.
        lane_count: The maximum number of nodes per iteration of the loop driver.
    """
    driver_type = _LevelDriver if should_unroll(recurrence) else _LoopDriver
    driver = driver_type(recurrence, precision, lane_count)
    values, row_maxima = _run_driver(driver, inputs.values, weights)
    # Scale factors commute with sums and products, so each root collects those of its tree.
    log_scales = inputs.log_scale + jnp.log(lax.stop_gradient(row_maxima))
    is_descendant = jnp.asarray(driver.find_roots()) == recurrence.exported[:, None]
    log_scale = jnp.matmul(is_descendant.astype(log_scales.dtype), log_scales, precision="highest")
    return ScaledValues(values, log_scale)


@dataclasses.dataclass(frozen=True, eq=False)
class _TreeDriver:
    recurrence: Recurrence
    precision: lax.PrecisionLike
    lane_count: int

    def run_forward(self, inputs: Values, weights: Matrices) -> tuple[PyTree, PyTree]:
        """Return the roots' messages with all row maxima, and the residuals of `run_backward`."""
        raise NotImplementedError

    def run_backward(self, residuals: PyTree, root_flows: Values) -> tuple[Values, Matrices]:
        """Return the flows through the external inputs, and the gradient of the weights."""
        raise NotImplementedError

    @functools.cached_property
    def children(self) -> Int[np.ndarray, "node child"]:
        return compact_indices(self.recurrence.children)

    @functools.cached_property
    def parents(self) -> Int[np.ndarray, " node"]:
        parents = np.full(len(self.children), PADDING, np.int32)
        nodes, positions = np.nonzero(self.children != PADDING)
        parents[self.children[nodes, positions]] = nodes
        return parents

    def find_roots(self) -> Int[np.ndarray, " node"]:
        roots = np.arange(len(self.parents), dtype=np.int32)
        for node in np.flatnonzero(self.parents != PADDING)[::-1]:
            roots[node] = roots[self.parents[node]]
        return roots

    def multiply_messages(self, inputs: Values, messages: Iterable[Values]) -> Values:
        dtype = jnp.promote_types(inputs.dtype, jnp.float32)
        return functools.reduce(jnp.multiply, messages, inputs.astype(dtype)).astype(inputs.dtype)

    def sum_products(self, products: Values, weights: Matrices) -> tuple[Values, RowMaxima]:
        return jnp.matmul(products, weights, precision=self.precision), compute_row_max(products)

    def propagate_flows(
        self, parent_flows: Values, products: Values, sums: Values, weights: Matrices
    ) -> tuple[Values, Matrices]:
        ratios = (parent_flows / sums).astype(products.dtype)
        flows = products * jnp.einsum("nbo,nio->nbi", ratios, weights, precision=self.precision)
        return flows, jnp.einsum("nbi,nbo->nio", products, ratios, precision=self.precision)


class _LevelDriver(_TreeDriver):
    """Evaluates each level with one elementwise kernel and one batched matrix product."""

    @functools.cached_property
    def levels(self) -> list[slice]:
        bounds = [0, *itertools.accumulate(self.recurrence.level_sizes)]
        return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]

    def run_forward(self, inputs: Values, weights: Matrices) -> tuple[PyTree, PyTree]:
        # Otherwise XLA normalizes each level's weights in a kernel of its own.
        weights = boundary(weights)
        residuals, row_maxima, messages, offset = [], [], inputs, 0
        for level in self.levels:
            children = compact_indices(self.children[level]).T
            children = np.where(children == PADDING, PADDING, children - offset)
            factors = (take(messages, indices, fill_value=1) for indices in children)
            products = self.multiply_messages(inputs[level], factors)
            sums, row_max = self.sum_products(products, weights[level])
            messages, offset = rescale_sums(sums, row_max), level.start
            residuals.append((products, sums, weights[level]))
            row_maxima.append(row_max)
        return (messages.astype(inputs.dtype), jnp.concatenate(row_maxima)), residuals

    def run_backward(self, residuals: PyTree, root_flows: Values) -> tuple[Values, Matrices]:
        results, flows = [], root_flows
        for level, level_residuals in zip(self.levels[::-1], residuals[::-1], strict=True):
            parent_flows = take(flows, self.parents[level] - level.stop) if results else flows
            flows, gradient = self.propagate_flows(parent_flows, *level_residuals)
            results.append((flows, gradient))
        return jax.tree.map(lambda *levels: jnp.concatenate(levels), *results[::-1])


class _LevelWindow(NamedTuple):
    """Consecutive nodes, of which only those that are ready are written."""

    start: Int[Array | np.ndarray, "*step"]
    nodes: Int[Array | np.ndarray, "*step lane"]
    is_ready: Bool[Array | np.ndarray, "*step lane"]

    def read(self, array: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, self.start, len(self.nodes))

    def write(self, array: Array, values: Array) -> Array:
        is_ready = jnp.expand_dims(self.is_ready, range(1, array.ndim))
        values = jnp.where(is_ready, values, self.read(array))
        return lax.dynamic_update_slice_in_dim(array, values, self.start, 0)


class _LoopDriver(_TreeDriver):
    """Evaluates a window of consecutive nodes per iteration, and updates the arrays in place."""

    @functools.cached_property
    def window_size(self) -> int:
        mean_level_size = len(self.children) // len(self.recurrence.level_sizes)
        return max(1, min(self.lane_count, mean_level_size))

    @functools.cached_property
    def steps(self) -> _LevelWindow:
        bounds = find_step_bounds(self.recurrence, self.window_size)
        starts = np.minimum(bounds[:-1], len(self.children) - self.window_size)
        nodes = starts[:, None] + np.arange(self.window_size, dtype=np.int32)
        return _LevelWindow(
            starts, nodes, (bounds[:-1, None] <= nodes) & (nodes < bounds[1:, None])
        )

    def run_forward(self, inputs: Values, weights: Matrices) -> tuple[PyTree, PyTree]:
        # The extra last message is the multiplicative identity, which replaces `PADDING`.
        children = np.where(self.children == PADDING, len(inputs), self.children).astype(np.int32)

        def run_step(state: PyTree, step: PyTree) -> tuple[PyTree, None]:
            window, children = step
            factors = (_gather_nodes(state[1], indices) for indices in children.T)
            products = self.multiply_messages(window.read(state[0]), factors)
            sums, row_max = self.sum_products(products, window.read(weights))
            messages = rescale_sums(sums, row_max).astype(inputs.dtype)
            return jax.tree.map(window.write, state, (products, messages, row_max)), None

        messages = jnp.ones_like(inputs, shape=(len(inputs) + 1, *inputs.shape[1:]))
        row_maxima = jnp.ones(inputs.shape[:2], jnp.promote_types(inputs.dtype, jnp.float32))
        steps = self.steps, children[self.steps.nodes]
        (products, messages, row_maxima), _ = lax.scan(
            run_step, (inputs, messages, row_maxima), steps
        )
        roots = take(messages, self.recurrence.exported)
        return (roots, row_maxima), (products, weights, messages, row_maxima)

    def run_backward(self, residuals: PyTree, root_flows: Values) -> tuple[Values, Matrices]:
        products, weights, messages, row_maxima = residuals
        root_indices = np.maximum(np.arange(len(products)) - self.recurrence.exported[0], 0)

        def run_step(state: PyTree, step: PyTree) -> tuple[PyTree, None]:
            window, parents, root_indices = step
            parent_flows = jnp.where(
                (parents == PADDING)[:, None, None],
                _gather_nodes(root_flows, root_indices),
                _gather_nodes(state[0], jnp.maximum(parents, 0)),
            )
            sums = window.read(messages) * window.read(row_maxima)[..., None]
            products, weights = map(window.read, state)
            results = self.propagate_flows(parent_flows, products, sums, weights)
            return jax.tree.map(window.write, state, results), None

        # Each node's flows overwrite its products, and its gradient overwrites its weights.
        nodes = self.steps.nodes
        steps = self.steps, self.parents[nodes], root_indices[nodes].astype(np.int32)
        return lax.scan(run_step, (products, weights), steps, reverse=True)[0]


def compact_indices(indices: Int[np.ndarray, "row column"]) -> Int[np.ndarray, "row column"]:
    """Move `PADDING` to the end of each row, and drop the columns that hold nothing else."""
    is_padding = indices == PADDING
    compacted = np.take_along_axis(indices, np.argsort(is_padding, 1, stable=True), 1)
    return compacted[:, : (~is_padding).sum(1).max()]


def _gather_nodes(values: Values, indices: Int[Array, " node"]) -> Values:
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run_driver(driver: _TreeDriver, inputs: Values, weights: Matrices) -> tuple[Values, RowMaxima]:
    return driver.run_forward(inputs, weights)[0]


_run_driver.defvjp(
    lambda driver, inputs, weights: driver.run_forward(inputs, weights),
    lambda driver, residuals, cotangents: driver.run_backward(residuals, cotangents[0]),
)
