"""Parse the text of a compiled XLA module: computations, instructions, shapes and source lines."""

import codecs
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping

_STRING = r'"(?:[^"\\]|\\.)*"'
_NAME = r"[\w.\-]+"
_HEADER = re.compile(rf"(ENTRY )?%?({_NAME})\b.*\{{$")
_ASSIGNMENT = re.compile(rf"\s+(ROOT )?%?({_NAME}) = (.*)")
_PUNCTUATION = re.compile(rf"{_STRING}|[()\[\]{{}}, ]")
_ARRAY = re.compile(r"(\w+)\[([^\]]*)\]")
_COMMENT = re.compile(r"/\*.*?\*/")
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
_CALL_ATTRIBUTES = (
    "calls",
    "to_apply",
    "condition",
    "body",
    "branch_computations",
    "true_computation",
    "false_computation",
    "called_computations",
    "select",
    "scatter",
)
_CONTROL_FLOW = frozenset({"call", "conditional", "while", "async-start"})


@dataclasses.dataclass(frozen=True)
class Shape:
    """The type of one array, such as `f32[4,3]`. A dynamic size counts as its bound."""

    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        width = re.search(r"\d+", self.dtype)
        bits = int(width[0]) if width else 8 * (self.dtype == "pred")
        return math.ceil(self.size * bits / 8)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


@dataclasses.dataclass(frozen=True)
class Frame:
    """One call in the Python stack that created an instruction."""

    file: str
    line: int
    function: str


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a computation."""

    name: str
    opcode: str
    shapes: tuple[Shape, ...]
    """The result: one shape for an array, every leaf for a tuple."""
    operands: tuple[str, ...]
    """Names of instructions in the same computation."""
    literal: str
    """The value of a constant or the number of a parameter; empty otherwise."""
    attributes: Mapping[str, str]
    """Unparsed values by key, such as `{"kind": "kLoop", "dimensions": "{0,1}"}`."""
    stack: tuple[Frame, ...]
    """Innermost call first; empty if XLA created the instruction."""
    is_root: bool
    text: str

    @property
    def nbytes(self) -> int:
        return sum(shape.nbytes for shape in self.shapes)

    @property
    def called(self) -> tuple[str, ...]:
        """Names of the computations that this instruction runs."""
        values = (self.attributes.get(key, "") for key in _CALL_ATTRIBUTES)
        return tuple(name for value in values for name in re.findall(_NAME, value))

    @property
    def op_name(self) -> str:
        """JAX's name for the operation, such as `jit(f)/while/body/add`."""
        match = re.search(rf"op_name=({_STRING})", self.attributes.get("metadata", ""))
        return _parse_string(match[1]) if match else ""

    def integers(self, key: str) -> tuple[int, ...]:
        """Return the integers in an attribute such as `dimensions={0,2}`."""
        return tuple(map(int, re.findall(r"-?\d+", self.attributes.get(key, ""))))


@dataclasses.dataclass(frozen=True)
class Computation:
    """Instructions by name, each after its operands. A scheduled module runs them in this order."""

    name: str
    instructions: Mapping[str, Instruction]

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self.instructions.values())

    @property
    def root(self) -> Instruction:
        return next(instruction for instruction in self if instruction.is_root)

    @property
    def parameters(self) -> tuple[Instruction, ...]:
        parameters = (instruction for instruction in self if instruction.opcode == "parameter")
        return tuple(sorted(parameters, key=lambda parameter: int(parameter.literal)))

    def operands(self, instruction: Instruction) -> tuple[Instruction, ...]:
        return tuple(self.instructions[name] for name in instruction.operands)


@dataclasses.dataclass(frozen=True)
class Module:
    """An HLO module."""

    name: str
    computations: Mapping[str, Computation]
    entry: Computation

    def body(self, fusion: Instruction) -> Computation:
        """Return the computation that `fusion` calls."""
        return self.computations[fusion.called[0]]

    def unfused_computations(self) -> tuple[Computation, ...]:
        """Return the computations that launch kernels: the entry, loops, branches and calls."""
        reachable = [self.entry]
        seen = {self.entry.name}
        for computation in reachable:
            for instruction in computation:
                if instruction.opcode in _CONTROL_FLOW:
                    names = [name for name in dict.fromkeys(instruction.called) if name not in seen]
                    seen.update(names)
                    reachable.extend(self.computations[name] for name in names)
        return tuple(reachable)

    def fusions(self) -> tuple[Instruction, ...]:
        """Return every fusion that runs as a kernel, including those in loops and branches."""
        return tuple(
            instruction
            for computation in self.unfused_computations()
            for instruction in computation
            if instruction.opcode == "fusion"
        )


def parse_module(text: str) -> Module:
    """Parse HLO text, as `jax.jit(fn).lower(*args).compile().as_text()` returns it."""
    title = re.match(rf"HloModule ({_NAME})", text)
    if title is None:
        raise ValueError(f"Expected HLO text, which starts with 'HloModule'; got {text[:40]!r}.")
    lines = text.split("\n")[1:]
    stacks = _parse_stacks(lines)
    computations: dict[str, Computation] = {}
    instructions: dict[str, Instruction] = {}
    entry = None
    for line in lines:
        if assignment := _ASSIGNMENT.match(line):
            instructions[assignment[2]] = _parse_instruction(assignment, stacks)
        elif header := _HEADER.match(line):
            instructions = {}
            computations[header[2]] = Computation(header[2], instructions)
            if header[1]:
                entry = computations[header[2]]
    if entry is None:
        raise ValueError(f"The HLO module {title[1]} has no ENTRY computation.")
    return Module(title[1], computations, entry)


def _parse_instruction(
    assignment: re.Match[str], stacks: Mapping[int, tuple[Frame, ...]]
) -> Instruction:
    root, name, rest = assignment.groups()
    head, *pairs = _split_top_level(rest, ",")
    result, call = _split_top_level(head, " ")
    opcode, _, inside = call.removesuffix(")").partition("(")
    is_leaf = opcode in ("constant", "parameter")
    operands = [] if is_leaf else _split_top_level(_COMMENT.sub("", inside), ",")
    attributes = {key: value for key, _, value in (pair.partition("=") for pair in pairs)}
    metadata = re.sub(_STRING, "", attributes.get("metadata", ""))
    return Instruction(
        name=name,
        opcode=opcode,
        shapes=tuple(
            Shape(dtype, tuple(map(int, re.findall(r"\d+", dims))))
            for dtype, dims in _ARRAY.findall(result)
        ),
        operands=tuple(operand.rpartition(" ")[2].removeprefix("%") for operand in operands),
        literal=inside if is_leaf else "",
        attributes=attributes,
        stack=stacks.get(_parse_integer_fields(metadata).get("stack_frame_id", 0), ()),
        is_root=root is not None,
        text=assignment[0],
    )


def _split_top_level(text: str, separator: str) -> list[str]:
    """Split at the separators that are outside all brackets and strings."""
    parts = []
    depth = start = 0
    for token in _PUNCTUATION.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth == 0 and token[0] == separator:
            parts.append(text[start : token.start()])
            start = token.end()
    parts.append(text[start:])
    return [part.strip() for part in parts if part.strip()]


def _parse_stacks(lines: list[str]) -> dict[int, tuple[Frame, ...]]:
    """Return the Python stack for each `stack_frame_id`, from the module's header tables."""
    tables: dict[str, dict[int, str]] = {name: {} for name in _TABLES}
    rows: dict[int, str] = {}
    for line in lines:
        if line in tables:
            rows = tables[line]
        elif row := re.match(r"(\d+) (.*)", line):
            rows[int(row[1])] = row[2]
    files, functions, locations, frames = tables.values()
    # XLA prints parent ids with an offset. Frame 1 has no parent, so its entry is the offset.
    offset = _parse_integer_fields(frames.get(1, "")).get("parent_frame_id", 0)
    stacks: dict[int, tuple[Frame, ...]] = {}
    for number, text in frames.items():
        frame_ids = _parse_integer_fields(text)
        location = _parse_integer_fields(locations[frame_ids["file_location_id"]])
        frame = Frame(
            file=_parse_string(files[location["file_name_id"]]),
            line=location["line"],
            function=_parse_string(functions[location["function_name_id"]]),
        )
        stacks[number] = (frame, *stacks.get(frame_ids.get("parent_frame_id", 0) - offset, ()))
    return stacks


def _parse_integer_fields(text: str) -> dict[str, int]:
    return {key: int(value) for key, value in re.findall(r"(\w+)=(-?\d+)", text)}


def _parse_string(string: str) -> str:
    """Decode XLA's C escapes, in which non-ASCII characters are octal UTF-8 bytes."""
    return codecs.decode(string[1:-1].encode(), "unicode_escape").encode("latin-1").decode()
