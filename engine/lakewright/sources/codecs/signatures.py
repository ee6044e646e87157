"""This module tells by its first bytes that a file is not what its name or the source's `format` says."""

import os
import zipfile
from pathlib import Path

from lakewright.errors import DataError
from lakewright.sources.codecs.compression import compression_of, format_suffix

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml", "Index/Document.iwa"}
_OLD_WORKBOOK, _XML_WORKBOOK = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", b"urn:schemas-microsoft-com:office:"
_ZIP = b"PK\x03\x04"
_COMPRESSIONS = {b"\x1f\x8b": ".gz", b"\x28\xb5\x2f\xfd": ".zst", b"\xfd7zXZ\0": ".xz", b"\x04\x22\x4d\x18": ".lz4"}


def check_signature(path: Path, suffixes: tuple[str, ...]) -> None:
    """Refuse a workbook, and a file that is plainly not of the format that has these suffixes, if any."""
    with path.open("rb") as stream:
        head = stream.read(1_024)
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - 4))
        tail = stream.read()
    if _is_workbook(path, head) or (not suffixes and format_suffix(path.name) in _WORKBOOK_SUFFIXES):
        raise DataError("is a spreadsheet's workbook. Save its sheet as CSV in UTF-8, and remove the workbook.")
    if compression_of(path.name):
        return
    for start, suffix in (_COMPRESSIONS | {_ZIP: ".zip"}).items():
        if head.startswith(start):
            raise DataError(f"is compressed, though its name does not say so. Add {suffix} to its name.")
    is_format = {
        "parquet": head.startswith(b"PAR1") and tail == b"PAR1",
        "orc": head.startswith(b"ORC") and tail.startswith(b"ORC") and not tail.endswith(b"\n"),
        "avro": head.startswith(b"Obj\x01"),
    }
    if found := next((name for name, matches in is_format.items() if matches and f".{name}" not in suffixes), None):
        raise DataError(f"holds {found}. Give it the suffix .{found}, or set the source's `format: {found}`.")


def _is_workbook(path: Path, head: bytes) -> bool:
    if head.startswith(_ZIP):
        try:
            with zipfile.ZipFile(path) as archive:
                return not _WORKBOOK_MEMBERS.isdisjoint(archive.namelist())
        except zipfile.BadZipFile:
            return False
    return head.startswith(_OLD_WORKBOOK) or (head.lstrip(b"\xef\xbb\xbf \r\n")[:1] == b"<" and _XML_WORKBOOK in head)
