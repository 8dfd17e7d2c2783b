"""Format the compiled kernels around one operation."""

import re
from collections.abc import Callable

from fnlib.jaxprs import hlo

_OMITTED_TEXT = re.compile(
    r", (metadata|backend_config|control-predecessors)=.*|(?<=\])\{[\d,]*\}|%"
)


def format_kernels(
    module: hlo.Module,
    is_selected: Callable[[hlo.Instruction], bool],
    *,
    include_producers: bool = False,
) -> str:
    """List the kernels that are or contain a selected instruction, with their instructions.

    If XLA has eliminated every such instruction, the entry computation is listed.
    """

    def list_fused(kernel: hlo.Instruction) -> list[hlo.Instruction]:
        fused = list(module.body(kernel)) if kernel.opcode == "fusion" else []
        return [nested for inner in fused for nested in (*list_fused(inner), inner)]

    kernels = {
        kernel.name: kernel
        for computation in module.unfused_computations()
        for candidate in computation
        if any(map(is_selected, (candidate, *list_fused(candidate))))
        for kernel in (*(computation.operands(candidate) if include_producers else ()), candidate)
    }
    lines = []
    for kernel in kernels.values() or module.entry:
        if kernel.opcode != "parameter" or kernel.is_root:
            lines.append(_format_instruction(kernel).partition(", calls=")[0])
            fused = (inner for inner in list_fused(kernel) if inner.opcode != "parameter")
            lines += [f"  {_format_instruction(inner)}" for inner in fused]
    return "\n".join(lines)


def _format_instruction(instruction: hlo.Instruction) -> str:
    return _OMITTED_TEXT.sub("", instruction.text).strip().removeprefix("ROOT ")
