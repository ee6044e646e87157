"""A loopback proxy that delays each HTTP request and counts them. It costs little: bodies pass unread."""

import os
import re
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

_STEP_BYTES = 2**20


class Request(NamedTuple):
    kind: str
    path: str
    arrived: float


@dataclass
class Traffic:
    requests: list[Request] = field(default_factory=list)
    bytes_up: int = 0
    bytes_down: int = 0


class DelayingProxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream: str, delay: float) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = ("127.0.0.1", int(upstream.rpartition(":")[2]))
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.delay = delay
        self.traffic = Traffic()
        self.counting = threading.Lock()

    def take_traffic(self) -> Traffic:
        """Since the last call."""
        with self.counting:
            taken, self.traffic = self.traffic, Traffic()
        return taken


def _passed_on(source: socket.socket, target: socket.socket, size: float) -> Iterator[int]:
    """Move that many bytes, or all until the source ends. On Linux they stay in the kernel."""
    if not hasattr(os, "splice"):
        while size and (content := source.recv(min(size, _STEP_BYTES))):
            yield len(content)
            target.sendall(content)
            size -= len(content)
        return
    outlet, inlet = os.pipe()
    try:
        while size and (count := os.splice(source.fileno(), inlet, min(size, _STEP_BYTES))):
            yield count
            size -= count
            while count:
                count -= os.splice(outlet, target.fileno(), count)
    finally:
        os.close(outlet)
        os.close(inlet)


class _Relay(socketserver.BaseRequestHandler):
    server: DelayingProxy

    def handle(self) -> None:
        with socket.create_connection(self.server.upstream) as store:
            for each in (self.request, store):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._pass_replies, args=[store], daemon=True)
            replies.start()
            with suppress(OSError):
                while head := self._head():
                    self._pass_request(head, store)
            with suppress(OSError):
                store.shutdown(socket.SHUT_RDWR)
            replies.join()

    def _head(self) -> bytes:
        head = b""
        while waiting := self.request.recv(2**14, socket.MSG_PEEK):
            end = (head + waiting).find(b"\r\n\r\n")
            head += self.request.recv(len(waiting) if end < 0 else end + 4 - len(head))
            if end >= 0:
                return head
        return b""

    def _pass_request(self, head: bytes, store: socket.socket) -> None:
        method, path, _ = head.decode().split(" ", 2)
        length = re.search(rb"(?im)^content-length: *(\d+)", head)
        size = int(length[1]) if length else 0
        with self.server.counting:
            self.server.traffic.requests.append(Request("LIST" if "list-type=" in path else method, path, time.time()))
            self.server.traffic.bytes_up += len(head) + size
        time.sleep(self.server.delay)
        store.sendall(head)
        if size:
            sum(_passed_on(self.request, store, size))

    def _pass_replies(self, store: socket.socket) -> None:
        with suppress(OSError):
            for count in _passed_on(store, self.request, float("inf")):
                with self.server.counting:
                    self.server.traffic.bytes_down += count
        with suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)


@contextmanager
def delaying(upstream: str, delay: float) -> Iterator[DelayingProxy]:
    """`upstream` is an endpoint on loopback, and `delay` is in seconds."""
    with DelayingProxy(upstream, delay) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
