import random

import pyarrow as pa
import pytest

from lakewright.format import bloom
from lakewright.format.hfile import HFile, encode_hfile


def test_cells_come_back_in_order_from_many_blocks():
    rng = random.Random(1)
    cells = {f"{'é' * rng.randrange(200)}{n}".encode(): rng.randbytes(rng.randrange(400)) for n in range(2000)}

    content = encode_hfile(cells.items(), {"schema": b"{}"}, {"bloomFilter": b"none"})

    assert content.count(b"DATABLK*") > 5
    assert list(HFile(content).cells()) == sorted(cells.items())
    assert HFile(content).info["schema"] == b"{}"


def test_a_damaged_file_is_refused_or_reads_as_it_was():
    cells = [(b"a", b"first"), (b"b", b"second")]
    content, refused = encode_hfile(cells, {"schema": b"{}"}), 0
    for at in range(len(content) - 4000):
        for damaged in (content[:at], content[at + 1 :], content[:at] + bytes([content[at] ^ 129]) + content[at + 1 :]):
            try:
                assert list(HFile(damaged).cells()) == cells
            except (ValueError, NotImplementedError):
                refused += 1
    assert refused > 2 * (len(content) - 4000)


@pytest.mark.parametrize("pieces", [1, 3])
def test_the_range_of_keys_is_in_javas_order(pieces):
    keys = ["\U0001f600", "\uff21", "\ue000x", "\U00010000", "\U0010ffff", "\uffff"]
    footer = bloom.footer([pa.array(["skipped", *keys[start::pieces]]).slice(1) for start in range(pieces)])

    in_utf16 = sorted(keys, key=lambda key: key.encode("utf-16-be"))
    assert (footer["hoodie_min_record_key"], footer["hoodie_max_record_key"]) == (in_utf16[0], in_utf16[-1])


def test_the_filter_has_the_bits_that_hudi_sets_for_these_keys():
    footer = bloom.footer([pa.array(["a", "é", "\uff21", "four", "order-17é", "\U0001f600 and more"])])

    assert footer["org.apache.hudi.bloomfilter"] == "/////wAAAAgBAAAAwKKkBOPgIAAGkESgDAICAAAgRCxCJBIgIA=="
