import bz2
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pytest

from lakewright.errors import DataError, StorageError
from lakewright.ingest.quarantine.rejects import Rejects
from lakewright.ingest.reader import BatchReader
from lakewright.ingest.subscriptions import subscribe
from lakewright.ingest.typing.spellings import Spellings
from lakewright.sources.registry import open_source
from lakewright.sources.rows import SourceChangedError

TEXT = b"id,seq,zip\n1,1,01234\n"


def zipped(*contents):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, content in enumerate(contents):
            archive.writestr(f"{number}.csv", content)
    return packed.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zip": zipped, "zst": zstd}


@pytest.mark.parametrize("suffix", PACKERS)
def test_packed_files_give_the_same_rows_and_a_cut_one_is_refused(shop, suffix):
    parquet = shop.put("plain.parquet", {"id": [2], "seq": [1], "zip": ["007"]}).read_bytes()
    shop.put(f"changes/a.CSV.{suffix}", PACKERS[suffix](TEXT))
    shop.put(f"changes/b.parquet.{suffix}", PACKERS[suffix](parquet))
    shop.ingest()
    assert shop.rows() == [(1, 1, "01234"), (2, 1, "007")]
    shop.put(f"changes/c.csv.{suffix}", PACKERS[suffix](TEXT)[:-9])
    with pytest.raises(DataError, match=r"c\.csv.*Is it whole"):
        shop.ingest()


def test_an_archive_of_several_files_is_refused(shop):
    shop.put("changes/a.csv.zip", zipped(TEXT, TEXT))
    with pytest.raises(DataError, match="archive of 2 files"):
        shop.ingest()


@pytest.fixture
def put(s3, s3_server):
    bucket, folder = s3.removeprefix("s3://").split("/")
    return lambda name, content: s3_server.client.put_object(Bucket=bucket, Key=f"{folder}/{name}", Body=content)


@pytest.mark.s3
@pytest.mark.parametrize("pattern", ["", "/**/*.csv*"])
def test_objects_on_s3_are_taken_once_and_again_when_they_change(shop, s3, put, pattern):
    shop.configure(initial_load=None, path=f"{s3}/lake", drops={"files": s3 + pattern})
    for name in ("day=1/b c.csv", ".hidden/x.csv", "_temporary/x.csv"):
        put(name, TEXT)
    put("z.csv.gz", gzip.compress(b"id,seq,zip\n2,1,x\n"))
    assert shop.ingest() == [(f"{s3}/day=1/b c.csv", f"{s3}/z.csv.gz")]
    put("day=1/b c.csv", TEXT)
    assert shop.ingest() == []

    put("a.csv", b"id,seq,zip\n3,1,y\n")
    put("day=1/b c.csv", TEXT + b"4,1,z\n")
    assert shop.ingest() == [(f"{s3}/a.csv", f"{s3}/day=1/b c.csv")]
    assert shop.table.history(summaries=True)[-1].summary.rows_updated == 0
    put("a.csv", b"id,seq,zip\n3,1,w\n")
    shop.ingest()
    assert shop.column("zip") == ["01234", "x", "w", "z"]


@pytest.mark.s3
def test_an_object_replaced_after_it_was_listed_is_left_for_the_next_run(shop, s3, put):
    shop.configure(drops={"files": s3})
    put("a.csv", TEXT)
    source = open_source(shop.config.sources["drops"])
    reader = BatchReader(shop.config, source.config, source.next_batch(subscribe(shop.config)), Spellings())
    put("a.csv", TEXT.replace(b"1,1", b"2,2"))
    with pytest.raises(SourceChangedError):
        list(reader.rows(pa.schema({"id": pa.int64(), "seq": pa.int64()}), Rejects()))


@pytest.mark.s3
def test_a_source_has_its_own_credentials_and_never_shows_them(shop, s3):
    shop.configure(drops={"files": s3, "storage_options": {"key": "ann", "secret": "hunter22"}})
    with pytest.raises(StorageError, match="rejected the credentials") as raised:
        shop.ingest()
    assert "hunter22" not in f"{raised.value} {shop.config}"
