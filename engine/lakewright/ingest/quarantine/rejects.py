"""This collects the rows that a batch sets aside, and judges whether their number means that the source has changed."""

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.sources.rows import MAX_REJECTED_ROWS, Rejected

FEW_ROWS = 10  # so that one bad message alone in its batch does not stop a stream
MAX_BYTES = 256 * 2**20

# With fewer bad rows than this a batch is read to its end, as they may all lie at its start.
_ENOUGH_TO_JUDGE = 1_000


class TooManyRejectsError(DataError):
    """So much of a batch is bad that its source has probably changed."""


class Rejects:
    """This collects one batch's rejected rows. With no `source`, any share of the batch may be bad."""

    def __init__(self, source: SourceConfig | None = None) -> None:
        self.rows: list[Rejected] = []
        self._share = source.max_bad_share if source else 1
        self._can_be_corrected = source is not None and not source.kafka
        self._seen = 0
        self._bytes = 0

    def count_read(self, rows: int) -> None:
        self._seen += rows

    def add(self, rejected: Rejected, *, is_counted: bool = False) -> None:
        """Add a rejected row. Pass `is_counted` if it has been counted among the rows read."""
        self.rows.append(rejected)
        self._seen += not is_counted
        self._bytes += rejected.size
        if len(self.rows) > MAX_REJECTED_ROWS or self._bytes > MAX_BYTES:
            raise self._stop(f"more than a quarantine holds ({MAX_REJECTED_ROWS:,} rows or {MAX_BYTES // 2**20} MiB)")
        # A stream's undecodable messages come before any of its good ones has been counted.
        if not self._share or (is_counted and len(self.rows) > _ENOUGH_TO_JUDGE):
            self.check()

    def check(self) -> None:
        doubtful = sum(row.is_doubtful for row in self.rows[:FEW_ROWS])
        few = min(FEW_ROWS, self._seen // 2 + doubtful) if self._can_be_corrected else FEW_ROWS
        if len(self.rows) > max(few if self._share else 0, self._share * self._seen):
            raise self._stop("more than its `max_bad_share` sets aside")

    def _stop(self, limit: str) -> TooManyRejectsError:
        first = self.rows[0]
        return TooManyRejectsError(
            f"{first.position}, {first.reason.rstrip('.')}. The source stopped, and nothing of this batch was written: "
            f"{len(self.rows):,} of the {self._seen:,} rows read cannot be stored, which is {limit}.",
            values=first.values or first.raw[:200].decode(errors="replace"),
        )
