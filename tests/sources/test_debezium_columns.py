"""A column that a Debezium message's schema lacks keeps its value, and may be renamed."""

import pytest

from lakewright.ingest.source_columns import vanished_columns
from lakewright.snapshot.snapshot import Snapshot
from tests.sources.events import SPELLINGS, TOAST, Connector, field

BEFORE = [field("id", "int64"), field("title", "string"), field("body", "string")]
AFTER = [*BEFORE[:2], field("text", "string")]


@pytest.mark.parametrize("spelling", [each for each in SPELLINGS if each != "bare"])
@pytest.mark.parametrize("source", [{}, {"max_batch_rows": 1}], ids=["one batch", "one by one"])
def test_a_renamed_column_keeps_its_values_and_is_joined(orders, registry, spelling, source):
    settings = {"kafka": {"schema_registry": registry.url}, "source": source}
    orders.configure(**settings)
    old, new = (Connector(orders.topic, spelling, registry, fields) for fields in (BEFORE, AFTER))
    old.send("c", 10, {"id": 3, "title": "a", "body": "three"})
    old.send("c", 20, {"id": 6, "title": "a", "body": "six"})
    new.send("u", 30, {"id": 3, "title": "b", "text": "THREE"})
    orders.ingest()
    assert orders.rows("id", "body", "text") == [(3, "three", "THREE"), (6, "six", None)]
    assert vanished_columns(Snapshot.load(orders.table.context.storage), orders.config) == {"cdc": ["body"]}

    # A large value that an update left out is the old column's.
    new.send("u", 40, {"id": 6, "title": "b", "text": TOAST})
    orders.ingest()
    orders.configure(renamed={"body": "text"}, **settings)
    old.send("u", 50, {"id": 3, "title": "c", "body": TOAST})
    orders.ingest()
    assert orders.rows("id", "title", "text") == [(3, "c", "THREE"), (6, "b", "six")]
    assert orders.failing() == {}


def test_a_null_under_the_new_name_counts_in_the_batch_that_renames(orders, registry):
    orders.configure()
    old, new = (Connector(orders.topic, "schema", registry, fields) for fields in (BEFORE, AFTER))
    for number in (3, 6):
        old.send("c", number, {"id": number, "title": "a", "body": "old"})
    new.send("u", 30, {"id": 3, "title": "b", "text": None})
    orders.ingest()
    orders.configure(renamed={"body": "text"})
    orders.ingest()
    assert (orders.rows("id", "text"), orders.failing()) == ([(3, None), (6, "old")], {})
