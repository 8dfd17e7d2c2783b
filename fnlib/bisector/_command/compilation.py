"""One XLA compilation that JAX has requested, with adjustable options and an HLO hook."""

import hashlib
import inspect
import re
from collections.abc import Callable
from typing import Any

from jax.extend import xla

from fnlib.bisector._command.hlo_proto import get_name
from fnlib.bisector._command.protobuf import Message
from fnlib.bisector._options import DISABLED_PASSES, MATMUL_PRECISION, CompilerOptions
from fnlib.jaxprs import jax_internals

type ModuleEdit = Callable[[bytes], bytes | None]
"""Maps a serialized `HloModuleProto` to its replacement, or to None to leave it unchanged."""

_SIGNATURE = inspect.signature(jax_internals.compiler.compile_or_get_cached)
_HOOK_NAME = "fnlib"
_PRECISION_ATTRIBUTE = re.compile(r"precision = \[\w+, \w+\]|#stablehlo<precision \w+>")


class Compilation:
    """The arguments of one call of JAX's `compile_or_get_cached`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._arguments = _SIGNATURE.bind(*args, **kwargs).arguments
        self._module = self._arguments["computation"]
        self.name: str = self._module.operation.attributes["sym_name"].value
        self.platform: str = self._arguments["backend"].platform

    def compute_fingerprint(self) -> str:
        """Hash the StableHLO module, including its constants."""
        return hashlib.sha256(jax_internals.mlir.module_to_bytecode(self._module)).hexdigest()

    def add_options(self, options: CompilerOptions) -> None:
        """Add compiler options. Passes that the program itself disables stay disabled."""
        compile_options = self._arguments["compile_options"]
        overrides = dict(compile_options.env_option_overrides)
        merged = overrides | options
        if DISABLED_PASSES in options:
            debug_options = compile_options.executable_build_options.debug_options
            disabled = overrides.get(DISABLED_PASSES, debug_options.xla_disable_hlo_passes)
            merged[DISABLED_PASSES] = f"{disabled},{options[DISABLED_PASSES]}".strip(",")
        if merged.pop(MATMUL_PRECISION, None):
            self._raise_matmul_precision()
        compile_options.env_option_overrides = list(merged.items())

    def run(self, edit: ModuleEdit) -> Any:
        """Compile the module, passing it through `edit` after fusion, and return the executable.

        The persistent cache is bypassed: a hit would skip XLA, and a write would leave an edited
        program for later runs to find.
        """

        def edit_requested_module(module: bytes) -> bytes | None:
            # The GPU autotuner compiles each of its candidates as a module of its own.
            is_requested = _normalize_name(get_name(Message(module))) == _normalize_name(self.name)
            return edit(module) if is_requested else None

        # XLA:GPU runs the PRE_SCHEDULER hook before layout assignment and fusion.
        stages = xla.PipelineStage
        stage = stages.POST_SCHEDULER if self.platform == "gpu" else stages.PRE_SCHEDULER
        hook: dict[str, Any] = {"stage": stage, "platforms": _get_plugin_names(self.platform)}
        arguments = self._arguments
        xla.register_hlo_module_transformation(edit_requested_module, name=_HOOK_NAME, **hook)
        try:
            return jax_internals.compiler.backend_compile_and_load(
                arguments["backend"],
                self._module,
                arguments["executable_devices"],
                arguments["compile_options"],
                arguments["host_callbacks"],
            )
        finally:
            xla.clear_hlo_module_transformation(_HOOK_NAME, **hook)

    def _raise_matmul_precision(self) -> None:
        # JAX caches the lowered module, so the edit is made on a copy.
        text = _PRECISION_ATTRIBUTE.sub(
            lambda match: re.sub(r"\b(DEFAULT|HIGH)\b", "HIGHEST", match[0]),
            str(self._module.operation.get_asm(enable_debug_info=True)),
        )
        self._module = jax_internals.ir.Module.parse(text, self._module.context)


def _get_plugin_names(platform: str) -> list[str]:
    """Return the PJRT plugins behind a client's platform, such as "cuda" for "gpu"."""
    if platform != "gpu":
        return [platform]
    names = jax_internals.xla_bridge.expand_platform_alias(platform)
    return list(filter(jax_internals.xla_client.pjrt_plugin_loaded, names))


def _normalize_name(name: str) -> str:
    """Drop the characters that XLA may replace in a module's name."""
    return re.sub(r"[^A-Za-z0-9]", "", name)
