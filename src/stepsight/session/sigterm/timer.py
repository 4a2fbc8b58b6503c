"""`timer.py PID SECONDS` kills its parent, PID, if that is still there SECONDS after a SIGTERM.

Standard input is the parent's wakeup file, to which Python writes each signal's number at once, even while its main
thread is stuck with the GIL. A byte on standard output reports the SIGTERM. The end of the input calls it all off.
As a bare script, it imports nothing of stepsight.
"""

from __future__ import annotations

import os
import signal
import sys


def main(parent: int, seconds: float) -> None:
    def kill_parent(*_: object) -> None:
        if os.getppid() == parent:
            os.kill(parent, signal.SIGKILL)

    signal.signal(signal.SIGALRM, kill_parent)
    counting = False
    while numbers := os.read(0, 256):
        if signal.SIGTERM in numbers and not counting:
            counting = True
            signal.setitimer(signal.ITIMER_REAL, seconds)
            os.write(1, b".")


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
