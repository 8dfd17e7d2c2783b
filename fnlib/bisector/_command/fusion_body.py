"""Determine which instructions can leave a fusion, and the steps in which the fusion is rebuilt."""

import enum
import math
import re

from fnlib.bisector._command import hlo_proto as proto
from fnlib.bisector._command.hlo_proto import get_instructions, get_opcode
from fnlib.bisector._command.protobuf import Message

IN_PLACE_OPCODES = ("dynamic-update-slice", "scatter")
DOT_OPCODES = ("dot", "scaled-dot", "ragged-dot", "convolution")
# XLA:GPU selects a fusion's emitter by its "hero" instruction, which has one of these opcodes.
_HERO_OPCODES = ("reduce", "transpose", "concatenate", "sort")
# Larger intermediates stay fused, because materializing them could exhaust memory.
_MAX_ELEMENT_COUNT = 2**27
# Larger products stay in Triton, because the loop emitter would take seconds for each.
_MAX_MULTIPLY_COUNT = 2**36


class FusionKind(enum.StrEnum):
    """The mechanism by which XLA combines instructions into a kernel."""

    LOOP = "loop"  # XLA's own emitters: elementwise loops, reductions, transposes and scatters.
    MULTI_OUTPUT = "multi-output"
    TRITON = "triton"
    TRITON_GEMM = "triton gemm"
    CLUSTER = "cluster"  # XLA:GPU runs several fusions as the phases of one kernel.
    LIBRARY = "library"  # XLA:CPU hands the fusion to YNNPACK.
    SMALL_CALL = "small call"  # XLA:CPU emits a small loop as one kernel.


_BACKEND_KINDS = {
    b"__triton": FusionKind.TRITON,
    b"__triton_gemm": FusionKind.TRITON_GEMM,
    b"__triton_nested_gemm_fusion": FusionKind.TRITON_GEMM,
    b"__phased_block_cluster": FusionKind.CLUSTER,
    b"__ynn_fusion": FusionKind.LIBRARY,
}


def get_fusion_kind(instruction: Message) -> FusionKind | None:
    """Return the kind of `instruction`, or None if the limit does not apply to it."""
    if get_opcode(instruction) == "call":
        is_small = b"xla_cpu_small_call" in instruction.get_bytes(proto.FRONTEND_ATTRIBUTES)
        return FusionKind.SMALL_CALL if is_small else None
    if get_opcode(instruction) != "fusion" or instruction.get_bytes(proto.OPERAND_ALIASING):
        return None
    # Emitters that are not listed, such as cuDNN's, accept only the pattern that they matched.
    if match := re.search(rb'"kind":\s*"(__[^"]+)"', instruction.get_bytes(proto.BACKEND_CONFIG)):
        return _BACKEND_KINDS.get(match[1])
    is_loop = instruction.get_bytes(proto.FUSION_KIND) in (b"kLoop", b"kInput")
    return FusionKind.LOOP if is_loop else None


class FusionBody:
    """A fused computation, partitioned into a core and the producers that can leave it.

    The core is what the fusion's emitter requires: the outputs, their hero instructions, and all
    that depends on these. If a Triton or multi-output core is decomposable, then loop fusions can
    compute it instead.

    Attributes:
        instructions: The instructions by ID, each after its operands.
        output_ids: The root, or the operands of a root tuple.
        constant_ids: Constants and their broadcasts, which are copied into each of their users.
        computed_ids: All but parameters, constants and a root tuple, each after its operands.
        producer_ids: The instructions outside the core, in the order in which they are fused.
        core_ids: The core's instructions that have users, in the order in which they are fused.
    """

    def __init__(self, computation: Message, kind: FusionKind) -> None:
        self.instructions = get_instructions(computation)
        self.root_id = computation.get_integer(proto.ROOT_ID)
        self.is_multi_output = self._get_opcode(self.root_id) == "tuple"
        self.output_ids = (
            self.get_operand_ids(self.root_id) if self.is_multi_output else [self.root_id]
        )
        is_multi_output_loop = self.is_multi_output and kind is FusionKind.LOOP
        self.kind = FusionKind.MULTI_OUTPUT if is_multi_output_loop else kind
        self.constant_ids = self._find_constant_ids()
        self.computed_ids = [
            instruction_id
            for instruction_id in self.instructions
            if instruction_id not in self.constant_ids
            and self._get_opcode(instruction_id) != "parameter"
            and not (self.is_multi_output and instruction_id == self.root_id)
        ]
        immovable_ids = self._find_immovable_ids()
        core = immovable_ids.union(self.output_ids, filter(self._is_hero, self.computed_ids))
        core.intersection_update(self.computed_ids)
        used_ids: set[int] = set()
        for instruction_id in self.computed_ids:
            operand_ids = self.get_operand_ids(instruction_id)
            used_ids.update(operand_ids)
            if core.intersection(operand_ids):
                core.add(instruction_id)
        self.producer_ids = [i for i in reversed(self.computed_ids) if i not in core]
        self.core_ids = [i for i in reversed(self.computed_ids) if i in core and i in used_ids]
        self.is_decomposable = (
            self.kind in (FusionKind.MULTI_OUTPUT, FusionKind.TRITON, FusionKind.TRITON_GEMM)
            and not immovable_ids
            and core.issuperset(self.output_ids)
        )

    def get_operand_ids(self, instruction_id: int) -> list[int]:
        return self.instructions[instruction_id].get_integers(proto.OPERAND_IDS)

    def list_steps(self) -> list[int]:
        """Return the instruction ID for each step from separate kernels to the complete fusion.

        A decomposable core first grows as loop fusions. One further step, which is attributed to
        its dot or its last output, replaces these with the Triton or multi-output kernel.
        """
        if not self.is_decomposable:
            return self.producer_ids
        dot_ids = (i for i in self.computed_ids if self._get_opcode(i) == "dot")
        return [*self.core_ids, next(dot_ids, self.output_ids[-1]), *self.producer_ids]

    def _get_opcode(self, instruction_id: int) -> str:
        return get_opcode(self.instructions[instruction_id])

    def _get_shape(self, instruction_id: int) -> Message:
        return self.instructions[instruction_id].get_message(proto.SHAPE)

    def _find_constant_ids(self) -> set[int]:
        constant_ids: set[int] = set()
        for instruction_id in self.instructions:
            opcode = self._get_opcode(instruction_id)
            is_splat = (
                opcode == "broadcast" and self.get_operand_ids(instruction_id)[0] in constant_ids
            )
            if instruction_id != self.root_id and (opcode == "constant" or is_splat):
                constant_ids.add(instruction_id)
        return constant_ids

    def _is_hero(self, instruction_id: int) -> bool:
        opcode = self._get_opcode(instruction_id)
        if opcode in DOT_OPCODES:
            return self.kind in (FusionKind.TRITON, FusionKind.TRITON_GEMM)
        # Without its hero, a fusion gets the loop emitter, which needs outputs of equal size.
        return self.is_multi_output and opcode in _HERO_OPCODES

    def _find_immovable_ids(self) -> set[int]:
        """Find the instructions that cannot be computed by a loop fusion of their own."""
        immovable_ids = {i for output in self.output_ids for i in self._find_in_place_ids(output)}
        for instruction_id in self.computed_ids:
            shape = self._get_shape(instruction_id)
            is_too_large = (
                instruction_id not in self.output_ids
                and math.prod(shape.get_integers(proto.DIMENSIONS)) > _MAX_ELEMENT_COUNT
            )
            needs_triton = (
                self._get_opcode(instruction_id) in DOT_OPCODES
                and self._is_hero(instruction_id)
                and not self._is_loop_emitter_dot(instruction_id)
            )
            if is_too_large or needs_triton or shape.get_bytes_list(proto.TUPLE_SHAPES):
                immovable_ids.add(instruction_id)
        return immovable_ids

    def _find_in_place_ids(self, output_id: int) -> list[int]:
        """Return the chain from an output to the buffer that it updates, if there is one.

        Copy insertion has already run, so no kernel may start or stop working in place.
        """
        chain = [output_id]
        while self._get_opcode(chain[-1]) in (*IN_PLACE_OPCODES, "bitcast"):
            chain.append(self.get_operand_ids(chain[-1])[0])
        return chain if any(self._get_opcode(i) in IN_PLACE_OPCODES for i in chain) else []

    def _is_loop_emitter_dot(self, dot_id: int) -> bool:
        """Return whether the loop emitter computes a dot at least as accurately as Triton does."""
        dot, operand_ids = self.instructions[dot_id], self.get_operand_ids(dot_id)
        algorithm = dot.get_message(proto.PRECISION_CONFIG).get_integer(proto.ALGORITHM)
        if get_opcode(dot) != "dot" or algorithm:
            return False
        # It multiplies in the operands' type, except that it promotes an all-bfloat16 dot.
        dtypes = {
            self._get_shape(i).get_integer(proto.ELEMENT_TYPE) for i in (dot_id, *operand_ids)
        }
        lhs_shape = self._get_shape(operand_ids[0]).get_integers(proto.DIMENSIONS)
        axes = dot.get_message(proto.DOT_DIMENSIONS).get_integers(proto.LHS_CONTRACTING_DIMENSIONS)
        output_size = math.prod(self._get_shape(dot_id).get_integers(proto.DIMENSIONS))
        return (
            dtypes in ({proto.F32}, {proto.F64}, {proto.BF16})
            and output_size * math.prod(lhs_shape[axis] for axis in axes) <= _MAX_MULTIPLY_COUNT
        )
