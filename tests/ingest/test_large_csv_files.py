"""Files that are larger than the CSV reader's buffers."""

import csv
import io
import random
from contextlib import closing

import pytest

from lakewright.config.source import SourceSettings
from lakewright.errors import DataError
from lakewright.execution.sql import Workspace
from lakewright.sources.codecs import csv_blocks
from lakewright.sources.codecs.csv import open_csv

LONGEST_LINE = 500


@pytest.fixture
def small_buffers(monkeypatch):
    """A small file now has many edges."""
    monkeypatch.setattr(csv_blocks, "MAX_LINE_BYTES", LONGEST_LINE)
    monkeypatch.setattr(csv_blocks, "BLOCK_BYTES", 400)


def read(path):
    config = SourceSettings(files=["*.csv"])
    with closing(Workspace(path.parent)) as workspace, open_csv(path, config, {"id": None}, workspace) as rows:
        found = [list(row.values()) for batch in rows.batches() for row in batch.to_pylist()]
        assert not rows.unreadable()
        return found


def written_by_python(rows, end):
    csv.writer(text := io.StringIO(), lineterminator=end).writerows([("id", "note"), *rows])
    return text.getvalue()


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("seed", range(4))
def test_line_breaks_in_quotes_are_read_as_python_reads_them_at_every_edge(tmp_path, small_buffers, seed, end):
    pick = random.Random(seed).choices
    pieces = ["7,seven", f"{end}8,eight", end, '"', "é", " "]
    text = written_by_python([(key, "x" + "".join(pick(pieces, k=key % 12))) for key in range(2_000)], end)
    (path := tmp_path / "a.csv").write_bytes((text.removesuffix(end) if seed % 2 else text).encode())
    assert read(path) == list(csv.reader(io.StringIO(text, newline="")))[1:]


def test_a_note_that_spans_the_edge_of_a_real_buffer_is_one_value(tmp_path):
    rows = [[str(key), "".join(f"{line},{'x' * 5_000}\n" for line in range(12)) + "."] for key in range(600)]
    (path := tmp_path / "a.csv").write_text(written_by_python(rows, "\n"))
    assert path.stat().st_size > 2 * csv_blocks.MAX_LINE_BYTES
    assert read(path) == rows


@pytest.mark.parametrize("rest", ["", "\n", "\n3,c\n"])
@pytest.mark.parametrize("times", [1.1, 2.5, 9])
def test_a_line_over_the_limit_is_refused_wherever_it_is(tmp_path, small_buffers, times, rest):
    (path := tmp_path / "a.csv").write_text(f"id,note\n1,a\n2,{'x' * int(times * LONGEST_LINE)}{rest}")
    with pytest.raises(DataError, match="line 3 is longer than"):
        read(path)


@pytest.mark.slow
def test_an_unquoted_line_of_40_mb_is_refused(shop):
    shop.put("export/a.csv", f"id,seq,v\n1,1,a\n2,1,{'x' * 40_000_000}\n3,1,c\n")
    with pytest.raises(DataError, match=r"a\.csv: line 3 is longer than 16 MiB"):
        shop.load()


@pytest.mark.parametrize("opening", ['2,"b', '"2,b', '2, "b', '2,"""b', '2,"b""'])
@pytest.mark.parametrize("rows_after", [0, 2, 200, 1_000])
def test_a_quote_that_is_never_closed_does_not_swallow_the_rest(tmp_path, small_buffers, opening, rows_after):
    (path := tmp_path / "a.csv").write_text(f'id,note\n1,"a"\n{opening}\n' + '3,""\n' * rows_after)
    with pytest.raises(DataError, match=r"line 3 .*quote that is not closed"):
        read(path)
