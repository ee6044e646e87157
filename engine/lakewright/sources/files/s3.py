"""This module lists the objects on S3 that a source's pattern matches, and fetches their bytes."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from lakewright.format import layout
from lakewright.sources.files.listing import NOT_DATA, ListedFile, Stamp, has_no_wildcard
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

    def blocks(self) -> Iterator[bytes]:
        for start in range(0, self.stamp.size, _BLOCK_BYTES):
            wanted = {"Range": f"bytes={start}-{start + _BLOCK_BYTES - 1}", "IfMatch": self.etag}
            request = self.client.start(f"read {self.name}", "get_object", Bucket=self.bucket, Key=self.key, **wanted)
            try:
                yield awaited(request)["Body"]
            except RefusedError as error:
                if error.code not in _CHANGED:
                    raise
                self._was_replaced = True
                return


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
        is_data = not (key.endswith("/") or _HIDDEN.search(key[len(named) :]) or NOT_DATA.search(key))
        if (key == wanted and not key.endswith("/")) or (is_data and matches.match(key)):
            version = int.from_bytes(hashlib.sha256(found["ETag"].encode()).digest()[:7])
            stamp = Stamp(found["Size"], int(found["LastModified"].timestamp()) * 10**9, version)
            files.append(S3File(f"s3://{bucket}/{key}", stamp, bucket, key, found["ETag"], client))
    tables.discard(PurePosixPath(named))
    return [file for file in files if not tables or tables.isdisjoint(PurePosixPath(file.key).parents)]


def _objects(client: S3Client, bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
    query = {"Bucket": bucket, "Prefix": prefix}
    while True:
        reply = awaited(client.start(f"list s3://{bucket}/{prefix}", "list_objects_v2", True, **query))
        yield from reply.get("Contents", ())
        if not reply.get("IsTruncated"):
            return
        query["ContinuationToken"] = reply["NextContinuationToken"]
