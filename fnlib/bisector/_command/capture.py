"""Save the call of a jitted function that differs most between the two sides of a boundary."""

import contextlib
import dataclasses
import functools
import itertools
import math
import pickle
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
from jax.core import ShapedArray

from fnlib import jaxprs
from fnlib._common import write_atomically
from fnlib.bisector._command.config import CompilationConfig
from fnlib.bisector._function.captured_call import CapturedCall
from fnlib.bisector._function.comparison import Leaves, compute_distance, compute_scale, to_numpy
from fnlib.bisector._function.program import TracedProgram
from fnlib.bisector._function.worker import WorkerSpec
from fnlib.jaxprs import ClosedJaxpr, SourceLine

_CRASHED_CALL_FILE, _WORST_CALL_FILE = "crashed_call.pickle", "worst_call.pickle"


def load_captured_call(directory: Path) -> CapturedCall | None:
    """Load the call that crashed, or else the one with the largest error, if there is one."""
    for path in (directory / _CRASHED_CALL_FILE, directory / _WORST_CALL_FILE):
        if path.exists():
            return pickle.loads(path.read_bytes())
    return None


@dataclasses.dataclass(frozen=True)
class LoweredFunction:
    """A jitted function, and how its executable takes arguments.

    Indices count from the end, because JAX passes large constants as leading arguments.
    """

    jaxpr: ClosedJaxpr
    input_indices: Sequence[int]
    donated_indices: Sequence[int]
    has_refs: bool

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Read the arguments of JAX's `lower_sharding_computation`."""
        jaxpr = arguments["closed_jaxpr"]
        indices = range(-len(jaxpr.invars), 0)
        has_refs = not all(
            isinstance(v.aval, ShapedArray) for v in (*jaxpr.constvars, *jaxpr.invars)
        )
        if "kept_var_idx" in arguments:  # From jax 0.12, unused inputs and refs are already gone.
            argument_count = len(arguments["all_args_info"].in_avals)
            indices = [index - argument_count for index in sorted(arguments["kept_var_idx"])]
            has_refs = arguments["mut"] is not None
        donated_indices = list(itertools.compress(indices, arguments["donated_invars"]))
        return cls(jaxpr, indices, donated_indices, has_refs)


class CallRecorder:
    """Replaces an executable: runs its good and its bad version, and returns the bad outputs.

    The program therefore follows the same trajectory as in a bad run.

    Args:
        config: Says where and when calls are saved.
        function: The jitted function.
        call_good: The executable on the good side of the boundary.
        compile_bad: Compiles the executable on the bad side, which may crash.
        report_errors: A context manager that logs and suppresses exceptions.
    """

    def __init__(
        self,
        config: CompilationConfig,
        function: LoweredFunction,
        call_good: Callable[..., Any],
        compile_bad: Callable[[], Callable[..., Any]],
        report_errors: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._directory, self._expects_crash = Path(config.capture_directory), config.expects_crash
        self._function = function
        self._call_good, self._get_bad = call_good, functools.cache(compile_bad)
        self._report_errors = report_errors
        self._max_error = 0.0

    def __call__(self, *args: Any) -> Any:
        saved_args, good_outputs = args, None
        if self._max_error < math.inf:
            with self._report_errors():
                self._check_capturable()
                saved_args = self._copy_donated(args)
                good_outputs = to_numpy(self._call_good(*self._copy_donated(args)))
                if self._expects_crash:
                    self._save_call(_CRASHED_CALL_FILE, saved_args, (), ())
        if good_outputs is None:
            return self._get_bad()(*args)
        try:
            outputs = jax.block_until_ready(self._get_bad()(*args))
        except Exception:
            with self._report_errors():
                self._save_call(_CRASHED_CALL_FILE, saved_args, (), ())
            raise
        with self._report_errors():
            (self._directory / _CRASHED_CALL_FILE).unlink(missing_ok=True)
            bad_outputs = to_numpy(outputs)
            # The factor bounds the number of saves in a program whose errors grow steadily.
            if (error := _compute_relative_error(bad_outputs, good_outputs)) > 2 * self._max_error:
                self._max_error = error
                self._save_call(_WORST_CALL_FILE, saved_args, good_outputs, bad_outputs)
        return outputs

    def _check_capturable(self) -> None:
        if jax.process_count() > 1:
            raise NotImplementedError("the program runs on several hosts")
        if self._function.has_refs:
            raise NotImplementedError("the function uses a mutable reference")

    def _copy_donated(self, args: Sequence[Any]) -> list[Any]:
        copies = list(args)
        for index in self._function.donated_indices:
            copies[index] = jax.device_put(args[index], may_alias=False)
        return copies

    def _save_call(self, file_name: str, args: Sequence[Any], good: Leaves, bad: Leaves) -> None:
        jaxpr = self._function.jaxpr
        inputs = tuple(args[index] for index in self._function.input_indices)
        program = TracedProgram.from_function(
            functools.partial(jaxprs.evaluate_jaxpr, jaxpr), inputs
        )
        info = program.create_info()
        # An operation that the program runs outside any jit has no source line in its jaxpr.
        call_site = jaxprs.find_user_frame(
            SourceLine(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)
        )
        debug_info = jaxpr.debug_info
        info = dataclasses.replace(
            info,
            equations=[(name, source or call_site) for name, source in info.equations],
            output_names=[
                f"{debug_info.func_name}: {path or 'result'}"
                for path in debug_info.safe_result_paths(len(jaxpr.outvars))
            ],
        )
        factory = program.pickle_runner_factory(returns_numpy=True)
        call = CapturedCall(WorkerSpec.from_current_process(), factory, info, good, bad)
        write_atomically(self._directory / file_name, pickle.dumps(call))


def _compute_relative_error(actual: Leaves, expected: Leaves) -> float:
    """Return the largest error of any leaf, relative to that leaf's scale."""
    errors = (
        float(compute_distance(x, y).max(initial=0)) / (compute_scale(y) or 1.0)
        for x, y in zip(actual, expected, strict=True)
    )
    return max(errors, default=0.0)
