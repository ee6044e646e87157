"""Decodes messages that each hold any number of rows in CSV."""

import io
from functools import partial

import numpy as np
import pyarrow as pa

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.sql import shared_workspace
from lakewright.schema.names import fold
from lakewright.sources.codecs.csv_file import open_csv
from lakewright.sources.codecs.line_ends import split_rows
from lakewright.sources.codecs.messages import Chunk, Decoded, DecodeError, Messages, Problems, as_file, bisect
from lakewright.sources.rows import NOTE_PREFIX, ColumnRoles, Known

_INDEX = f"{NOTE_PREFIX}message"


class CsvDecoder:
    """Joins the messages that have one header into a file, so that they give the rows that a file would."""

    def __init__(self, config: SourceConfig, roles: ColumnRoles) -> None:
        self._delimiter, self._key = config.delimiter or ",", roles.key
        self._config = config.model_copy(update={"delimiter": self._delimiter})

    def decode(self, messages: Messages) -> Chunk:
        indexes, texts, problems = messages.texts()
        return Chunk(partial(self._rows, dict(zip(indexes.tolist(), texts.to_pylist(), strict=True))), problems, True)

    def _rows(self, texts: dict[int, str], known: Known, problems: Problems) -> list[Decoded]:
        by_header: dict[str, dict[int, str]] = {}
        for index, text in texts.items():
            try:
                header, *lines = self._lines(text, known)
            except DataError as error:
                problems[index] = str(error).rstrip(".")
            else:
                by_header.setdefault(header, {})[index] = "".join(f"{index}{self._delimiter}{line}\n" for line in lines)
        return [
            (rows[_INDEX].cast(pa.int64()).to_numpy(), rows.drop_columns(_INDEX))
            for header, bodies in by_header.items()
            for _, rows in bisect(np.array(list(bodies)), partial(self._read, header, [*bodies.values()]), problems)
        ]

    def _lines(self, text: str, known: Known) -> list[str]:
        """Return the header and then the rows. A message that has no header has the source's `columns`, in order."""
        stream = io.StringIO(text.removeprefix("\ufeff"), newline="")
        lines = [line for some in split_rows(stream, self._delimiter, 1) for line in some if line]
        first = {fold(name) for line in lines[:1] for name in line.split(self._delimiter)}
        declared = list(self._config.columns)
        # One value can look like a column's name, as the country `ID` does. Two at once seldom do.
        if declared:
            return lines if first.issuperset(map(fold, declared[:2])) else [self._delimiter.join(declared), *lines]
        if first.isdisjoint([*known, *map(fold, self._key)]):
            raise DataError("it has no header. List its columns in order under the source's `columns`.")
        return lines

    def _read(self, header: str, bodies: list[str], run: slice) -> pa.Table:
        content = "".join([f"{_INDEX}{self._delimiter}{header}\n", *bodies[run]]).encode()
        with as_file(content) as path, open_csv(path, self._config, {_INDEX: None}, shared_workspace()) as rows:
            table = pa.Table.from_batches(rows.batches(), rows.schema)
            if unreadable := rows.unreadable():
                raise DecodeError(unreadable[0].reason)
            return table
