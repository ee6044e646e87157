import pytest

from lakewright.ingest.validation import check_table


def test_each_path_shows_its_keys_and_ordering_values_as_they_will_be_stored(shop):
    shop.put("export/a.csv", "id,seq\n01234,2026-03-01 10:00:00\n")
    shop.put("changes/a.jsonl", '{"id": "7", "seq": "2026-03-01T15:00:00+05:30"}\n{"id": "8"}\n')
    check = check_table(shop.config)
    assert check.problems == []
    assert [source.samples for source in check.sources] == [
        {"id": ["01234"], "seq": ["2026-03-01 10:00:00.000000Z"]},
        {"id": ["7"], "seq": ["2026-03-01 09:30:00.000000Z"]},
    ]
    assert [source.rows_bad for source in check.sources] == [0, 1]
    assert not (shop.folder / "lake").exists()


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(
    ("exported", "changed", "settings", "problem"),
    [
        ("1772359200", "1772359200000", {}, "differ in unit, seconds and milliseconds"),
        ("2026-03-01 10:00", "1772359200", {"drops": {"time_formats": {"seq": "epoch_ms"}}}, "differ in unit"),
        ("2026-03-01 10:00", "2026-03-01T09:30Z", {"columns": {"seq": "string"}}, "two spellings"),
        ("2026-03-01 10:00", "1772359200", {}, "the value is not a timestamp"),
        ("2026-03-01 10:00", "1772359200", {"drops": {"time_formats": {"seq": "epoch_s"}}}, None),
        ("1", "1772359200000", {}, None),
    ],
)
def test_ordering_values_that_cannot_be_compared_fail(shop, is_loaded, exported, changed, settings, problem):
    shop.configure(**settings)
    shop.put("export/a.csv", f"id,seq\n1,{exported}\n")
    if is_loaded:
        shop.load()
    shop.put("changes/a.csv", f"id,seq\n1,{changed}\n")
    assert [problem in found for found in check_table(shop.config).problems] == ([True] if problem else [])
