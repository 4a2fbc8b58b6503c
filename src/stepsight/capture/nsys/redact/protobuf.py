"""Protobuf's wire format, with no schema."""

from __future__ import annotations

from collections.abc import Iterator

Bytes = bytes | bytearray | memoryview

_FIXED_SIZES = {1: 8, 5: 4}


def read_varint(data: Bytes, at: int) -> tuple[int, int]:
    """The value, and where it ends."""
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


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
        if key & 7 in _FIXED_SIZES:
            at += _FIXED_SIZES[key & 7]
            continue
        if key & 7 not in (0, 2):
            raise ValueError("not a protobuf message")
        value, at = read_delimited(message, at) if key & 7 else read_varint(message, at)
        yield key >> 3, value


def parts(message: memoryview, number: int) -> list[memoryview]:
    return [value for key, value in fields(message) if key == number and isinstance(value, memoryview)]


def numbers(message: memoryview, number: int) -> list[int]:
    return [value for key, value in fields(message) if key == number and isinstance(value, int)]


def message(*values: int | bytes) -> bytes:
    """A message whose fields are numbered from 1."""
    return b"".join(
        varint(key << 3) + varint(value)
        if isinstance(value, int)
        else varint(key << 3 | 2) + varint(len(value)) + value
        for key, value in enumerate(values, 1)
    )
