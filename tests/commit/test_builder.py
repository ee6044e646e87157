"""One builder completes every commit: checks, then contributions, and listeners before the commit point."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import lakewright as lw
from lakewright.commit import creation
from lakewright.commit.builder import CommitBuilder
from lakewright.commit.committer import CommitListener
from lakewright.commit.transaction import Transaction
from lakewright.format.dialects import DIALECTS
from lakewright.format.instants import CommitSummary
from lakewright.interop.sharing import open_committer
from lakewright.snapshot.timeline import Timeline
from tests.support.tables import batch, create_orders, files_in, order


@pytest.fixture(params=[6, 9])
def table(request, tmp_path):
    table = create_orders(tmp_path, "merge_on_read", version=request.param)
    table.upsert(batch(order("a", 1)), checkpoint=lw.CheckpointMove("drops", None, "1"))
    return table


class Recorder(CommitListener):
    """Notes each call, and whether the lock was held during it."""

    def __init__(self, table):
        self.calls = []
        self.committer = open_committer(table.context, [self])

    def note(self, call):
        self.calls.append((call, self.committer.holds_the_lock))

    def before_commit(self, committer, now, completed, content):
        self.note("before_commit")

    def before_undo(self, committer, requested):
        self.note("before_undo")


def commit(committer, **steps):
    with committer.locked():
        transaction = Transaction.request(committer, committer.snapshot(), "deltacommit")
    with transaction:
        return CommitBuilder(transaction, CommitSummary("upsert"), [], **steps).commit()


def refuse(*_):
    raise lw.WriteConflictError("Not now.")


def test_checks_and_contributions_run_in_order_under_the_lock_and_the_rest_is_carried_forward(table):
    recorder = Recorder(table)

    def contribute(extra, now):
        recorder.note("contribution")
        return replace(extra, checkpoints={**extra.checkpoints, "topic": "7"})

    checks = [lambda now: recorder.note("first"), lambda now: recorder.note("second")]
    completed = commit(recorder.committer, checks=checks, contributions=[contribute])

    assert recorder.calls == [(call, True) for call in ("first", "second", "contribution", "before_commit")]
    assert (table.history()[-1], table.checkpoints()) == (completed, {"drops": "1", "topic": "7"})


def test_a_failed_check_leaves_nothing_and_no_later_step_runs(table):
    recorder, before = Recorder(table), files_in(table)
    with pytest.raises(lw.WriteConflictError, match="Not now"):
        commit(recorder.committer, checks=[refuse], contributions=[lambda *_: recorder.note("contribution")])
    assert (recorder.calls, files_in(table)) == ([], before)


def test_a_listener_that_fails_before_the_commit_fails_it_and_hears_of_the_undoing(table):
    recorder, history = Recorder(table), table.history()
    recorder.before_commit = refuse
    with pytest.raises(lw.WriteConflictError, match="Not now"):
        commit(recorder.committer)
    assert ([call for call, _ in recorder.calls], table.history()) == (["before_undo"], history)


def test_creating_a_table_looks_at_each_kind_of_timeline_once(tmp_path, monkeypatch):
    load, folders = Timeline.load, []

    def note_and_load(storage, version):
        folders.append(DIALECTS[version].timeline_folder)
        return load(storage, version)

    monkeypatch.setattr(creation, "Timeline", SimpleNamespace(load=note_and_load))
    create_orders(tmp_path, "merge_on_read")
    assert sorted(folders) == [".hoodie", ".hoodie/timeline"]
