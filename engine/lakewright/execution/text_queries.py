"""This module runs SQL on a column of texts. For a few, planning costs more than running, so their plans are kept."""

from collections import deque

import duckdb
import pyarrow as pa

from lakewright.execution.sql import stateless_connection

_FEW_TEXTS, _FEW_BYTES, _MOST_PLANS = 256, 2**14, 128
_SEPARATOR = b"\x01"

# Each idle connection comes with the names of its prepared statements, by their columns.
_idle = deque[tuple[duckdb.DuckDBPyConnection, dict[str, str]]]()


def select_from_texts(columns: str, texts: pa.Array) -> pa.Table:
    """Select these columns, in which `j` stands for each of the texts."""
    if (joined := _joined(texts)) is None:
        with stateless_connection() as connection:
            return connection.from_arrow(pa.table({"j": texts})).project(columns).to_arrow_table()
    try:
        connection, plans = _idle.pop()
    except IndexError:
        connection, plans = stateless_connection(), {}
    try:
        if columns not in plans:
            rows = f"SELECT unnest(string_split(decode(unhex($1::VARCHAR)), chr({ord(_SEPARATOR)}))) AS j"
            connection.execute(f"PREPARE plan_{len(plans)} AS SELECT {columns} FROM ({rows})")
            plans[columns] = f"plan_{len(plans)}"
        # EXECUTE takes no parameter, and in hexadecimal no text can be taken for SQL.
        return connection.sql(f"EXECUTE {plans[columns]}('{joined.hex()}')").to_arrow_table()
    finally:
        if len(plans) < _MOST_PLANS:
            _idle.append((connection, plans))
        else:
            connection.close()


def _joined(texts: pa.Array) -> bytes | None:
    """Return None unless the texts are few, and splitting would give them back."""
    if texts.type not in (pa.string(), pa.large_string()) or texts.null_count or not 0 < len(texts) <= _FEW_TEXTS:
        return None
    if texts.nbytes > _FEW_BYTES:
        return None
    joined = _SEPARATOR.join(texts.view(pa.binary() if texts.type == pa.string() else pa.large_binary()).to_pylist())
    return joined if joined.count(_SEPARATOR) == len(texts) - 1 else None
