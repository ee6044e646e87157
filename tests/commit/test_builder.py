"""One builder completes every commit: checks, then contributions, and listeners around the commit point."""

from dataclasses import replace

import pytest

import lakewright as lw
from lakewright.commit.builder import CommitBuilder
from lakewright.commit.committer import CommitListener
from lakewright.commit.transaction import Transaction
from lakewright.format.instants import CommitSummary
from lakewright.interop.sharing import open_committer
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

    def after_commit(self, completed):
        self.note("after_commit")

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

    assert recorder.calls == [
        *((call, True) for call in ("first", "second", "contribution", "before_commit")),
        ("after_commit", False),
    ]
    assert (table.history()[-1], table.checkpoints()) == (completed, {"drops": "1", "topic": "7"})


def test_a_failed_check_leaves_nothing_and_no_later_step_runs(table):
    recorder, before = Recorder(table), files_in(table)
    with pytest.raises(lw.WriteConflictError, match="Not now"):
        commit(recorder.committer, checks=[refuse], contributions=[lambda *_: recorder.note("contribution")])
    assert (recorder.calls, files_in(table)) == ([], before)


def test_a_commit_made_while_the_caller_holds_the_lock_is_announced_once_that_is_released(table):
    recorder = Recorder(table)
    with recorder.committer.locked():
        commit(recorder.committer)
        assert recorder.calls == [("before_commit", True)]
    assert recorder.calls[1:] == [("after_commit", False)]


def test_a_listener_that_fails_before_the_commit_fails_it_and_hears_of_the_undoing(table):
    recorder, history = Recorder(table), table.history()
    recorder.before_commit = refuse
    with pytest.raises(lw.WriteConflictError, match="Not now"):
        commit(recorder.committer)
    assert ([call for call, _ in recorder.calls], table.history()) == (["before_undo"], history)


def test_a_listener_that_fails_after_the_commit_does_not_fail_it(table, caplog):
    recorder = Recorder(table)
    recorder.after_commit = refuse
    completed = commit(recorder.committer)
    assert table.history()[-1] == completed
    assert f"Recorder missed the commit {completed.requested}" in caplog.text
