"""Execute a jaxpr on generated inputs, without printing, tuning or looping forever."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnlib._common import is_prng_key
from fnlib.chunking._loop.blocks import Block
from fnlib.chunking._loop.loop import run_loop
from fnlib.chunking._loop.primitive import get_job
from fnlib.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    Literal,
    apply_recursively,
    bind_equation,
    evaluate_jaxpr,
    get_subjaxprs,
    walk_equations,
)
from fnlib.jaxprs.effects import is_logging_equation
from fnlib.jaxprs.meshes import evaluate_unsharded, get_mesh, to_unsharded_aval

_NOISE_PERIOD = 65_521  # A prime, so that the rows of a tiled array differ.
_FLOAT_SCALES = {"normal": 1, "weights": 0.3, "large": 1e3, "nan": math.nan}
_PRODUCTS = ("dot_general", "conv_general_dilated")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_INTEGER_LIMITS = {"positive": 2, "large": 128}


def generate_array(rng: np.random.Generator, aval: Any, distribution: str) -> Any:
    """Return a random array. `distribution` is "positive" or a key of `_FLOAT_SCALES`."""
    if is_prng_key(aval):
        key = jax.random.key(rng.integers(2**31), impl=aval.dtype._impl)
        return jax.random.split(key, aval.shape)
    count = min(_NOISE_PERIOD, math.prod(aval.shape))
    if not jnp.issubdtype(aval.dtype, jnp.inexact):
        limit = 2 if aval.dtype == jnp.bool_ else _INTEGER_LIMITS.get(distribution, 4)
        values = rng.integers(limit, size=count)
    elif distribution == "positive":
        values = rng.uniform(0.1, 0.9, count)
    else:
        values = _FLOAT_SCALES[distribution] * rng.standard_normal(count)
    if jnp.issubdtype(aval.dtype, jnp.complexfloating):
        values = values + 1j * rng.permutation(values)
    return np.resize(values.astype(aval.dtype), aval.shape)


def find_thresholds(program: ClosedJaxpr) -> list[float]:
    """Return values at and beyond the constants that `program` compares, such as sentinels."""
    constants = {
        float(atom.val)
        for eqn, _ in walk_equations(program)
        if eqn.primitive.name in _COMPARISONS or get_subjaxprs(eqn)
        for atom in eqn.invars
        if isinstance(atom, Literal) and not np.ndim(atom.val) and np.isrealobj(atom.val)
    }
    return sorted({factor * x for x in constants if not math.isnan(x) for factor in (1, 2)})


def insert_thresholds(rng: np.random.Generator, array: Any, thresholds: Sequence[float]) -> Any:
    """Replace a random half of the elements of `array` with those `thresholds` that fit it."""
    if is_prng_key(array) or array.dtype == np.bool_:
        return array
    if jnp.issubdtype(array.dtype, jnp.integer):
        limits = jnp.iinfo(array.dtype)
        thresholds = [x for x in thresholds if limits.min <= x < limits.max]
    if not thresholds:
        return array
    replacements = rng.choice(thresholds, array.shape).astype(array.dtype)
    return np.where(rng.random(array.shape) < 0.5, replacements, array)


def evaluate_sandboxed(
    program: ClosedJaxpr,
    args: Sequence[Any],
    trip_limit: int,
    observe: Callable[[JaxprEqn, list[Any]], None],
) -> list[Any]:
    """Evaluate `program` on one device, and stop each `while_loop` after `trip_limit` iterations.

    `observe` is called with each equation and its operands.
    """

    def bind_sandboxed(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        observe(eqn, inputs)
        if is_logging_equation(eqn):
            return []
        if eqn.primitive.name == "while":
            return _bind_bounded_while(eqn, inputs, trip_limit)
        if eqn.primitive.name in _PRODUCTS and eqn.params["precision"] is None:
            # A GPU's default precision varies between kernels by more than any useful tolerance.
            return bind_equation(eqn, inputs, precision=(jax.lax.Precision.HIGHEST,) * 2)
        if (job := get_job(eqn)) is None:
            return bind_equation(eqn, inputs)

        def evaluate_block(block: Block, *chunks: Any) -> list[Any]:
            outputs = evaluate_sandboxed(job.trace_block(block), chunks, trip_limit, observe)
            return list(map(jnp.asarray, outputs))

        return run_loop(dataclasses.replace(job, body=evaluate_block), job.blocks[-1], inputs)

    if not get_mesh(program.in_avals).empty:
        trace_unsharded = jax.make_jaxpr(functools.partial(evaluate_unsharded, program))
        program = trace_unsharded(*map(to_unsharded_aval, program.in_avals))
    return evaluate_jaxpr(program, *args, hook=apply_recursively(bind_sandboxed))


def _bind_bounded_while(eqn: JaxprEqn, inputs: list[Any], trip_limit: int) -> list[Any]:
    cond, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    counter = jnp.zeros(cond.out_avals[0].shape, "int32")  # A batched predicate has a shape.

    def apply_cond(*args: Any) -> Any:
        return evaluate_jaxpr(cond, *args[:-1])[0] & (args[-1] < trip_limit)

    def apply_body(*args: Any) -> list[Any]:
        return [*evaluate_jaxpr(body, *args[:-1]), args[-1] + 1]

    cond_jaxpr = jax.make_jaxpr(apply_cond)(*cond.in_avals, counter)
    body_jaxpr = jax.make_jaxpr(apply_body)(*body.in_avals, counter)
    return bind_equation(eqn, [*inputs, counter], cond_jaxpr=cond_jaxpr, body_jaxpr=body_jaxpr)[:-1]
