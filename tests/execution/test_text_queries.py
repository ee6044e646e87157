import pyarrow as pa
import pytest

from lakewright.execution import text_queries
from lakewright.execution.text_queries import select_from_texts


@pytest.mark.parametrize(
    "texts",
    [
        [],
        [""],
        ["", "", "a"],
        ["'); DROP TABLE j; --", "\\x41", "naïve 🙂", "a\x00b"],
        ["has \x01 the separator", "b"],
        ["a", None],
        ["long" * 10_000],
        list(map(str, range(1000))),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()], ids=str)
def test_every_text_comes_back_as_it_was_and_in_order(texts, kind):
    assert select_from_texts("j AS same", pa.array(["skipped", *texts], kind)[1:])["same"].to_pylist() == texts


def test_more_queries_than_are_kept_each_give_their_own_result(monkeypatch):
    monkeypatch.setattr(text_queries, "_MOST_PLANS", 3)
    for number in [*range(8), *range(8)]:
        assert select_from_texts(f"j || '{number}' AS made", pa.array(["a"]))["made"].to_pylist() == [f"a{number}"]
