"""Reject a function whose result would depend on the chunk size.

Row independence is proved from the primitive table. If the proof has a gap, such as a custom kernel
or a Python loop over the rows, chunk sizes are compared on generated inputs.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnlib.chunking._frontend.axis_spec import OutputSpec, RowSignature, Sum
from fnlib.chunking._frontend.row_independence import RowInterpreter, find_structural_difference
from fnlib.chunking._frontend.row_states import (
    Dependent,
    Problem,
    Rows,
    Shared,
    Site,
    State,
    find_dependence,
)
from fnlib.chunking._frontend.row_verification import (
    InconclusiveError,
    find_size_dependent_output,
)
from fnlib.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    Literal,
    evaluate_jaxpr,
    expand_high_level_primitives,
    format_location,
    get_body,
    walk_equations,
)
from fnlib.jaxprs.avals import get_shape

_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
# These come and go in the jaxpr for one row, as an axis of length 1 needs no broadcast.
_LAYOUT_PRIMITIVES = ("broadcast_in_dim", "reshape", "squeeze")
_HINT = "If the rows are independent, pass check=False."


class UnverifiedRowsError(ValueError):
    """Row independence could be neither proved, nor tested, nor refuted."""


def check_row_independence(
    trace: Callable[[int], ClosedJaxpr],
    programs: Mapping[int, ClosedJaxpr],
    signature: RowSignature,
) -> None:
    """Raise a `ValueError` if a result would depend on the chunk size.

    Args:
        trace: Returns the function's jaxpr for a number of rows.
        programs: The jaxprs for the sizes that the loop may use.
        signature: The axes of the call.
    """
    # A chunk of one row is traced differently, because an axis of length 1 broadcasts.
    sizes = sorted(size for size in programs if size > 1)
    traces = _TraceCache(trace)
    for size in (2, 3, *(2 * size for size in sizes[:1])):
        if len(sizes) < 2 and size not in sizes and traces.get(size) is not None:
            sizes = sorted([*sizes, size])
    if len(sizes) < 2:
        trace(next(size for size in (2, 3) if size not in sizes))  # Raises the error of `fn`.
    gap, conds, is_aligned = _prove_independence(traces, sizes, signature)
    # A Python loop over the rows would make the jaxpr for all rows too large.
    if is_aligned and signature.row_count > sizes[-1] and traces.get(signature.row_count):
        unchunked_gap, _, _ = _prove_independence(
            traces, [sizes[-1], signature.row_count], signature
        )
        gap = unchunked_gap if gap is None else gap
    if gap is None and 1 in programs:
        gap = _find_single_row_difference(traces, sizes)
    if gap is None or min(programs) >= signature.row_count:
        return
    traced_sizes = sorted({*sizes, *programs, *[signature.row_count] * is_aligned})
    try:
        output = find_size_dependent_output(traces.get, traced_sizes, signature, conds)
    except InconclusiveError as error:
        raise UnverifiedRowsError(
            f"The result of fn may depend on the chunk size: {_format_site(gap)} is not known to "
            f"treat rows independently, and {error}. {_HINT}"
        ) from error.__cause__
    if output is not None:
        raise ValueError(
            f"The function's {output.name} would depend on the chunk size: on generated inputs it "
            f"mixes rows or depends on their positions, probably in {_format_site(gap)}. {_HINT}"
        )


def has_custom_derivatives(program: ClosedJaxpr) -> bool:
    """Return whether `program` has a custom derivative rule that is not part of JAX."""
    return any(_list_custom_derivatives(program))


def check_custom_derivatives(
    programs: Mapping[int, tuple[ClosedJaxpr, Sequence[Any], Sequence[int | None]]],
    signature: RowSignature,
    x64: bool,
    differentiated: Sequence[int],
) -> None:
    """Raise a `ValueError` if a derivative would depend on the chunk size.

    Args:
        programs: For several sizes: the jaxpr with its constants as inputs, their values (None for
            a tracer) and their indices among the job's operands.
        signature: The axes of the call.
        x64: JAX's 64-bit mode during the call.
        differentiated: The indices of the job's operands that have tangents.
    """
    first, first_consts, first_indices = programs[min(programs)]
    free_indices = [index for index, const in enumerate(first_consts) if const is None]
    input_axes = [*signature.input_axes, *[None] * len(free_indices)]
    operand_indices = [*range(len(signature.input_axes)), *(first_indices[i] for i in free_indices)]
    inputs = [i for i, index in enumerate(operand_indices) if index in differentiated]
    outputs = [
        i for i, aval in enumerate(first.out_avals) if jnp.issubdtype(aval.dtype, jnp.inexact)
    ]
    is_reverse = "custom_vjp_call" in _list_custom_derivatives(first)

    def trace_derivative(size: int) -> ClosedJaxpr:
        program, consts, _ = programs[size]
        const_avals, avals = program.in_avals[: len(consts)], program.in_avals[len(consts) :]
        avals += [aval for aval, const in zip(const_avals, consts, strict=True) if const is None]

        def compute_derivative(primals: list[Any], tangents: list[Any]) -> Any:
            def evaluate_outputs(*values: Any) -> list[Any]:
                replacements = dict(zip(inputs, values, strict=True))
                arguments = [replacements.get(i, primal) for i, primal in enumerate(primals)]
                free = iter(arguments[len(signature.input_axes) :])
                all_consts = [next(free) if const is None else const for const in consts]
                results = evaluate_jaxpr(
                    program, *all_consts, *arguments[: len(signature.input_axes)]
                )
                return [jnp.asarray(results[index]) for index in outputs]

            values = [primals[index] for index in inputs]
            if is_reverse:
                return jax.vjp(evaluate_outputs, *values)[1](tangents)
            return jax.jvp(evaluate_outputs, values, tangents)[1]

        seeds = (
            [program.out_avals[i] for i in outputs] if is_reverse else [avals[i] for i in inputs]
        )
        return jax.make_jaxpr(compute_derivative)(avals, seeds)

    output_axes = [signature.outputs[index].axis for index in outputs]
    if is_reverse:
        seed_axes = [axis if isinstance(axis, int) else None for axis in output_axes]
        result_axes = [Sum if input_axes[index] is None else input_axes[index] for index in inputs]
    else:
        seed_axes, result_axes = [input_axes[index] for index in inputs], output_axes
    results = [OutputSpec("derivative", axis) for axis in result_axes]
    with jax.enable_x64(x64):
        check_row_independence(
            trace_derivative,
            {size: program for size, (program, _, _) in programs.items()},
            RowSignature([*input_axes, *seed_axes], results, signature.row_count),
        )


class _TraceCache:
    """Traces a function for sizes that the loop may not use, and for which it may fail."""

    def __init__(self, trace: Callable[[int], ClosedJaxpr]) -> None:
        self._trace = trace
        self._programs: dict[int, ClosedJaxpr | None] = {}

    def get(self, size: int) -> ClosedJaxpr | None:
        if size not in self._programs:
            self._programs[size] = None
            with contextlib.suppress(Exception):
                self._programs[size] = expand_high_level_primitives(self._trace(size))
        return self._programs[size]


def _prove_independence(
    traces: _TraceCache, sizes: Sequence[int], signature: RowSignature
) -> tuple[Site | None, list[Any], bool]:
    """Return the proof's first gap, its unproved `cond`s and whether the jaxprs are aligned."""
    programs = [program for program in map(traces.get, sizes) if program is not None]
    if len(programs) < len(sizes):
        return (), [], False
    if (difference := find_structural_difference(programs)) is not None:
        return difference, [], False
    interpreter = RowInterpreter(sizes)
    inputs = [Shared() if axis is None else Rows(axis) for axis in signature.input_axes]
    gap = None
    for output, state in zip(
        signature.outputs, interpreter.interpret(programs, inputs), strict=True
    ):
        if dependence := _find_output_dependence(output, state):
            raise ValueError(
                f"The function's {output.name} would depend on the chunk size: "
                f"{_format_site(dependence.site)} {dependence.problem.value}. {_HINT}"
            )
        expected_type = Rows if isinstance(output.axis, int) else Shared
        if gap is None and (state.assumption is not None or not isinstance(state, expected_type)):
            gap = state.assumption or ()
    return gap, interpreter.unproved_conds, True


def _find_single_row_difference(traces: _TraceCache, sizes: Sequence[int]) -> Site | None:
    """Return where the jaxpr for one row departs from the proved ones, as after `x.squeeze()`."""

    def list_equations(size: int) -> list[JaxprEqn]:
        equations = walk_equations(program) if (program := traces.get(size)) else ()
        return [eqn for eqn, _ in equations if eqn.primitive.name not in _LAYOUT_PRIMITIVES]

    def describe_equation(eqn: JaxprEqn) -> list[Any]:
        literals = [repr(atom.val) for atom in eqn.invars if isinstance(atom, Literal)]
        return [eqn.primitive, [len(get_shape(var)) for var in eqn.outvars], literals]

    for variants in itertools.zip_longest(*map(list_equations, (1, sizes[0], sizes[-1]))):
        # A literal that varies among the proved sizes, such as a row count, may differ here too.
        if None in variants or any(
            single != small and small == large
            for single, small, large in zip(*map(describe_equation, variants), strict=True)
        ):
            return (next(filter(None, variants)),)
    return None


def _find_output_dependence(output: OutputSpec, state: State) -> Dependent | None:
    if isinstance(state, Rows) and state.offset and not state.is_uniform:
        return Dependent(Problem.MIXES_ROWS, state.assumption or ())
    if isinstance(state, Shared) and output.axis is Sum and state.degree != 1 and not state.is_zero:
        return Dependent(Problem.IS_NOT_SUM, state.site)
    if isinstance(state, Shared) and output.axis is None and state.degree != 0:
        return Dependent(Problem.COUNTS_ROWS, state.site)
    return find_dependence([state], ())


def _list_custom_derivatives(program: ClosedJaxpr) -> list[str]:
    return [
        eqn.primitive.name
        for eqn, _ in walk_equations(program)
        if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        and not (get_body(eqn).debug_info.func_filename or "").startswith(_JAX_DIRECTORY)
    ]


def _format_site(site: Site) -> str:
    if not site:
        return "a constant"
    return f"the {site[-1].primitive.name}{format_location(site[-1], site[:-1])}"
