"""Compute outputs that read the same arrays in one loop.

XLA:CPU emits one loop for each output, so the three results of an Adam update read the gradient
and the moments up to three times. Its only kernel with several outputs is a variadic reduction. So
each output is padded with an identity element along a new axis of length 2, and all are reduced
together. LLVM unrolls that axis and removes the padding, which leaves a plain vectorized loop.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jaxtyping import Array

from fnlib.fusion._rewrites.loops import get_operands
from fnlib.fusion._rewrites.substitutions import MAX_SHORT_AXIS
from fnlib.jaxprs import ClosedJaxpr, JaxprEqn, Var, evaluate_jaxpr
from fnlib.jaxprs.avals import get_dtype, get_shape, get_size, is_sharded
from fnlib.jaxprs.primitives import get_elementwise_cost, is_loop_fusible, is_reshape

_MIN_ELEMENTS = 2**16
# Every output and input of a loop is a stream, of which a cache set holds about this many.
_MAX_SIBLINGS = 4
_MAX_TRACKED_SOURCES = 16


def fuse_sibling_outputs(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Return `jaxpr` with one loop for each group of siblings, or the same object if it has none.

    Such a loop cannot overwrite its inputs, so XLA would copy a donated argument or a loop's carry.
    """
    groups = list(_find_sibling_groups(jaxpr))
    if not groups:
        return jaxpr

    def compute_outputs(*args: Any) -> list[Any]:
        outputs = evaluate_jaxpr(jaxpr, *args)
        values = {v: x for v, x in zip(jaxpr.outvars, outputs, strict=True) if isinstance(v, Var)}
        for group in groups:
            values |= zip(group, _materialize_together([values[v] for v in group]), strict=True)
        pairs = zip(jaxpr.outvars, outputs, strict=True)
        return [values[atom] if isinstance(atom, Var) else x for atom, x in pairs]

    return jax.make_jaxpr(compute_outputs)(*jaxpr.in_avals)


def _find_sibling_groups(jaxpr: ClosedJaxpr) -> Iterator[list[Var]]:
    """Yield elementwise outputs of one shape, each of which shares an array with an earlier one."""
    # An output that another kernel reads is materialized before that kernel, by its own loop.
    read_by_kernel: set[Var] = set()
    for eqn in reversed(jaxpr.eqns):
        if not is_loop_fusible(eqn) or not read_by_kernel.isdisjoint(eqn.outvars):
            read_by_kernel.update(get_operands(eqn))
    sources: dict[Var, list[Var]] = {}  # The full-size arrays that each value's loop reads.
    permuted: set[Var] = set()  # A joint loop with transposed or sliced operands is not vectorized.
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "broadcast_in_dim":
            sources[eqn.outvars[0]] = []
        elif not is_loop_fusible(eqn):
            continue
        elif not permuted.isdisjoint(get_operands(eqn)) or not (
            get_elementwise_cost(eqn) or is_reshape(eqn)
        ):
            permuted.update(eqn.outvars)
        elif _is_large_elementwise(eqn):
            operands = (v for v in get_operands(eqn) if get_shape(v) == get_shape(eqn.outvars[0]))
            arrays = dict.fromkeys(x for var in operands for x in sources.get(var, [var]))
            if len(arrays) <= _MAX_TRACKED_SOURCES:
                sources[eqn.outvars[0]] = list(arrays)
    groups: dict[Var, list[Var]] = collections.defaultdict(list)  # By their first output.
    readers: dict[Var, Var] = {}  # For each array, the latest group that reads it.
    for output in dict.fromkeys(var for var in jaxpr.outvars if isinstance(var, Var)):
        if sources.get(output) and output not in read_by_kernel and _has_identity(output):
            keys = (readers[var] for var in sources[output] if var in readers)
            key = next((key for key in keys if len(groups[key]) < _MAX_SIBLINGS), output)
            groups[key].append(output)
            readers |= dict.fromkeys(sources[output], key)
    return (group for group in groups.values() if len(group) > 1)


def _is_large_elementwise(eqn: JaxprEqn) -> bool:
    if get_elementwise_cost(eqn) is None or len(eqn.outvars) != 1 or is_sharded(eqn.outvars[0]):
        return False
    size = get_size(eqn.outvars[0])
    is_large = isinstance(size, int) and size >= _MIN_ELEMENTS
    return is_large and get_shape(eqn.outvars[0])[-1] > MAX_SHORT_AXIS


def _has_identity(value: Var) -> bool:
    """Return whether adding `-0.0` preserves `value`, including its type, at no cost."""
    return (
        get_dtype(value) in (jnp.float32, jnp.float64)
        and not cast(ShapedArray, value.aval).weak_type
    )


@jax.custom_jvp
def _materialize_together(arrays: Sequence[Array]) -> list[Array]:
    """Return `arrays`, which have one shape, as the results of one kernel."""
    rank = arrays[0].ndim
    identities = [np.array(-0.0, x.dtype) for x in arrays]
    widths = [(0, 0, 0)] * rank + [(0, 1, 0)]
    padded = [lax.pad(x[..., None], z, widths) for x, z in zip(arrays, identities, strict=True)]
    return lax.reduce(padded, identities, lambda xs, ys: list(map(lax.add, xs, ys)), (rank,))


@_materialize_together.defjvp
def _differentiate_identity(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    return _materialize_together(*primals), list(*tangents)
