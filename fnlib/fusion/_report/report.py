"""Report the kernels that XLA generates for a function."""

import collections
import dataclasses
import inspect
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from fnlib._common import format_table
from fnlib.fusion._report.findings import (
    Finding,
    find_flat_loops,
    find_large_intermediates,
    find_recomputed_producers,
)
from fnlib.fusion._report.kernels import Kernel, describe_kernel, find_launches
from fnlib.jaxprs import SourceLine, evaluate_jaxpr, trace_function
from fnlib.jaxprs.hlo import parse_module
from fnlib.tuning import format_bytes

_LARGE_BYTES = 2**20
_HEADER = ("#", "kind", "loop shape", "read", "written", "operations", "source")
# A module attribute that only XLA:GPU's scheduler sets.
_GPU_MARKER = "fingerprint_before_lhs="


@dataclasses.dataclass(frozen=True)
class Report:
    """The kernels of a compiled function, and their likely inefficiencies. It prints as a table."""

    kernels: tuple[Kernel, ...]
    findings: tuple[Finding, ...]

    @classmethod
    def from_hlo(cls, text: str, large_bytes: int = _LARGE_BYTES) -> Self:
        """Create the report of a program that is already compiled.

        Args:
            text: The optimized HLO, from `compiled.as_text()`.
            large_bytes: The minimum size of an intermediate that is reported as large.

        Returns:
            The report.

        Raises:
            ValueError: If `text` is not an HLO module.
        """
        module = parse_module(text)
        # A GPU thread always derives its indices from a flat one, so no loop shape is better.
        is_gpu = _GPU_MARKER in text.partition("\n")[0]
        kernels, findings = [], []
        for launch in find_launches(module):
            kernel = describe_kernel(launch)
            kernels.append(kernel)
            findings += find_recomputed_producers(launch, kernel)
            findings += () if is_gpu else find_flat_loops(launch, kernel)
            findings += find_large_intermediates(launch, kernel, module, large_bytes)
        return cls(tuple(kernels), tuple(findings))

    @property
    def bytes_moved(self) -> int:
        """The sum over all kernels. A kernel in a loop or a branch counts once."""
        return sum(kernel.bytes_moved for kernel in self.kernels)

    def __str__(self) -> str:
        count = len(self.kernels)
        lines = [f"{count} kernel{'s' * (count != 1)}, {format_bytes(self.bytes_moved)} moved"]
        numbers = {kernel.name: number for number, kernel in enumerate(self.kernels, 1)}
        if self.kernels:
            rows = [_format_kernel(numbers[kernel.name], kernel) for kernel in self.kernels]
            lines += ["", format_table([_HEADER, *rows])]
        if self.findings:
            lines.append("")
        for finding in self.findings:
            location = f" ({_format_lines([finding.line])})" if finding.line else ""
            subject = f"kernel {numbers[finding.kernel.name]}, {finding.problem.value}"
            lines.append(f"{subject}: {finding.message}{location}")
        return "\n".join(lines)


def report(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compile `fn` for these arguments, without running it, and describe its kernels.

    Args:
        fn: A function from `jax.jit` or `fuse`, which is compiled as it is, or any other function,
            which is jitted with its non-array arguments static.
        *args: The positional arguments. A `jax.ShapeDtypeStruct` can replace an array.
        **kwargs: The keyword arguments.

    Returns:
        The kernels and findings.

    Raises:
        TypeError: If `fn` is not callable.
        RuntimeError: If the backend does not expose its compiled HLO.

    Example:
        >>> import jax.numpy as jnp
        >>> assert len(report(lambda x: jnp.exp(x) + 1, jnp.ones(8)).kernels) == 1
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}.")
    if isinstance(fn, jax.stages.Wrapped):
        # A bound method forwards `lower` to its function, without binding `self`.
        args = (fn.__self__, *args) if inspect.ismethod(fn) else args
        lowered = fn.lower(*args, **kwargs)
    else:
        traced = trace_function(fn, args, kwargs)
        jitted = jax.jit(lambda *arrays: evaluate_jaxpr(traced.jaxpr, *arrays))
        lowered = jitted.lower(*traced.inputs)
    text = lowered.compile().as_text()
    if text is None:
        raise RuntimeError(f"The {jax.default_backend()} backend does not expose compiled HLO.")
    return Report.from_hlo(text)


def _format_kernel(number: int, kernel: Kernel) -> tuple[str, ...]:
    counts = collections.Counter(kernel.operations)
    return (
        str(number),
        kernel.kind,
        str(kernel.loop_shape),
        format_bytes(kernel.bytes_read),
        format_bytes(kernel.bytes_written),
        " ".join(name if count == 1 else f"{name}*{count}" for name, count in counts.items()),
        _format_lines(kernel.lines),
    )


def _format_lines(lines: Sequence[SourceLine]) -> str:
    return " ".join(
        f"{os.path.basename(file)}:{','.join(str(line.line) for line in group)}"
        for file, group in itertools.groupby(lines, key=lambda line: line.file)
    )
