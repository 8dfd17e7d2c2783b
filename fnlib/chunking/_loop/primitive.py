"""A primitive that defers the execution strategy of a job until its program is lowered.

Every outer `vmap` and `grad` has been applied by then, so the strategy sees the final computation.
The `sample` parameter exposes the job's body to tools that walk jaxprs.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fnlib.chunking._loop.job import Job
from fnlib.jaxprs import ClosedJaxpr, JaxprEqn, jax_internals, walk_equations
from fnlib.jaxprs.effects import has_only_debug_effects
from fnlib.jaxprs.meshes import (
    UNSHARDED_PARAM_RULES,
    disable_mesh,
    get_mesh,
    reshard_like,
    to_unsharded_aval,
)
from fnlib.jaxprs.primitives import Category, register_primitives

_SHARDING_PRIMITIVES = {"sharding_constraint", "shard_map", "custom_partitioning"}


class _ChunkedPrimitive(Primitive):
    multiple_results = True

    def is_high(self, *avals: Any, **params: Any) -> bool:
        # High-level primitives in the body are expanded when the strategy's result is lowered.
        return False


chunked_p = _ChunkedPrimitive("chunked")


def defer_job(job: Job, operands: Sequence[Any]) -> list[Any]:
    """Return the results of `job`, whose strategy runs when the enclosing program is lowered."""
    return chunked_p.bind(*operands, **get_job_params(job))


def get_job_params(job: Job) -> dict[str, Any]:
    """Return the parameters of an equation that evaluates `job`."""
    return {"job": job, "sample": job.sample}


def get_job(eqn: JaxprEqn) -> Job | None:
    """Return the job that `eqn` evaluates, or None for another primitive."""
    return eqn.params["job"] if eqn.primitive is chunked_p else None


def can_defer(program: ClosedJaxpr) -> bool:
    """Return whether `program` can be recomputed, and compiled apart from its caller."""
    return has_only_debug_effects(program) and not jax.sharding.get_abstract_mesh().manual_axes


def _lower_job(ctx: mlir.LoweringRuleContext, *values: Any, job: Job, sample: ClosedJaxpr) -> Any:
    module = ctx.module_context
    devices = getattr(module.axis_context, "device_assignment", None) or ()
    # An exported program cannot call back into Python to be partitioned.
    if len(devices) < 2 or module.lowering_parameters.for_export:
        devices = ()
    has_mesh = not get_mesh([*ctx.avals_in, *ctx.avals_out]).empty
    if not (devices or has_mesh) or any(_find_unpartitionable(sample)):
        return mlir.lower_fun(job.execute)(ctx, *values)
    execute = functools.partial(job.to_unsharded().execute, devices=devices)
    unsharded_ctx = ctx.replace(
        avals_in=list(map(to_unsharded_aval, ctx.avals_in)),
        avals_out=list(map(to_unsharded_aval, ctx.avals_out)),
    )
    with disable_mesh():
        results = mlir.lower_fun(lambda *operands: execute(*operands))(unsharded_ctx, *values)
    return [
        jax_internals.mlir.lower_with_sharding_in_types(ctx, result, aval)
        for result, aval in zip(results, ctx.avals_out, strict=True)
    ]


def _find_unpartitionable(program: ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Yield the sharding constraints and callbacks, which custom partitioning cannot lower."""
    for eqn, _ in walk_equations(program):
        if eqn.primitive.name in _SHARDING_PRIMITIVES or "callback" in eqn.params or eqn.effects:
            yield eqn


def _compute_jvp(primals: Any, tangents: Any, *, job: Job, sample: ClosedJaxpr) -> Any:
    # The tangents are a separate job, so the only residuals of a backward pass are the operands.
    results = defer_job(job, primals)
    inputs = [
        index
        for index, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and _is_inexact(primals[index])
    ]
    outputs = [index for index, result in enumerate(results) if inputs and _is_inexact(result)]
    result_tangents = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if outputs:
        operands = [*primals, *(tangents[index] for index in inputs)]
        nonzero = defer_job(job.to_tangent(inputs, outputs), operands)
        for index, tangent in zip(outputs, nonzero, strict=True):
            result_tangents[index] = tangent
    return results, result_tangents


def _transpose_job(cotangents: Any, *operands: Any, job: Job, sample: ClosedJaxpr) -> list[Any]:
    inputs = [index for index, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    outputs = [index for index, value in enumerate(cotangents) if type(value) is not ad.Zero]
    operand_cotangents: list[Any] = [None] * len(operands)
    if outputs:
        known = [operand for operand in operands if not ad.is_undefined_primal(operand)]
        known += [cotangents[index] for index in outputs]
        nonzero = defer_job(job.to_transposed(inputs, outputs), known)
        for index, cotangent in zip(inputs, nonzero, strict=True):
            operand_cotangents[index] = reshard_like(cotangent, operands[index].aval)
    return operand_cotangents


def _batch_job(axis_data: Any, operands: Any, axes: Any, *, job: Job, sample: ClosedJaxpr) -> Any:
    is_mapped = [axis is not None for axis in axes]
    if not any(is_mapped):
        return defer_job(job, operands), [None] * len(job.out_avals)
    pairs = zip(operands, axes, strict=True)
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    batched = job.to_batched(is_mapped, axis_data.size, [jax.typeof(x) for x in operands])
    return defer_job(batched, operands), [0] * len(job.out_avals)


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)


chunked_p.def_impl(lambda *operands, job, sample: job.execute(*operands))
chunked_p.def_effectful_abstract_eval(lambda *_, job, sample: (list(job.out_avals), sample.effects))
mlir.register_lowering(chunked_p, _lower_job)
jax_internals.dispatch.prim_requires_devices_during_lowering.add(chunked_p)
ad.primitive_jvps[chunked_p] = _compute_jvp
ad.primitive_transposes[chunked_p] = _transpose_job
batching.fancy_primitive_batchers[chunked_p] = _batch_job
register_primitives(chunked_p.name, Category.HIGHER_ORDER)
UNSHARDED_PARAM_RULES[chunked_p.name] = lambda eqn: get_job_params(eqn.params["job"].to_unsharded())
# JAX's caches would otherwise retain each job, with its constants and executables.
jax_internals.util.weakref_cache_key_types.add(Job)
