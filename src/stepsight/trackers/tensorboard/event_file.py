"""An event file of stepsight's own. It needs neither torch nor a thread, which an exit handler may not get."""

from __future__ import annotations

import os
import socket
import struct
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stepsight.errors import StepsightError


def open_event_file(folder: Path) -> EventFile:
    """tensorboardX has the same messages and records, for jobs that have only that."""
    if find_spec("tensorboard"):
        messages, records = "tensorboard.compat.proto.event_pb2", "tensorboard.summary.writer.record_writer"
    elif find_spec("tensorboardX"):
        messages, records = "tensorboardX.proto.event_pb2", "tensorboardX.record_writer"
    else:
        raise StepsightError("logging to TensorBoard needs the tensorboard package: pip install tensorboard")
    folder.mkdir(parents=True, exist_ok=True)
    name = f"events.out.tfevents.{int(time.time()):010}.{socket.gethostname()}.{os.getpid()}.stepsight"
    return EventFile(folder / name, import_module(messages).Event, import_module(records).masked_crc32c)


class EventFile:
    """The methods are those of `SummaryWriter`. Events reach the file at `flush`."""

    def __init__(self, path: Path, event_class: Any, checksum: Callable[[bytes], int]) -> None:
        self._path, self._event_class, self._checksum = path, event_class, checksum
        self._events = [event_class(wall_time=time.time(), file_version="brain.Event:2")]

    def add_scalar(self, tag: str, value: float, step: int, walltime: float | None = None) -> None:
        self._add({"tag": tag, "simple_value": value}, step, walltime)

    def add_text(self, tag: str, text: str, step: int) -> None:
        tensor = {"dtype": "DT_STRING", "string_val": [text.encode()], "tensor_shape": {"dim": [{"size": 1}]}}
        metadata = {"plugin_data": {"plugin_name": "text"}}
        self._add({"tag": f"{tag}/text_summary", "tensor": tensor, "metadata": metadata}, step, None)

    def flush(self) -> None:
        events, self._events = self._events, []
        with self._path.open("ab") as file:
            for data in (event.SerializeToString() for event in events):
                for part in (struct.pack("<Q", len(data)), data):
                    file.write(part + struct.pack("<I", self._checksum(part)))

    def _add(self, value: dict[str, Any], step: int, walltime: float | None) -> None:
        self._events.append(self._event_class(wall_time=walltime or time.time(), step=step, summary={"value": [value]}))
