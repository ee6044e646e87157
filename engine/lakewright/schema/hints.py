"""Columns with which a change stream tells a write more about its rows. They are not stored."""

import pyarrow as pa

# The names of the columns that a change left as they were, and has no value for. Null for a whole row.
UNCHANGED = "_lakewright_unchanged"
# See origins.py.
ORIGIN = "_lakewright_origin"

NAMES = pa.list_(pa.field("element", pa.string()))
HINTS = {UNCHANGED: NAMES, ORIGIN: pa.int64()}
