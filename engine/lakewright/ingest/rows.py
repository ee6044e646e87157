"""Rows on their way from a file to a table."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

# On a text field: the file wrote every value in quotes that mean text, so "123" is no number.
QUOTED = {b"quoted": b"true"}


@dataclass(frozen=True, slots=True)
class Rows:
    """A stream that can be read more than once: each call of `batches` starts at the top."""

    schema: pa.Schema
    batches: Callable[[], Iterator[pa.RecordBatch]]
    is_text: bool
    skip: int = 0  # how many rows at the top were taken before
    repeats_a_row: bool = False  # the first one not skipped was taken before, cut short

    def numbered(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        """The batches that follow the skipped rows, each with the number of its first row."""
        seen = 0
        for batch in self.batches():
            skipped = max(0, self.skip - seen)
            if skipped < batch.num_rows:
                yield seen + skipped + 1, batch.slice(skipped)
            seen += batch.num_rows
