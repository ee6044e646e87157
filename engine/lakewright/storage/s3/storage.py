"""This module maps the calls of `Storage` to S3's requests."""

import io
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pyarrow as pa

from lakewright.errors import ConfigError, StorageError
from lakewright.storage.base import LEASE_FILE, Entry, Versioned
from lakewright.storage.lease import ObjectStore
from lakewright.storage.s3.caches import BLOCK_BYTES
from lakewright.storage.s3.client import RefusedError, Reply, S3Client, awaited, client_for

_PROBES = ".hoodie/lakewright/probes"
_KEYS_PER_BATCH = 1000
PART_BYTES, _PARTS_AT_ONCE = 8 * 2**20, 2
# An object has at most 10,000 parts, so the later ones are larger.
_SMALL_PARTS, _LARGE_PART_BYTES = 5000, 3 * PART_BYTES
_TOKEN = "lakewright-token"  # This metadata tells one write from every other, even of equal content.
_StartRequest = Callable[..., Future[Reply]]  # Such a function starts a request on the object.


class S3Storage(ObjectStore):
    """This holds a table under `bucket/prefix`. `options` are those of `s3fs.S3FileSystem`."""

    parallel_calls = 32

    def __init__(self, bucket_and_prefix: str, options: Mapping[str, object] | None = None) -> None:
        self._bucket, _, prefix = bucket_and_prefix.partition("/")
        folders = [name for name in prefix.split("/") if name]
        # The URL is never quoted back: what is wrong with it may be a secret.
        if re.search("[:@]", self._bucket) or "?" in prefix:
            raise ConfigError(
                "An S3 URL may hold no credentials, port or query. Write s3://bucket/folder, and give the rest in "
                "the AWS_ variables or in storage_options."
            )
        if not re.fullmatch(r"[\w.-]{3,255}", self._bucket, re.ASCII) or {".", ".."} & set(folders):
            raise ConfigError("An S3 URL is s3://bucket/folder, with a valid bucket name and no '.' or '..' folder.")
        self.location = "/".join((f"s3://{self._bucket}", *folders))
        self._prefix = "".join(f"{name}/" for name in folders)
        self._options = dict(options or {})
        self._client_of_process = {os.getpid(): client_for(self._options)}
        self._id = uuid.uuid4()  # Blocks are cached by handle, as a table may be dropped and made again.

    def __reduce__(self) -> tuple[object, ...]:
        return S3Storage, (self.location.removeprefix("s3://"), self._options)

    def now(self) -> float:
        if not self._client.time.is_known:
            self._on_bucket("list", "", "list_objects_v2", Prefix=self._prefix, MaxKeys=1)
        return self._client.time.now()

    def get(self, path: str) -> bytes:
        return self._content(path, self._start("read", path, "get_object")).content

    def get_versioned(self, path: str) -> Versioned | None:
        with suppress(FileNotFoundError):
            return self._content(path, self._start("read", path, "get_object"))
        return None

    def read_range(self, path: str, start: int, size: int) -> pa.Buffer:
        if not size:
            return pa.py_buffer(b"")
        file = (self._id, path)
        if prefetched := self._client.prefetched.covering(file, start, size):
            with suppress(CancelledError):  # Another reader prefetched it, and has released it.
                content = self._content(path, prefetched.request, wait=Future.result).content
                if (prefetched.start, prefetched.size) == (0, BLOCK_BYTES):
                    self._client.blocks.keep(file, {0: content})  # Each commit of a stream reads the same logs.
                return pa.py_buffer(memoryview(content)[start - prefetched.start :][:size])
        return pa.py_buffer(self._client.blocks.read(file, start, size, partial(self._fetch, path)))

    def prefetch(self, path: str, start: int, size: int) -> Callable[[], None]:
        file = (self._id, path)
        if self._client.blocks.has(file, start, size):
            return lambda: None
        size = size if start else max(size, BLOCK_BYTES)
        return self._client.prefetched.add(file, start, size, partial(self._request_range, path, start, size))

    @contextmanager
    def create(self, path: str) -> Iterator[pa.NativeFile]:
        self._before_changing(path)
        upload = _Upload(partial(self._start, "write", path))
        try:
            with pa.PythonFile(upload, "w") as sink:
                yield sink
            if (content := upload.finish()) is not None and len(content) <= BLOCK_BYTES:
                self._client.blocks.keep((self._id, path), {0: content})  # The next commit may read it.
        except BaseException:
            upload.abort()
            raise

    def touch(self, path: str, content: bytes = b"") -> None:
        self._before_changing(path)
        self._on_object("write", path, "put_object", Body=content)

    def replace_if_match(self, path: str, content: bytes, version: str | None) -> str | None:
        self._before_changing(path)
        return self._put_if(path, content, version)

    def list(self, folder: str) -> list[Entry]:
        start, entries = len(self._folder_key(folder)), []
        for page in self._pages(folder, Delimiter="/"):
            entries += [Entry(each["Prefix"][start:-1], True, 0, 0.0) for each in page.get("CommonPrefixes", ())]
            files = (each for each in page.get("Contents", ()) if not each["Key"].endswith("/"))
            entries += [Entry(one["Key"][start:], False, one["Size"], one["LastModified"].timestamp()) for one in files]
        return [entry for entry in entries if entry.name]

    def delete(self, path: str) -> None:
        self._before_changing(path)
        self._on_object("delete", path, "delete_object")

    def delete_folder(self, folder: str) -> None:
        self._before_changing(folder)
        for page in self._pages(folder):
            self._delete_keys(folder, [each["Key"] for each in page.get("Contents", ())])

    def delete_all(self, paths: Iterable[str]) -> None:
        singly = list(paths)
        if len(singly) > self.parallel_calls:
            # A batch is XML, which cannot hold every name.
            in_batches = [path for path in singly if path.isprintable()]
            singly = [path for path in singly if not path.isprintable()]
            self._before_changing(*in_batches)
            self._delete_keys("", [self._prefix + path for path in in_batches])
        super().delete_all(singly)

    @property
    def _client(self) -> S3Client:
        if os.getpid() not in self._client_of_process:  # Connections and locks do not survive a fork.
            self._client_of_process[os.getpid()] = client_for(self._options)
        return self._client_of_process[os.getpid()]

    def _on_bucket(self, verb: str, path: str, method: str, **arguments: Any) -> Reply:
        return awaited(self._client.start(f"{verb} {self.location}/{path}", method, Bucket=self._bucket, **arguments))

    def _start(self, verb: str, path: str, method: str, **arguments: Any) -> Future[Reply]:
        # A lease says when it ends, so a copy sent minutes later would be stale. The lock backs off by itself.
        doing, backs_off = f"{verb} {self.location}/{path}", (path, method) != (LEASE_FILE, "put_object")
        return self._client.start(doing, method, backs_off, Bucket=self._bucket, Key=self._prefix + path, **arguments)

    def _on_object(self, verb: str, path: str, method: str, **arguments: Any) -> Reply:
        return awaited(self._start(verb, path, method, **arguments))

    def _request_range(self, path: str, start: int, size: int) -> Future[Reply]:
        return self._start("read", path, "get_object", Range=f"bytes={start}-{start + size - 1}")

    def _fetch(self, path: str, start: int, size: int) -> bytes:
        return self._content(path, self._request_range(path, start, size)).content

    def _content(self, path: str, request: Future[Reply], wait: Callable[..., Reply] = awaited) -> Versioned:
        try:
            reply = wait(request)
        except RefusedError as error:
            if error.code == "NoSuchKey":
                raise FileNotFoundError(f"{self.location}/{path}") from None
            if error.code == "InvalidRange":  # The range starts past the end of the file.
                return Versioned(b"", "")
            raise
        return Versioned(reply["Body"], reply.get("ETag", ""))

    def _delete_keys(self, folder: str, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _KEYS_PER_BATCH):
            batch = {"Objects": [{"Key": key} for key in keys[start : start + _KEYS_PER_BATCH]], "Quiet": True}
            for failed in self._on_bucket("delete", folder, "delete_objects", Delete=batch).get("Errors", ()):
                if failed["Code"] != "NoSuchKey":  # On its own, the key is retried, or named in an error.
                    self._on_object("delete", failed["Key"].removeprefix(self._prefix), "delete_object")

    def _folder_key(self, folder: str) -> str:
        return f"{self._prefix}{folder}/" if folder else self._prefix

    def _pages(self, folder: str, **arguments: str) -> Iterator[Reply]:
        while True:
            page = self._on_bucket("list", folder, "list_objects_v2", Prefix=self._folder_key(folder), **arguments)
            yield page
            if not page["IsTruncated"]:
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _put_if(self, path: str, content: bytes, version: str | None) -> str | None:
        token, start = {_TOKEN: uuid.uuid4().hex}, partial(self._start, "write", path)
        # A put can lose to its own first try, even if we never retried it, since aiohttp can resend one unasked.
        return self._try_put(path, content, version, token) or _version_written_with(token, start)

    def _try_put(self, path: str, content: bytes, version: str | None, token: dict[str, str]) -> str | None:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        try:
            return str(self._on_object("write", path, "put_object", Body=content, Metadata=token, **condition)["ETag"])
        except RefusedError as error:
            if error.code not in ("PreconditionFailed", "NoSuchKey"):
                raise
        return None

    def _before_changing(self, *paths: str) -> None:
        files = {(self._id, path) for path in paths}
        self._client.prefetched.forget(files)
        self._client.blocks.forget(files)
        if self._bucket not in self._client.probed_buckets:
            if fault := self._probe():
                raise StorageError(
                    f"Cannot write to {self.location}: the store {fault}, and without conditional writes two writers "
                    "could overwrite each other's commits. Tables there can be read. To write, upgrade the store or "
                    "use another."
                )
            self._client.probed_buckets.add(self._bucket)

    def _probe(self) -> str | None:
        """Return what is wrong with the store's conditional writes, if anything."""
        path, first = f"{_PROBES}/{uuid.uuid4().hex}", None
        try:
            if not (first := self._put_if(path, b"1", None)):
                return "refuses If-None-Match for a new object"
            if self._try_put(path, b"2", None, {}):
                return "ignores If-None-Match"
            if not self._put_if(path, b"3", first):
                return "refuses If-Match for the current version"
            return "ignores If-Match" if self._try_put(path, b"4", first, {}) else None
        except RefusedError as error:
            if error.code not in ("NotImplemented", "501"):
                raise
            return f"does not implement {'If-Match' if first else 'If-None-Match'}"
        finally:
            if first:
                with suppress(StorageError):
                    self._on_object("delete", path, "delete_object")


def _version_written_with(token: dict[str, str], start: _StartRequest) -> str | None:
    """Return the object's version, if it is the one that bears the token."""
    try:
        found = awaited(start("head_object"))
    except RefusedError as error:
        if error.code in ("404", "NoSuchKey"):
            return None
        raise
    metadata = {name.lower(): value for name, value in found["Metadata"].items()}
    return str(found["ETag"]) if metadata.get(_TOKEN) == token[_TOKEN] else None


class _Upload:
    """An object goes up by a single put if it is small, and if not in parts, sent while the next are written.

    Arrow writes to this as to a file. Only `finish` makes the object appear, and only if every part has arrived.
    """

    closed = False

    def __init__(self, start: _StartRequest) -> None:
        self._start, self._token = start, {_TOKEN: uuid.uuid4().hex}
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

    def finish(self) -> bytes | None:
        """Return the content, if it went up in one piece."""
        if self._failure:
            raise self._failure
        if self._creation is None:
            awaited(self._start("put_object", Body=(content := self._take_buffer())))
            return content
        if self._buffer.tell():
            self._full_parts.append(self._take_buffer())
        self._send_full_parts(at_once=_PARTS_AT_ONCE + 1)
        parts = [{"PartNumber": n, "ETag": part.result()["ETag"]} for n, part in enumerate(self._parts, 1)]
        try:
            awaited(self._start("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts}))
        except RefusedError as error:
            # A first try that was never answered may have completed it.
            if error.code != "NoSuchUpload" or not _version_written_with(self._token, self._start):
                raise
        return None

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
