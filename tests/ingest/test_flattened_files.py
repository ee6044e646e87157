"""A file of Debezium's flattened changes does not pass for plain rows."""

import json

import pytest

from lakewright.errors import ConfigError

PLACEHOLDER = "__debezium_unavailable_value"


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_the_field_that_deletes_stops_the_source_until_it_is_read_as_changes(shop):
    rows = [(1, "a", "false"), (2, "b", "false"), (1, None, "true"), (2, PLACEHOLDER, "false")]
    changes = ({"id": id, "seq": seq, "body": body, "__deleted": gone} for seq, (id, body, gone) in enumerate(rows))
    shop.configure(drops={"format": "json"}, initial_load=None)
    with pytest.raises(ConfigError, match=r"0.jsonl has the field __deleted.*`format: debezium`"):
        shop.feed(lines(*changes), suffix="jsonl")
    shop.configure(drops={"format": "debezium"}, initial_load=None)
    shop.ingest()
    assert (shop.column("id"), shop.column("body")) == ([2], ["b"])


def test_a_delete_among_the_operations_stops_the_source_until_a_transform_applies_it(shop):
    with pytest.raises(ConfigError, match=r"1.jsonl has a delete in the field __op"):
        shop.feed(*(lines({"id": 1, "seq": seq, "__op": op}) for seq, op in enumerate("cd")), suffix="jsonl")
    shop.configure(drops={"transform": "SELECT *, __op = 'd' AS _hoodie_is_deleted FROM source"})
    shop.ingest()
    assert shop.rows() == []


def test_the_placeholder_stops_the_source_until_a_transform_deals_with_it(shop):
    shop.configure(merge="partial")
    with pytest.raises(ConfigError, match=r"1.jsonl has Debezium's placeholder.* in 'body'"):
        shop.feed(*(lines({"id": 1, "seq": 1, "body": body}) for body in ("a", PLACEHOLDER)), suffix="jsonl")
    query = f"SELECT * REPLACE (nullif(body, '{PLACEHOLDER}') AS body) FROM source"
    shop.configure(merge="partial", drops={"transform": query})
    shop.ingest()
    assert shop.column("body") == ["a"]
