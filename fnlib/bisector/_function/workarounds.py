"""Create replacements for `jax.jit(fn)` that avoid a fault, and select one that is verified."""

import dataclasses
from collections.abc import Sequence
from pathlib import PurePath

import jax

from fnlib.bisector._diagnosis import Culprit, Workaround
from fnlib.bisector._function.explainer import Explainer
from fnlib.bisector._function.isolate import isolate
from fnlib.bisector._function.program import TracedProgram
from fnlib.bisector._function.runner import Variant
from fnlib.bisector._options import MATMUL_PRECISION, CompilerOptions

_RESIDUAL_ROUNDING_NOTE = "the workaround fixes this fault, but leaves rounding beyond tolerance"


@dataclasses.dataclass(frozen=True)
class WorkaroundCandidate:
    workaround: Workaround
    variant: Variant
    """The program that the workaround compiles."""
    setting: str = ""


def create_isolating_candidate(program: TracedProgram, culprit: Culprit) -> WorkaroundCandidate:
    jit, jit_name = program.select_jit()
    location = f"{PurePath(culprit.file).name}:{culprit.line}"
    function = jit(isolate(program.fn, location, text=culprit.text))
    arguments = f"{location!r}, text={culprit.text!r}" if culprit.text else repr(location)
    line = _format_line(
        f"{jit_name}(isolate(fn, {arguments}))", "from fnlib.bisector import isolate; "
    )
    # Tracing the jitted function puts it under an outer jit, which is the harder case.
    variant = program.create_variant(function)
    return WorkaroundCandidate(
        Workaround(line, True, function), variant, f"jit, isolating {location}"
    )


def create_option_candidate(
    program: TracedProgram, options: CompilerOptions
) -> WorkaroundCandidate:
    jit, jit_name = program.select_jit()
    if precision := options.get(MATMUL_PRECISION):
        function = jit(jax.default_matmul_precision(precision)(program.fn))
        line = _format_line(f"{jit_name}(jax.default_matmul_precision({precision!r})(fn))")
        variant, setting = program.create_variant(function), f"jit, matmul precision {precision}"
        return WorkaroundCandidate(Workaround(line, True, function), variant, setting)
    # Compiler options apply only to the outermost jit.
    line = _format_line(f"{jit_name}(fn, compiler_options={options!r})")
    function = jit(program.fn, compiler_options=options)
    return WorkaroundCandidate(Workaround(line, False, function), Variant(options))


def select_workaround(
    explainer: Explainer, candidates: Sequence[WorkaroundCandidate]
) -> tuple[Workaround | None, tuple[str, ...]]:
    """Return the first candidate that meets the tolerance, or else comes close, and any notes."""
    classifier = explainer.classifier
    criteria = [
        (classifier.is_correct, ()),
        (classifier.is_correct_up_to_rounding, (_RESIDUAL_ROUNDING_NOTE,)),
    ]
    for is_acceptable, notes in criteria:
        for candidate in candidates:
            if is_acceptable(explainer.run_jitted(candidate.variant, candidate.setting)):
                return candidate.workaround, notes
    return None, ()


def _format_line(expression: str, imports: str = "") -> str:
    # The imports are inline so that the workaround is a single line to paste.
    equinox_import = "import equinox; " if expression.startswith("equinox") else ""
    return f"{equinox_import}{imports}fixed = {expression}"
