"""Every use of the control database goes through here, and its errors leave as ours, with no password in them."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from lakewright.config.database_url import create_engine, database_url, public_name, sqlite_file, without_passwords
from lakewright.control.models import LATEST_REVISION, VERSION_TABLE
from lakewright.errors import ConfigError, StorageError
from lakewright.text import get_logger

_DEFAULT_URL = "sqlite:///.lakewright/control.db"

_log = get_logger(__name__)


def control_url(setting: str | None, folder: Path) -> sa.URL:
    return database_url(_DEFAULT_URL if setting is None else setting, folder, "control")


def table_id(location: str) -> str:
    """Identify a table by its location, since projects that share a database may use the same names."""
    return hashlib.sha256(location.encode(errors="surrogateescape")).hexdigest()


def try_insert(connection: sa.Connection, table: sa.Table, **row: object) -> bool:
    """Insert a row. If another process has taken its key, roll the transaction back and return False."""
    try:
        connection.execute(table.insert(), row)
    except sa.exc.IntegrityError:
        connection.rollback()
        return False
    return True


@contextmanager
def warn_on_failure(consequence: str) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        _log.warning("%s %s", consequence, error)


class ControlDatabase:
    """This is the database that `setting` names, or SQLite under `folder`. It is untouched until its first use."""

    def __init__(self, setting: str | None, folder: Path) -> None:
        self._url = control_url(setting, folder)
        self._file = sqlite_file(self._url)
        self._is_current = False
        self.name = public_name(self._url)
        self._engine = create_engine(self._url, "control", pool_pre_ping=True)
        self._autocommit = self._engine.execution_options(isolation_level="AUTOCOMMIT")

    @property
    def may_exist(self) -> bool:
        """Return False for a SQLite file that nothing has made yet, so that a reader need not create it."""
        with self._translating_errors():
            return self._file is None or self._file.exists()

    def check(self) -> None:
        """Raise if this release cannot use the database. Nothing is created or changed."""
        if self.may_exist:
            with self._translating_errors():
                self._revision()

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Open a transaction that commits with the block. The first one creates or upgrades our tables."""
        with self._connected(self._engine) as connection:
            yield connection

    def statements(self) -> AbstractContextManager[sa.Connection]:
        """Open a connection on which each statement commits by itself, which saves two round trips."""
        return self._connected(self._autocommit)

    def execute(self, statement: sa.Executable, **parameters: object) -> int:
        """Run one statement in a transaction of its own, and return how many rows it changed."""
        with self.statements() as connection:
            return connection.execute(statement, parameters).rowcount

    def rows(self, query: sa.Executable) -> Sequence[Any]:
        """Run a query. A database that nothing has made yet has no rows, and is not made for this."""
        if not self.may_exist:
            return []
        with self.transaction() as connection:
            return connection.execute(query).all()

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _connected(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        with self._translating_errors():
            if not self._is_current:
                self._upgrade_if_needed()
            with engine.begin() as connection:
                yield connection

    def _upgrade_if_needed(self) -> None:
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
        if self._revision() != LATEST_REVISION:
            # Importing alembic costs more than all the rest of opening the database.
            from lakewright.control.upgrade import upgrade

            with self._engine.begin() as connection:
                upgrade(connection)
        self._is_current = True

    def _revision(self) -> str | None:
        with self._engine.connect() as connection:
            if not sa.inspect(connection).has_table(VERSION_TABLE):
                return None
            revision: str | None = connection.scalar(sa.table(VERSION_TABLE, sa.column("version_num")).select())
        # Revisions are numbered with four digits, so they compare as text.
        if revision is not None and revision > LATEST_REVISION:
            raise ConfigError(
                f"Control database {self.name} was upgraded by a newer lakewright (revision {revision}; this release "
                f"knows up to {LATEST_REVISION}). It was left as it is. Upgrade lakewright."
            )
        return revision

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, OSError) as error:
            cause = without_passwords(str(getattr(error, "orig", error)), self._url).strip().partition("\n")[0]
            remedy = (
                "If the file is damaged, delete it: that loses the history of runs, and no rows."
                if self._file
                else "Check `control` in the project file, and that the server is up."
            )
            # It is not chained, since the driver's own error could carry the password into a traceback.
            raise StorageError(f"Control database {self.name} cannot be used: {cause}. {remedy}") from None
