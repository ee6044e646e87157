import io

import fastavro
import pytest

from tests.ingest.conftest import Shop
from tests.sources.events import Connector, field

ID = field("id", "int32")


def test_a_json_integer_widens_for_a_later_message(orders):
    orders.configure(format="json")
    for key, value in enumerate([5, 5.5, "many"]):
        orders.topic.send({"id": key, "v": value})
        orders.ingest()
    assert (orders.rows("id", "v"), len(orders.quarantined())) == ([(0, 5.0), (1, 5.5)], 1)


@pytest.mark.parametrize("spelling", ["bare", "schema"])
def test_a_bigint_that_becomes_varchar_keeps_the_exact_texts(orders, spelling):
    Connector(orders.topic, spelling, columns=[ID, field("v", "int64")]).send("c", 1, {"id": 0, "v": 7})
    orders.ingest()
    for key, text in enumerate(["N/A", "+4755512", "12E3"], 1):
        Connector(orders.topic, spelling, columns=[ID, field("v", "string")]).send("c", key + 1, {"id": key, "v": text})
    orders.ingest()
    assert orders.rows("id", "v") == list(enumerate(["7", "N/A", "+4755512", "12E3"]))


@pytest.mark.parametrize("spelling", ["bare", "schema"])
def test_a_change_log_is_filtered_and_named_as_files_are(orders, spelling):
    db = Connector(orders.topic, spelling, columns=[ID, field("Größe", "string"), field("2fa", "boolean")])
    orders.configure(source={"transform": 'FROM source WHERE "2fa"'})
    for key in (1, 2):
        db.send("c", key, {"id": key, "Größe": "x y", "2fa": True})
    orders.ingest()
    db.send("u", 10, {"id": 1, "Größe": "x y", "2fa": False})
    db.send("u", 11, {"id": 2, "Größe": "__debezium_unavailable_value", "2fa": True})
    db.send("u", 5, {"id": 1, "Größe": "a late one", "2fa": True})
    orders.ingest()
    assert orders.rows("id", "Grosse", "_2fa") == [(2, "x y", True)]


def test_an_avro_files_names_are_made_to_fit(tmp_path):
    box = {"type": "record", "name": "Box", "fields": [{"name": "user-agent", "type": "string"}]}
    fields = [{"name": "id", "type": "long"}, {"name": "seq", "type": "long"}, {"name": "Größe", "type": box}]
    record = {"id": 1, "seq": 1, "Größe": {"user-agent": "a"}}
    fastavro.writer(file := io.BytesIO(), {"type": "record", "name": "Row", "fields": fields}, [record])
    (shop := Shop(tmp_path)).feed(file.getvalue(), suffix="avro")
    assert shop.column("Grosse") == [{"user_agent": "a"}]
