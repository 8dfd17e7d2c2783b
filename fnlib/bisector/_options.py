"""Search for the XLA passes and compiler options that fix a program."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from fnlib.bisector._search import Outcome

type CompilerOptions = dict[str, str | bool | int]
"""XLA's debug options by name, and optionally `MATMUL_PRECISION`."""

DISABLED_PASSES = "xla_disable_hlo_passes"
# XLA has no option that turns TF32 off. It follows each product's precision, which JAX sets.
MATMUL_PRECISION = "jax_default_matmul_precision"
HIGHEST_PRECISION: CompilerOptions = {MATMUL_PRECISION: "highest"}
NO_TRITON_GEMM: CompilerOptions = {"xla_gpu_enable_triton_gemm": False}
# JAX returns a cached executable unless the options differ. This one restates a default.
FORCE_RECOMPILATION: CompilerOptions = {"xla_embed_ir_in_executable": False}

# A pass that crashes leaves no dump, so these are tried when the dump is incomplete.
_COMMON_PASSES = {
    "cpu": ("algsimp", "constant_folding", "dot-library-rewriter", "fusion"),
    "gpu": (
        "algsimp",
        "gpu-algebraic-simplifier",
        "constant_folding",
        "triton-gemm-rewriter",
        "triton-softmax-rewriter",
        "priority-fusion",
        "multi_output_fusion",
    ),
}
# Without these passes XLA fails to compile, or generates wrong code.
_REQUIRED_PASS = re.compile(
    r"layout.assignment|copy.insertion|expander|decomposer|normaliz|wrapper|spmd|shard|flatten|"
    r"canonicaliz|sub-byte|xla-transforms|schedul|sanitize|rename|config-assigner|autotuner|"
    r"convert_triton_gemm_config"
)
# A jaxlib that has dropped one of these options rejects it, which counts as a skipped probe.
_PLATFORM_OPTIONS: dict[str, CompilerOptions] = {
    "cpu": {
        "xla_cpu_experimental_ynn_fusion_type": "",
        "xla_cpu_enable_fast_math": False,
        "xla_cpu_enable_fast_min_max": False,
        "xla_cpu_enable_platform_dependent_math": False,
    },
    "gpu": {
        **HIGHEST_PRECISION,
        **NO_TRITON_GEMM,
        "xla_gpu_autotune_level": 0,
        "xla_gpu_enable_command_buffer": "",
        "xla_gpu_enable_pdl": False,
        "xla_gpu_deterministic_ops": True,
        "xla_gpu_disable_gpuasm_optimizations": True,
    },
}
_GENERIC_OPTIONS: CompilerOptions = {
    "xla_allow_excess_precision": False,
    "xla_backend_optimization_level": 0,
}


def format_options(options: CompilerOptions) -> str:
    return " ".join(f"{name}={value}" for name, value in options.items())


def disable_passes(passes: Iterable[str]) -> CompilerOptions:
    return {DISABLED_PASSES: ",".join(passes)}


def get_disabled_passes(remedies: Iterable[CompilerOptions]) -> tuple[str, ...]:
    lists = (str(options[DISABLED_PASSES]) for options in remedies if DISABLED_PASSES in options)
    return tuple(name for names in lists for name in names.split(","))


def get_common_passes(platform: str) -> tuple[str, ...]:
    return _COMMON_PASSES.get(platform, ())


def create_dump_options(directory: str) -> CompilerOptions:
    """Create options that dump the module into `directory` after each pass that changes it."""
    return {"xla_dump_to": directory, "xla_dump_hlo_pass_re": ".*"}


def list_dumped_passes(directory: str) -> list[str]:
    """Return the passes that changed a module dumped into `directory`, in order of first run."""
    pattern = re.compile(r"\.(?P<pipeline>[^.]+)\.after_(?P<name>[^.]+)\.before_")
    file_names = sorted(path.name for path in Path(directory).glob("*.txt"))
    matches = list(filter(None, map(pattern.search, file_names)))
    pipelines = {match["pipeline"] for match in matches} | {"pipeline-start"}
    return list(dict.fromkeys(match["name"] for match in matches if match["name"] not in pipelines))


def find_remedies(
    passes: Iterable[str], platform: str, probe: Callable[[CompilerOptions], Outcome]
) -> tuple[CompilerOptions, ...]:
    """Find sets of compiler options for which `probe` is good.

    The result is the first of these that exists: every single pass whose removal suffices, one
    minimal set of passes, or every single option of `platform` that suffices.
    """

    def is_remedy(options: CompilerOptions) -> bool:
        return probe(options) is Outcome.GOOD

    optional_passes = [name for name in dict.fromkeys(passes) if not _REQUIRED_PASS.search(name)]
    outcomes = {name: probe(disable_passes([name])) for name in optional_passes}
    if good_passes := [name for name, outcome in outcomes.items() if outcome is Outcome.GOOD]:
        return tuple(disable_passes([name]) for name in good_passes)
    # A skip means that XLA needs the pass, so it would break every set that includes it.
    disabled = [name for name, outcome in outcomes.items() if outcome is not Outcome.SKIP]
    if len(disabled) > 1 and is_remedy(disable_passes(disabled)):
        for name in list(disabled):
            others = [other for other in disabled if other != name]
            if len(others) > 1 and is_remedy(disable_passes(others)):
                disabled = others
        return (disable_passes(disabled),)
    options = _PLATFORM_OPTIONS.get(platform, {}) | _GENERIC_OPTIONS
    return tuple(filter(is_remedy, ({name: value} for name, value in options.items())))
