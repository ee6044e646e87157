"""A damaged or missing file of a completed commit is an error that names it, never fewer rows."""

import io
import json
import struct
from contextlib import contextmanager
from pathlib import Path

import fastavro
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lakewright as lw
from lakewright.format.avro_block import decode_rows
from lakewright.format.delete_block import decode_deletes, encode_deletes
from lakewright.format.dialects import DIALECTS
from lakewright.format.log_file import LogBlock, find_blocks
from tests.support.tables import ORDERS, batch, create_orders, order, state

ROWS = [("a", 2), ("c", 1)]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    table = create_orders(tmp_path_factory.mktemp("damage"))
    table.bulk_insert(batch(order("a", 1), order("b", 1), order("c", 1)))
    table.upsert(batch(order("a", 2), order("b", 2, deleted=True)))
    return table


@contextmanager
def changed(table, path, content):
    """`content` None removes the file. It is put back afterwards."""
    file = Path(table.location, path)
    original = file.read_bytes()
    file.unlink()
    if content is not None:
        file.write_bytes(content(original))
    try:
        yield
    finally:
        file.write_bytes(original)


def first_block(log):
    return log[: 14 + int.from_bytes(log[6:14], "big")]


# Lengths that lie, and stray bytes, at any place.
MUTATIONS = st.tuples(
    st.floats(0, 1, exclude_max=True) | st.floats(0, 0.02),
    st.sampled_from([b"\x7f\xff\xff\xff", b"\xff" * 8, b"\xfe" + b"\xff" * 7 + b"\x7f", b"\x00", b"\x02"])
    | st.binary(min_size=1, max_size=4),
)


def mutated(content, mutation):
    start = int(mutation[0] * len(content))
    return (content[:start] + mutation[1] + content[start + len(mutation[1]) :])[: len(content)]


@pytest.mark.parametrize(
    "content", [None, lambda b: b[:-1], lambda b: b"", lambda b: b"x" * len(b)], ids=["gone", "cut", "empty", "garbage"]
)
@pytest.mark.parametrize("which", [0, 1], ids=["base", "log"])
def test_reads_writes_and_compaction_all_refuse(table, which, content):
    file = table.file_slices()[0].files[which]
    with changed(table, file.path, content):
        for work in (lambda: state(table), lambda: lw.Table.open(table.location).upsert(batch(order("b", 9)))):
            with pytest.raises(lw.CorruptTableError, match=file.name):
                work()
        if content is None:
            with pytest.raises(lw.CorruptTableError, match=file.name):
                table.maintenance.compact()
    assert state(table) == ROWS


def test_a_log_cut_between_two_blocks_does_not_revive_its_deletes(table):
    log = table.file_slices()[0].logs[0]
    with changed(table, log.path, first_block), pytest.raises(lw.CorruptTableError, match=f"{log.name} is cut short"):
        table.scan()


def test_a_lost_tombstone_file_stops_writes_before_a_late_row_revives_its_key(table):
    path = f".hoodie/lakewright/tombstones/{table.history()[1].requested}.parquet"
    with changed(table, path, None), pytest.raises(lw.CorruptTableError, match=path):
        table.upsert(batch(order("b", 1)))


def test_debris_of_a_failed_write_or_task_is_ignored(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1)))
    commit = table.upsert(batch(order("a", 2)))
    group = table.file_slices()[0].file_id
    for name in (
        f".{group}_29990101000000000.log.1_0-0-0",
        f"{group}_0-0-0_29990101000000000.parquet",
        f".{group}_{commit.requested}.log.1_0-0-9",
    ):
        Path(table.location, "region=eu", name).write_bytes(b"#HUDI#\x00\x00")
    assert state(table) == [("a", 2)]


@pytest.mark.slow
@settings(max_examples=200)
@given(MUTATIONS, st.integers(0, 1))
def test_a_data_file_with_a_wrong_byte_is_read_right_or_refused_by_name(table, mutation, which):
    file, whole = table.file_slices()[0].files[which], state(table, ORDERS.names)
    with changed(table, file.path, lambda content: mutated(content, mutation)):
        try:
            outcome = state(table, ORDERS.names)
        except lw.CorruptTableError as error:
            outcome = str(error)
    assert outcome == whole or file.name in outcome


@settings(max_examples=150)
@given(MUTATIONS, st.floats(0, 1))
def test_a_damaged_commit_raises_only_our_errors(table, mutation, kept):
    path = f".hoodie/timeline/{DIALECTS[9].file_name(table.history()[1])}"
    with changed(table, path, lambda b: mutated(b, mutation) if kept > 0.2 else b[: 1 + int(5 * kept * (len(b) - 20))]):
        try:
            rows = table.scan().count()
        except lw.LakewrightError:
            return
    assert rows == len(ROWS)


@given(
    st.text(st.sampled_from("0123456789_.") | st.characters(), max_size=40),
    st.sampled_from(["", ".commit", ".inflight", ".clean.requested"]),
)
def test_any_name_on_the_timeline_parses_or_is_passed_over(name, ending):
    instant = lw.Instant.parse(name + ending)
    assert instant is None or (name.startswith(instant.requested) and instant.requested.isascii())


@settings(max_examples=300)
@given(MUTATIONS)
def test_no_length_makes_the_log_parser_read_past_the_file(table, mutation):
    content = mutated(Path(table.location, table.file_slices()[0].logs[0].path).read_bytes(), mutation)

    def read(start, size):
        assert 0 <= start <= start + size <= len(content)
        return pa.py_buffer(content[start : start + size])

    blocks = [block for block in find_blocks(read, len(content)) if isinstance(block, LogBlock)]
    assert all(block.start + block.size <= len(content) for block in blocks)


@settings(max_examples=300)
@given(MUTATIONS)
def test_a_damaged_delete_block_gives_all_its_deletes_or_an_error(mutation):
    deletes = pa.table({"_hoodie_record_key": ["a", "bb", "\x02"], "n": [1, -300, 2**40], "text": ["x", "", "y"]})
    content = mutated(encode_deletes(deletes, "p", ["n", "text"]).to_pybytes(), mutation)
    try:
        read = decode_deletes(pa.py_buffer(content), list(deletes.schema)[1:])
    except (ValueError, NotImplementedError):
        return
    assert read.num_rows == 3


AVRO_FIELDS = {
    "key": "string",
    "n": ["null", "long"],
    "tags": {"type": "array", "items": {"type": "map", "values": "double"}},
}
AVRO_SCHEMA = {
    "type": "record",
    "name": "r",
    "fields": [{"name": name, "type": kind} for name, kind in AVRO_FIELDS.items()],
}


def avro_block(rows):
    content = struct.pack(">ii", 3, len(rows))
    for row in rows:
        record = io.BytesIO()
        fastavro.schemaless_writer(record, AVRO_SCHEMA, row)
        content += struct.pack(">i", record.tell()) + record.getvalue()
    return content


@settings(max_examples=300)
@given(MUTATIONS)
def test_a_damaged_avro_block_gives_all_its_rows_or_an_error(mutation):
    content = avro_block([{"key": "k" * n, "n": n or None, "tags": [{"x": 1.0}] * n} for n in range(4)])
    assert decode_rows(pa.py_buffer(content), json.dumps(AVRO_SCHEMA), ["n"])["n"].to_pylist() == [None, 1, 2, 3]
    try:
        rows = decode_rows(pa.py_buffer(mutated(content, mutation)), json.dumps(AVRO_SCHEMA), AVRO_FIELDS)
    except ValueError:
        return
    assert rows.num_rows == 4


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("hoodie.table.version=5", "table version 5"),
        ("hoodie.table.version=10", "table version 10"),
        ("hoodie.table.base.file.format=ORC", "ORC"),
        ("hoodie.table.storage.layout=lsm_tree", "lsm_tree"),
        ("hoodie.compaction.payload.class=com.example.Own", "com.example.Own"),
        ("hoodie.record.merge.strategy.id=1234", "merger 1234"),
        ("hoodie.record.merge.mode=CUSTOM", "merge mode CUSTOM"),
        ("hoodie.bootstrap.base.path=/elsewhere", "bootstrapped"),
    ],
)
def test_what_we_would_get_wrong_is_refused_by_name(table, setting, named):
    with changed(table, ".hoodie/hoodie.properties", lambda text: text + setting.encode()):
        for read in (table.scan, lambda: lw.Table.open(table.location)):
            with pytest.raises(lw.UnsupportedTableError, match=named):
                read()


def test_an_incremental_read_without_meta_columns_is_refused(table):
    with (
        changed(table, ".hoodie/hoodie.properties", lambda text: text + b"hoodie.populate.meta.fields=false"),
        pytest.raises(lw.UnsupportedTableError, match="no meta columns"),
    ):
        table.changes(since="earliest")


def test_changes_are_not_read_past_a_commit_whose_file_is_empty(table):
    first, second = table.history()[:2]
    with changed(table, f".hoodie/timeline/{DIALECTS[9].file_name(second)}", lambda _: b""):
        assert state(table) == ROWS
        for cdc in (False, True):
            with pytest.raises(lw.CorruptTableError, match=second.requested):
                table.changes(since=first.completed, cdc=cdc)
