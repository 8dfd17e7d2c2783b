"""The result of a bisection, as data classes, as text and as JSON."""

import dataclasses
import enum
import json
import textwrap
from collections.abc import Callable
from typing import Any

from fnlib.bisector._options import format_options
from fnlib.bisector._search import Outcome

_MAX_KERNEL_LINE_COUNT = 8


class Verdict(enum.StrEnum):
    """The classification of a difference under `jit`."""

    AGREES = "agrees"
    ROUNDING = "rounding"
    MISCOMPILED = "miscompiled"
    CRASHED = "crashed"
    WRONG_WITHOUT_JIT = "wrong without jit"
    INCONCLUSIVE = "inconclusive"


@dataclasses.dataclass(frozen=True)
class Probe:
    """One run of the program.

    Attributes:
        setting: How the program was compiled, such as "limit 12".
        outcome: Whether the run was good, bad or skipped.
        detail: The exit status or the error, if there was one.
        seconds: The duration of the run.
    """

    setting: str
    outcome: Outcome
    detail: str
    seconds: float

    def __str__(self) -> str:
        detail = f"{self.detail}; " if self.detail else ""
        return f"{self.setting}: {self.outcome} ({detail}{self.seconds:.1f} s)"


@dataclasses.dataclass(frozen=True)
class Culprit:
    """The operation that turns the program bad, and the source line that created it.

    Attributes:
        file: The path of the source file.
        line: The line number.
        text: The source code on that line.
        operation: The name of a JAX primitive, or of an HLO instruction for a command's fusion.
        fusion: The name of the kernel that contains the operation, if it is known.
    """

    file: str
    line: int
    text: str
    operation: str
    fusion: str | None = None


@dataclasses.dataclass(frozen=True)
class Difference:
    """The element with the largest error. Values are strings, because JSON has no NaN.

    Attributes:
        element: The path and index of the element, such as "result['loss'][3]".
        jitted: Its faulty value.
        expected: Its expected value.
        float64: Its value when the program runs in float64, if that run succeeded.
    """

    element: str
    jitted: str
    expected: str
    float64: str | None


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The HLO around the culprit: `before` gives a good result and `after` a bad one."""

    before: str
    after: str


@dataclasses.dataclass(frozen=True)
class Workaround:
    """A verified way to get the expected result. Call it in place of the jitted function.

    Attributes:
        line: The workaround as a line of Python, or as a shell command.
        holds_under_jit: Whether it also works inside another jitted function.
        function: The callable that calling the workaround invokes.
    """

    line: str
    holds_under_jit: bool
    function: Callable[..., Any] = dataclasses.field(repr=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Reproducer:
    """A script for a bug report, which depends only on JAX and NumPy.

    Attributes:
        script: The Python source.
        confirmed: Whether the script showed the fault when it was run.
        holds_data: Whether it contains the program's real inputs and constants.
    """

    script: str = dataclasses.field(repr=False)
    confirmed: bool
    holds_data: bool

    def __str__(self) -> str:
        return self.script


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """The result of `bisect` or `bisect_command`. Print it, or call `to_json`.

    Attributes:
        verdict: The classification of the fault.
        reason: One sentence that explains the verdict.
        difference: The element with the largest error.
        culprit: The operation and its source line.
        last_good: The largest good limit, in equations for a function and in steps for a command.
        first_bad: The smallest bad limit.
        passes: The XLA passes that `remedies` disable.
        remedies: Sets of compiler options, each of which fixes the result.
        kernels: The HLO on both sides of the boundary.
        workaround: A verified replacement for the jitted function or the command.
        reproducer: A standalone script that shows the fault.
        notes: Further observations.
        probes: The runs of the program, in order.
    """

    verdict: Verdict
    reason: str
    difference: Difference | None = None
    culprit: Culprit | None = None
    last_good: int | None = None
    first_bad: int | None = None
    passes: tuple[str, ...] = ()
    remedies: tuple[dict[str, Any], ...] = ()
    kernels: Kernels | None = None
    workaround: Workaround | None = None
    reproducer: Reproducer | None = None
    notes: tuple[str, ...] = ()
    probes: tuple[Probe, ...] = dataclasses.field(default=(), repr=False)

    def to_json(self) -> str:
        """Serialize all fields, except for the workaround's callable."""

        def get_fields(value: Any) -> dict[str, Any]:
            return {name: field for name, field in vars(value).items() if name != "function"}

        return json.dumps(self, default=get_fields, indent=2)

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self.reason}"]
        if difference := self.difference:
            float64 = f", {difference.float64} in float64" if difference.float64 else ""
            values = f"{difference.jitted}; expected {difference.expected}{float64}"
            lines.append(f"{difference.element} is {values}")
        if culprit := self.culprit:
            fusion = f" in {culprit.fusion}" if culprit.fusion else ""
            lines.append(f"culprit: {culprit.operation}{fusion}, at {culprit.file}:{culprit.line}")
            if culprit.text:
                lines.append(f"    {culprit.text}")
        if self.kernels:
            lines += ["kernel before:", _abbreviate_kernels(self.kernels.before)]
            lines += ["kernel after:", _abbreviate_kernels(self.kernels.after)]
        if self.remedies:
            lines.append("fixed by: " + "; or ".join(map(format_options, self.remedies)))
        if self.workaround:
            validity = "holds" if self.workaround.holds_under_jit else "does not hold"
            lines.append(f"workaround (checked; {validity} under an outer jit):")
            lines.append(f"    {self.workaround.line}")
        lines += [f"note: {note}" for note in self.notes]
        if self.last_good is not None or self.first_bad is not None:
            good, bad = ("none" if n is None else n for n in (self.last_good, self.first_bad))
            lines.append(f"last good: {good}, first bad: {bad}")
        return "\n".join(lines)


def _abbreviate_kernels(listing: str) -> str:
    lines = [
        " " * (4 + len(line) - len(line.lstrip())) + textwrap.shorten(line, 96, placeholder=" ...")
        for line in listing.splitlines()
    ]
    if (omitted_count := len(lines) - _MAX_KERNEL_LINE_COUNT + 1) > 1:
        lines[1 : 1 + omitted_count] = [f"      ... {omitted_count} more lines"]
    return "\n".join(lines)
