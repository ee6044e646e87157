"""A real MySQL on loopback, with a binlog of rows and global transaction ids. Needs `mysqld` on PATH."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.kafka.servers import wait_until
from tests.s3.server import free_port

USER, DATABASE = "root", "shop"

# Small, and never waiting for the disk.
_SETTINGS = (
    "--no-defaults --user=root --mysqlx=OFF --performance-schema=OFF --sync-binlog=0 --innodb-buffer-pool-size=32M "
    "--innodb-redo-log-capacity=8M --innodb-flush-log-at-trx-commit=0 --innodb-doublewrite=OFF "
    "--innodb-use-native-aio=OFF"
)


@dataclass(frozen=True)
class MysqlServer:
    port: int
    process: subprocess.Popen

    @property
    def url(self):
        """For SQLAlchemy."""
        return f"mysql+pymysql://{USER}@127.0.0.1:{self.port}/{DATABASE}"

    def run(self, *statements):
        """All in one session, each in a transaction of its own. Returns the last one's rows."""
        import pymysql

        with pymysql.connect(host="127.0.0.1", port=self.port, user=USER, autocommit=True) as connection:
            cursor = connection.cursor()
            cursor.execute("SET sql_log_bin = OFF")
            cursor.execute(f"CREATE DATABASE IF NOT EXISTS {DATABASE}")
            for statement in ("SET sql_log_bin = ON", f"USE {DATABASE}", *statements):
                cursor.execute(statement)
            return list(cursor.fetchall())

    def replicate(self, primary):
        source = f"SOURCE_HOST='127.0.0.1', SOURCE_PORT={primary.port}, SOURCE_USER='{USER}', SOURCE_AUTO_POSITION=1"
        self.run(f"CHANGE REPLICATION SOURCE TO {source}, GET_SOURCE_PUBLIC_KEY=1", "START REPLICA")

    def take_over_from(self, primary):
        [(executed,)] = primary.run("SELECT @@gtid_executed")
        assert self.run(f"SELECT WAIT_FOR_EXECUTED_GTID_SET('{executed}', 60)") == [(0,)]
        primary.process.kill()
        self.run("STOP REPLICA")


@contextmanager
def running_mysql(server_id=1):
    if not shutil.which("mysqld"):
        raise RuntimeError("There is no `mysqld` on PATH. Install conda-forge's mysql-server, as .ci/run does.")
    with tempfile.TemporaryDirectory(prefix="lakewright-mysql-") as folder:
        port, log = free_port(), Path(folder, "mysqld.log")
        command = ["mysqld", *_SETTINGS.split(), f"--datadir={folder}/data", f"--log-error={log}"]
        subprocess.run([*command, "--initialize-insecure"], check=True, capture_output=True)
        network = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket"]
        binlog = [f"--server-id={server_id}", "--log-bin=binlog", "--gtid-mode=ON", "--enforce-gtid-consistency=ON"]
        process = subprocess.Popen([*command, *network, *binlog], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT)

        def is_ready():
            assert process.poll() is None, log.read_text()
            return "ready for connections" in log.read_text()

        try:
            wait_until(is_ready, f"MySQL to start; see {log}")
            yield MysqlServer(port, process)
        finally:
            process.kill()
            process.wait()
