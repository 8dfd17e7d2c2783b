"""The fields of XLA's `hlo.proto` and `xla_data.proto` that the fusion limit reads and writes."""

import itertools
from collections.abc import Mapping

from fnlib.bisector._command.protobuf import Message

# HloModuleProto, HloComputationProto and HloInstructionProto all start with their name.
NAME = 1
# HloModuleProto
COMPUTATIONS, SCHEDULE = 3, 7
# HloComputationProto
INSTRUCTIONS, PROGRAM_SHAPE, COMPUTATION_ID, ROOT_ID = 2, 4, 5, 6
# HloInstructionProto
OPCODE, SHAPE, METADATA, PARAMETER_NUMBER, FUSION_KIND, DOT_DIMENSIONS = 2, 3, 7, 9, 11, 30
ID, OPERAND_IDS, CONTROL_PREDECESSOR_IDS, CALLED_COMPUTATION_IDS = 35, 36, 37, 38
BACKEND_CONFIG, PRECISION_CONFIG, FRONTEND_ATTRIBUTES, OPERAND_ALIASING = 43, 51, 68, 74
# ShapeProto
ELEMENT_TYPE, DIMENSIONS, TUPLE_SHAPES = 2, 3, 4
# PrimitiveType
F32, F64, BF16 = 11, 12, 16
# DotDimensionNumbers and PrecisionConfig
LHS_CONTRACTING_DIMENSIONS, ALGORITHM = 1, 2

# ProgramShapeProto
_PARAMETER_SHAPES, _RESULT_SHAPE, _PARAMETER_NAMES = 1, 2, 3
# HloScheduleProto, which maps computation IDs to instruction sequences.
_SEQUENCES, _MAP_KEY, _MAP_VALUE, _SEQUENCE_IDS = 1, 1, 2, 1


def get_name(message: Message) -> str:
    return message.get_bytes(NAME).decode(errors="replace")


def get_opcode(instruction: Message) -> str:
    return instruction.get_bytes(OPCODE).decode()


def get_instructions(computation: Message) -> dict[int, Message]:
    """Return the instructions of `computation` by ID, each after its operands."""
    return {inner.get_integer(ID): inner for inner in computation.get_messages(INSTRUCTIONS)}


def create_computation(
    computation_id: int, instructions: list[Message], parameter_shapes: list[bytes]
) -> Message:
    """Create a computation whose root is the last of `instructions`."""
    signature = {
        _PARAMETER_SHAPES: parameter_shapes,
        _PARAMETER_NAMES: [b"p"] * len(parameter_shapes),
        _RESULT_SHAPE: instructions[-1].get_bytes(SHAPE),
    }
    return Message().replace(
        {
            NAME: f"limited_computation_{computation_id}".encode(),
            COMPUTATION_ID: computation_id,
            INSTRUCTIONS: map(bytes, instructions),
            PROGRAM_SHAPE: bytes(Message().replace(signature)),
            ROOT_ID: instructions[-1].get_integer(ID),
        }
    )


def update_schedule(
    module: Message, insertions: Mapping[int, list[int]], computation_ids: set[int]
) -> Message:
    """Schedule `insertions[id]` just before each instruction `id`, if `module` has a schedule.

    Only the sequences of `computation_ids` are retained.
    """
    if not module.get_bytes(SCHEDULE):
        return module
    schedule, entries = module.get_message(SCHEDULE), []
    for entry in schedule.get_messages(_SEQUENCES):
        if entry.get_integer(_MAP_KEY) in computation_ids:
            sequence = entry.get_message(_MAP_VALUE)
            ids = itertools.chain.from_iterable(
                (*insertions.get(old_id, ()), old_id)
                for old_id in sequence.get_integers(_SEQUENCE_IDS)
            )
            entries.append(
                entry.replace({_MAP_VALUE: bytes(sequence.replace({_SEQUENCE_IDS: ids}))})
            )
    return module.replace({SCHEDULE: bytes(schedule.replace({_SEQUENCES: map(bytes, entries)}))})
