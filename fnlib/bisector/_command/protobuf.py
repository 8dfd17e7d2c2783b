"""Edit a protocol buffer without its schema, preserving every field that is not replaced.

jaxlib ships no Python classes for `hlo.proto`, and a schema copied from XLA would go stale.
"""

from collections.abc import Iterable, Mapping

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


class Message:
    """The fields of one message, by field number. Nested messages stay serialized."""

    def __init__(self, data: bytes = b"") -> None:
        self._fields: dict[int, list[tuple[int, bytes]]] = {}
        offset = 0
        while offset < len(data):
            tag, offset = _decode_varint(data, offset)
            wire_type = tag & 7
            if wire_type == _BYTES:
                size, offset = _decode_varint(data, offset)
            elif wire_type == _VARINT:
                size = _decode_varint(data, offset)[1] - offset
            else:
                size = {_FIXED64: 8, _FIXED32: 4}[wire_type]
            self._fields.setdefault(tag >> 3, []).append((wire_type, data[offset : offset + size]))
            offset += size

    def __bytes__(self) -> bytes:
        return b"".join(
            _encode_varint(field << 3 | wire_type)
            + (_encode_varint(len(value)) if wire_type == _BYTES else b"")
            + value
            for field, values in self._fields.items()
            for wire_type, value in values
        )

    def get_bytes_list(self, field: int) -> list[bytes]:
        """Return a repeated field of strings or serialized messages."""
        return [value for _, value in self._fields.get(field, ())]

    def get_bytes(self, field: int) -> bytes:
        return b"".join(self.get_bytes_list(field))

    def get_messages(self, field: int) -> list["Message"]:
        return list(map(Message, self.get_bytes_list(field)))

    def get_message(self, field: int) -> "Message":
        return Message(self.get_bytes(field))

    def get_integers(self, field: int) -> list[int]:
        """Return a repeated field of unsigned integers, packed or not."""
        data, offset, values = self.get_bytes(field), 0, []
        while offset < len(data):
            value, offset = _decode_varint(data, offset)
            values.append(value)
        return values

    def get_integer(self, field: int) -> int:
        """Return the first integer of a field, or 0 if the field is unset."""
        return next(iter(self.get_integers(field)), 0)

    def replace(self, fields: Mapping[int, int | bytes | Iterable[int | bytes]]) -> "Message":
        """Return a copy with new values in `fields`. An empty list clears a field."""
        copy = Message()
        copy._fields = dict(self._fields)
        for field, value in fields.items():
            values = [value] if isinstance(value, int | bytes) else value
            copy._fields[field] = [
                (_VARINT, _encode_varint(item)) if isinstance(item, int) else (_BYTES, item)
                for item in values
            ]
        return copy


def _decode_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the integer at `offset` and the offset that follows it."""
    value = shift = 0
    while data[offset] & 0x80:
        value |= (data[offset] & 0x7F) << shift
        offset, shift = offset + 1, shift + 7
    return value | data[offset] << shift, offset + 1


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
