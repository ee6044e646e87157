import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from lakewright.config.project import load_project
from lakewright.ingest.loop import ingest_table, load_table
from lakewright.ingest.quarantine.replay import quarantined_rows
from lakewright.ingest.sink import TableSink
from lakewright.ingest.tables import open_table


class Shop:
    """A project of one table, keyed on `id` and ordered by `seq`, that loads `export/` and ingests `changes/`."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "changes").mkdir(parents=True)
        self.configure()

    def configure(self, load=None, drops=None, **table):
        table = {
            "key": "id",
            "ordering": "seq",
            "type": "merge_on_read",
            "initial_load": {"files": "export/*", **(load or {})},
            "sources": {"drops": {"files": "changes/*", **(drops or {})}},
            **table,
        }
        self.put("lakewright.yaml", yaml.safe_dump({"tables": {"orders": table}}, sort_keys=False))

    def put(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    @property
    def config(self):
        return load_project(self.folder).tables["orders"]

    @property
    def table(self):
        return open_table(self.config)

    def load(self, chunks=None):
        return [batch.files for batch in load_table(TableSink(self.config), chunks)]

    def ingest(self):
        return [batch.files for batch in ingest_table(TableSink(self.config))]

    def feed(self, *contents, suffix="csv"):
        """Ingest each as a file, in a batch of its own."""
        for content in contents:
            self.put(f"changes/{len(list(self.folder.glob('changes/*')))}.{suffix}", content)
            self.ingest()

    def quarantined(self):
        return [(row.rejected.position, row.rejected.raw) for row in quarantined_rows(self.config)]

    def rows(self):
        return [tuple(row.values()) for row in self.table.scan().to_arrow().sort_by("id").to_pylist()]

    def column(self, name):
        return self.table.scan().to_arrow().sort_by("id")[name].to_pylist()


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "a [shop]'s folder")
