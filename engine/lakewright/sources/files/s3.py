"""This module lists the objects on S3 that a source's pattern matches, and fetches their bytes."""

import difflib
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


def check_prefix(pattern: str, options: Mapping[str, Any]) -> Iterator[str]:
    """S3 has no empty folders, so a prefix with no object is a mistake only if one of nearly its name has some."""
    bucket, _, wanted = pattern.removeprefix("s3://").partition("/")
    client, parent = client_for(options), ""

    def page(**query: object) -> Any:
        return awaited(client.start(f"list s3://{bucket}/{parent}", "list_objects_v2", True, Bucket=bucket, **query))

    for part in takewhile(has_no_wildcard, [part for part in wanted.split("/") if part]):
        if not page(Prefix=f"{parent}{part}/", MaxKeys=1).get("Contents"):
            beside = [
                each["Prefix"][len(parent) : -1]
                for each in page(Prefix=parent, Delimiter="/").get("CommonPrefixes", ())
            ]
            if meant := next((name for name in beside if _is_slip(part, name)), None):
                raise ConfigError(
                    f"s3://{bucket}/{parent}{part}/ holds nothing, but {parent}{meant}/ does. Correct `files`. "
                    f"If its first files are still to come, put an empty object at {parent}{part}/.keep."
                )
            yield f"s3://{bucket}/{parent}{part} holds nothing yet. If it should, check `files`."
            return
        parent += f"{part}/"


def _is_slip(given: str, other: str) -> bool:
    """Names that differ in a number, or by a word, are those of neighbouring tables."""
    given, other = given.lower(), other.lower()
    is_alike = abs(len(given) - len(other)) <= 1 and re.findall(r"\d+", given) == re.findall(r"\d+", other)
    return is_alike and bool(difflib.get_close_matches(given, [other], cutoff=0.8))


def _objects(client: S3Client, bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
    query = {"Bucket": bucket, "Prefix": prefix}
    while True:
        reply = awaited(client.start(f"list s3://{bucket}/{prefix}", "list_objects_v2", True, **query))
        yield from reply.get("Contents", ())
        if not reply.get("IsTruncated"):
            return
        query["ContinuationToken"] = reply["NextContinuationToken"]
