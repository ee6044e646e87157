"""Streams into one object: by a single put if it is small, and in parts if not."""

import uuid
from collections.abc import Callable
from contextlib import suppress

from lakewright.errors import StorageError
from lakewright.storage.s3_client import RefusedError, Reply

PART_BYTES = 16 * 1024 * 1024

_TOKEN = "lakewright-token"


def new_token() -> dict[str, str]:
    """Metadata that tells one write from every other, even of equal content."""
    return {_TOKEN: uuid.uuid4().hex}


def version_written_with(token: dict[str, str], call: Callable[..., Reply]) -> str | None:
    """The object's version, if it is the one that bears the token."""
    try:
        found = call("head_object")
    except RefusedError as error:
        if error.code in ("404", "NoSuchKey"):
            return None
        raise
    metadata = {name.lower(): value for name, value in found["Metadata"].items()}
    return str(found["ETag"]) if metadata.get(_TOKEN) == token[_TOKEN] else None


class Upload:
    """A file for Arrow to write to. Only `finish` makes the object appear."""

    closed = False

    def __init__(self, call: Callable[..., Reply]) -> None:
        self._call = call
        self._token = new_token()
        self._unsent = bytearray()
        self._id: str | None = None
        self._parts: list[dict[str, object]] = []

    def write(self, content: bytes) -> None:
        self._unsent += content
        while len(self._unsent) >= PART_BYTES:
            self._send_part()

    def tell(self) -> int:
        return len(self._parts) * PART_BYTES + len(self._unsent)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def finish(self) -> None:
        if self._id is None:
            self._call("put_object", Body=bytes(self._unsent))
            return
        while self._unsent:
            self._send_part()
        try:
            self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": self._parts})
        except RefusedError as error:
            # A first try that was never answered may have completed it.
            if error.code != "NoSuchUpload" or not version_written_with(self._token, self._call):
                raise

    def abort(self) -> None:
        if self._id is not None:
            with suppress(StorageError):  # the fault that led here is the one to report
                self._call("abort_multipart_upload", UploadId=self._id)

    def _send_part(self) -> None:
        if self._id is None:
            self._id = self._call("create_multipart_upload", Metadata=self._token)["UploadId"]
        number = len(self._parts) + 1
        reply = self._call("upload_part", UploadId=self._id, PartNumber=number, Body=bytes(self._unsent[:PART_BYTES]))
        self._parts.append({"PartNumber": number, "ETag": reply["ETag"]})
        del self._unsent[:PART_BYTES]
