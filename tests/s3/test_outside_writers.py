"""The lock's file shows whether another engine takes the lock."""

import json
import time

import pytest

import lakewright as lw
from lakewright.storage import open_storage
from lakewright.storage.base import LEASE_FILE
from tests.support.tables import ORDERS, batch, order, state

pytestmark = pytest.mark.s3


def test_a_pending_write_stops_ours_only_if_its_engine_has_not_held_the_lock(s3):
    table, storage = lw.Table.create(s3, ORDERS, key="id", ordering="seq"), open_storage(s3)
    began = str(int(table.upsert(batch(order("a", 1))).completed) + 1)
    for path in (f"timeline/{began}.commit.requested", f".heartbeat/{began}"):
        storage.touch(f".hoodie/{path}")
    with pytest.raises(lw.BusyError, match=f"{began}, without the lock.*StorageBasedLockProvider"):
        table.upsert(batch(order("a", 2)))

    released = {"expired": True, "validUntil": round(time.time() * 1000), "owner": "theirs"}
    storage.touch(LEASE_FILE, json.dumps(released).encode())
    assert table.maintenance.health().outside_writer is None
    for seq in (3, 4):  # the second finds the lock's file as we have rewritten it
        table.upsert(batch(order("a", seq)))
    assert (state(table), table.maintenance.health().outside_writer) == ([("a", 4)], None)
