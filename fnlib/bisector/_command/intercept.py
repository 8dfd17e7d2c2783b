"""Compile an unmodified program as its `CompilationConfig` says. This runs inside that program."""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from fnlib.bisector._command.capture import CallRecorder, LoweredFunction
from fnlib.bisector._command.compilation import Compilation
from fnlib.bisector._command.config import (
    CompilationConfig,
    CompilationReport,
    ModuleSettings,
    append_event,
)
from fnlib.bisector._command.unfuse import FusionStep, limit_fusion
from fnlib.bisector._options import FORCE_RECOMPILATION
from fnlib.jaxprs import jax_internals


class _ThreadState(threading.local):
    forced_settings: ModuleSettings | None = None
    """Settings for fnlib's own compilations, which are neither counted nor logged."""
    bad_settings: ModuleSettings | None = None
    """If the last module is at the boundary, its settings on the bad side."""


class Interceptor:
    """Replaces JAX's `compile_or_get_cached`, and wraps its lowering to capture calls."""

    def __init__(self, config: CompilationConfig, log_file: Path) -> None:
        self._config = config
        self._log_event = functools.partial(append_event, log_file)
        self._lock = threading.RLock()  # XLA's hook is global, so compilations must not overlap.
        self._thread_state = _ThreadState()
        # In `python train.py && python test.py`, the second process continues the first's counts.
        earlier = CompilationReport.from_log(log_file, exited_only=True)
        self._module_count, self._step_count = len(earlier.module_names), earlier.step_count

    def compile_module(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        compilation, config = Compilation(*args, **kwargs), self._config
        with self._lock:
            if forced_settings := self._thread_state.forced_settings:
                return self._run_compilation(compilation, forced_settings, lambda *_: None)
            position = module_index, first_step = self._module_count, self._step_count
            self._module_count += 1
            self._log_event(
                module_names=[compilation.name],
                fingerprints=[compilation.compute_fingerprint()],
                platform=compilation.platform,
                unfinished_count=1,
            )
            settings = config.get_module_settings(*position)
            executable = self._run_compilation(compilation, settings, self._record_steps)
            self._log_event(unfinished_count=-1)
            if config.limit is None:
                is_at_boundary = module_index == config.options_start
            else:
                is_at_boundary = first_step <= config.limit < self._step_count
            if is_at_boundary:
                self._thread_state.bad_settings = config.advance().get_module_settings(*position)
        return executable

    def lower_jaxpr(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Lower a jitted function. If its module is at the boundary, its calls get recorded."""
        lowering = original(*args, **kwargs)
        if not self._config.capture_directory:
            return lowering
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        compile_lowering = lowering.compile

        def compile_and_record(compiler_options: Any = None, **settings: Any) -> Any:
            self._thread_state.bad_settings = None
            good = compile_lowering(compiler_options, **settings)
            if bad_settings := self._thread_state.bad_settings:

                def compile_bad() -> Callable[..., Any]:
                    options = (compiler_options or {}) | FORCE_RECOMPILATION
                    with self._force_settings(bad_settings):
                        return compile_lowering(options, **settings).unsafe_call

                # A callable of another type also keeps JAX from bypassing it through C++.
                good._unsafe_call = CallRecorder(
                    self._config,
                    LoweredFunction.from_arguments(arguments),
                    good.unsafe_call,
                    compile_bad,
                    self._report_capture_errors,
                )
            return good

        lowering.compile = compile_and_record
        return lowering

    def _run_compilation(
        self,
        compilation: Compilation,
        settings: ModuleSettings,
        record_steps: Callable[[list[FusionStep], bytes], None],
    ) -> Any:
        compilation.add_options(settings.options)
        if (
            self._config.autotune_directory
            and compilation.platform == "gpu"
            and not settings.options
        ):
            # Timing noise would otherwise select other kernels, and other fusions, in each probe.
            cache_directory = self._config.autotune_directory
            Path(cache_directory).mkdir(parents=True, exist_ok=True)
            compilation.add_options({"xla_gpu_per_fusion_autotune_cache_dir": cache_directory})

        def edit_module(module: bytes) -> bytes | None:
            edited, steps = limit_fusion(module, settings.limit)
            record_steps(steps, edited or module)
            return edited

        return compilation.run(edit_module)

    def _record_steps(self, steps: list[FusionStep], module: bytes) -> None:
        index, first_step = self._config.reported_step, self._step_count
        self._step_count += len(steps)
        self._log_event(step_count=self._step_count)
        if index is not None and first_step <= index < self._step_count:
            parsed = jax_internals.xla_client.hlo.HloModule.from_serialized_hlo_module_proto(module)
            step = dataclasses.asdict(steps[index - first_step])
            self._log_event(step=step | {"module": parsed.to_string()})

    @contextlib.contextmanager
    def _force_settings(self, settings: ModuleSettings) -> Generator[None]:
        self._thread_state.forced_settings = settings
        try:
            yield
        finally:
            self._thread_state.forced_settings = None

    @contextlib.contextmanager
    def _report_capture_errors(self) -> Generator[None]:
        """Run the recorder's own code, without letting it fail the program or shift its counts."""
        try:
            with self._force_settings(ModuleSettings()):
                yield
        except Exception as error:
            message = str(error).partition("\n")[0]
            self._log_event(capture_error=f"{type(error).__name__}: {message}")


@functools.cache
def get_interceptor() -> Interceptor:
    """Return the interceptor that this process's environment configures."""
    return Interceptor(*CompilationConfig.from_environment())
