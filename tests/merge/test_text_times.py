"""Text as an ordering value: times that would be misjudged are refused, and other text is compared."""

import pyarrow as pa
import pytest

import lakewright as lw


def winner(folder, *texts):
    rows = pa.table({"id": [1] * len(texts), "at": texts})
    table = lw.Table.create(folder / "t", rows.schema, key="id", ordering="at")
    table.upsert(rows)
    return table.scan().to_arrow()["at"][0].as_py()


@pytest.mark.parametrize(
    "pair",
    [
        ("2026-3-1 9:00", "2026-3-1 10:00"),
        ("2026/03/01 11:00:00+05:30", "2026/03/01 10:00:00Z"),
        ("20260301T093000Z", "20260301 100000"),
        ("20260301T110000+0530", "20260301T100000+0000"),
        ("12/31/25 10:00", "01/01/26 10:00"),
        ("31-JAN-26", "01-FEB-26"),
        ("Sun, 01 Mar 2026 10:00:00 GMT", "Mon, 02 Mar 2026 10:00:00 GMT"),
        ("2026-03-01 12:30:00 AM", "2026-03-01 01:00:00 AM"),
    ],
)
def test_times_that_text_would_misjudge_are_refused(tmp_path, pair):
    with pytest.raises(lw.DataError, match="do not sort as text"):
        winner(tmp_path, *pair)


@pytest.mark.parametrize(
    "pair",
    [("1.2.11", "1.2.10"), ("1.3.0", "1.2.10"), ("2feb19", "1dec20"), ("2026/03/02", "2026/03/01"), ("31-JAN-26",) * 2],
)
def test_other_text_is_compared(tmp_path, pair):
    assert winner(tmp_path, *pair) == pair[0]
