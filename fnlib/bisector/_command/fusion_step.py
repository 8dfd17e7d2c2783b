"""Describe the fusion step at a command's boundary: its source line, kernels and remedies."""

from collections.abc import Mapping

from fnlib.bisector._command.fusion_body import FusionKind
from fnlib.bisector._diagnosis import Culprit, Kernels
from fnlib.bisector._kernels import format_kernels
from fnlib.bisector._options import (
    HIGHEST_PRECISION,
    NO_TRITON_GEMM,
    CompilerOptions,
    disable_passes,
)
from fnlib.jaxprs import SourceLine, find_user_frame, hlo

_CPU_PASSES = {
    FusionKind.LIBRARY: "dot-library-rewriter",
    FusionKind.SMALL_CALL: "small-while-loop-hoisting",
}
_GPU_REMEDIES = {
    FusionKind.MULTI_OUTPUT: [disable_passes(["multi_output_fusion"])],
    FusionKind.TRITON: [disable_passes(["triton-softmax-rewriter"])],
    # The loop emitter that replaces Triton below the limit never uses TF32.
    FusionKind.TRITON_GEMM: [NO_TRITON_GEMM, HIGHEST_PRECISION],
    FusionKind.CLUSTER: [disable_passes(["multi-phase-fusion"])],
}


def list_likely_remedies(kind: FusionKind, platform: str) -> list[CompilerOptions]:
    """Return options that keep XLA from creating a fusion of `kind`, the narrowest first."""
    if platform == "cpu":
        return [disable_passes([_CPU_PASSES.get(kind, "fusion")])]
    return [
        *_GPU_REMEDIES.get(kind, ()),
        disable_passes(["priority-fusion"]),
        disable_passes(["priority-fusion", "multi_output_fusion"]),
    ]


def describe_step(
    good_step: Mapping[str, str], bad_step: Mapping[str, str]
) -> tuple[Culprit | None, Kernels]:
    """Return the culprit and the kernels, from the reports of one step at both limits."""
    good_module, bad_module = (hlo.parse_module(step["module"]) for step in (good_step, bad_step))
    fusion_name, name = bad_step["fusion"], bad_step["instruction"]
    instructions = [x for computation in bad_module.computations.values() for x in computation]
    # An instruction that XLA created has no source line, so its users' lines come next.
    candidates = [x for x in instructions if x.name == name]
    candidates += [x for x in instructions if name in x.operands]
    selected_names = {x.name for x in candidates}
    candidates += [x for x in instructions if x.name == fusion_name]

    def format_module(module: hlo.Module) -> str:
        return format_kernels(module, lambda instruction: instruction.name in selected_names)

    kernels = Kernels(format_module(good_module), format_module(bad_module))
    for instruction in candidates:
        frames = (SourceLine(frame.file, frame.line) for frame in instruction.stack)
        if source := find_user_frame(frames):
            return Culprit(source.file, source.line, source.text, name, fusion_name), kernels
    return None, kernels
