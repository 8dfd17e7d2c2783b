"""A linear primitive that multiplies axes of an array by sparse matrices.

As a primitive, its transpose is also made of gathers. XLA's scatters are far slower.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Shaped
from scipy import sparse

from fnlib.jaxprs.axis_rules import map_other_axes
from fnlib.jaxprs.boundary import boundary
from fnlib.jaxprs.linear import create_linear_primitive
from fnlib.jaxprs.primitives import Category, register_primitives
from fnlib.kernels.resize.cpu import select_two_axis_kernel
from fnlib.kernels.resize.reference import resample_axis
from fnlib.kernels.resize.weights import AxisResampling, is_selection

type Axes = tuple[int, ...]
type Resamplings = tuple[AxisResampling, ...]
type Matrices = dict[int, sparse.csr_array]


def resample_axes(x: Any, passes: dict[int, AxisResampling]) -> Shaped[Array, "..."]:
    """Resize each axis in `passes`, in that order."""
    if not passes:
        return x
    resamplings = tuple(passes.values())
    return _resample_p.bind(x, axes=tuple(passes), resamplings=resamplings, transposed=False)


def _apply_resamplings(x: Any, *, axes: Axes, resamplings: Resamplings, transposed: bool) -> Any:
    matrices = {axis: r.create_matrix() for axis, r in zip(axes, resamplings, strict=True)}
    if transposed:
        matrices = {axis: matrix.T.tocsr() for axis, matrix in matrices.items()}
    sharding = jax.typeof(x).sharding
    multiply = functools.partial(_multiply_axes, matrices, sharding.mesh.empty)
    if explicit_axes := sharding.mesh.explicit_axes:
        # Sharded types cannot be propagated through the reshapes and gathers, but XLA can do it.
        return jax.sharding.auto_axes(multiply, axes=explicit_axes, out_sharding=sharding)(x)
    return multiply(x)


def _multiply_axes(matrices: Matrices, is_unsharded: bool, x: Any) -> Shaped[Array, "..."]:
    shape = [matrices[axis].shape[0] if axis in matrices else n for axis, n in enumerate(x.shape)]
    if all(map(_is_repetition, matrices.values())):
        return _repeat_samples(x, shape)

    first_axis = min(matrices)
    is_static = is_unsharded and all(isinstance(length, int) for length in x.shape)
    is_image = is_static and set(matrices) == {first_axis, first_axis + 1}

    def multiply(x: Any, is_cpu: bool) -> Any:
        if is_image and x.dtype in ("float32", "float64"):
            leading, trailing = x.shape[:first_axis], x.shape[first_axis + 2 :]
            height, width = x.shape[first_axis : first_axis + 2]
            image_shape = math.prod(leading), height, width, math.prod(trailing)
            vertical, horizontal = matrices[first_axis], matrices[first_axis + 1]
            allow_tiling = is_cpu and next(iter(matrices)) == first_axis
            if kernel := select_two_axis_kernel(image_shape, vertical, horizontal, allow_tiling):
                return kernel(x.reshape(image_shape)).reshape(shape)
        for axis, matrix in matrices.items():
            x = resample_axis(x, axis, matrix)
        return x

    if not is_image:
        return multiply(x, is_cpu=False)
    return lax.platform_dependent(
        x, cpu=lambda x: multiply(x, is_cpu=True), default=lambda x: multiply(x, is_cpu=False)
    )


def _is_repetition(matrix: sparse.csr_array) -> bool:
    output_length, input_length = matrix.shape
    repeated = np.arange(input_length).repeat(output_length // input_length)
    return is_selection(matrix) and np.array_equal(matrix.indices, repeated)


def _repeat_samples(x: Any, shape: Sequence[Any]) -> Shaped[Array, "..."]:
    """Repeat each sample along each axis, up to `shape`."""
    repeats = [1 if old == new else new // old for old, new in zip(x.shape, shape, strict=True)]
    interleaved = [length for pair in zip(x.shape, repeats, strict=True) for length in pair]
    return boundary(lax.broadcast_in_dim(x, interleaved, range(0, 2 * x.ndim, 2))).reshape(shape)


def _compute_shape(
    shape: tuple[int, ...], *, axes: Axes, resamplings: Resamplings, transposed: bool
) -> tuple[int, ...]:
    lengths = [r.input_length if transposed else r.output_length for r in resamplings]
    return tuple((dict(enumerate(shape)) | dict(zip(axes, lengths, strict=True))).values())


def _transpose_params(*, axes: Axes, resamplings: Resamplings, transposed: bool) -> dict[str, Any]:
    return {"axes": axes[::-1], "resamplings": resamplings[::-1], "transposed": not transposed}


def _batch_params(batch_axis: int, *, axes: Axes, **params: Any) -> dict[str, Any]:
    return {**params, "axes": tuple(axis + (batch_axis <= axis) for axis in axes)}


_resample_p = create_linear_primitive(
    "resample",
    _apply_resamplings,
    shape=_compute_shape,
    transposed=_transpose_params,
    batched=_batch_params,
)
register_primitives(_resample_p.name, Category.KERNEL, map_other_axes("axes"))
