"""`after_lock.py FILE SECONDS COMMAND...` runs a command once no process has FILE locked, or after SECONDS.

As a bare script, it imports nothing of stepsight, and so has a polling loop of its own.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time


def main(file: str, seconds: str, *command: str) -> None:
    import fcntl

    deadline = time.monotonic() + float(seconds)
    with open(file, "ab") as locked:
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(locked, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.01)
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
