"""One file of a batch, which this process or a cluster's worker reads."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError, StorageError
from lakewright.execution.sql import Workspace
from lakewright.sources.codecs.registry import open_file
from lakewright.sources.files.listing import ListedFile, LocalFile
from lakewright.sources.rows import ColumnRoles, Known, Part, Rows
from lakewright.sources.source import SourceChangedError, Split, SplitContents


@dataclass
class FileSplit(Split):
    file: ListedFile
    config: SourceConfig
    roles: ColumnRoles
    sha256: str = ""  # empty for a new object on S3, which is not fetched just to hash it
    bytes_taken: int = 0  # above zero if the file has only grown since it was taken
    is_rewritten: bool = False
    first_position: int = 0  # the position of its first row, if it holds changes
    fetched_sha256: str = field(default="", init=False)

    def __post_init__(self) -> None:
        self.nbytes = self.file.stamp.size

    def read(self, known: Known) -> SplitContents:
        return SplitContents([Part(self.file.name, self._open)])

    def is_in_reach(self) -> bool:
        return not (isinstance(self.file, LocalFile) and self.file.has_changed())

    def finish(self) -> Mapping[str, str]:
        if self.file.has_changed():  # the rows must be those of the bytes that the checkpoint describes
            raise SourceChangedError(self.file.name)
        return {self.file.name: self.fetched_sha256} if self.fetched_sha256 else {}

    @contextmanager
    def on_disk(self, workspace: Workspace) -> Iterator[Path]:
        """Yield the file's path, or that of a local copy. A failure to read it inside the block becomes our error."""
        try:
            if isinstance(self.file, LocalFile):
                yield self.file.path
                return
            with tempfile.TemporaryDirectory(dir=workspace.scratch) as folder:
                yield self._fetch(Path(folder, PurePath(self.file.name).name[-60:]))  # the name tells the format
        except FileNotFoundError as error:
            raise DataError("was removed while it was read.") from error
        except OSError as error:
            raise StorageError(f"{self.file.name} cannot be read: {error.strerror or error}.") from error

    def _fetch(self, path: Path) -> Path:
        digest = hashlib.sha256()
        with path.open("wb") as copy:
            for block in self.file.blocks():
                digest.update(block)
                copy.write(block)
        if self.file.has_changed():
            raise FileNotFoundError
        self.fetched_sha256 = digest.hexdigest()
        return path

    @contextmanager
    def _open(self, known: Known, workspace: Workspace) -> Iterator[Rows]:
        place = {"after_bytes": self.bytes_taken, "first_position": self.first_position}
        with (
            self.on_disk(workspace) as path,
            open_file(path, self.config, self.roles, known, workspace, **place) as rows,
        ):
            yield rows
