"""A loopback proxy in front of the S3 server, which counts requests and causes faults."""

import sys
import threading
from collections.abc import Callable
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes
    forward: Callable[[], Reply]

    @property
    def verb(self):
        return "LIST" if "list-type=2" in self.path else self.method

    @property
    def bucket_and_key(self):
        return unquote(self.path.partition("?")[0]).lstrip("/").split("/", 1)


def refuse(status, code, message=""):
    return lambda request: Reply(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


def drop_reply(request):
    request.forward()


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults_caused = [], 0
        self._fault, self._matches, self._left = None, None, 0
        self._lock = threading.Lock()

    def cause(self, fault, when=lambda request: True, times=float("inf")):
        """`fault` takes a request and gives its reply, or None to hang up. It replaces any earlier one."""
        self._fault, self._matches, self._left = fault, when, times

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # a read that is dropped hangs up
            super().handle_error(request, client_address)

    def heal(self):
        self._left = 0

    def answer(self, request):
        with self._lock:
            self.requests.append(request._replace(body=b""))
            if faulty := self._left > 0 and self._matches(request):
                self._left -= 1
                self.faults_caused += 1
        return self._fault(request) if faulty else request.forward()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))

        def forward():
            with closing(HTTPConnection(self.server.upstream)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                found = connection.getresponse()
                return Reply(found.status, found.read(), dict(found.getheaders()))

        reply = self.server.answer(Request(self.command, self.path, self.headers, body, forward))
        if reply is None:
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            if name not in ("Transfer-Encoding", "Connection"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)
        self.close_connection = len(reply.body) < int(reply.headers.get("Content-Length", 0))

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay  # noqa: N815


@contextmanager
def running_proxy(upstream):
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
