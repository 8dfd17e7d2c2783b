"""The ways to run a traced program. All of this code executes in the worker process."""

import dataclasses
import functools
import heapq
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fnlib import jaxprs
from fnlib.bisector._function.comparison import compute_distance, to_numpy
from fnlib.bisector._function.equation_cache import EquationCache
from fnlib.bisector._function.float64 import cast_value, evaluate_eagerly, evaluate_in_float64
from fnlib.bisector._function.perturbation import MATMUL_PRIMITIVES, RoundingPerturbation
from fnlib.bisector._function.stepper import Segment, Stepper
from fnlib.bisector._kernels import format_kernels
from fnlib.bisector._options import (
    FORCE_RECOMPILATION,
    MATMUL_PRECISION,
    CompilerOptions,
    create_dump_options,
    list_dumped_passes,
)
from fnlib.jaxprs import ClosedJaxpr, Hook, JaxprEqn, hlo, jax_internals

_CULPRIT_SCOPE = "fnlib_culprit"
# A smaller mean relative change does not indicate an ill-conditioned operation.
_MIN_SENSITIVITY = 1e-4


@dataclasses.dataclass(frozen=True)
class Variant:
    """One way to compile the entire program."""

    options: CompilerOptions = dataclasses.field(default_factory=dict)
    pickled_jaxpr: bytes | None = dataclasses.field(default=None, repr=False)
    """A modified program with the same inputs and outputs."""

    def __hash__(self) -> int:
        return hash((*self.options.items(), self.pickled_jaxpr))


class Runner:
    """A traced program and its inputs.

    Args:
        jaxpr: The program as `jit` would compile it.
        inlined_jaxpr: The same program with its calls inlined. Windows index its equations.
        inputs: The flat arguments.
        mesh: The mesh that was set when the program was traced.
        is_small: Whether all intermediate values fit in memory at once.
        returns_numpy: Whether to convert outputs, for a caller that must not initialize JAX.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        inlined_jaxpr: ClosedJaxpr,
        inputs: Sequence[Any],
        mesh: jax.sharding.Mesh,
        is_small: bool = False,
        returns_numpy: bool = False,
    ) -> None:
        if not mesh.empty:
            jax.set_mesh(mesh)
        self._jaxpr, self._inlined_jaxpr, self._inputs = jaxpr, inlined_jaxpr, inputs
        self._convert_outputs = to_numpy if returns_numpy else list
        self._donated_indices = _find_donated_indices(jaxpr)
        self._trip_counts: dict[int, int] | None = None
        self._get_lowered = functools.cache(self._lower_program)
        self._cache = EquationCache() if is_small else None

    def run_jitted(self, variant: Variant) -> list[Any]:
        """Run the program as one executable."""
        executable = self._compile_program(variant)
        inputs = [
            jax.device_put(x, may_alias=False) if index in self._donated_indices else x
            for index, x in enumerate(self._inputs)
        ]
        return self._convert_outputs(executable(*inputs))

    def run_window(self, window: range, options: CompilerOptions) -> list[Any]:
        """Run the program with only the equations in `window` compiled together."""
        return self._run_stepper(self._create_stepper(window, _create_segment_runner(options)))

    def run_eagerly(self, progress_file: Path) -> list[Any]:
        """Run the program op by op. `progress_file` receives the running equation's index."""
        progress = np.memmap(progress_file, np.int64, "w+", shape=1)

        def run_equation(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
            progress[0] = stepper.equation_index
            outputs = jax.block_until_ready(evaluate_eagerly(eqn, inputs))
            if self._cache:
                self._cache.store_equation(eqn, inputs, outputs)
            return outputs

        stepper = Stepper(hook=run_equation)
        self._trip_counts = stepper.trip_counts
        return self._run_stepper(stepper)

    def run_in_float64(self, start: int = 0) -> list[np.ndarray]:
        """Run op by op, with the equations from index `start` on in float64."""
        return to_numpy(self._evaluate_in_float64(start))

    def run_in_mixed_precision(self, start: int) -> list[Any]:
        """Return the result of `run_in_float64` in the program's own output dtypes."""
        outputs = zip(self._evaluate_in_float64(start), self._inlined_jaxpr.outvars, strict=True)
        rounded = [cast_value(output, atom, promote=False) for output, atom in outputs]
        return self._convert_outputs(jax.device_put(rounded))

    def run_perturbed(self, seed: int) -> list[np.ndarray]:
        """Run op by op with other rounding errors."""
        hook = RoundingPerturbation(seed, jax.default_backend())
        stepper = Stepper(hook=hook, expected_trip_counts=self._trip_counts)
        return to_numpy(self._run_stepper(stepper))

    def find_ill_conditioned_equations(self, count: int) -> list[int]:
        """Return the indices of up to `count` equations that amplify rounding errors the most."""
        perturbation = RoundingPerturbation(0, jax.default_backend())
        evaluate = self._cache.evaluate_equation if self._cache else evaluate_eagerly
        sensitivities: dict[int, float] = {}

        def run_equation(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
            outputs, index = evaluate(eqn, inputs), stepper.equation_index
            sensitivity = perturbation.measure_sensitivity(eqn, inputs, outputs)
            if sensitivity > sensitivities.get(index, _MIN_SENSITIVITY):
                sensitivities[index] = sensitivity
            return outputs

        stepper = Stepper(hook=run_equation)
        self._run_stepper(stepper)
        return heapq.nlargest(count, sensitivities, key=sensitivities.__getitem__)

    def list_passes(self, window: range | None) -> list[str]:
        """List the passes that change the program, or the last segment of `window`."""
        with tempfile.TemporaryDirectory(prefix="fnlib-") as directory:
            options = create_dump_options(directory)
            if window is None:
                self._compile_program(Variant(options))
            else:
                segment, args = self._find_last_segment(window)
                _jit_segment(segment, options).lower(*args).compile()
            return list_dumped_passes(directory)

    def describe_kernels(
        self, window: range, options: CompilerOptions, include_producers: bool
    ) -> tuple[str, str | None]:
        """Return the kernels around the last equation of `window`, and the name of its fusion."""
        segment, args = self._find_last_segment(window)
        bind = _select_hook(options)

        def mark_culprit(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
            if eqn is not segment.eqns[-1]:
                return bind(eqn, inputs)
            with jax.named_scope(_CULPRIT_SCOPE):
                return bind(eqn, inputs)

        def is_culprit(instruction: hlo.Instruction) -> bool:
            return _CULPRIT_SCOPE in instruction.op_name

        compiled = _jit_segment(segment, options, mark_culprit).lower(*args).compile()
        module = hlo.parse_module(compiled.as_text())
        names = (f.name for f in module.fusions() if any(map(is_culprit, module.body(f))))
        listing = format_kernels(module, is_culprit, include_producers=include_producers)
        return listing, next(names, None)

    def export_window(self, window: range, is_crash: bool) -> tuple[list[str], list[np.ndarray]]:
        """Return StableHLO for the last segment of `window`, smallest first, and failing inputs.

        The modules contain no source locations.
        """
        segment, args = (self._find_last_segment if is_crash else self._find_worst_call)(window)
        minimal_segment = dataclasses.replace(segment, outputs=segment.eqns[-1].outvars)

        def export_segment(part: Segment) -> str:
            def main(*args: Any) -> list[Any]:
                return part.evaluate(*args)

            # JAX would otherwise turn large constants into additional parameters.
            with jax_internals.config.embedded_constants_max_bytes(sys.maxsize):
                return jax.jit(main, keep_unused=True).lower(*args).as_text()

        modules = dict.fromkeys(map(export_segment, (minimal_segment, segment)))
        return list(modules), to_numpy(jax.device_put(args))

    def run_reproducer(self, script: str) -> bool:
        """Return whether the reproducer `script` shows its fault."""
        namespace: dict[str, Any] = {"__name__": "reproducer"}
        exec(script, namespace)
        return namespace["has_mismatch"]()

    def _run_stepper(self, stepper: Stepper) -> list[Any]:
        return self._convert_outputs(stepper.run(self._inlined_jaxpr, self._inputs))

    def _lower_program(self, pickled_jaxpr: bytes | None, hook: Hook) -> Any:
        jaxpr = pickle.loads(pickled_jaxpr) if pickled_jaxpr else self._jaxpr
        function = functools.partial(jaxprs.evaluate_jaxpr, jaxpr, hook=hook)
        return jax.jit(function, donate_argnums=self._donated_indices).lower(*self._inputs)

    def _compile_program(self, variant: Variant) -> Any:
        lowered = self._get_lowered(variant.pickled_jaxpr, _select_hook(variant.options))
        return lowered.compile(_get_xla_options(variant.options))

    def _create_stepper(
        self, window: range, run_segment: Callable[[Segment, list[Any]], list[Any]]
    ) -> Stepper:
        if (cache := self._cache) is None:
            return Stepper(window, run_segment)

        def run_cached_segment(segment: Segment, args: list[Any]) -> list[Any]:
            return list(map(cache.deduplicate_value, segment.outputs, run_segment(segment, args)))

        return Stepper(window, run_cached_segment, cache.evaluate_equation)

    def _evaluate_in_float64(self, start: int) -> list[Any]:
        def run_equation(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
            return evaluate_in_float64(eqn, inputs, promote=stepper.equation_index >= start)

        stepper = Stepper(hook=run_equation, expected_trip_counts=self._trip_counts)
        inputs = jax.device_put(list(self._inputs))  # Rounds 64-bit inputs, as `jit` does.
        with jax.enable_x64(True):
            return stepper.run(self._inlined_jaxpr, inputs)

    def _visit_last_segment(
        self, window: range, visit: Callable[[Segment, list[Any], list[Any]], None]
    ) -> None:
        """Run op by op, and call `visit(segment, args, outputs)` whenever the segment has run."""

        def run_segment(segment: Segment, args: list[Any]) -> list[Any]:
            outputs = Stepper().run(jax.make_jaxpr(segment.evaluate)(*args), args)
            if segment.stop == window.stop:
                visit(segment, args, outputs)
            return outputs

        self._create_stepper(window, run_segment).run(self._inlined_jaxpr, self._inputs)

    def _find_last_segment(self, window: range) -> tuple[Segment, list[Any]]:
        """Return the segment that ends `window`, and the arguments of its first call."""
        first_args = {}
        self._visit_last_segment(window, lambda part, args, _: first_args.setdefault(part, args))
        return next(iter(first_args.items()))

    def _find_worst_call(self, window: range) -> tuple[Segment, list[Any]]:
        """Return the last segment and its arguments in the iteration with the largest error."""
        run_segment = _create_segment_runner({})
        max_error, worst_call = -1.0, None

        def compare_call(segment: Segment, args: list[Any], eager_outputs: list[Any]) -> None:
            nonlocal max_error, worst_call
            actual, expected = to_numpy(run_segment(segment, args)), to_numpy(eager_outputs)
            errors = map(compute_distance, actual, expected)
            if (error := max((x.max(initial=0) for x in errors), default=0)) > max_error:
                max_error, worst_call = error, (segment, args)

        self._visit_last_segment(window, compare_call)
        assert worst_call is not None
        return worst_call


@jaxprs.apply_recursively
def _bind_at_highest_precision(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    # A precision that is neither None nor a pair is an algorithm that the user chose.
    if eqn.primitive.name in MATMUL_PRIMITIVES and isinstance(
        eqn.params["precision"], tuple | None
    ):
        return jaxprs.bind_equation(eqn, inputs, precision=(jax.lax.Precision.HIGHEST,) * 2)
    return jaxprs.bind_equation(eqn, inputs)


def _select_hook(options: CompilerOptions) -> Hook:
    return _bind_at_highest_precision if MATMUL_PRECISION in options else jaxprs.bind_equation


def _get_xla_options(options: CompilerOptions) -> CompilerOptions:
    return FORCE_RECOMPILATION | {k: v for k, v in options.items() if k != MATMUL_PRECISION}


def _jit_segment(segment: Segment, options: CompilerOptions, hook: Hook | None = None) -> Any:
    function = functools.partial(segment.evaluate, hook=hook or _select_hook(options))
    # Inside a `shard_map` the jit is nested, where JAX rejects any option.
    return jax.jit(function, compiler_options=_get_xla_options(options) if options else None)


def _create_segment_runner(options: CompilerOptions) -> Callable[[Segment, list[Any]], list[Any]]:
    get_jitted = functools.cache(functools.partial(_jit_segment, options=options))
    return lambda segment, args: get_jitted(segment)(*args)


def _find_donated_indices(jaxpr: ClosedJaxpr) -> tuple[int, ...]:
    """Return the inputs that the program donates, if it is a single call of `jit`."""
    if len(jaxpr.eqns) != 1:
        return ()
    pairs = zip(jaxpr.eqns[0].invars, jaxpr.eqns[0].params.get("donated_invars", ()), strict=False)
    donated_atoms = [atom for atom, is_donated in pairs if is_donated]
    return tuple(index for index, var in enumerate(jaxpr.invars) if var in donated_atoms)
