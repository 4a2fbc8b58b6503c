"""Protobuf's wire format, with no schema."""

from __future__ import annotations

from collections.abc import Iterator

Bytes = bytes | bytearray | memoryview

_VARINT, _DELIMITED = 0, 2  # Wire types.
_FIXED_SIZES = {1: 8, 5: 4}  # The other wire types, and their bytes.


def read_varint(data: Bytes, at: int) -> tuple[int, int]:
    """The value, and where it ends."""
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1


def varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def read_delimited(data: memoryview, at: int) -> tuple[memoryview, int]:
    size, at = read_varint(data, at)
    if at + size > len(data):
        raise ValueError("a field runs past its message")
    return data[at : at + size], at + size


def fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Each field's number and value. Strings and messages are views, so writing to one changes the original."""
    at = 0
    value: int | memoryview
    while at < len(message):
        key, at = read_varint(message, at)
        number, wire_type = key >> 3, key & 7
        if wire_type in _FIXED_SIZES:
            at += _FIXED_SIZES[wire_type]
            continue
        if wire_type == _VARINT:
            value, at = read_varint(message, at)
        elif wire_type == _DELIMITED:
            value, at = read_delimited(message, at)
        else:
            raise ValueError("not a protobuf message")
        yield number, value


def parts(message: memoryview, number: int) -> list[memoryview]:
    return [value for key, value in fields(message) if key == number and isinstance(value, memoryview)]


def numbers(message: memoryview, number: int) -> list[int]:
    return [value for key, value in fields(message) if key == number and isinstance(value, int)]


def message(*values: int | bytes) -> bytes:
    """A message whose fields are numbered from 1."""
    encoded = b""
    for number, value in enumerate(values, 1):
        if isinstance(value, int):
            encoded += varint(number << 3 | _VARINT) + varint(value)
        else:
            encoded += varint(number << 3 | _DELIMITED) + varint(len(value)) + value
    return encoded
