"""The commands show a vanished column, and settle it."""


def test_status_and_check_are_red_until_the_column_is_renamed(shop, project, lakewright):
    (shop.folder / "changes/orders/009.csv").write_text("id,seq,State\nb,2,sent\n")
    lakewright("ingest", "orders")
    shown = lakewright("status", "orders").stdout
    assert ("stale columns" in shown, "no longer has status" in shown) == (True, True)
    assert "vanished_columns" in lakewright("check", "orders", status=1).output

    shop.configure(defaults={"type": "merge_on_read", "key": "id", "ordering": "seq", "renamed": {"status": "State"}})
    assert "columns altered" in lakewright("ingest", "orders").stdout
    assert sorted(lakewright("read", "orders", "--format", "csv").stdout.replace('"', "").split()) == [
        "a,2,paid",
        "b,2,sent",
        "id,seq,State",
    ]
    assert "stale columns" not in lakewright("status", "orders").stdout
    lakewright("check", "orders")
