"""This keeps the checkpoints of Hudi Streamer and of Spark's streams findable: they look only at the active timeline.

Our commits repeat them, and archival stops at the last commit that has them.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from lakewright.format.commits import ExtraMetadata
from lakewright.format.instants import Instant
from lakewright.format.interop_state import SINK_KEY, STREAMER_CHECKPOINT, STREAMER_KEYS
from lakewright.interop.writers import OtherWriters, last_external_commit
from lakewright.snapshot.timeline import Timeline

# Our first commit searches under the lock, and most tables have years of commits with no checkpoint.
_ARCHIVED_COMMITS_SEARCHED = 500


def streamer_checkpoint(timeline: Timeline) -> str | None:
    """Return where Hudi Streamer would go on from, if it has ever written the table."""
    recorded = _streamer_keys(timeline)
    return next((recorded[key] for key in STREAMER_CHECKPOINT if key in recorded), None)


def carry_forward(extra: ExtraMetadata, now: Timeline, instant: str) -> ExtraMetadata:
    """Add what the commit `instant` records of other engines: their last commit, and their checkpoints."""
    checkpoints = _current_checkpoints(now)
    # They go by requested time, so they would take ours for the newer and read a batch twice.
    pending = [*OtherWriters(now, instant).pending, *(now.unfinished_writes if checkpoints else ())]
    is_overtaking = any(each.requested < instant for each in pending)
    # And a restore may keep ours, yet discard a later one whose checkpoint this would repeat.
    is_overtaken = any(time > instant and found for time, found in _newest_checkpoints(now, now.commits.values()))
    repeated = None if is_overtaking or is_overtaken else checkpoints
    return replace(extra, interop=replace(extra.interop, last_commit=last_external_commit(now), checkpoints=repeated))


def move_streamer(extra: ExtraMetadata, now: Timeline, end: str) -> ExtraMetadata:
    return replace(extra, interop=replace(extra.interop, checkpoints=_current_checkpoints(now, end))) if end else extra


def _current_checkpoints(now: Timeline, streamer_end: str = "") -> dict[str, str]:
    """Return their checkpoints under their own keys. With `streamer_end`, Hudi Streamer's is moved there."""
    checkpoints = _streamer_keys(now)
    if streamer_end:
        keys = [key for key in STREAMER_CHECKPOINT if key in checkpoints] or STREAMER_CHECKPOINT[-1:]
        checkpoints |= dict.fromkeys(keys, streamer_end)
    batches: dict[str, object] = {}
    for _, found in reversed(list(_newest_checkpoints(now, now.commits.values()))):
        with suppress(KeyError, ValueError, TypeError):
            batches |= json.loads(found[SINK_KEY])
    return checkpoints | ({SINK_KEY: json.dumps(batches)} if batches else {})


def checkpoint_commits(timeline: Timeline) -> set[str]:
    """Return the commits that must stay active. On merge-on-read, Hudi Streamer looks only at delta commits."""
    commits, kept = list(timeline.commits.values()), set()
    deltas = [commit for commit in commits if commit.action == "deltacommit"]
    for among, keys in ((deltas or commits, STREAMER_KEYS), (commits, (SINK_KEY,))):
        having = (time for time, found in _newest_checkpoints(timeline, among) if not found.keys().isdisjoint(keys))
        kept.add(next(having, ""))
    return kept - {""}


def _streamer_keys(timeline: Timeline) -> dict[str, str]:
    """Return Hudi Streamer's newest keys. Until a commit of ours repeats them, they may be in the archive."""

    def recorded() -> Iterator[Mapping[str, str]]:
        yield from (found for _, found in _newest_checkpoints(timeline, timeline.by_completion))
        ours = (timeline.metadata(commit).extra_metadata for commit in reversed(timeline.by_completion))
        if timeline.commits and not any(each and each.interop.checkpoints is not None for each in ours):
            times = sorted(commit.last_time for commit in timeline.archive.last_commits(_ARCHIVED_COMMITS_SEARCHED))
            past = timeline.with_archive_since(min(times[-_ARCHIVED_COMMITS_SEARCHED:], default=timeline.start))
            yield from (found for _, found in _newest_checkpoints(past, past.by_completion))

    newest = next((each for each in recorded() if not each.keys().isdisjoint(STREAMER_KEYS)), {})
    return {key: newest[key] for key in STREAMER_KEYS if key in newest}


def _newest_checkpoints(timeline: Timeline, commits: Iterable[Instant]) -> Iterator[tuple[str, Mapping[str, str]]]:
    """Yield each commit's checkpoints, as far back as a commit of ours that repeats all before it."""
    for commit in reversed(list(commits)):
        metadata = timeline.metadata(commit)
        yield commit.requested, metadata.external_checkpoints
        if metadata.extra_metadata and metadata.extra_metadata.interop.checkpoints is not None:
            return
