"""A stand-in for a schema registry, on loopback: the look-ups of Confluent's REST API that a consumer makes."""

import io
import json
import re
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import fastavro


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.entries, self.requests = [], []
        self.authorization = self.status = None
        self.trickles_for = 0  # seconds
        self._named = {}

    def register(self, schema, subject="orders-value", references=()):
        """Returns a function that frames a record of this schema. `references` are subjects, at version 1."""
        named = [{"name": subject, "subject": subject, "version": 1} for subject in references]
        version = 1 + sum(entry["subject"] == subject for entry in self.entries)
        id = 1 + sum(_context(entry["subject"]) == _context(subject) for entry in self.entries)
        guid = str(uuid.UUID(int=len(self.entries) + 1))
        self.entries.append(
            {
                "id": id,
                "guid": guid,
                "subject": subject,
                "version": version,
                "schema": json.dumps(schema),
            }
        )
        self.entries[-1] |= {"references": named} if named else {}
        known = dict(self._named) if references else {}
        parsed = fastavro.parse_schema(schema, known)
        self._named |= known

        def frame(record):
            fastavro.schemaless_writer(body := io.BytesIO(), parsed, record)
            return b"\0" + id.to_bytes(4) + body.getvalue()

        return frame

    def answer(self, path, authorization, subject):
        self.requests.append(path)
        if self.status or authorization != self.authorization:
            return self.status or 401, {"error_code": self.status or 401, "message": "Refused"}
        if match := re.fullmatch(r"/schemas/ids/(\d+)(/versions)?", path):
            # As Confluent's server does, try the subject in each context, and then the default context.
            same = [entry for entry in self.entries if entry["id"] == int(match[1])]
            found = [entry for entry in same if entry["subject"] == f"{_context(entry['subject'])}{subject}"]
            found += [entry for entry in same if not _context(entry["subject"])]
            names = ("subject", "version") if match[2] else ("schema", "references")
            found, code = [{k: v for k, v in entry.items() if k in names} for entry in found], 40403
            found = [found[:1]] if found and match[2] else found
        elif match := re.fullmatch(r"/schemas/guids/(.+)", path):
            found, code = [entry for entry in self.entries if entry["guid"] == match[1]], 40403
        elif match := re.fullmatch(r"/subjects/([^/]+)/versions/(\d+)", path):
            wanted = (unquote(match[1]), int(match[2]))
            found, code = [entry for entry in self.entries if (entry["subject"], entry["version"]) == wanted], 40401
        else:
            found, code = [], 404
        return (200, found[0]) if found else (404, {"error_code": code, "message": "Not found"})


def _context(subject):
    return "".join(re.findall(r"^:\.[^:]*:", subject))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        [subject] = parse_qs(url.query).get("subject", [None])
        status, answer = self.server.answer(url.path, self.headers["Authorization"], subject)
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.end_headers()
        with suppress(ConnectionError):
            for _ in range(10 * self.server.trickles_for):
                self.wfile.write(b" ")
                time.sleep(0.1)
            self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@contextmanager
def running_registry():
    with Registry() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
