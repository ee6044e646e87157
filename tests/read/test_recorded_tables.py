"""Tables that Spark wrote give the answers that Hudi 1.2.1 recorded beside them.

They are test data of Apache hudi-rs (Apache Software Foundation, Apache License 2.0), and are not in this repository.
LAKEWRIGHT_RECORDED_TABLES names a folder that has NAME.zip and NAME.json for each.
"""

import json
import os
import zipfile
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

import lakewright as lw
from tests.support.tables import canonical

pytestmark = pytest.mark.recorded

FOLDER = os.environ.get("LAKEWRIGHT_RECORDED_TABLES")
NAMES = sorted(path.stem for path in Path(FOLDER).glob("*.json")) if FOLDER else []


def unpack(name, folder):
    with zipfile.ZipFile(Path(FOLDER, f"{name}.zip")) as archive:
        archive.extractall(folder, [member for member in archive.namelist() if "__MACOSX" not in member])
    return min(folder.rglob(".hoodie"), key=lambda path: len(path.parts)).parent


def as_recorded(value, kind):
    match value:
        case None:
            return None
        case list() if pa.types.is_map(kind):
            return {key: as_recorded(item, kind.item_type) for key, item in value} or []
        case list():
            return [as_recorded(item, kind.value_type) for item in value]
        case dict():
            return {name: as_recorded(item, kind.field(name).type) for name, item in value.items()}
        case datetime():
            return value.strftime("%Y-%m-%dT%H:%M:%S.%f")
        case date() | Decimal():
            return str(value)
        case bytes():
            return value.hex()
        case float() if kind == pa.float32():
            return float(pa.scalar(value, kind).cast(pa.string()).as_py())
    return value


def same(scan, recorded):
    rows = [as_recorded(row, pa.struct(scan.schema)) for row in scan.to_arrow().to_pylist()]
    assert sorted(json.dumps(row, sort_keys=True) for row in rows) == sorted(
        json.dumps(row, sort_keys=True) for row in recorded
    )
    assert scan.count() == len(recorded)


def test_the_folder_holds_tables():
    assert NAMES, "Set LAKEWRIGHT_RECORDED_TABLES."


@pytest.mark.parametrize("name", NAMES)
def test_every_recorded_answer(tmp_path, name):
    table = lw.Table.open(unpack(name, tmp_path))
    answers = json.loads(Path(FOLDER, f"{name}.json").read_text())
    same(table.scan(), answers["snapshot"])
    same(table.scan("read_optimized"), answers["read_optimized"])
    for time, rows in answers["as_of"].items():
        same(table.scan(as_of=time), rows)
    for time, rows in answers["changes_since"].items():
        same(table.changes(since=time), rows)

    # Replaying every change gives the snapshot, and each stored row can be explained.
    replayed = []
    for change in table.changes(since="earliest", cdc=True).to_arrow().to_pylist():
        if change["before"]:
            replayed.remove(change["before"])
        if change["after"]:
            replayed.append(change["after"])
    same(table.scan(), [as_recorded(row, pa.struct(table.schema)) for row in replayed])
    assert table.scan("all_versions").count() >= len(replayed)
    for row in replayed[:2]:
        explanation = table.explain({column: row[column] for column in table.contract.key})
        assert row in explanation.rows
        assert explanation.winner.row in explanation.rows


def test_the_lance_table_is_refused_by_name(tmp_path):
    with pytest.raises(lw.UnsupportedTableError, match="LANCE"):
        lw.Table.open(unpack("cow_v9_lance_nonpartitioned", tmp_path))


@pytest.mark.parametrize("name", NAMES)
def test_adoption_spells_every_key_and_folder_as_spark_did(name, tmp_path):
    path = unpack(name, tmp_path)
    doubles_a_key = "_v9_" in name and ("timebased" in name or "rollback" in name)
    if doubles_a_key or "no_metafields" in name:
        with pytest.raises(lw.UnsupportedTableError, match="more than once" if doubles_a_key else "no meta columns"):
            lw.adopt(path)
        return
    options = {}
    if "v6_simplekeygen_nonhivestyle_overwritetable" in name:
        with pytest.raises(lw.UnsupportedTableError, match="too few partitions"):
            lw.adopt(path)
        options = {"hoodie.index.type": "SIMPLE"}
    lw.adopt(path, options=options)
    table = lw.Table.open(path)
    rows, placed = table.scan().to_arrow(), ["_hoodie_record_key", "_hoodie_partition_path", *table.schema.names]
    before = canonical(table.scan(columns=placed).to_arrow())

    table.delete(rows)
    assert table.scan().count() == 0
    table.upsert(rows)
    assert canonical(table.scan(columns=placed).to_arrow()) == before
