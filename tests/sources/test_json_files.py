"""Python's `json` module judges how a JSON file is cut into rows."""

import json
import random

import pytest

from lakewright.errors import DataError
from lakewright.ingest.quarantine.replay import quarantined_rows
from lakewright.sources.codecs import json_layout
from tests.ingest.conftest import Shop


@pytest.fixture
def shop(tmp_path):
    (shop := Shop(tmp_path)).configure(ordering=None)
    return shop


def ingested(shop, content):
    shop.put("changes/a.json", content)
    shop.ingest()
    return shop.rows()


def random_rows(pick):
    def text():
        return "".join(pick.choices(['"', "\\", "{", "}", "[", ":", "é", "\n", "😀"], k=pick.randrange(4)))

    return [{"id": key, text(): text(), "box": [{text(): {}}]} for key in range(3)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", ["lines", "array", "indented", "joined"])
def test_rows_are_found_wherever_a_block_ends(tmp_path, monkeypatch, seed, form):
    rows = random_rows(random.Random(seed))
    texts = [json.dumps(row, ensure_ascii=False) for row in rows]
    forms = {"lines": "\r\n\n".join(texts), "array": json.dumps(rows), "indented": json.dumps(rows, indent=1)}
    (path := tmp_path / "a.json").write_bytes(content := ("\ufeff" + forms.get(form, "".join(texts))).encode())
    layout = json_layout.lines if form == "lines" else json_layout.objects
    for size in range(1, len(content) + 1):
        monkeypatch.setattr(json_layout, "BLOCK_BYTES", size)
        assert [json.loads(text) for chunk in layout(path) for text in chunk.texts.to_pylist()] == rows


@pytest.mark.parametrize("content", ['{"id": 1}{"id": 2}', '{"id":\n1}\n{\n"id": 2}\n', '{"id": 1}\r{"id": 2}\r'])
def test_objects_need_not_have_a_line_each(shop, content):
    assert ingested(shop, content) == [(1,), (2,)]


@pytest.mark.parametrize("content", ['[{"id": 1}', '[{"id": 1}, {"id"', '[{"id": 1}, 2]', '{"id": 1}\n{"id": 2'])
def test_a_file_that_is_cut_short_or_holds_other_values_is_refused(shop, content):
    with pytest.raises(DataError, match="not valid JSON near line"):
        ingested(shop, content)


@pytest.mark.parametrize("form", ["{}\n{}\n{}\n", "[{},\n{},\n{}]"])
@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (r'{"id": 2, "v": "\ud83d"}', "half of a surrogate pair"),
        ('{"id": 2, "v": "b", "id": 4}', "one key twice"),
        ('{"id": 2, "box": [{"n": 1}, {"n": 1, "m": {"n": 1}, "n" : 2}]}', "one key twice"),
    ],
)
def test_a_row_with_no_sure_meaning_is_quarantined_alone(shop, form, bad, reason):
    content = form.format(r'{"id": 1, "v": "\ud83d\ude00"}', bad, r'{"id": 3, "v": "\":", "id": 3}')
    assert ingested(shop, content) == [(1, "😀"), (3, '":')]
    [row] = quarantined_rows(shop.config)
    assert (row.rejected.position, row.rejected.raw) == ("changes/a.json: line 2", bad.encode())
    assert reason in row.rejected.reason


def test_numbers_of_any_length_keep_their_digits(shop):
    whole, fraction = "123456789012345678901234567890", "0.12345678901234567890123"
    shop.configure(ordering=None, columns={"raw": "string"})
    raw = f'{{"a":[{whole},{fraction}],"a":"{fraction}"}}'
    content = f'{{"id": 1, "n": {whole}, "raw": {raw}}}\n{{"id": 2, "n": 1, "raw": {fraction}}}\n'
    assert ingested(shop, content) == [(1, whole, raw), (2, "1", fraction)]


def test_an_empty_key_stops_the_source_until_its_object_is_a_map(shop):
    with pytest.raises(DataError, match="has a key that is empty"):
        ingested(shop, content := '{"id": 1, "box": {"": 2}}\n')
    shop.configure(ordering=None, columns={"box": "map<string, int64>"})
    assert ingested(shop, content) == [(1, [("", 2)])]
