"""The raw figures of a run, saved after every step so that a late failure loses nothing."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks.measuring import Measure, figure, progress

OURS, LIMIT, DELTA = "lakewright", "pyarrow", "delta-rs"
SPARK_BUCKET, SPARK_DEFAULT = "spark-bucket", "spark-default"
SIZE = ("dataset", "rows", "batches")
ENGINES = {
    OURS: "lakewright",
    LIMIT: "Bare pyarrow",
    SPARK_DEFAULT: "Spark, default index",
    SPARK_BUCKET: "Spark, bucket index",
    DELTA: "delta-rs",
}


class Step(NamedTuple):
    """With its targets: at most so many times the limit, and at least so many times as fast as a peer."""

    title: str
    of_limit: float | None = None
    over_spark: float | None = None
    over_delta: float | None = None


STEPS = {
    "load": Step("Initial load", 1.5, 8, 1),
    "upsert": Step("Merge-on-read upsert", 0.05, 30, 20),
    "first_upsert": Step("The same, first of a new process", 0.25),
    "copy_on_write": Step("Copy-on-write upsert", 2, 10, 1),
    "read": Step("Snapshot read, batches unmerged", 1.5, 8),
    "compaction": Step("Compaction", 1.5, 8),
    "one_row": Step("One-row commit", None, 30),
}


@dataclass
class Figures:
    """`runs`, `rows` and `sizes_mb` are by engine, and then by step or by state of the table."""

    file: Path | None
    setting: dict[str, Any] = field(default_factory=dict)
    runs: dict[str, dict[str, list[dict[str, float]]]] = field(default_factory=dict)
    rows: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)
    sizes_mb: dict[str, dict[str, float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, *files: Path) -> Self:
        """Of several runs, each engine's figures come from the last that has it."""
        figures = cls(None)
        for run in (json.loads(file.read_text()) for file in files):
            if any(figures.setting[name] != run["setting"][name] for name in SIZE if name in figures.setting):
                raise SystemExit("Those runs are of different workloads, so they cannot be compared.")
            figures.failures = {name: trace for name, trace in figures.failures.items() if name not in run["runs"]}
            for name, part in run.items():
                getattr(figures, name).update(part)
        figures.setting["separate runs"] = len(files)
        return figures

    def add_runs(self, engine: str, step: str, runs: Sequence[Measure | float]) -> None:
        """A bare number is seconds, of a process whose memory was not measured."""
        saved = [asdict(run) if isinstance(run, Measure) else {"seconds": run} for run in runs]
        self.runs.setdefault(engine, {}).setdefault(step, []).extend(saved)
        self._save(f"{engine}, {step}: {' '.join(figure(run['seconds']) for run in saved)} s")

    def add_rows(self, engine: str, state: str, differences: dict[str, int]) -> None:
        self.rows.setdefault(engine, {})[state] = differences
        self._save(f"{engine}, {state}: {differences}")

    def add_size(self, engine: str, state: str, size_mb: float) -> None:
        self.sizes_mb.setdefault(engine, {})[state] = size_mb
        self._save(f"{engine}, {state}: {size_mb:.0f} MB on disk")

    def add_failure(self, engine: str, trace: str) -> None:
        self.failures[engine] = trace
        self._save(f"{engine} FAILED\n{trace}")

    def seconds(self, step: str, engines: Iterable[str]) -> float | None:
        """The best median of those engines."""
        measured = (runs for engine in engines if (runs := self.runs.get(engine, {}).get(step)))
        return min((statistics.median(run["seconds"] for run in runs) for runs in measured), default=None)

    def _save(self, news: str) -> None:
        if self.file:
            self.file.write_text(json.dumps({k: v for k, v in asdict(self).items() if k != "file"}, indent=1))
            progress(news)
