"""Undo all but the first steps of XLA's fusion in a serialized `HloModuleProto`.

The wire format is edited because HLO text loses shardings and subnormal constants. Each fusion is
rebuilt from its outputs towards its operands, and every instruction that is left over becomes a
kernel of its own. These kernels run just before the fusion that they came from.
"""

import dataclasses
import itertools
from collections.abc import Iterator

from fnlib.bisector._command import hlo_proto as proto
from fnlib.bisector._command.fusion_body import (
    DOT_OPCODES,
    IN_PLACE_OPCODES,
    FusionBody,
    FusionKind,
    get_fusion_kind,
)
from fnlib.bisector._command.hlo_proto import get_instructions, get_name, get_opcode
from fnlib.bisector._command.protobuf import Message

_LOOP_FUSION = Message().replace({proto.OPCODE: b"fusion", proto.FUSION_KIND: b"kLoop"})


@dataclasses.dataclass(frozen=True)
class FusionStep:
    """XLA's decision to compute `instruction` in the kernel `fusion`."""

    fusion: str
    instruction: str
    kind: str
    """A value of `FusionKind`."""


def limit_fusion(module: bytes, limit: int | None) -> tuple[bytes | None, list[FusionStep]]:
    """Apply only the first `limit` fusion steps of `module`.

    Returns:
        The edited module, or None if it is unchanged, and all the steps in order.
    """
    editor = _ModuleEditor(Message(module))
    steps = editor.list_steps()
    is_unchanged = limit is None or limit >= len(steps)
    return None if is_unchanged else bytes(editor.apply_limit(limit)), steps


class _InstructionList:
    """The instructions of a computation that is being built, with unique IDs and names."""

    def __init__(self, computation_id: int, used_names: set[bytes], first_id: int = 0) -> None:
        self.computation_id = computation_id
        self.instructions: list[Message] = []
        self._used_names = used_names
        # The upper half of an instruction's ID is the ID of its computation.
        self._ids = itertools.count(max(first_id, computation_id << 32))

    def add(self, instruction: Message, name: bytes = b"") -> int:
        """Append `instruction` under a new ID, which is returned."""
        new_id, name = next(self._ids), name or instruction.get_bytes(proto.NAME)
        if not name or name in self._used_names:
            stem = (name or instruction.get_bytes(proto.OPCODE)).partition(b".")[0]
            name = b"%s_c%d_%d" % (stem, self.computation_id, new_id & 0xFFFFFFFF)
        self._used_names.add(name)
        self.instructions.append(instruction.replace({proto.ID: new_id, proto.NAME: name}))
        return new_id


class _ModuleEditor:
    def __init__(self, module: Message) -> None:
        self._module = module
        self._computations = {
            computation.get_integer(proto.COMPUTATION_ID): computation
            for computation in module.get_messages(proto.COMPUTATIONS)
        }
        self._new_computation_ids = itertools.count(max(self._computations) + 1)
        self._instructions = {
            computation_id: get_instructions(computation)
            for computation_id, computation in self._computations.items()
        }
        # Kernels cannot be added to a fused computation, nor to an asynchronous one.
        embedded_ids = {
            instruction.get_integer(proto.CALLED_COMPUTATION_IDS)
            for instructions in self._instructions.values()
            for instruction in instructions.values()
            if get_opcode(instruction) in ("fusion", "async-start")
        }
        self._caller_ids = self._computations.keys() - embedded_ids
        self._bodies: dict[int, FusionBody] = {}
        self._used_names: set[bytes] = set()
        self._result: dict[int, Message] = {}

    def list_steps(self) -> list[FusionStep]:
        return [
            step
            for computation_id, instructions in self._instructions.items()
            if computation_id in self._caller_ids
            for instruction in instructions.values()
            for step in self._list_instruction_steps(instruction)
        ]

    def apply_limit(self, limit: int) -> Message:
        insertions: dict[int, list[int]] = {}
        # Callees precede their callers in a module, and insertion order preserves that.
        for computation_id, computation in self._computations.items():
            if computation_id in self._caller_ids:
                instructions = self._instructions[computation_id]
                caller = _InstructionList(computation_id, self._used_names, max(instructions) + 1)
                for instruction_id, instruction in instructions.items():
                    start = len(caller.instructions)
                    replacement, limit = self._limit_instruction(instruction, limit, caller)
                    added = caller.instructions[start:]
                    insertions[instruction_id] = [kernel.get_integer(proto.ID) for kernel in added]
                    caller.instructions.append(replacement)
                computation = computation.replace(
                    {proto.INSTRUCTIONS: map(bytes, caller.instructions)}
                )
            self._result[computation_id] = computation
        module = self._module.replace({proto.COMPUTATIONS: map(bytes, self._result.values())})
        return proto.update_schedule(module, insertions, set(self._result))

    def _get_body(self, fusion: Message, kind: FusionKind) -> FusionBody:
        body_id = fusion.get_integer(proto.CALLED_COMPUTATION_IDS)
        if body_id not in self._bodies:
            self._bodies[body_id] = FusionBody(self._computations[body_id], kind)
        return self._bodies[body_id]

    def _list_instruction_steps(self, instruction: Message) -> Iterator[FusionStep]:
        kind, name = get_fusion_kind(instruction), get_name(instruction)
        if kind is FusionKind.CLUSTER:
            for phase in self._get_body(instruction, kind).instructions.values():
                yield from self._list_instruction_steps(phase)
        if kind in (FusionKind.CLUSTER, FusionKind.SMALL_CALL):
            yield FusionStep(name, name, kind)
        elif kind is not None:
            body = self._get_body(instruction, kind)
            for instruction_id in body.list_steps():
                yield FusionStep(name, get_name(body.instructions[instruction_id]), body.kind)

    def _limit_instruction(
        self, instruction: Message, limit: int, caller: _InstructionList
    ) -> tuple[Message, int]:
        """Return the replacement for `instruction`, and the part of `limit` that remains."""
        step_count = sum(1 for _ in self._list_instruction_steps(instruction))
        kind = get_fusion_kind(instruction)
        if kind is None or limit >= step_count:
            return instruction, limit - step_count
        if kind is FusionKind.SMALL_CALL:
            return instruction.replace({proto.FRONTEND_ATTRIBUTES: []}), 0
        body = self._get_body(instruction, kind)
        del self._result[instruction.get_integer(proto.CALLED_COMPUTATION_IDS)]
        operand_ids = instruction.get_integers(proto.OPERAND_IDS)
        # For each instruction of the body that the caller computes, its ID in the caller.
        caller_ids = {
            instruction_id: operand_ids[inner.get_integer(proto.PARAMETER_NUMBER)]
            for instruction_id, inner in body.instructions.items()
            if get_opcode(inner) == "parameter"
        }
        if kind is FusionKind.CLUSTER:
            return self._inline_cluster(instruction, body, limit, caller, caller_ids), 0
        return self._split_fusion(instruction, body, limit, caller, caller_ids), 0

    def _inline_cluster(
        self,
        cluster: Message,
        body: FusionBody,
        limit: int,
        caller: _InstructionList,
        caller_ids: dict[int, int],
    ) -> Message:
        for instruction_id, phase in body.instructions.items():
            is_root_tuple = body.is_multi_output and instruction_id == body.root_id
            if instruction_id not in caller_ids and not is_root_tuple:
                operand_ids = [caller_ids[i] for i in body.get_operand_ids(instruction_id)]
                phase = _inherit_control_predecessors(phase, cluster)
                phase = phase.replace({proto.OPERAND_IDS: operand_ids})
                phase, limit = self._limit_instruction(phase, limit, caller)
                caller_ids[instruction_id] = caller.add(phase)
        return _copy_outputs(cluster, body, [caller_ids[i] for i in body.output_ids], caller)

    def _split_fusion(
        self,
        fusion: Message,
        body: FusionBody,
        limit: int,
        caller: _InstructionList,
        caller_ids: dict[int, int],
    ) -> Message:
        """Add kernels to `caller` for the steps past `limit`, and return `fusion`'s replacement."""
        is_decomposed = body.is_decomposable and limit <= len(body.core_ids)
        if is_decomposed:
            unfused_ids = set(body.computed_ids) - set(body.core_ids[:limit])
        else:
            unfused_ids = set(body.list_steps()[limit:])
        unfused_ids.discard(body.root_id)

        def add_kernel(root_id: int) -> int:
            kernel = self._create_kernel(fusion, body, root_id, caller, caller_ids)
            opcode = body.instructions[root_id].get_bytes(proto.OPCODE)
            return caller.add(kernel, b"unfused_" + opcode)

        for instruction_id in body.computed_ids:
            if instruction_id in unfused_ids:
                caller_ids[instruction_id] = add_kernel(instruction_id)
        if is_decomposed and body.is_multi_output:
            output_ids = [
                caller_ids[i] if i in unfused_ids else add_kernel(i) for i in body.output_ids
            ]
            return _copy_outputs(fusion, body, output_ids, caller)
        if is_decomposed:
            fusion = fusion.replace({proto.FUSION_KIND: b"kLoop", proto.BACKEND_CONFIG: []})
        return self._extract_computation(fusion, body, body.root_id, caller_ids)

    def _create_kernel(
        self,
        fusion: Message,
        body: FusionBody,
        root_id: int,
        caller: _InstructionList,
        caller_ids: dict[int, int],
    ) -> Message:
        """Create a fusion that computes the instruction `root_id` of `body`."""
        root = body.instructions[root_id]
        needs_library = body.kind is FusionKind.LIBRARY and get_opcode(root) in DOT_OPCODES
        kernel = (fusion if needs_library else _LOOP_FUSION).replace(
            {field: root.get_bytes(field) for field in (proto.SHAPE, proto.METADATA)}
        )
        kernel = self._extract_computation(kernel, body, root_id, caller_ids)
        if get_opcode(root) in IN_PLACE_OPCODES:
            buffer_id = body.get_operand_ids(root_id)[0]
            if buffer_id in caller_ids:
                # On its own it overwrites its first operand, which other kernels may still read.
                operand_ids = kernel.get_integers(proto.OPERAND_IDS)
                copy = _create_copy(body.instructions[buffer_id], operand_ids[0])
                operand_ids[0] = caller.add(copy)
                kernel = kernel.replace({proto.OPERAND_IDS: operand_ids})
        return _inherit_control_predecessors(kernel, fusion)

    def _extract_computation(
        self, fusion: Message, body: FusionBody, root_id: int, caller_ids: dict[int, int]
    ) -> Message:
        """Make `fusion` compute `root_id` from the values that the caller already has."""
        required_ids, pending_ids = set(), [root_id]
        parameter_ids: list[int] = []
        while pending_ids:  # Depth first, so that the first operand becomes the first parameter.
            instruction_id = pending_ids.pop()
            if instruction_id not in required_ids:
                required_ids.add(instruction_id)
                if instruction_id in caller_ids:
                    parameter_ids.append(instruction_id)
                else:
                    pending_ids += reversed(body.get_operand_ids(instruction_id))
        computation = _InstructionList(next(self._new_computation_ids), self._used_names)
        shapes = [body.instructions[i].get_bytes(proto.SHAPE) for i in parameter_ids]
        new_ids = {}
        for index, (old_id, shape) in enumerate(zip(parameter_ids, shapes, strict=True)):
            fields = {proto.OPCODE: b"parameter", proto.SHAPE: shape, proto.PARAMETER_NUMBER: index}
            new_ids[old_id] = computation.add(Message().replace(fields))
        for old_id, instruction in body.instructions.items():
            if old_id in required_ids and old_id not in new_ids:
                operand_ids = [new_ids[i] for i in body.get_operand_ids(old_id)]
                new_ids[old_id] = computation.add(
                    instruction.replace({proto.OPERAND_IDS: operand_ids})
                )
        self._result[computation.computation_id] = proto.create_computation(
            computation.computation_id, computation.instructions, shapes
        )
        return fusion.replace(
            {
                proto.OPERAND_IDS: [caller_ids[i] for i in parameter_ids],
                proto.CALLED_COMPUTATION_IDS: computation.computation_id,
            }
        )


def _inherit_control_predecessors(kernel: Message, fusion: Message) -> Message:
    field = proto.CONTROL_PREDECESSOR_IDS
    return kernel.replace({field: fusion.get_integers(field)})


def _create_copy(like: Message, operand_id: int) -> Message:
    shape = like.get_bytes(proto.SHAPE)
    fields = {proto.OPCODE: b"copy", proto.SHAPE: shape, proto.OPERAND_IDS: operand_id}
    return Message().replace(fields)


def _copy_outputs(
    fusion: Message, body: FusionBody, kernel_ids: list[int], caller: _InstructionList
) -> Message:
    """Return an instruction that replaces `fusion` with copies of the results of `kernel_ids`.

    An output may share a buffer with an operand of `fusion`, for example in a loop's state. The
    copies write such buffers only after every kernel has read them.
    """
    copies = [
        _create_copy(body.instructions[output_id], kernel_id).replace(
            {proto.CONTROL_PREDECESSOR_IDS: sorted(set(kernel_ids) - {kernel_id})}
        )
        for output_id, kernel_id in zip(body.output_ids, kernel_ids, strict=True)
    ]
    result = copies[0]
    if body.is_multi_output:
        copy_ids = [caller.add(copy) for copy in copies]
        result = Message().replace({proto.OPCODE: b"tuple", proto.OPERAND_IDS: copy_ids})
    identity = {field: fusion.get_bytes(field) for field in (proto.NAME, proto.SHAPE)}
    return result.replace({**identity, proto.ID: fusion.get_integer(proto.ID)})
