import json


def test_status_shows_a_gap_in_the_log_until_the_rows_are_checked(lakewright, tmp_path, monkeypatch):
    (dump := tmp_path / "gaps" / "dump").mkdir(parents=True)
    monkeypatch.chdir(dump.parent)
    project = "tables: {orders: {key: id, sources: {cdc: {files: dump/*, format: debezium}}}}"
    (dump.parent / "lakewright.yaml").write_text(project)
    for lsn, row in enumerate([{"id": 1}, {"id": 2, "tier": "gold"}], 1):
        (dump / f"{lsn}.jsonl").write_text(json.dumps({"op": "c", "after": row, "source": {"lsn": lsn}}) + "\n")
    lakewright("ingest", "orders")
    shown = lakewright("status", "orders").stdout
    assert ("log gaps" in shown, "gained 'tier'" in shown) == (True, True)
    assert "--to checked" in lakewright("check", "orders", status=1).output

    lakewright("checkpoint", "orders", "--source", "cdc", "--to", "checked")
    assert "log gaps" not in lakewright("status", "orders").stdout
    lakewright("check", "orders")
