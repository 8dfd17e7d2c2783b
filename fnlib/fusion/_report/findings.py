"""Patterns in compiled kernels that waste time or memory."""

import dataclasses
import enum
from collections.abc import Iterator

from fnlib.fusion._report.kernels import (
    ALIASING_OPCODES,
    Kernel,
    KernelLaunch,
    count_elements,
    find_source_lines,
    find_users,
)
from fnlib.fusion._shapes import compute_broadcast_strides, compute_strides
from fnlib.jaxprs import SourceLine
from fnlib.jaxprs.hlo import Computation, Instruction, Module
from fnlib.tuning import format_bytes

_EXPENSIVE_OPCODES = frozenset(
    {
        *("acos", "acosh", "asin", "asinh", "atan2", "atanh", "cbrt", "cosh", "cosine", "divide"),
        *("erf", "exponential", "exponential-minus-one", "log", "log-plus-one", "logistic"),
        *("power", "remainder", "rsqrt", "sine", "sinh", "sqrt", "tan", "tanh"),
    }
)
_REORDERING_OPCODES = frozenset({"copy", "transpose"})


class Problem(enum.Enum):
    """The kind of a `Finding`."""

    RECOMPUTED_PRODUCER = "recomputed producer"
    FLAT_LOOP = "flat loop"
    LARGE_INTERMEDIATE = "large intermediate"


@dataclasses.dataclass(frozen=True)
class Finding:
    """A likely inefficiency in one kernel, with the source line that causes it."""

    problem: Problem
    kernel: Kernel
    message: str
    line: SourceLine | None


def find_recomputed_producers(launch: KernelLaunch, kernel: Kernel) -> Iterator[Finding]:
    """Yield the expensive instructions whose results are broadcast inside the same loop."""
    if launch.body is None or kernel.kind != "loop":
        return
    repeat_counts = dict.fromkeys(launch.body.instructions, 1)
    for instruction in reversed(launch.instructions):
        for operand in launch.body.operands(instruction):
            count = repeat_counts[instruction.name]
            # The compiler hoists scalars out of the loop.
            if instruction.opcode == "broadcast" and count_elements(operand) > 1:
                count *= count_elements(instruction) // count_elements(operand)
            repeat_counts[operand.name] = max(repeat_counts[operand.name], count)
    for instruction in launch.instructions:
        opcode, count = instruction.opcode, repeat_counts[instruction.name]
        if opcode in _EXPENSIVE_OPCODES and count > 1 and count_elements(instruction) > 1:
            message = f"{opcode} of {instruction.shapes[0]} runs up to {count} times"
            yield _create_finding(Problem.RECOMPUTED_PRODUCER, kernel, message, instruction)


def find_flat_loops(launch: KernelLaunch, kernel: Kernel) -> Iterator[Finding]:
    """Yield a finding if the loop must divide its index to address a broadcast operand."""
    if launch.body is None or kernel.kind != "loop":
        return
    for instruction in _iterate_sequential_instructions(launch.body):
        if instruction.opcode == "broadcast":
            shape = instruction.shapes[0].dims
            required = compute_broadcast_strides(shape, instruction.integers("dimensions"))
            if not required <= compute_strides(kernel.loop_shape):
                operand = launch.body.operands(instruction)[0].shapes[0]
                message = (
                    f"it loops over {kernel.loop_shape}, but {operand} is broadcast to {shape}"
                )
                yield _create_finding(Problem.FLAT_LOOP, kernel, message, instruction)
                return


def find_large_intermediates(
    launch: KernelLaunch, kernel: Kernel, module: Module, min_bytes: int
) -> Iterator[Finding]:
    """Yield a finding if the kernel writes a large result that only other kernels read."""
    if kernel.bytes_written < min_bytes:
        return
    users = find_users(launch.caller)
    aliases = [launch.instruction]
    for alias in aliases:
        aliases.extend(user for user in users[alias.name] if _is_aliasing(user, module))
    if not any(alias.is_root for alias in aliases):
        shapes = ", ".join(map(str, launch.instruction.shapes))
        message = f"{shapes} takes {format_bytes(kernel.bytes_written)} between kernels"
        yield _create_finding(Problem.LARGE_INTERMEDIATE, kernel, message, launch.instruction)


def _iterate_sequential_instructions(body: Computation) -> Iterator[Instruction]:
    """Yield the instructions whose elements the loop visits once each, in row-major order."""
    root = body.root
    start = body.operands(root)[0] if root.opcode == "reduce" else root
    reached = {start.name}
    for instruction in reversed(list(body)):
        if (
            instruction.name in reached
            and count_elements(instruction) == count_elements(start)
            and instruction.opcode not in _REORDERING_OPCODES
        ):
            reached.update(instruction.operands)
            yield instruction


def _is_aliasing(instruction: Instruction, module: Module) -> bool:
    if instruction.opcode not in ("call", "while"):
        return instruction.opcode in ALIASING_OPCODES
    # `boundary` lowers to an empty call or loop.
    return all(
        inner.opcode in ("constant", "parameter") or _is_aliasing(inner, module)
        for name in instruction.called
        for inner in module.computations[name]
    )


def _create_finding(
    problem: Problem, kernel: Kernel, message: str, instruction: Instruction
) -> Finding:
    line = next(iter(find_source_lines([instruction]) or kernel.lines), None)
    return Finding(problem, kernel, message, line)
