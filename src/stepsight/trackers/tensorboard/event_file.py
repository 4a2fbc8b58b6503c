"""An event file of stepsight's own. It needs neither torch nor a thread, which an exit handler may not get."""

from __future__ import annotations

import os
import socket
import struct
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stepsight.errors import StepsightError


class EventFile:
    """A new event file in a folder. The methods are those of `SummaryWriter`, and events reach the file at `flush`."""

    def __init__(self, folder: Path) -> None:
        if find_spec("tensorboard"):
            messages, records = "tensorboard.compat.proto.event_pb2", "tensorboard.summary.writer.record_writer"
        elif find_spec("tensorboardX"):  # It has the same messages and records.
            messages, records = "tensorboardX.proto.event_pb2", "tensorboardX.record_writer"
        else:
            raise StepsightError("logging to TensorBoard needs the tensorboard package: pip install tensorboard")
        folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{int(time.time()):010}.{socket.gethostname()}.{os.getpid()}.stepsight"
        self._path = folder / name
        self._event_class, self._checksum = import_module(messages).Event, import_module(records).masked_crc32c
        self._events = [self._event_class(wall_time=time.time(), file_version="brain.Event:2")]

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
