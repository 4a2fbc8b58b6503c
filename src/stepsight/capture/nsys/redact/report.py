"""Blanking processes' environments and arguments inside an .nsys-rep.

NVIDIA doesn't document the format. This is the layout that Nsight Systems 2025.3 writes:

    file      a title line, sections, their index (name, offset, size), the index's offset in 8 bytes, an end tag
    events    the section "Raw Sampling Data": a tag, two messages, chunks of events, one chunk of strings, a tail
    chunk     its packed size, its plain size, then an LZ4 block holding one length-prefixed message
    offsets   the section "Sampling Data Offsets": the codec, and where the strings begin, counted from the tag's end

Anything else raises ValueError, and nothing is guessed.
"""

from __future__ import annotations

import lz4.block

from stepsight.capture.nsys.redact import protobuf
from stepsight.capture.nsys.redact.protobuf import numbers, parts, read_delimited, read_varint, varint

_END, _TAG = b"U3w[END]", b"QDTEXT00"
_EVENTS, _OFFSETS = b"Raw Sampling Data", b"Sampling Data Offsets"
_PROCESS_EVENT = 113
_TITLE, _ARGUMENT, _ENVIRONMENT_ID = 5, 9, 13  # Fields of a process event.


def redact_report(report: bytes, canary: bytes) -> bytes:
    """`canary` is part of an environment that the report is known to hold. It must be gone afterwards."""
    try:
        return _rewrite(memoryview(report), canary)
    except (IndexError, KeyError, OverflowError, lz4.block.LZ4BlockError) as error:
        raise ValueError(f"unknown layout ({error!r})") from None


def _rewrite(file: memoryview, canary: bytes) -> bytes:
    if file[-8:] != _END:
        raise ValueError("no end tag")
    sections, first = {}, len(file)
    for entry in parts(file[int.from_bytes(file[-16:-8], "little") : -16], 1):
        (name,), (offset,), (size,) = parts(entry, 1), numbers(entry, 2), numbers(entry, 3)
        sections[bytes(name)] = file[offset : offset + size]
        first = min(first, offset)
    events = sections[_EVENTS]
    (strings_at,) = numbers(sections[_OFFSETS], 2)
    if events[:8] != _TAG or sections[_OFFSETS] != protobuf.message(b"lz4", strings_at):
        raise ValueError("unknown encoding")
    before_strings, rest = _redact_events(events[8:], strings_at, canary)
    sections[_EVENTS] = memoryview(_TAG + before_strings + rest)
    sections[_OFFSETS] = memoryview(protobuf.message(b"lz4", len(before_strings)))

    body, index = bytearray(file[:first]), b""
    for title, content in sections.items():
        index += protobuf.message(protobuf.message(title, len(body), len(content)))
        body += content
    if canary in body:
        raise ValueError("an environment is stored in an unknown place")
    return bytes(body + index + len(body).to_bytes(8, "little") + _END)


def _redact_events(data: memoryview, strings_at: int, canary: bytes) -> tuple[bytes, bytes]:
    _, at = read_delimited(data, 0)
    _, at = read_delimited(data, at)
    kept, environments = [bytes(data[:at])], set()
    while at < strings_at:
        plain, message, at = _unpack(data, at)
        for process in (found for event in parts(message, 1) for found in parts(event, _PROCESS_EVENT)):
            environments.update(numbers(process, _ENVIRONMENT_ID))
            # A process that sets its own title can put its whole command line there.
            for text in parts(process, _ARGUMENT) + [title for title in parts(process, _TITLE) if b" " in bytes(title)]:
                text[:] = b"*" * len(text)
        kept.append(_pack(plain, canary))
    if at != strings_at or not environments:
        raise ValueError("no list of processes")
    plain, message, at = _unpack(data, at)
    for key, text in enumerate(parts(message, 1)):
        if b"\0" in bytes(text) or (key in environments and b"=" in bytes(text)):
            text[:] = (b"%d=removed" % key).ljust(len(text), b"*")[: len(text)]  # The strings must stay distinct.
    return b"".join(kept), _pack(plain, canary) + data[at:]


def _unpack(data: memoryview, at: int) -> tuple[bytearray, memoryview, int]:
    packed_size, at = read_varint(data, at)
    plain_size, at = read_varint(data, at)
    plain = lz4.block.decompress(data[at : at + packed_size], plain_size, return_bytearray=True)
    message, end = read_delimited(memoryview(plain), 0)
    if end != len(plain):
        raise ValueError("a chunk holds more than one message")
    return plain, message, at + packed_size


def _pack(plain: bytearray, canary: bytes) -> bytes:
    if canary in plain:
        raise ValueError("an environment is stored in an unknown place")
    packed: bytes = lz4.block.compress(plain, store_size=False)
    return varint(len(packed)) + varint(len(plain)) + packed
