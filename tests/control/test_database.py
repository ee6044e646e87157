import socket
import subprocess
import sys
import traceback

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from lakewright.clock import Clock
from lakewright.config.database_url import without_passwords
from lakewright.control.database import ControlDatabase, control_url, table_id
from lakewright.control.ledger import TableLedger
from lakewright.control.models import LATEST_REVISION, VERSION_TABLE, metadata
from lakewright.control.upgrade import alembic_config
from lakewright.errors import ConfigError, LakewrightError, StorageError

OPEN_ON_CUE = """
import sys
from pathlib import Path
from lakewright.control.database import ControlDatabase
if sys.argv[3] == "preload":
    import lakewright.control.upgrade
database = ControlDatabase(sys.argv[1] or None, Path(sys.argv[2]))
print("ready", flush=True)
sys.stdin.read()
with database.transaction():
    print("alembic" in sys.modules)
"""


def opener(setting, folder, preload):
    command = [sys.executable, "-c", OPEN_ON_CUE, setting or "", folder, "preload" if preload else ""]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def use(database):
    with database.transaction() as connection:
        return sa.inspect(connection).get_table_names()


def test_migrations_build_exactly_the_models(database):
    with database.transaction() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE, "compare_type": True})
        assert compare_metadata(context, metadata) == []
        # Alembic does not compare primary keys, and the leases rest on them.
        for table in metadata.tables.values():
            stored = sa.inspect(connection).get_pk_constraint(table.name)["constrained_columns"]
            assert stored == table.primary_key.columns.keys()
    assert ScriptDirectory.from_config(alembic_config()).get_heads() == [LATEST_REVISION]


def test_a_database_of_the_first_revision_opens_with_its_runs(database, setting, tmp_path):
    (tmp_path / ".lakewright").mkdir()
    engine, config, now = sa.create_engine(control_url(setting, tmp_path)), alembic_config(), Clock().now()
    with engine.begin() as config.attributes["connection"]:
        command.upgrade(config, "0001")
    with engine.begin() as connection:
        runs = sa.Table("lakewright_runs", sa.MetaData(), autoload_with=connection)
        row = {"table_id": table_id("/lake/orders"), "table_name": "orders", "kind": "load", "outcome": "succeeded"}
        connection.execute(runs.insert().values(**row, started_at=now, expires_at=now, counts={"files_read": 2}))
    engine.dispose()

    (run,) = TableLedger(database, "orders", "/lake/orders", Clock()).runs(10)

    assert set(use(database)) >= set(metadata.tables)
    assert (run.kind, run.counts, run.reason) == ("load", {"files_read": 2}, None)


def test_the_default_is_sqlite_beside_the_project_and_is_made_on_first_use(tmp_path):
    folder = tmp_path / "50% off?"
    database = ControlDatabase(None, folder)
    database.check()
    assert not folder.exists()

    assert all(name.startswith("lakewright_") for name in use(database))
    assert (folder / ".lakewright" / "control.db").is_file()


def test_another_programs_alembic_tables_are_left_alone(tmp_path):
    theirs = sa.create_engine(f"sqlite:///{tmp_path}/shared.db", poolclass=sa.NullPool)
    with theirs.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE alembic_version AS SELECT 'their-head' AS version_num")
        connection.exec_driver_sql("CREATE TABLE runs (id INTEGER)")

    assert {"runs", "lakewright_runs"} <= set(use(ControlDatabase("sqlite:///shared.db", tmp_path)))

    with theirs.begin() as connection:
        assert connection.exec_driver_sql("SELECT * FROM alembic_version").all() == [("their-head",)]


@pytest.mark.slow
def test_several_processes_may_open_a_fresh_database_at_once(setting, tmp_path):
    processes = [opener(setting, tmp_path, preload=True) for _ in range(4)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
    for process in processes:
        process.stdin.close()

    assert [process.wait(60) for process in processes] == [0] * 4


def test_opening_a_current_database_does_not_load_alembic(database, setting, tmp_path):
    use(database)

    assert opener(setting, tmp_path, preload=False).communicate("")[0] == "ready\nFalse\n"


def test_a_database_from_a_newer_release_is_refused(database, setting, tmp_path):
    with database.transaction() as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '0999'")

    for action in (use, ControlDatabase.check):
        with pytest.raises(ConfigError, match=r"newer lakewright.*Upgrade lakewright"):
            action(ControlDatabase(setting, tmp_path))


def test_a_damaged_file_is_named_with_the_remedy(tmp_path):
    (tmp_path / "control.db").write_text("This is not a database. " * 50)

    with pytest.raises(StorageError, match=r"control\.db cannot be used.*delete it"):
        use(ControlDatabase("sqlite:///control.db", tmp_path))


def test_a_database_in_memory_is_refused_as_it_could_pause_nobody(tmp_path):
    with pytest.raises(ConfigError, match="must name a SQLite file"):
        ControlDatabase("sqlite://", tmp_path)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://ann:hunter2@127.0.0.1:{port}/db",
        "postgresql://ann@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://ann:x@hunter2@127.0.0.1:{port}/db",
        "postgresql://ann:hunter2/db",
        "postgresql+nodriver://ann:hunter2@127.0.0.1:{port}/db",
        "host=127.0.0.1 password=hunter2",
    ],
)
def test_a_password_is_in_no_error_or_traceback(template, tmp_path):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(LakewrightError) as caught:
            use(ControlDatabase(template.format(port=not_listening.getsockname()[1]), tmp_path))

    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_password_that_a_driver_repeats_is_masked(tmp_path):
    url = control_url("postgresql://ann:p%40ss@127.0.0.1/db?sslpassword=other", tmp_path)

    assert without_passwords("refused p@ss and other", url) == "refused *** and ***"


def test_a_file_that_cannot_be_looked_up_is_our_error(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError("Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "exists", refuse)
        with pytest.raises(StorageError, match="cannot be used: Permission denied"):
            ControlDatabase(None, tmp_path).check()
