"""A file that a source has yet to take, and how its rows are opened."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath

from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import DataError, StorageError
from lakewright.execution.sql import Workspace
from lakewright.sources.codecs.registry import open_file
from lakewright.sources.files.listing import ListedFile, LocalFile
from lakewright.sources.rows import ColumnRoles, Known, Part, Rows


@dataclass(slots=True)
class NewFile:
    listed: ListedFile
    sha256: str = ""  # of a new object on S3, known once it has been fetched
    bytes_taken: int = 0  # above zero if the file has only grown since it was taken
    position: int = 0  # of its first row, if it holds changes


def part_of(file: NewFile, table: TableConfig, config: SourceConfig) -> Part:
    roles = ColumnRoles(keeps_operation=bool(table.contract.conventions.delete_when))

    @contextmanager
    def opened(known: Known, workspace: Workspace) -> Iterator[Rows]:
        try:
            with (
                _on_disk(file, workspace) as path,
                open_file(
                    path, config, roles, known, workspace, after_bytes=file.bytes_taken, first_position=file.position
                ) as rows,
            ):
                yield rows
        except FileNotFoundError as error:
            raise DataError("was removed while it was read.") from error
        except OSError as error:
            raise StorageError(f"{file.listed.name} cannot be read: {error.strerror or error}.") from error

    return Part(file.listed.name, opened)


@contextmanager
def _on_disk(file: NewFile, workspace: Workspace) -> Iterator[Path]:
    if isinstance(file.listed, LocalFile):
        yield file.listed.path
        return
    with tempfile.TemporaryDirectory(dir=workspace.scratch) as folder:
        # The name tells the format.
        path, digest = Path(folder, PurePath(file.listed.name).name[-60:]), hashlib.sha256()
        with path.open("wb") as copy:
            for block in file.listed.blocks():
                digest.update(block)
                copy.write(block)
        if file.listed.has_changed():
            raise FileNotFoundError
        file.sha256 = digest.hexdigest()
        yield path
