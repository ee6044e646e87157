"""A seed decides which kind of history is played."""

from tests.simulation.history import History
from tests.simulation.ingestion import IngestionHistory


def history_of(seed, version=9, metadata_table=False):
    kind = IngestionHistory if seed % 10 == 3 else History
    return kind(seed, version, metadata_table)
