"""A stream's commits become one event each, until there are more than Dagster should be asked to store."""

import dagster as dg

from dagster_lakewright.event_budget import BURST, EVENTS_PER_SECOND, EventBudget
from dagster_lakewright.reporting import materialization
from lakewright.project import Project


def test_beyond_the_budget_a_tables_commits_share_an_event_and_none_is_lost():
    now, events = [0.0], []
    budget = EventBudget(lambda: now[0])
    for number in range(3000):
        now[0] += 0.1
        budget.add(f"t{number % 100}", number)
        events += budget.due()
    assert events[:BURST] == [[number] for number in range(BURST)]
    assert len(events) <= BURST + now[0] * EVENTS_PER_SECOND
    events += budget.rest()
    assert sorted(number for event in events for number in event) == list(range(3000))
    assert max(map(len, events)) <= 6, "a table waited for more than one round"


def test_a_short_run_gives_its_events_faster():
    now = [0.0]
    budget = EventBudget(lambda: now[0], least_per_second=50)
    for number in range(1000):
        budget.add(number, number)
    assert len(list(budget.due())) == BURST
    now[0] += 2
    assert len(list(budget.due())) == 100


def test_one_event_counts_the_rows_of_all_its_commits(tmp_path):
    (tmp_path / "lakewright.yaml").write_text(
        "tables: {t: {key: id, sources: {s: {files: '*.csv', max_batch_files: 1}}}}"
    )
    (tmp_path / "1.csv").write_text("id,n\n1,1\n2,1\n")
    (tmp_path / "2.csv").write_text("id,n\n2,2\n")
    with Project.open(tmp_path / "lakewright.yaml") as project:
        first, last = project.ingest("t")
        found = materialization(dg.AssetKey("t"), last, project, [first]).metadata
    shown = [found[name].value for name in ("instant", "commits", "rows", "rows_inserted", "rows_updated")]
    assert shown == [last.instant.requested, 2, 3, 2, 1]


def test_a_commit_knows_the_logs_that_a_listing_finds(tmp_path):
    table = "{key: id, type: merge_on_read, sources: {s: {files: '*.csv'}}}"
    (tmp_path / "lakewright.yaml").write_text(f"tables: {{t: {table}}}")
    with Project.open(tmp_path / "lakewright.yaml") as project:
        for number, keys in enumerate(["12", "1", "23", "3", "34"]):
            (tmp_path / f"{number}.csv").write_text("id,n\n" + "".join(f"{key},{number}\n" for key in keys))
            [batch] = project.ingest("t")
            sizes = [log.size for each in project.table("t").file_slices() for log in each.logs_to_merge]
            assert batch.figures == (project.table("t").schema, len(sizes), sum(sizes))
    assert sizes
