"""The kernels of a compiled module, with their memory traffic and source lines."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping

from fnlib.jaxprs import SourceLine, find_user_frame
from fnlib.jaxprs.hlo import Computation, Instruction, Module

ALIASING_OPCODES = frozenset({"bitcast", "get-tuple-element", "opt-barrier", "tuple"})
"""Opcodes that forward buffers and execute nothing."""

_NO_KERNEL_OPCODES = ALIASING_OPCODES | {
    *("add-dependency", "after-all", "async-start", "call", "conditional", "constant"),
    *("parameter", "while"),
}
_SLICING_OPCODES = frozenset({"dynamic-slice", "gather", "slice"})
# For instructions that run in place, the position of the update among the operands.
_UPDATE_POSITIONS = {"dynamic-update-slice": 1, "scatter": -1}
_CUSTOM_FUSION_KIND = re.compile(r'"kind":"(\w+)"')


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One loop or library call that XLA launches.

    Attributes:
        name: XLA's name for it, as in HLO dumps and profiles.
        kind: `"loop"` for code from XLA's own emitters, `"triton"` for code that it generates with
            Triton, `"library"` for a library call, and otherwise the opcode of its only
            instruction, such as `"dot"` or `"sort"`.
        loop_shape: The shape of the result, of a reduction's operand, or of an in-place update.
        operations: The HLO opcodes in order, with repeats.
        bytes_read: The bytes of the operands that it accesses.
        bytes_written: The bytes of the results that it writes.
        lines: The user's source lines.
    """

    name: str
    kind: str
    loop_shape: tuple[int, ...]
    operations: tuple[str, ...]
    bytes_read: int
    bytes_written: int
    lines: tuple[SourceLine, ...]

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written


@dataclasses.dataclass(frozen=True)
class KernelLaunch:
    """A kernel's instruction, the computation that contains it, and its body if it is a fusion."""

    instruction: Instruction
    caller: Computation
    body: Computation | None
    nested_bodies: Mapping[str, Computation]
    """The bodies of the fusions inside `body`, by the fusion's name."""

    @property
    def instructions(self) -> list[Instruction]:
        return [self.instruction] if self.body is None else list(self.body)

    def flatten_instructions(self) -> list[Instruction]:
        """Return `instructions`, with the body of each nested fusion in its place."""
        return [y for x in self.instructions for y in self.nested_bodies.get(x.name, [x])]


def find_launches(module: Module) -> Iterator[KernelLaunch]:
    """Yield every instruction that runs a kernel, including those in loops and branches."""
    for computation in module.unfused_computations():
        for instruction in computation:
            opcode = instruction.opcode
            is_allocation = instruction.attributes.get("custom_call_target") == '"AllocateBuffer"'
            if not (opcode in _NO_KERNEL_OPCODES or opcode.endswith("-done") or is_allocation):
                body = module.body(instruction) if opcode == "fusion" else None
                nested = {x.name: module.body(x) for x in body or () if x.opcode == "fusion"}
                yield KernelLaunch(instruction, computation, body, nested)


def describe_kernel(launch: KernelLaunch) -> Kernel:
    scope, instructions = launch.body or launch.caller, launch.instructions
    outputs = [launch.instruction] if launch.body is None else _find_outputs(scope, scope.root)
    written = [
        scope.operands(output)[_UPDATE_POSITIONS[output.opcode]]
        if output.opcode in _UPDATE_POSITIONS
        else output
        for output in outputs
    ]
    bytes_written = sum(instruction.nbytes for instruction in written)
    if "cublas" in launch.instruction.attributes.get("custom_call_target", ""):
        bytes_written = launch.instruction.shapes[0].nbytes  # The last result is its workspace.
    reduced = [scope.operands(x)[0] for x in instructions if x.opcode == "reduce"]
    reduced = [x for x in reduced if not _is_padded_sibling(scope, x)]
    if reduced or written[0] is not outputs[0]:
        iterated = max(reduced or written, key=count_elements)
    else:
        iterated = launch.instruction
    instructions = launch.flatten_instructions()
    return Kernel(
        name=launch.instruction.name,
        kind=_get_kind(launch),
        loop_shape=iterated.shapes[0].dims if iterated.shapes else (),
        operations=tuple(x.opcode for x in instructions if x.opcode not in _NO_KERNEL_OPCODES),
        bytes_read=_count_bytes_read(launch, outputs),
        bytes_written=bytes_written,
        lines=find_source_lines([*instructions, launch.instruction]),
    )


def count_elements(instruction: Instruction) -> int:
    """Return the number of elements in the largest result of `instruction`."""
    return max((shape.size for shape in instruction.shapes), default=0)


def find_source_lines(instructions: Iterable[Instruction]) -> tuple[SourceLine, ...]:
    """Return the distinct lines of the user's code that produced `instructions`, sorted."""
    lines = (
        find_user_frame(SourceLine(frame.file, frame.line, frame.function) for frame in stack)
        for stack in {instruction.stack for instruction in instructions}
    )
    return tuple({(line.file, line.line): line for line in sorted(filter(None, lines))}.values())


def find_users(instructions: Iterable[Instruction]) -> dict[str, list[Instruction]]:
    """Return, for each instruction's name, the instructions that read it."""
    users = collections.defaultdict(list)
    for instruction in instructions:
        for name in dict.fromkeys(instruction.operands):
            users[name].append(instruction)
    return users


def _find_outputs(body: Computation, root: Instruction) -> list[Instruction]:
    """Return the instructions that compute a fusion's results."""
    if root.opcode not in ("bitcast", "tuple"):
        return [root]
    return [output for operand in body.operands(root) for output in _find_outputs(body, operand)]


def _is_padded_sibling(scope: Computation, operand: Instruction) -> bool:
    """Return whether `operand` is an output that `fuse` pads only to reduce it with others."""
    if operand.opcode != "pad":
        return False
    return (operand.shapes[0].dims[-1], scope.operands(operand)[0].shapes[0].dims[-1]) == (2, 1)


def _get_kind(launch: KernelLaunch) -> str:
    instruction = launch.instruction
    if launch.body is None:
        return "library" if instruction.opcode == "custom-call" else instruction.opcode
    if instruction.attributes["kind"] != "kCustom":
        return "loop"
    if match := _CUSTOM_FUSION_KIND.search(instruction.attributes.get("backend_config", "")):
        if match[1] == "__phased_block_cluster":  # Small loops that XLA:GPU launches as one.
            return "loop"
        return "triton" if "triton" in match[1] else "library"
    return "sort" if launch.body.root.opcode == "sort" else "library"


def _count_bytes_read(launch: KernelLaunch, outputs: list[Instruction]) -> int:
    """Count each operand once, without the parts that slices skip or in-place updates keep."""
    operands = launch.body.parameters if launch.body else launch.caller.operands(launch.instruction)
    users = find_users(launch.instructions)

    def count_accessed_bytes(value: Instruction, user: Instruction) -> int:
        if value.name in user.operands[1:]:
            return value.nbytes
        if user.opcode == "bitcast" and not user.is_root:
            return sum(count_accessed_bytes(user, reader) for reader in users[user.name])
        if user.opcode in _SLICING_OPCODES:
            return user.nbytes
        return 0 if user.opcode in _UPDATE_POSITIONS and user in outputs else value.nbytes

    return sum(
        min(value.nbytes, sum(count_accessed_bytes(value, user) for user in users[value.name]))
        for value in {operand.name: operand for operand in operands}.values()
    )
