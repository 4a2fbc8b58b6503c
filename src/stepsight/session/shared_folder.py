"""How ranks agree on a window's folder without talking to each other: the first to arrive leaves its name in a file."""

from __future__ import annotations

import hashlib
import itertools
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from stepsight.capture.files import writing_to
from stepsight.session.window import new_folder
from stepsight.summary.rank_folders import rank_folder
from stepsight.system.polling import wait_until

_CLAIMS = ".ranks"
_WRITE_WAIT_S = 5
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_ALIKE_IN_A_JOB = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")

_used: set[Path] = set()  # A process can come to the same step twice, in two runs of a loop.


def find_shared_folder(out_dir: Path, rank: int, world_size: int, stage: object, name: str) -> Path:
    """The folder that every rank of this job gets for this window."""
    import psutil

    key = hashlib.sha256(repr((_job(), world_size, stage, name)).encode()).hexdigest()[:16]
    started = psutil.Process().create_time()
    with writing_to(out_dir):
        (out_dir / _CLAIMS).mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            claim = out_dir / _CLAIMS / f"{key}-{attempt}"
            if claim in _used:
                continue
            _used.add(claim)
            with suppress(FileExistsError), claim.open("x") as file:
                folder = new_folder(out_dir, stage, name)
                file.write(f"{time.time()} {folder.name}\n")
                break
            made, folder = _read(claim)
            # Or else it is an earlier job's, which had the same address.
            if made > started and not rank_folder(folder, rank).exists():
                break
    return folder


def _job() -> list[str | None]:
    address = os.environ.get("STEPSIGHT_JOB") or os.environ.get("MASTER_ADDR")
    return [socket.gethostname() if address in _LOOPBACK else address, *map(os.environ.get, _ALIKE_IN_A_JOB)]


def _read(claim: Path) -> tuple[float, Path]:
    """When a claim was made, and its folder. Its maker may still be writing, or have died before it could."""
    wait_until(lambda: claim.read_bytes().endswith(b"\n"), _WRITE_WAIT_S, interval_s=0.01)
    with suppress(ValueError):
        made, name = claim.read_text(errors="replace").split()
        return float(made), claim.parent.with_name(name)
    return 0, claim
