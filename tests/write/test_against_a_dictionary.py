"""Random histories give what a plain dictionary gives. LAKEWRIGHT_HISTORIES sets how many are played of each kind."""

import os
import random
import tempfile
from functools import partial
from itertools import product

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import lakewright as lw
from tests.execution.doubling import Doubling
from tests.execution.work import dataset
from tests.support.model import LAYOUTS, RULES, ModelledTable, play, spelt
from tests.support.tables import TABLE_TYPES, key_files_from
from tests.support.workloads import CHANGE_LOG, MERGE_RULES, MIXED, Dictionary, state_of

HISTORIES = int(os.environ.get("LAKEWRIGHT_HISTORIES", 3))


class History(RuleBasedStateMachine):
    def __init__(self, merge, type, layout, version):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.model = ModelledTable(f"{self.folder.name}/t", merge, type, layout, version)
        self.steps = 0

    @initialize(memory_budget=st.sampled_from([None, 2048]))
    def open(self, memory_budget):
        self.model.reopen(memory_budget)

    @rule(seed=st.integers(0, 2**32))
    def write_evolve_maintain_or_reopen(self, seed):
        # So key files are used, lacking and made again within one history.
        with key_files_from(2**20 if self.steps % 5 == 0 else 0):
            play(self.model, random.Random(f"{seed} {self.steps}"), self.steps // 2)
        self.steps += 1

    @invariant()
    def the_table_equals_the_dictionary(self):
        assert spelt(self.model.table.scan().to_arrow()) == self.model.expected()

    def teardown(self):
        with self.folder:
            for time, rows in list(self.model.past.items())[::4]:
                assert spelt(self.model.table.scan(as_of=time).to_arrow()) == rows


def cases(all_of_them, quick):
    """The tests' parameters. Those that are not named as quick are marked as slow."""
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in all_of_them]


SETTINGS = [
    *((merge, "table", 9) for merge in RULES),
    *((merge, layout, 9) for merge in ("event_time", "partial") for layout in list(LAYOUTS)[1:]),
    ("event_time", "table", 6),
    ("commit_time", "buckets", 6),
    ("partial", "table", 8),
]


@pytest.mark.parametrize(
    ("type", "merge", "layout", "version"),
    cases(
        [(type, *each) for type in TABLE_TYPES for each in SETTINGS],
        quick=[("merge_on_read", "event_time", "table", 9), ("copy_on_write", "partial", "partition", 9)],
    ),
)
def test_random_histories(type, merge, layout, version):
    # Shrinking replays a history hundreds of times, on a real disk.
    quick = settings(max_examples=HISTORIES, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(lambda: History(merge, type, layout, version), settings=quick)


@pytest.mark.parametrize(
    ("type", "workload", "merge", "history"),
    cases(
        product(TABLE_TYPES, [MIXED, CHANGE_LOG], MERGE_RULES, range(HISTORIES)),
        quick=[("merge_on_read", CHANGE_LOG, "event_time", 0), ("copy_on_write", MIXED, "commit_time", 0)],
    ),
    ids={MIXED: "mixed", CHANGE_LOG: "change log"}.get,
)
def test_backfills_and_change_logs_with_tasks_that_may_run_twice(tmp_path, type, workload, merge, history):
    rng = random.Random(f"{type} {workload.ordering} {merge} {history}")
    layout = rng.choice(list(LAYOUTS))
    settings = {"type": type, "version": rng.choice([6, 8, 9]), **LAYOUTS[layout], **workload.contract(merge)}
    table = lw.Table.create(tmp_path / "table", workload.schema, **settings)
    model, commits = Dictionary(workload, merge, layout != "table"), []
    for step in range(24):
        executor, budget = rng.choice([None, Doubling().executor]), rng.choice([None, 2048])
        table = lw.Table.open(table.location, executor=executor, memory_budget=budget)
        write = workload.random_write(rng, commits, age=step // 6)
        move = lw.CheckpointMove(f"source{step}", None, "end") if rng.random() < 0.5 else None
        commit = write.run(table, move, as_input=partial(dataset, tmp_path / str(step)))
        assert len([*tmp_path.glob(f"table/region=*/*{commit.requested}*")]) <= commit.summary.files_written
        commits.append(commit.requested)
        model.apply(write, commits[-1], has_checkpoint=bool(move))
        if rng.random() < 0.15:
            table.maintenance.compact()
        assert state_of(table) == model.state(), f"step {step}: {write}"
