"""The table of primitive properties, and queries on equations that read it.

The table classifies every primitive of the supported JAX versions. A package that defines a
primitive adds it with `register_primitives`. Any other primitive is treated as opaque.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

from fnlib._common import is_prng_key
from fnlib.jaxprs import CALL_PRIMITIVES, Atom, ClosedJaxpr, JaxprEqn, get_body
from fnlib.jaxprs import axis_rules as rules
from fnlib.jaxprs.avals import get_shape, get_size

TRANSCENDENTAL_COST = 8
"""The cost of a division or a transcendental function, in additions."""


class Category(enum.Enum):
    """What a primitive does with the elements of its operands."""

    ELEMENTWISE = enum.auto()
    IDENTITY = enum.auto()
    """Each result has the value of the operand at the same index."""
    MOVEMENT = enum.auto()
    """Creates, rearranges or repeats elements, with static indices."""
    REDUCTION = enum.auto()
    """Reductions, windowed reductions and cumulative reductions."""
    INDEXING = enum.auto()
    """Reads or writes elements at dynamic indices, or reinterprets their bytes."""
    KERNEL = enum.auto()
    """A compute-bound operation, such as a matrix product, sort or factorization."""
    RANDOM = enum.auto()
    COLLECTIVE = enum.auto()
    HIGHER_ORDER = enum.auto()
    """Evaluates the jaxprs in its parameters."""
    OPAQUE = enum.auto()
    """Nothing is known about how its results depend on its operands."""


@dataclasses.dataclass(frozen=True)
class PrimitiveProperties:
    """One row of the table.

    Attributes:
        category: What the primitive does.
        axis_rule: Lists the axes along which it can be sliced.
        cost: The additions per element, if XLA computes it inside a fused elementwise loop.
    """

    category: Category
    axis_rule: rules.AxisRule | None = None
    cost: int | None = None


@dataclasses.dataclass(frozen=True)
class AxisMapping:
    """One way to evaluate an equation slice by slice.

    Attributes:
        inputs: For each operand, the axis that is sliced, or None if it is not sliced.
        outputs: For each result, the axis along which slices are concatenated, or the reduction
            that combines them, such as "sum". In a reduced scatter, every slice also contributes
            the first operand.
    """

    inputs: tuple[int | None, ...]
    outputs: tuple[int | str, ...]


_TABLE: dict[str, PrimitiveProperties] = {}
_UNREGISTERED = PrimitiveProperties(Category.OPAQUE)
_CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})


def register_primitives(
    names: str, category: Category, axis_rule: rules.AxisRule | None = None, cost: int | None = None
) -> None:
    """Add the primitives in the whitespace-separated `names` to the table."""
    _TABLE.update(dict.fromkeys(names.split(), PrimitiveProperties(category, axis_rule, cost)))


def is_registered(name: str) -> bool:
    """Return whether the table classifies the primitive called `name`."""
    return name in _TABLE


def get_properties(eqn: JaxprEqn) -> PrimitiveProperties:
    """Return the table's row for the primitive of `eqn`."""
    return _TABLE.get(eqn.primitive.name, _UNREGISTERED)


def get_axis_mappings(eqn: JaxprEqn) -> list[AxisMapping]:
    """Return the ways in which `eqn` can be evaluated slice by slice."""
    rule = get_properties(eqn).axis_rule
    if rule is None or not eqn.outvars or mixes_batched_keys(eqn):
        return []
    return [
        AxisMapping(tuple(map(_to_builtin, inputs)), (_to_builtin(output),) * len(eqn.outvars))
        for inputs, output in rule(eqn)
    ]


def get_sliced_params(eqn: JaxprEqn, mapping: AxisMapping, shape: Sequence[int]) -> dict[str, Any]:
    """Return the parameters that change when the first result of `eqn` is sliced to `shape`."""
    name, axis, result_axis = eqn.primitive.name, mapping.inputs[0], mapping.outputs[0]
    if name in ("broadcast_in_dim", "reshape"):
        return {"shape" if name == "broadcast_in_dim" else "new_sizes": tuple(shape)}
    if name in ("slice", "dynamic_slice", "gather") and axis is not None:
        parameter = "limit_indices" if name == "slice" else "slice_sizes"
        sizes = list(eqn.params[parameter])
        if sizes[axis] == get_shape(eqn.invars[0])[axis] and isinstance(result_axis, int):
            sizes[axis] = shape[result_axis]
        return {parameter: tuple(sizes)}
    return {}


def get_callee(eqn: JaxprEqn) -> tuple[ClosedJaxpr, list[int]] | None:
    """If `eqn` evaluates one jaxpr once, return that jaxpr and the indices of its operands."""
    name, indices = eqn.primitive.name, list(range(len(eqn.invars)))
    if name in CALL_PRIMITIVES or name in ("composite", "custom_vmap_call", "xla_metadata_call"):
        return get_body(eqn), indices
    if name == "custom_linear_solve":
        counts = eqn.params["const_lengths"]
        start = counts.matvec + counts.vecmat
        solve_consts = indices[start : start + counts.solve]
        return eqn.params["jaxprs"].solve, solve_consts + indices[sum(counts) :]
    return None


def is_rbg_key(aval: Any) -> bool:
    """Return whether `aval` is an "rbg" or "unsafe_rbg" key, whose values depend on its batch."""
    return is_prng_key(aval) and "rbg" in str(aval.dtype)


def mixes_batched_keys(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` draws from "rbg" keys, for which JAX uses a batch's first key only."""
    is_draw = get_properties(eqn).category is Category.RANDOM
    return is_draw and bool(eqn.invars) and is_rbg_key(eqn.invars[0].aval)


def get_elementwise_cost(eqn: JaxprEqn) -> int | None:
    """Return the additions per element, or None unless `eqn` is a fusible elementwise operation.

    A function with a custom derivative, such as `relu`, counts if its body is elementwise.
    """
    if eqn.primitive.name not in _CUSTOM_DERIVATIVES or len(eqn.outvars) != 1:
        return get_properties(eqn).cost
    shape = get_shape(eqn.outvars[0])
    if any(get_shape(atom) != shape and get_size(atom) != 1 for atom in eqn.invars):
        return None
    inner_eqns = [inner for inner in get_body(eqn).eqns if not _is_scalar_broadcast(inner)]
    costs = [get_elementwise_cost(inner) for inner in inner_eqns]
    return None if None in costs else sum(filter(None, costs))


def is_loop_fusible(eqn: JaxprEqn) -> bool:
    """Return whether XLA computes `eqn` inside the loop of its consumer."""
    if any(get_size(atom) == 0 for atom in (*eqn.invars, *eqn.outvars)):
        return False
    is_movement = get_properties(eqn).category is Category.MOVEMENT
    return is_movement or get_elementwise_cost(eqn) is not None


def fuses_operands(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` has its own loop, inside which XLA may compute its operands."""
    return get_properties(eqn).category in (Category.REDUCTION, Category.INDEXING)


def repeats_operand(eqn: JaxprEqn, operand: Atom) -> bool:
    """Return whether `eqn` reads each element of `operand` more than once."""
    broadcasts = eqn.primitive.name in ("broadcast_in_dim", "tile") or get_elementwise_cost(eqn)
    return bool(broadcasts) and get_size(operand) != get_size(eqn.outvars[0])


def is_reshape(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` preserves all elements and their order."""
    name = eqn.primitive.name
    if name == "broadcast_in_dim":
        return get_size(eqn.invars[0]) == get_size(eqn.outvars[0])
    return name == "squeeze" or (name == "reshape" and eqn.params["dimensions"] is None)


def _to_builtin(axis: Any) -> Any:
    """Convert the NumPy integers that batching rules leave in parameters."""
    return axis if axis is None or isinstance(axis, str) else int(axis)


def _is_scalar_broadcast(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "broadcast_in_dim" and get_size(eqn.invars[0]) == 1


register_primitives(
    """abs add add_any and ceil clamp clz complex conj convert_element_type copy eq eq_to floor fma
    fmuladd ge gt imag integer_pow is_finite le le_to lt lt_to max min mul mulhi ne neg nextafter
    not one_minus_square or population_count real reduce_precision round select_n shift_left
    shift_right_arithmetic shift_right_logical sign square stop_gradient sub xor""",
    Category.ELEMENTWISE,
    rules.map_elementwise,
    cost=1,
)
register_primitives(
    """acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    cbrt cos cosh cospi digamma div erf erf_inv erfc exp exp2 exp2m1 expm1 lgamma log log1p log2
    log2p1 logistic polynomial pow rem rsqrt sin sinh sinpi sqrt tan tanh tanpi""",
    Category.ELEMENTWISE,
    rules.map_elementwise,
    cost=TRANSCENDENTAL_COST,
)
register_primitives(
    """igamma igamma_grad_a igammac philox2x32 philox4x32 polygamma random_clone random_gamma_grad
    random_seed regularized_incomplete_beta threefry2x32 threefry4x32 zeta""",
    Category.ELEMENTWISE,
    rules.map_elementwise,
)
register_primitives(
    "random_wrap random_unwrap from_edtype to_edtype", Category.ELEMENTWISE, rules.map_common_axes
)
register_primitives(
    "name optimization_barrier pvary stage xla_metadata_value",
    Category.IDENTITY,
    rules.map_equal_shapes,
)
register_primitives(
    """device_put layout_constraint preduced reduced_vary_cast reduced_vary_cast_p relayout reshard
    sharding_constraint vary_unreduced_cast vary_unreduced_cast_p with_memory_space_constraint""",
    Category.IDENTITY,
)

register_primitives("iota", Category.MOVEMENT)
register_primitives("broadcast_in_dim", Category.MOVEMENT, rules.map_broadcast)
register_primitives("concatenate", Category.MOVEMENT, rules.map_other_axes("dimension"))
register_primitives("pad slice tile", Category.MOVEMENT, rules.map_unchanged_axes)
register_primitives("reshape", Category.MOVEMENT, rules.map_reshape)
register_primitives("rev", Category.MOVEMENT, rules.map_other_axes("dimensions"))
register_primitives("split", Category.MOVEMENT, rules.map_other_axes("axis"))
register_primitives("squeeze", Category.MOVEMENT, rules.map_retained_axes("dimensions"))
register_primitives("stack", Category.MOVEMENT, rules.map_stack)
register_primitives("transpose", Category.MOVEMENT, rules.map_transpose)
register_primitives("unstack", Category.MOVEMENT, rules.map_retained_axes("axis"))

for _reduction in ("sum", "prod", "max", "min", "and", "or"):
    register_primitives(
        f"reduce_{_reduction}", Category.REDUCTION, rules.map_retained_axes("axes", _reduction)
    )
register_primitives("argmax argmin reduce_xor", Category.REDUCTION, rules.map_retained_axes("axes"))
register_primitives("reduce", Category.REDUCTION, rules.map_retained_axes("dimensions"))
register_primitives(
    "cumlogsumexp cummax cummin cumprod cumsum", Category.REDUCTION, rules.map_other_axes("axis")
)
register_primitives(
    """reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter select_and_scatter_add""",
    Category.REDUCTION,
    rules.map_unchanged_axes,
)

register_primitives("bitcast_convert_type", Category.INDEXING, rules.map_common_axes)
register_primitives(
    "dynamic_slice dynamic_update_slice", Category.INDEXING, rules.map_unchanged_axes
)
register_primitives("gather", Category.INDEXING, rules.map_gather)
register_primitives("scatter", Category.INDEXING, rules.map_scatter(None))
register_primitives("scatter-add scatter-sub", Category.INDEXING, rules.map_scatter("sum"))
register_primitives("scatter-mul", Category.INDEXING, rules.map_scatter("prod"))
register_primitives("scatter-max", Category.INDEXING, rules.map_scatter("max"))
register_primitives("scatter-min", Category.INDEXING, rules.map_scatter("min"))

register_primitives("approx_top_k", Category.KERNEL, rules.map_other_axes("reduction_dimension"))
register_primitives("conv_general_dilated", Category.KERNEL, rules.map_convolution)
register_primitives("dot_general", Category.KERNEL, rules.map_dot_general)
register_primitives("fft", Category.KERNEL, rules.map_fft)
register_primitives("sort", Category.KERNEL, rules.map_other_axes("dimension"))
register_primitives("top_k", Category.KERNEL, rules.map_other_axes("axis"))
register_primitives("triangular_solve", Category.KERNEL, rules.map_triangular_solve)
register_primitives(
    """cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr
    schur svd symmetric_product tridiagonal""",
    Category.KERNEL,
    rules.map_batch_axes(2),
)
register_primitives(
    "lu_pivots_to_permutation tridiagonal_solve", Category.KERNEL, rules.map_batch_axes(1)
)

register_primitives("random_fold_in", Category.RANDOM, rules.map_elementwise)
register_primitives(
    "random_bits random_gamma random_poisson random_split raw_bits",
    Category.RANDOM,
    rules.map_batch_axes(0),
)
register_primitives("rng_bit_generator rng_uniform", Category.RANDOM)

register_primitives(
    """pbroadcast pmax pmin ppermute psum psum_invariant pxor unreduced_pmax unreduced_pmin
    unreduced_psum""",
    Category.COLLECTIVE,
    rules.map_equal_shapes,
)
register_primitives(
    "all_gather all_gather_invariant all_gather_reduced", Category.COLLECTIVE, rules.map_all_gather
)
register_primitives(
    "all_to_all", Category.COLLECTIVE, rules.map_collective("split_axis", "concat_axis")
)
register_primitives(
    "reduce_scatter", Category.COLLECTIVE, rules.map_collective("scatter_dimension")
)
register_primitives(
    """all_gather_done all_gather_reduced_start all_gather_start all_to_all_done
    all_to_all_start axis_index pbroadcast_dynamic pmax_scatter pmin_scatter ppermute_done
    ppermute_start precv psend psum_done psum_invariant_start ragged_all_to_all
    reduce_scatter_done reduce_scatter_start unreduced_reduce_scatter""",
    Category.COLLECTIVE,
)

register_primitives(" ".join(CALL_PRIMITIVES), Category.HIGHER_ORDER)
register_primitives(
    """composite cond custom_linear_solve custom_vmap_call scan shard_map while
    xla_metadata_call""",
    Category.HIGHER_ORDER,
)

register_primitives(
    """accum_grad_in_ref addupdate after_all broadcast_to call_exported call_hi_primitive
    call_hi_primitive_linearized check create_linear create_token cudnn_fusion
    custom_jvp_call_jaxpr custom_lin custom_partitioning dce_sink debug_callback debug_print
    dim_as_value dimension_size dot_general_ext dot_product_attention_bwd
    dot_product_attention_bwd_wrapper dot_product_attention_fp8_bwd
    dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd
    dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd
    dot_product_attention_fwd_wrapper dynamic_update_slice_async_done
    dynamic_update_slice_async_start empty empty2 empty_ref ffi_call free_ref freeze get
    inspect_sharding io_callback iota_2x32_shape linear_call new_ref pin platform_index
    program_order pure_callback ragged_dot_general remat_opt run_state scaled_dot scaled_matmul
    scaled_matmul_wrapper shape_assertion swap tie unpin unreachable zeros_like""",
    Category.OPAQUE,
)
