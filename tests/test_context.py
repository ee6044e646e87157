import pickle
import threading

from lakewright.context import TableContext
from lakewright.storage import open_storage


class Footers:
    def __init__(self):
        self.by_path = {}
        self.guard = threading.Lock()


def test_each_table_has_one_cache_of_a_class(tmp_path):
    orders, users = (TableContext(open_storage(tmp_path / name)) for name in ("orders", "users"))

    orders.storage.caches.of(Footers).by_path["a"] = b"footer"

    assert orders.storage.caches.of(Footers).by_path == {"a": b"footer"}
    assert users.storage.caches.of(Footers).by_path == {}


def test_context_reaches_a_worker_without_its_caches(tmp_path):
    context = TableContext(open_storage(tmp_path))
    context.storage.touch("a", b"content")
    context.storage.caches.of(Footers).by_path["a"] = b"footer"

    on_worker = pickle.loads(pickle.dumps(context))

    assert on_worker.storage.get("a") == b"content"
    assert on_worker.policy == context.policy
    assert on_worker.storage.caches.of(Footers).by_path == {}
