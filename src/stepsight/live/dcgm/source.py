"""Getting the text of an exporter's page or counters file, within limits of time and size."""

from __future__ import annotations

import base64
import http.client
import ipaddress
import os
import re
import socket
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from stepsight.errors import StepsightError

_SCHEME = re.compile(r"[a-zA-Z][\w+.-]*://")
_HOST_AND_PORT = re.compile(r"(.*@)?(localhost$|([\w.-]+|\[[\w:.%]+\]):\d+([/?#].*)?$)")
_EXAMPLE = "Give the exporter's address, such as http://localhost:9400/metrics."


def is_url(source: str) -> bool:
    return bool(_SCHEME.match(source) or (_HOST_AND_PORT.match(source) and not os.path.exists(source)))


def shown(url: str) -> str:
    """The URL without credentials or query, for messages. A file's path stays as it is."""
    if not is_url(url) and ("@" not in url or os.path.exists(url)):
        return url
    scheme = found[0] if (found := _SCHEME.match(url)) else ""
    # Not urlsplit: a password with an unescaped / or # would pass for a path.
    before, at, rest = url.removeprefix(scheme).rpartition("@")
    if at and re.search(r"\?.*=", before):  # The @ is either in the query or after a password, so neither side is safe.
        return f"{scheme}..."
    return scheme + re.split(r"[?#]", rest)[0]


def read_file(path: str, limit_mib: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(limit_mib * 2**20 + 1)
    except OSError as error:
        raise StepsightError(f"{shown(path)}: {error.strerror}. Check the path.") from None
    if len(data) > limit_mib * 2**20:
        raise StepsightError(f"{path}: it is over the limit of {limit_mib} MiB. Check that it is the right file.")
    return data


def as_text(data: bytes, name: str) -> str:
    if b"\0" in data:
        raise StepsightError(f"{name}: it is UTF-16, a workbook or other binary data. Save it as plain UTF-8 text.")
    return data.decode("utf-8", "replace")


def fetch(url: str, timeout_s: float, limit_mib: int) -> bytes:
    """The timeout covers everything, from looking up the name to the last byte. A socket's covers only one wait."""
    download = _Download(url, timeout_s, limit_mib)
    threading.Thread(target=download.run, name="stepsight-dcgm", daemon=True).start()
    try:
        if not wait([download.outcome], timeout_s).done:
            download.hang_up()
            raise TimeoutError
        return download.outcome.result()
    except urllib.error.HTTPError as error:
        error.close()
        login = "Put the login in the URL, as http://USER:PASSWORD@HOST:PORT."
        cause = f"the server answered with status {error.code}. {login if error.code in (401, 403) else _EXAMPLE}"
    except (ValueError, http.client.InvalidURL):  # Their messages quote the URL.
        cause = f"it is not a valid http or https URL. {_EXAMPLE} Percent-encode a password's special characters."
    except http.client.HTTPException:
        cause = f"the answer was cut short, or is not HTTP. {_EXAMPLE}"
    except OSError as error:
        reason = getattr(error, "reason", error)
        late = isinstance(reason, TimeoutError)
        what = f"no whole answer came within {timeout_s:g} s" if late else getattr(reason, "strerror", None) or reason
        cause = f"{what}. Check that dcgm-exporter runs there; its usual port is 9400."
    raise StepsightError(f"{shown(url)}: {cause}")


class _Download(urllib.request.AbstractHTTPHandler):
    """One request, on a thread of its own. It opens the connections itself so that another thread can end them."""

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def __init__(self, url: str, timeout_s: float, limit_mib: int) -> None:
        super().__init__()
        self.outcome: Future[bytes] = Future()
        self._url, self._timeout_s, self._limit_mib = url, timeout_s, limit_mib
        self._deadline = time.monotonic() + timeout_s
        self._connections: list[http.client.HTTPConnection] = []

    def run(self) -> None:
        try:
            self.outcome.set_result(self._get())
        except Exception as error:
            self.outcome.set_exception(error)

    def hang_up(self) -> None:
        for connection in self._connections:
            with suppress(OSError, AttributeError):  # It may be closed, or not yet open.
                connection.sock.shutdown(socket.SHUT_RDWR)

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        def connect(host: str, **options: Any) -> http.client.HTTPConnection:
            kind = http.client.HTTPSConnection if request.type == "https" else http.client.HTTPConnection
            self._connections.append(connection := kind(host, **options))
            return connection

        return self.do_open(connect, request)

    https_open = http_open

    def _get(self) -> bytes:
        parts = urlsplit(self._url if _SCHEME.match(self._url) else f"http://{self._url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or "@" in parts.path:
            raise ValueError
        path = "/metrics" if parts.path in ("", "/") else parts.path
        request = urllib.request.Request(parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path).geturl())
        if parts.username is not None:
            login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {login}")
        opener = urllib.request.OpenerDirector()
        for handler in (
            self,
            urllib.request.ProxyHandler({} if _is_loopback(parts.hostname) else None),
            urllib.request.HTTPRedirectHandler(),
            urllib.request.HTTPErrorProcessor(),
            urllib.request.HTTPDefaultErrorHandler(),
            urllib.request.UnknownHandler(),
        ):
            opener.add_handler(handler)
        with opener.open(request, timeout=self._timeout_s) as response:
            return self._body(response)

    def _body(self, response: http.client.HTTPResponse) -> bytes:
        body = bytearray()
        while piece := response.read1(2**16):
            body += piece
            if time.monotonic() > self._deadline:
                raise TimeoutError
            if len(body) > self._limit_mib * 2**20:
                raise StepsightError(
                    f"{shown(self._url)}: the page is over the limit of {self._limit_mib} MiB. {_EXAMPLE}"
                )
        if response.length:
            raise http.client.IncompleteRead(b"")
        return bytes(body)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost" or host.endswith(".localhost")
