"""A real PostgreSQL on loopback, with logical decoding on. tests/conftest.py makes the fixture `postgres` of it."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.s3.server import free_port

USER = "postgres"


@dataclass(frozen=True)
class Database:
    port: int
    name: str

    @property
    def url(self):
        """For SQLAlchemy."""
        return f"postgresql+psycopg://{USER}@127.0.0.1:{self.port}/{self.name}"

    def connect(self, autocommit=True):
        import psycopg

        return psycopg.connect(host="127.0.0.1", port=self.port, user=USER, dbname=self.name, autocommit=autocommit)

    def run(self, *statements):
        """Each in a transaction of its own. Returns the last one's rows, if it has any."""
        with self.connect() as connection:
            for statement in statements:
                cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None


@dataclass(frozen=True)
class PostgresServer:
    port: int
    _numbers: itertools.count = field(default_factory=itertools.count)

    def new_database(self):
        name = f"test_{next(self._numbers)}"
        Database(self.port, "postgres").run(f"CREATE DATABASE {name}")
        return Database(self.port, name)


@contextmanager
def running_postgres():
    if not shutil.which("pg_config"):
        raise RuntimeError("There is no `pg_config` on PATH. Install Debian's postgresql, as .ci/run does.")
    programs = Path(subprocess.check_output(["pg_config", "--bindir"], text=True).strip())
    # PostgreSQL refuses to run as root, and its own user cannot enter pytest's folders.
    user = USER if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="lakewright-postgres-") as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            done = subprocess.run(command, user=user, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{program} failed: {done.stdout}{done.stderr}")

        port = free_port()
        settings = ("listen_addresses=127.0.0.1", "unix_socket_directories=", "wal_level=logical", "fsync=off")
        # Each connector keeps its slot until the server stops, and the default is ten.
        settings += ("max_replication_slots=40", "max_wal_senders=40")
        options = " ".join([f"-p {port}", *(f"-c {setting}" for setting in settings)])
        run("initdb", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync", f"--username={USER}")
        run("pg_ctl", "start", "--wait", f"--log={folder}/log", f"--options={options}")
        try:
            yield PostgresServer(port)
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
