"""Streams into one object: by a single put if it is small, and if not in parts, sent while the next are written."""

import io
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress

import pyarrow as pa

from lakewright.errors import StorageError
from lakewright.storage.s3.client import RefusedError, Reply, awaited

PART_BYTES = 8 * 2**20

_PARTS_AT_ONCE = 2
# An object has at most 10,000 parts, so the later ones are larger.
_SMALL_PARTS, _LARGE_PART_BYTES = 5000, 3 * PART_BYTES
_TOKEN = "lakewright-token"

StartRequest = Callable[..., Future[Reply]]  # Such a function starts a request on the object.


def new_token() -> dict[str, str]:
    """Return metadata that tells one write from every other, even of equal content."""
    return {_TOKEN: uuid.uuid4().hex}


def version_written_with(token: dict[str, str], start: StartRequest) -> str | None:
    """Return the object's version, if it is the one that bears the token."""
    try:
        found = awaited(start("head_object"))
    except RefusedError as error:
        if error.code in ("404", "NoSuchKey"):
            return None
        raise
    metadata = {name.lower(): value for name, value in found["Metadata"].items()}
    return str(found["ETag"]) if metadata.get(_TOKEN) == token[_TOKEN] else None


class Upload:
    """Arrow writes to this as to a file. Only `finish` makes the object appear, and only if every part has arrived."""

    closed = False

    def __init__(self, start: StartRequest) -> None:
        self._start, self._token = start, new_token()
        self._buffer, self._size = io.BytesIO(), 0
        self._full_parts: list[bytes] = []  # These parts wait for the upload's id.
        self._creation: Future[Reply] | None = None
        self._parts: list[Future[Reply]] = []
        self._failure: BaseException | None = None

    def write(self, content: bytes | pa.Buffer) -> None:
        if self._failure:  # After an error, Arrow goes on to write a footer.
            raise self._failure
        try:
            self._append(memoryview(content))
        except BaseException as error:
            self._failure = error
            raise

    def tell(self) -> int:
        return self._size

    def close(self) -> None:
        """Arrow closes and flushes a file after an error too, so neither may send anything."""

    flush = close

    def finish(self) -> None:
        if self._failure:
            raise self._failure
        if self._creation is None:
            awaited(self._start("put_object", Body=self._take_buffer()))
            return
        if self._buffer.tell():
            self._full_parts.append(self._take_buffer())
        self._send_full_parts(at_once=_PARTS_AT_ONCE + 1)
        parts = [{"PartNumber": n, "ETag": part.result()["ETag"]} for n, part in enumerate(self._parts, 1)]
        try:
            awaited(self._start("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts}))
        except RefusedError as error:
            # A first try that was never answered may have completed it.
            if error.code != "NoSuchUpload" or not version_written_with(self._token, self._start):
                raise

    def abort(self) -> None:
        if self._creation is None:
            return
        try:
            # A part that is under way could be stored after the abort, and then be billed for good.
            wait(self._parts)
            with suppress(StorageError):  # The fault that led here is the one to report.
                awaited(self._start("abort_multipart_upload", UploadId=self._id))
        finally:
            for request in (self._creation, *self._parts):
                request.cancel()

    @property
    def _id(self) -> str:
        assert self._creation
        return str(self._creation.result()["UploadId"])

    def _append(self, content: memoryview) -> None:
        while content:
            limit = PART_BYTES if len(self._parts) + len(self._full_parts) < _SMALL_PARTS else _LARGE_PART_BYTES
            taken = self._buffer.write(content[: limit - self._buffer.tell()])
            content, self._size = content[taken:], self._size + taken
            if self._buffer.tell() == limit:
                self._full_parts.append(self._take_buffer())
                self._creation = self._creation or self._start("create_multipart_upload", Metadata=self._token)
            if self._full_parts and self._creation and (self._creation.done() or len(self._full_parts) > 1):
                self._send_full_parts(at_once=_PARTS_AT_ONCE)

    def _take_buffer(self) -> bytes:
        buffer, self._buffer = self._buffer, io.BytesIO()
        return buffer.getvalue()

    def _send_full_parts(self, at_once: int) -> None:
        while self._full_parts:
            if len(self._parts) >= at_once:
                self._parts[-at_once].result()
            number, body = len(self._parts) + 1, self._full_parts.pop(0)
            self._parts.append(self._start("upload_part", UploadId=self._id, PartNumber=number, Body=body))
