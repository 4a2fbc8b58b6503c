"""Stand-ins for dcgm-exporter, which needs a GPU: loopback servers that the test itself opens."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import DATA, ROOT

PUBLIC = ROOT.parent / "shared" / "public" / "dcgm"
# Written in the exporter's format for the fields of our counters file. Its values are made up.
OWN_PAGE = DATA / "dcgm-two-gpus.txt"
FIRST_UUID = "GPU-11111111-1111-1111-1111-111111111111"
TENSOR, SM = "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", "DCGM_FI_PROF_SM_ACTIVE"


@contextmanager
def serving(answer):
    """Give the HOST:PORT of a server that calls answer(request) for each GET."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError):
                answer(self)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def reply(request, body=b"", status=200, **headers):
    request.send_response(status)
    for name, value in ({"Content-Type": "text/plain; version=0.0.4", "Content-Length": len(body)} | headers).items():
        request.send_header(name, str(value))
    request.end_headers()
    request.wfile.write(body)


def exporter(page=OWN_PAGE):
    return serving(lambda request: reply(request, page.read_bytes(), 200 if request.path == "/metrics" else 404))


def faults(report):
    return [(problem.line, problem.message) for problem in report.problems if problem.severity == "fault"]
