"""A dcgm-exporter's page on loopback, for a machine with no GPU."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OURS, OTHER = "GPU-aaaaaaaa-1111-2222-3333-444444444444", "GPU-bbbbbbbb-1111-2222-3333-444444444444"
_FIELDS = {
    "PIPE_TENSOR_ACTIVE": 0.25,
    "SM_ACTIVE": 0.75,
    "DRAM_ACTIVE": 0.5,
    "PCIE_RX_BYTES": 2e9,
    "PCIE_TX_BYTES": 1e8,
}
FIGURES = {
    "tensor_active_pct": 25,
    "sm_active_pct": 75,
    "dram_active_pct": 50,
    "pcie_rx_gb_per_s": 2,
    "pcie_tx_gb_per_s": 0.1,
}
PAGE = "".join(
    f'DCGM_FI_PROF_{field}{{gpu="{index}",UUID="{uuid}"}} {value * index}\n'
    for field, value in _FIELDS.items()
    for index, uuid in enumerate((OTHER, OURS))
)


@contextmanager
def exporter():
    """Set the server's `page` to change its answer. With None it never answers."""
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            if (page := server.page) is None:
                over.wait()
                return
            with suppress(OSError):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(page.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.page, server.requests, server.url = PAGE, 0, f"http://127.0.0.1:{server.server_port}/metrics"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            over.set()
            server.shutdown()
