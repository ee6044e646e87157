"""This module lists the objects on S3 that a source's pattern matches, and fetches their bytes."""

import hashlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from lakewright.errors import ConfigError
from lakewright.execution.sql import Workspace
from lakewright.format import layout
from lakewright.sources.files.listing import ListedFile, Stamp, has_no_wildcard
from lakewright.sources.files.names import is_data
from lakewright.storage.s3.client import RefusedError, S3Client, awaited, client_for

_BLOCK_BYTES = 16 * 2**20
_CHANGED = ("PreconditionFailed", "412", "NoSuchKey", "404", "InvalidRange")
_HIDDEN = re.compile(r"(^|/)\.")


@dataclass(slots=True)
class S3File(ListedFile):
    bucket: str
    key: str
    etag: str
    client: S3Client = field(repr=False)
    _was_replaced: bool = False

    def has_changed(self) -> bool:
        """Say whether a read found it replaced. What was read is the listed version, whatever came after."""
        return self._was_replaced

    def has_bytes_of(self, stamp: Stamp) -> bool:
        return (stamp.size, stamp.ctime_ns) == (self.stamp.size, self.stamp.ctime_ns)

    @contextmanager
    def fetched(self, workspace: Workspace) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=workspace.scratch) as folder:
            path = Path(folder, PurePosixPath(self.key).name[-60:])
            with path.open("wb") as copy:
                copy.writelines(self._blocks())
            yield path

    def _blocks(self) -> Iterator[bytes]:
        for start in range(0, self.stamp.size, _BLOCK_BYTES):
            wanted = {"Range": f"bytes={start}-{start + _BLOCK_BYTES - 1}", "IfMatch": self.etag}
            request = self.client.start(f"read {self.name}", "get_object", Bucket=self.bucket, Key=self.key, **wanted)
            try:
                yield awaited(request)["Body"]
            except RefusedError as error:
                if error.code not in _CHANGED:
                    raise
                self._was_replaced = True
                raise FileNotFoundError from error


def list_objects(pattern: str, options: Mapping[str, Any]) -> list[S3File]:
    """List the matches as on a disk: a folder means all in it, and a wildcard enters no hidden folder or table."""
    bucket, _, wanted = pattern.removeprefix("s3://").partition("/")
    parts = wanted.rstrip("/").split("/")
    named = "/".join(takewhile(has_no_wildcard, parts))
    is_pattern = not has_no_wildcard(wanted)
    matches = re.compile(glob_translate(wanted.rstrip("/")) if is_pattern else f"{re.escape(named)}/" if named else "")
    client = client_for(options)
    files, tables = [], set()
    for found in _objects(client, bucket, re.split(r"[*?\[]", wanted)[0]):
        key = found["Key"]
        if key.endswith(f"/{layout.PROPERTIES}"):
            tables.add(PurePosixPath(key.removesuffix(layout.PROPERTIES)))
        has_data = is_data(key) and not (key.endswith("/") or _HIDDEN.search(key[len(named) :]))
        if (key == wanted and not key.endswith("/")) or (has_data and matches.match(key)):
            version = int.from_bytes(hashlib.sha256(found["ETag"].encode()).digest()[:7])
            stamp = Stamp(found["Size"], int(found["LastModified"].timestamp()) * 10**9, version)
            files.append(S3File(f"s3://{bucket}/{key}", stamp, bucket, key, found["ETag"], client))
    tables.discard(PurePosixPath(named))
    return [file for file in files if not tables or tables.isdisjoint(PurePosixPath(file.key).parents)]


def check_prefix(pattern: str, options: Mapping[str, Any]) -> None:
    """Raise if the pattern's folder holds no object. A single file may come and go, as on a disk."""
    bucket, _, wanted = pattern.removeprefix("s3://").partition("/")
    path = PurePosixPath(wanted)
    parts = takewhile(has_no_wildcard, path.parts[:-1] if path.suffix else path.parts)
    if not (prefix := "".join(f"{part}/" for part in parts)):
        return
    client, url = client_for(options), f"s3://{bucket}/{prefix}"
    listing = client.start(f"list {url}", "list_objects_v2", True, Bucket=bucket, Prefix=prefix, MaxKeys=1)
    if not (awaited(listing).get("Contents") or list_objects(pattern, options)):
        raise ConfigError(
            f"the folder {url} of `files: {pattern}` holds nothing. Correct `files`. If its first files are still "
            f"to come, wait for them, or put an empty object at {url}.keep."
        )


def _objects(client: S3Client, bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
    query = {"Bucket": bucket, "Prefix": prefix}
    while True:
        reply = awaited(client.start(f"list s3://{bucket}/{prefix}", "list_objects_v2", True, **query))
        yield from reply.get("Contents", ())
        if not reply.get("IsTruncated"):
            return
        query["ContinuationToken"] = reply["NextContinuationToken"]
