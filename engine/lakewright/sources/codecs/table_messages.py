"""Decodes messages that each hold any number of rows, in CSV or Parquet."""

import io
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.sql import shared_workspace
from lakewright.schema.names import fold
from lakewright.sources.codecs.csv_file import open_csv
from lakewright.sources.codecs.line_ends import split_rows
from lakewright.sources.codecs.messages import Chunk, Decoded, DecodeError, Messages, Problems, bisect
from lakewright.sources.codecs.parquet_file import read_parquet
from lakewright.sources.rows import NOTE_PREFIX, Known

_INDEX = f"{NOTE_PREFIX}message"


class ParquetDecoder:
    def decode(self, messages: Messages) -> Chunk:
        problems: Problems = {}
        decoded = []
        for index in messages.with_values(problems).tolist():
            try:
                with read_parquet(pa.BufferReader(messages.values[index].as_buffer())) as rows:
                    decoded += [(np.full(len(batch), index), pa.table(batch)) for batch in rows.batches()]
            except DataError:
                problems[index] = "it is not a whole Parquet file"
        return Chunk(lambda *_: decoded, problems)


@dataclass(frozen=True)
class CsvDecoder:
    """Joins the messages that have one header into a file, so that they give the rows that a file would."""

    config: SourceConfig
    key: tuple[str, ...] = ()

    def decode(self, messages: Messages) -> Chunk:
        problems: Problems = {}
        indexes, texts = messages.texts(problems)
        return Chunk(partial(self._rows, dict(zip(indexes.tolist(), texts.to_pylist(), strict=True))), problems, True)

    @property
    def _delimiter(self) -> str:
        return self.config.delimiter or ","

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
        declared = list(self.config.columns)
        # One value can look like a column's name, as the country `ID` does. Two at once seldom do.
        if (
            first.issuperset(map(fold, declared[:2]))
            if declared
            else not first.isdisjoint([*known, *map(fold, self.key)])
        ):
            return lines
        if not declared:
            raise DataError("it has no header. List its columns in order under the source's `columns`.")
        return [self._delimiter.join(declared), *lines]

    def _read(self, header: str, bodies: list[str], run: slice) -> pa.Table:
        config = self.config.model_copy(update={"delimiter": self._delimiter})
        with tempfile.NamedTemporaryFile(prefix="lakewright-") as file:
            file.write("".join([f"{_INDEX}{self._delimiter}{header}\n", *bodies[run]]).encode())
            file.flush()
            try:
                with open_csv(Path(file.name), config, {_INDEX: None}, shared_workspace()) as rows:
                    table = pa.Table.from_batches(rows.batches(), rows.schema)
                    if unreadable := rows.unreadable():
                        raise DecodeError(unreadable[0].reason)
                    return table
            except DataError as error:
                raise DecodeError(str(error).rstrip(".")) from None
