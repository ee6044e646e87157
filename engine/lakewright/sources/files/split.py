"""A split is one file of a batch, which this process or a cluster's worker reads."""

import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.sql import Workspace
from lakewright.schema.names import fold
from lakewright.sources.codecs.registry import file_codec, is_text_file, open_file
from lakewright.sources.files.content import Content, content_of, on_disk
from lakewright.sources.files.listing import ListedFile
from lakewright.sources.rows import ColumnRoles, Known, Part, Rows, SourceChangedError
from lakewright.sources.source import Split, SplitContents


@dataclass
class FileSplit(Split):
    file: ListedFile
    config: SourceConfig
    roles: ColumnRoles
    bytes_taken: int = 0  # above zero if the file has only grown since it was taken
    size: int | None = None  # the bytes of its whole lines, if its writer is in the middle of one
    position: int = 0  # that of its first row, if it holds changes
    found: dict[str, Any] = field(default_factory=dict, init=False)  # what reading it told, for the checkpoint

    def __post_init__(self) -> None:
        self.nbytes = self.file.stamp.size

    def read(self, known: Known) -> SplitContents:
        return SplitContents([Part(self.file.name, self._open)])

    def is_in_reach(self) -> bool:
        return not self.file.has_changed()

    def finish(self) -> Mapping[str, str]:
        if self.file.has_changed():  # the rows must be those of the bytes that the checkpoint describes
            raise SourceChangedError(self.file.name)
        return {self.file.name: json.dumps(self.found)}

    @property
    def content(self) -> Content:
        """This is known once the file has been on a disk. So an object on S3 is not fetched just to hash it."""
        return Content(*self.found["content"])

    @contextmanager
    def on_disk(self, workspace: Workspace) -> Iterator[Path]:
        with on_disk(self.file, workspace, self.size) as path:
            if "content" not in self.found:
                self.found["content"] = content_of(path, is_text_file(self.file.name, self.config))
            yield path

    def _rows(self, path: Path, known: Known, workspace: Workspace) -> AbstractContextManager[Rows]:
        return open_file(path, file_codec(self.file.name, self.config), self.config, known, workspace, self.bytes_taken)

    @contextmanager
    def _open(self, known: Known, workspace: Workspace) -> Iterator[Rows]:
        with self.on_disk(workspace) as path, self._rows(path, known, workspace) as rows:
            if rows.repeats_a_row and fold(rows.schema.names[-1]) in map(fold, self.roles.identity):
                raise DataError(
                    f"row {rows.skip + 1} was taken before its key was whole, so it changed the row of another key. "
                    "Remove the file. In a file with a new name, send that row again, and the rows from this one on."
                )
            yield rows
