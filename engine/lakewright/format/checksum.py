"""We keep a CRC-32 of a file's last bytes: all of a log, and a base file's footer, whose pages have their own.

Hudi's formats guard neither, so one wrong byte there could read as another key or a missing column.
"""

import zlib
from typing import NamedTuple

import pyarrow as pa

from lakewright.format.log_file import ReadRange

_STEP_BYTES = 8 * 2**20


class TailChecksum(NamedTuple):
    size: int
    crc32: int

    def verify(self, read: ReadRange, file_size: int) -> None:
        crc32 = 0
        for start in range(max(0, file_size - self.size), file_size, _STEP_BYTES):
            crc32 = zlib.crc32(read(start, min(_STEP_BYTES, file_size - start)), crc32)
        if crc32 != self.crc32:
            raise ValueError("its bytes differ from the checksum in its commit")


class ChecksumSink:
    """This passes bytes on to a file, and sums those that come after `begin_tail`."""

    closed = False

    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file
        self.checksum: TailChecksum | None = None

    def begin_tail(self) -> None:
        self.checksum = TailChecksum(0, 0)

    def write(self, content: bytes | pa.Buffer) -> None:
        self._file.write(content)
        if self.checksum:
            self.checksum = TailChecksum(self.checksum.size + len(content), zlib.crc32(content, self.checksum.crc32))

    def flush(self) -> None:
        """The file is flushed by whoever closes it."""

    def close(self) -> None:
        """The file is closed by whoever opened it."""

    def tell(self) -> int:
        return int(self._file.tell())
