"""The working memory of an entire program."""

import functools

import jax

from fnlib.chunking._loop.primitive import can_defer
from fnlib.jaxprs import ClosedJaxpr, evaluate_jaxpr, walk_equations
from fnlib.jaxprs.liveness import estimate_peak_bytes, get_nbytes
from fnlib.tuning import (
    Choice,
    Tuner,
    default_device,
    format_bytes,
    outside_any_trace,
    program_digest,
    working_memory,
)

ESTIMATE_SAFETY_FACTOR = 4
"""The factor by which compiled memory is assumed not to exceed an estimate from shapes."""
_PRODUCTS = ("dot_general", "conv_general_dilated")


def compute_program_memory(program: ClosedJaxpr, budget: int, tuner: Tuner) -> int:
    """Return the compiled working memory of `program`, or an estimate if far below `budget`."""
    estimate = estimate_peak_bytes(program)
    if not can_defer(program):
        return max(0, estimate - sum(map(get_nbytes, program.out_avals)))
    if ESTIMATE_SAFETY_FACTOR * estimate + _get_max_product_operand_bytes(program) <= budget:
        return estimate

    def compile_program() -> Choice:
        with outside_any_trace():
            lowered = jax.jit(functools.partial(evaluate_jaxpr, program)).lower(*program.in_avals)
            memory = working_memory(lowered.compile())
        return Choice("program memory", f"needs {format_bytes(memory)}", memory)

    key = "memory", program_digest(program), default_device().device_kind
    return tuner.choose(key, compile_program).memory or 0


def _get_max_product_operand_bytes(program: ClosedJaxpr) -> int:
    """A library may copy an operand of a product, even if that is an input of the program."""
    products = (eqn for eqn, _ in walk_equations(program) if eqn.primitive.name in _PRODUCTS)
    return max((get_nbytes(var.aval) for eqn in products for var in eqn.invars), default=0)
