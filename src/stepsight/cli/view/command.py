"""The command itself: what it prints, and when it opens a browser."""

from __future__ import annotations

import os
import shlex
import socket
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

from stepsight.cli.loading import lasting_imports
from stepsight.cli.output import show
from stepsight.errors import StepsightError
from stepsight.system.messages import say


def view(
    window: Annotated[
        Path, typer.Argument(metavar="WINDOW", help="A window's folder, its summary.json, an out_dir or a capture.")
    ],
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the link.")] = False,
    port: Annotated[
        int,
        typer.Option(
            min=1, max=65535, help="The port to serve on. If it is not 9001, forward the browser's 9001 to it."
        ),
    ] = 9001,
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, metavar="SECONDS", help="How long to wait for Perfetto.")
    ] = 300,
) -> None:
    """Open a window's full trace in Perfetto, or print the command that opens it in Nsight."""
    with lasting_imports():
        from stepsight.cli.view.captures import find_captures, nsight_command, read_trace

    traces = []
    for capture in find_captures(window):
        if command := nsight_command(capture):
            show(shlex.join(command))
        else:
            traces.append(capture)
    if len(traces) > 1:
        say(f"of {len(traces)} traces, this is {traces[0]}. For another, give its path, as in {traces[1]}")
    if traces:
        _serve(read_trace(traces[0]), port, timeout, open_browser=not no_browser)


def _serve(trace: bytes, port: int, timeout_s: int, *, open_browser: bool) -> None:
    from stepsight.cli.view.server import HOST, PERFETTO_PORT, serving

    forward = shlex.join(["ssh", "-N", "-L", f"{PERFETTO_PORT}:{HOST}:{port}", socket.gethostname()])
    advice = f"open the link in a browser. If that is on another machine, first run this there: {forward}"
    with serving(trace, port) as server:
        show(server.link)
        if open_browser and port == PERFETTO_PORT and _has_desktop():
            # Some browsers' commands return only when their window is closed.
            threading.Thread(target=_open_browser, args=(server.link, advice), daemon=True).start()
        else:
            say(advice)
        say(f"waiting up to {timeout_s} s for Perfetto to fetch the trace. Ctrl-C stops.")
        if not server.wait_for_fetch(timeout_s):
            raise StepsightError(
                f"nothing fetched the trace in {timeout_s} s. Check that the port is forwarded, and that the browser "
                "lets ui.perfetto.dev reach the local network. --timeout gives more time."
            )
    say("Perfetto has the trace. It is read in your browser, and not uploaded.")


def _has_desktop() -> bool:
    """Without one, Python would start a text browser, which can't run Perfetto."""
    if os.environ.get("SSH_CONNECTION"):
        return False
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


def _open_browser(link: str, advice: str) -> None:
    import webbrowser

    if not webbrowser.open(link):
        say(advice)
