"""`stepsight trigger`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from stepsight.cli.output import show
from stepsight.errors import StepsightError


def trigger(pid: Annotated[int, typer.Argument(min=1, help="The job, or a process that started it.")]) -> None:
    """Ask a running job of yours for a window. Each of its worker processes records one."""
    if sys.platform != "linux":
        raise StepsightError("`stepsight trigger` needs Linux. Elsewhere, call arm() in the job.")
    import psutil

    from stepsight.session.trigger_socket import send_trigger

    try:
        pids = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    except (psutil.Error, OverflowError):
        raise StepsightError(f"there is no process {pid}. In a container, run this command inside it.") from None
    asked, refusal = [], None
    for each in pids:
        try:
            if send_trigger(each):
                asked.append(each)
        except PermissionError:
            refusal = f"process {each} is another user's. Run this command as its owner."
        except BlockingIOError:
            refusal = f"process {each} has many requests waiting already. It takes them at its next step."
    if not asked:
        raise StepsightError(
            refusal
            or f"neither process {pid} nor its children take triggers. A job does from its first step, and a server "
            "once a handler is decorated, unless STEPSIGHT_DISABLE is set."
        )
    noun = "processes" if len(asked) > 1 else "process"
    show(f"Asked {noun} {', '.join(map(str, asked))} for a window.")
