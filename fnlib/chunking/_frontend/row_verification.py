"""Test row independence on generated inputs, where it cannot be proved.

Two properties are tested. The results for many rows must equal those for chunks, up to rounding.
And replacing some rows, also by large values, NaN or the constants that the function compares with,
must leave the other rows unchanged.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from fnlib._common import is_prng_key
from fnlib.chunking._frontend.axis_spec import OutputSpec, RowSignature, Sum
from fnlib.chunking._frontend.row_equation import AlignedEquation
from fnlib.chunking._frontend.row_independence import find_structural_difference
from fnlib.chunking._frontend.sandbox import (
    evaluate_sandboxed,
    find_thresholds,
    generate_array,
    insert_thresholds,
)
from fnlib.jaxprs import ClosedJaxpr, JaxprEqn, convert_consts_to_inputs
from fnlib.jaxprs.effects import has_external_effects
from fnlib.jaxprs.liveness import estimate_peak_bytes, get_nbytes
from fnlib.jaxprs.meshes import disable_mesh
from fnlib.tuning import format_bytes, free_memory, outside_any_trace

_TARGET_BYTES = 2**25
_MAX_VARIANT_BYTES = 2**28
_MAX_VARIANT_COUNT = 3
_MAX_CHUNK_COUNT = 256
_MAX_EQUATION_COUNT = 1000
_MIN_TRIP_LIMIT = 256


class InconclusiveError(Exception):
    """The function could not be tested. The message is a clause that gives the reason."""


def find_size_dependent_output(
    trace: Callable[[int], ClosedJaxpr | None],
    sizes: Sequence[int],
    signature: RowSignature,
    conds: Sequence[AlignedEquation],
) -> OutputSpec | None:
    """Return a result that depends on the chunk size for some generated input, or None.

    Args:
        trace: Returns the jaxpr for a number of rows, or None if the function fails for it.
        sizes: The ascending sizes that have been traced.
        signature: The axes of the call.
        conds: The `cond`s whose branches must all be taken for the test to be conclusive.

    Raises:
        InconclusiveError: If the function cannot be executed, or the inputs do not exercise it.
    """
    programs = {size: program for size in sizes if (program := trace(size)) is not None}
    chunk_size, row_count, reference = _select_sizes(trace, programs, signature.row_count)
    if has_external_effects(reference):
        raise InconclusiveError("fn cannot be tested on generated inputs, because it has effects")
    memory = estimate_peak_bytes(reference) + sum(get_nbytes(v.aval) for v in reference.all_invars)
    if 4 * memory > free_memory():
        raise InconclusiveError(f"testing fn would need {format_bytes(4 * memory)} of memory")
    tested = {chunk_size: programs[chunk_size], row_count: reference}
    # Python code may take another path for some sizes, which must then be tested too.
    for size, program in reversed(programs.items()):
        is_affordable = (
            len(tested) < 2 + _MAX_VARIANT_COUNT
            and len(program.eqns) <= _MAX_EQUATION_COUNT
            and estimate_peak_bytes(program) <= min(_MAX_VARIANT_BYTES, free_memory() // 4)
        )
        differences = (find_structural_difference([program, other]) for other in tested.values())
        if is_affordable and all(difference is not None for difference in differences):
            tested[size] = program
    with outside_any_trace(), disable_mesh(), np.errstate(all="ignore"):
        return _RowTester(signature, tested, row_count, conds).find_dependent_output()


def _select_sizes(
    trace: Callable[[int], ClosedJaxpr | None], programs: Mapping[int, ClosedJaxpr], row_count: int
) -> tuple[int, int, ClosedJaxpr]:
    """Return a small size, and its largest affordable multiple up to `row_count` with its jaxpr."""
    for size in (size for size in programs if size > 1):
        program, largest = programs[size], max(programs)
        extra_equations = len(programs[largest].eqns) - len(program.eqns)
        equations_per_chunk = extra_equations * size / max(1, largest - size)
        count = min(
            -(-row_count // size),
            _MAX_CHUNK_COUNT,
            _TARGET_BYTES // max(1, estimate_peak_bytes(program)),
            int(_MAX_EQUATION_COUNT / max(1, equations_per_chunk)),
        )
        for larger in (max(2, count) * size, *(other for other in programs if other > size)):
            if (reference := trace(larger)) is not None:
                return size, larger, reference
    raise InconclusiveError("fn cannot be traced for two chunk sizes")


class _RowTester:
    """Compares the jaxprs in `programs`, by size, with the one for `row_count` rows."""

    def __init__(
        self,
        signature: RowSignature,
        programs: Mapping[int, ClosedJaxpr],
        row_count: int,
        conds: Sequence[AlignedEquation],
    ) -> None:
        self._input_axes, self._outputs = signature.input_axes, signature.outputs
        self._programs, self._row_count = programs, row_count
        self._rng = np.random.default_rng(0)
        self._generated_consts: dict[int, Any] = {}
        self._distribution = "normal"
        self._thresholds = find_thresholds(programs[row_count])
        self._threshold_distributions = ["thresholds"] if self._thresholds else []
        self._cond_indices = {
            id(eqn.source_info): index for index, cond in enumerate(conds) for eqn in cond.variants
        }
        self._untaken_branches = {
            (index, branch)
            for index in set(self._cond_indices.values())
            for branch in range(len(conds[index].first.params["branches"]))
        }
        options = {"trip_limit": max(_MIN_TRIP_LIMIT, *programs), "observe": self._record_branch}
        self._executables = {
            size: jax.jit(
                functools.partial(evaluate_sandboxed, convert_consts_to_inputs(p), **options)
            )
            for size, p in programs.items()
        }
        self._error: Exception | None = None

    def find_dependent_output(self) -> OutputSpec | None:
        untested = {index for index, output in enumerate(self._outputs) if output.axis is not None}
        for distribution in ("normal", "positive", "large", *self._threshold_distributions):
            self._distribution, self._generated_consts = distribution, {}
            inputs = self._generate_inputs(distribution)
            if (expected := self._execute(self._row_count, inputs)) is None:
                continue
            untested -= {i for i, x in enumerate(expected) if np.isfinite(x).any() or not x.size}
            for size in self._programs:
                if output := self._compare_chunks(size, inputs, expected):
                    return output
            if output := self._compare_perturbed(inputs, expected):
                return output
        if untested and self._error:
            raise InconclusiveError("fn fails on generated inputs") from self._error
        if untested:
            raise InconclusiveError("fn returns no finite value for generated inputs")
        if self._untaken_branches:
            raise InconclusiveError("generated inputs do not reach every branch of its cond")
        return None

    def _compare_chunks(
        self, size: int, inputs: list[Any], expected: list[np.ndarray]
    ) -> OutputSpec | None:
        # The chunks cycle through the rows, and start at row 1 to expose periodic patterns.
        full_count = self._row_count // math.gcd(self._row_count, size)
        rows = np.arange(1, 1 + size * min(full_count, _MAX_CHUNK_COUNT)) % self._row_count
        chunks = []
        for indices in rows.reshape(-1, size):
            chunk_inputs = map(functools.partial(_take_rows, indices), inputs, self._input_axes)
            if (results := self._execute(size, list(chunk_inputs))) is None:
                return None
            chunks.append(results)
        for index, (output, reference) in enumerate(zip(self._outputs, expected, strict=True)):
            parts = [results[index] for results in chunks]
            if output.axis is Sum and len(chunks) == full_count:
                reference = reference * np.asarray(len(rows) // self._row_count).astype(
                    reference.dtype
                )
                actual, scale = np.sum(parts, 0, reference.dtype), np.abs(parts).sum(0)
            elif output.axis is Sum or self._distribution in ("large", "thresholds"):
                continue  # Large inputs amplify the rounding differences between executables.
            else:
                actual = parts[-1] if output.axis is None else np.concatenate(parts, output.axis)
                reference = _take_rows(rows, reference, output.axis)
                scale = np.abs(reference)
            if not _are_close(actual, reference, scale, self._get_tolerance(index)):
                return output
        return None

    def _compare_perturbed(
        self, inputs: list[Any], expected: list[np.ndarray]
    ) -> OutputSpec | None:
        indices = np.arange(self._row_count)
        halves = [indices % 2 == 0, indices < self._row_count // 2]
        masks = [*halves, *(~mask for mask in halves), indices == self._row_count // 3]
        # One executable gives bitwise equal results, unless it uses atomics or another branch.
        repeated = self._execute(self._row_count, inputs) or expected
        is_deterministic = all(
            a.tobytes() == b.tobytes() for a, b in zip(repeated, expected, strict=True)
        )
        distributions = "normal", "large", "nan", *self._threshold_distributions
        others = [self._generate_inputs(name, inputs) for name in distributions]
        for other, mask in itertools.product(others, masks):
            mixed = map(functools.partial(_select_rows, mask), other, inputs, self._input_axes)
            results = self._execute(self._row_count, list(mixed)) or expected
            for index, output in enumerate(self._outputs):
                if isinstance(output.axis, int):
                    pair = results[index], expected[index]
                    actual, reference = (np.compress(~mask, x, output.axis) for x in pair)
                    is_exact = is_deterministic and not self._cond_indices
                    tolerance = 0 if is_exact else self._get_tolerance(index)
                    if not _are_close(actual, reference, np.abs(reference), tolerance):
                        return output
        return None

    def _get_tolerance(self, output_index: int) -> float:
        dtype = self._programs[self._row_count].out_avals[output_index].dtype
        if not jnp.issubdtype(dtype, jnp.inexact):
            return 0
        return math.sqrt(max(float(jnp.finfo(dtype).eps), float(jnp.finfo("float32").eps)))

    def _generate_inputs(self, distribution: str, base: Sequence[Any] = ()) -> list[Any]:
        """Generate all inputs, or new rows for the inputs in `base`."""
        inputs = []
        for index, aval in enumerate(self._programs[self._row_count].in_avals):
            if self._input_axes[index] is not None and distribution == "thresholds":
                normal = generate_array(self._rng, aval, "normal")
                inputs.append(insert_thresholds(self._rng, normal, self._thresholds))
            elif self._input_axes[index] is not None:
                inputs.append(generate_array(self._rng, aval, distribution))
            else:
                inputs.append(base[index] if base else self._generate_shared(aval))
        return inputs

    def _generate_shared(self, aval: Any) -> Any:
        is_positive = self._distribution == "positive"
        return generate_array(self._rng, aval, "positive" if is_positive else "weights")

    def _execute(self, size: int, inputs: Sequence[Any]) -> list[np.ndarray] | None:
        """Return the outputs of the jaxpr for `size` rows, or None if it rejects the inputs."""
        program, consts = self._programs[size], []
        for var, const in zip(program.constvars, program.consts, strict=True):
            if isinstance(const, jax.core.Tracer) and id(const) not in self._generated_consts:
                self._generated_consts[id(const)] = self._generate_shared(var.aval)
            consts.append(self._generated_consts.get(id(const), const))
        try:
            outputs = list(map(_to_numpy, self._executables[size]([*consts, *inputs])))
            if self._cond_indices:
                jax.effects_barrier()
        except Exception as error:  # A callback or a custom kernel may raise any error.
            self._error = error
            return None
        return outputs

    def _record_branch(self, eqn: JaxprEqn, inputs: list[Any]) -> None:
        if (index := self._cond_indices.get(id(eqn.source_info))) is not None:
            jax.debug.callback(lambda i: self._untaken_branches.discard((index, int(i))), inputs[0])


def _take_rows(indices: np.ndarray, array: Any, axis: int | None) -> Any:
    return array if axis is None else array[(*[slice(None)] * axis, indices)]


def _select_rows(mask: np.ndarray, selected: Any, others: Any, axis: int | None) -> Any:
    if axis is None:
        return others
    mask = np.expand_dims(mask, tuple(dim for dim in range(others.ndim) if dim != axis))
    return (jnp if is_prng_key(others) else np).where(mask, selected, others)


def _to_numpy(x: Any) -> np.ndarray:
    x = np.asarray(jax.random.key_data(x) if is_prng_key(x) else x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(float)
    return x.astype(np.uint8) if x.dtype == bool else x


def _are_close(actual: np.ndarray, expected: np.ndarray, scale: np.ndarray, rtol: float) -> bool:
    is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    finite_scales = scale[np.isfinite(scale)]
    typical_scale = finite_scales.mean() if finite_scales.size else 0
    is_close = np.abs(actual - expected) <= rtol * (scale + typical_scale)
    return bool((is_equal | (is_close & np.isfinite(expected))).all())
