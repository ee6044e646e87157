"""A setting becomes a SQLAlchemy URL here, which is never shown with its password."""

from importlib.util import find_spec
from pathlib import Path

import sqlalchemy as sa

from lakewright.errors import ConfigError

_SQLITE_LOCK_WAIT_SECONDS = 60
_CONNECT_TIMEOUT_SECONDS = 10
_EXTRAS = {"psycopg": "lakewright[postgres]", "pymysql": "lakewright[mysql]"}


def database_url(text: str, folder: Path, setting: str) -> sa.URL:
    """Complete the text with our defaults. A relative SQLite file starts at `folder`."""
    # After a bare @ in a password the rest of it would be read as the host, and shown in errors.
    if text.count("@") > 1 and not text.startswith("sqlite"):
        raise ConfigError(f"`{setting}` has more than one @. Write an @ in the user name or password as %40.")
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        forms = "postgresql://USER:PASSWORD@HOST/DATABASE or sqlite:///FILE"
        raise ConfigError(f"`{setting}` is not a database URL. Write it as {forms}.") from None
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise ConfigError(f"`{setting}` must name a SQLite file: other processes cannot see a database in memory.")
        query = {"timeout": str(_SQLITE_LOCK_WAIT_SECONDS), **url.query}
        return url.set(database=str(folder / str(url.database)), query=query)
    if url.drivername in ("postgres", "postgresql"):
        # SQLAlchemy's default driver depends on its release; our extra installs this one.
        url = url.set(drivername="postgresql+psycopg")
    if url.drivername in ("mysql", "mariadb") and not find_spec("MySQLdb"):  # which is SQLAlchemy's default
        url = url.set(drivername=f"{url.drivername}+pymysql")
    if url.drivername.startswith("postgresql+psycopg"):
        url = url.set(query={"connect_timeout": str(_CONNECT_TIMEOUT_SECONDS), **url.query})
    return url


def create_engine(url: sa.URL, setting: str, **options: object) -> sa.Engine:
    """Make an engine whose errors show no parameters. It does not connect yet."""
    try:
        return sa.create_engine(url, hide_parameters=True, **options)
    except ImportError as error:
        package = _EXTRAS.get(url.get_driver_name(), error.name)
        raise ConfigError(f"The driver for database {public_name(url)} is missing. Install {package}.") from None
    except (sa.exc.ArgumentError, ValueError) as error:
        raise ConfigError(f"SQLAlchemy cannot use `{setting}`: {without_passwords(str(error), url)}") from None


def sqlite_file(url: sa.URL) -> Path | None:
    return Path(str(url.database)) if url.get_backend_name() == "sqlite" else None


def public_name(url: sa.URL) -> str:
    """Name the database without the user, the password or the query, which may hold a password too."""
    return str(sqlite_file(url) or sa.URL.create(url.drivername, host=url.host, port=url.port, database=url.database))


def without_passwords(text: str, url: sa.URL) -> str:
    """Mask whatever a driver's message repeats of the URL's secrets."""
    secrets = [url.password or ""]
    for name, values in url.normalized_query.items():
        if any(word in name.lower() for word in ("pass", "pwd", "secret", "token", "odbc_connect")):
            secrets += values
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
