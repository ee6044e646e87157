"""A quick set of seeds, and proof that they can fail. `python -m tests.simulation` plays many more."""

import pytest

from lakewright.commit.conflicts import WriteSet
from lakewright.commit.transaction import Transaction
from lakewright.storage.lease import LeaseLock
from tests.simulation.history import History
from tests.simulation.seeds import history_of

# In 193, 803 and 5230 a table's first write fails, and in 1499 a failed write's upload lands after a savepoint.
# In 1817 a write spans a restore, and in 2859 an archival tears a listing.
SEEDS = [*range(100), 193, 803, 1499, 1817, 2859, 5230]


@pytest.mark.parametrize("seeds", [SEEDS[:30], pytest.param(SEEDS[30:], marks=pytest.mark.slow)], ids=["some", "more"])
def test_nothing_acknowledged_is_lost_whatever_the_faults(seeds):
    for seed in seeds:
        try:
            history_of(seed).play()
        except Exception as failure:
            failure.add_note(f"Replay it: python -m tests.simulation --first {seed} --seeds 1 --trace")
            raise


@pytest.mark.parametrize("version", [6, 9])
def test_the_metadata_table_is_right_at_every_moment(version):
    for seed in (0, 1, 1011, 1274):  # in the last two, a process that has lost the lock goes on tidying
        History(seed, version, metadata_table=True).play()


def test_a_seed_replays_exactly():
    for seed in SEEDS[:5]:
        first, second = history_of(seed), history_of(seed)
        assert first.play() == second.play()
        assert (first.world.time, first.world.objects.keys()) == (second.world.time, second.world.objects.keys())


def first_wrong_rows():
    for seed in range(1000):
        try:
            History(seed).play()
        except AssertionError as failure:
            if "differs from the model" in str(failure):
                return seed
        except Exception:
            continue
    return None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "stand_in"),
    [
        pytest.param(WriteSet, "concurrent_writes", lambda self, now: [], id="the conflict check"),
        pytest.param(
            LeaseLock, "publish", lambda self, path, content: self._store.put_if_absent(path, content), id="the fencing"
        ),
        pytest.param(Transaction, "_is_ours", lambda self, timeline: True, id="the check for a rollback"),
    ],
)
def test_it_finds_wrong_rows_once_a_safeguard_is_taken_out(monkeypatch, owner, name, stand_in):
    monkeypatch.setattr(owner, name, stand_in)
    monkeypatch.setattr(History, "check_order", lambda *_: None)  # it would fail before the rows do
    assert first_wrong_rows() is not None
