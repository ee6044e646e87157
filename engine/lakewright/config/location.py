"""A location is a local folder or an S3 URL. No message here quotes one, since it may hold a secret."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, Secret

from lakewright.config.values import require

StorageOptions = Secret[dict[str, Any]]

_S3_URL = re.compile(r"s3a?://(.*)", re.DOTALL | re.IGNORECASE)


def is_url(location: str) -> bool:
    return _S3_URL.match(location) is not None


def checked_location(text: str) -> str:
    """Return a path, or an S3 URL without spare slashes. Raise ValueError for anything else."""
    if not text.strip() or "\0" in text:
        raise ValueError("not a path")
    if url := _S3_URL.match(text):
        bucket, *folders = url[1].split("/")
        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or "?" in text:
            raise ValueError("an S3 URL is s3://BUCKET/FOLDER; credentials and an endpoint go in `storage_options`")
        if {".", ".."} & set(folders):
            raise ValueError("an S3 URL cannot hold `.` or `..` as a folder")
        return f"{text[: url.start(1)].lower()}{'/'.join([bucket, *filter(None, folders)])}"
    path = text.removeprefix("file://")
    if "://" in path or re.match(r"s3a?:/", path, re.IGNORECASE) or not path:
        raise ValueError("a table lies in a folder on a local disk, or at an s3:// or s3a:// URL")
    return path


def absolute(folder: Path, location: str) -> str:
    if is_url(location):
        return location
    return os.path.normpath(folder / os.path.expanduser(location))  # noqa: PTH111 (pathlib raises for an unknown user)


def identity(location: str) -> str:
    """Return one form for every way of writing a checked location: through links, or by either S3 scheme."""
    url = _S3_URL.match(location)
    return f"s3://{url[1]}" if url else os.path.realpath(location)


def enclosing(location: str) -> list[str]:
    """Return the identities of a location and of each folder above it."""
    url = _S3_URL.match(location)
    path = PurePosixPath(url[1] if url else identity(location))
    return [f"s3://{folder}" if url else str(folder) for folder in (path, *path.parents) if folder.parts]


def options_for(location: str, options: StorageOptions) -> dict[str, Any] | None:
    """Return the options for a URL, and None for a local folder, since one project may have both."""
    return options.get_secret_value() if is_url(location) else None


_NOT_OPTIONS = "should be `name: value` lines, with a space after each colon"
TableLocation = Annotated[str, AfterValidator(checked_location)]
GivenOptions = Annotated[dict[str, Any], require(lambda names: all(map(str.isidentifier, names)), _NOT_OPTIONS)]
