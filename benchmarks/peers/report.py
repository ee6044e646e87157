"""A run's figures as Markdown tables, each beside its target."""

from statistics import median

from benchmarks.measuring import figure, print_header, print_row
from benchmarks.peers.figures import DELTA, ENGINES, LIMIT, OURS, SPARK_BUCKET, SPARK_DEFAULT, STEPS, Figures

MEMORY_LIMIT_MB = 1000
START_UP_TARGET, DRIFT_TARGET = 2, 1.2


def _against(value: float, target: float | None, *, at_most: bool) -> str:
    if target is None:
        return figure(value)
    is_met = value <= target if at_most else value >= target
    return f"{figure(value)} ({target:,g}: {'met' if is_met else '**MISSED**'})"


def _print_seconds(figures: Figures, engines: list[str]) -> None:
    print_header("Seconds", *(ENGINES[engine] for engine in engines))
    for name, step in STEPS.items():
        times = (figures.seconds(name, [engine]) for engine in engines)
        print_row(step.title, *(figure(seconds) if seconds else "" for seconds in times))


def _print_targets(figures: Figures) -> None:
    print_header("lakewright (target)", "Times the limit", "Times as fast as Spark", "As delta-rs", "Peak MB")
    for name, step in STEPS.items():
        if not (ours := figures.seconds(name, [OURS])):
            continue
        limit, spark, delta = (figures.seconds(name, of) for of in ([LIMIT], [SPARK_DEFAULT, SPARK_BUCKET], [DELTA]))
        print_row(
            step.title,
            _against(ours / limit, step.of_limit, at_most=True) if limit else "",
            _against(spark / ours, step.over_spark, at_most=False) if spark else "",
            _against(delta / ours, step.over_delta, at_most=False) if delta else "",
            _against(max(run["peak_mb"] for run in figures.runs[OURS][name]), MEMORY_LIMIT_MB, at_most=True),
        )


def _described(found: dict[str, int]) -> str:
    if found["extra"] or found["missing"]:
        return f"**{found['extra']:,} extra, {found['missing']:,} missing**"
    return "equal"


def _print_tables(figures: Figures, engines: list[str]) -> None:
    print_header("Table", *(ENGINES[engine] for engine in engines))
    states = {
        "loaded": "MB after the load",
        "index": "Of those, the index",
        "unmerged": "MB after the batches, uncleaned",
    }
    for state, title in states.items():
        sizes = (figures.sizes_mb.get(engine, {}).get(state) for engine in engines)
        print_row(title, *(figure(size) if size else "" for size in sizes))
    for state in ("unmerged", "compacted", "copy-on-write"):
        checks = (figures.rows.get(engine, {}).get(state) for engine in engines)
        print_row(f"Rows against `EXPECTED`, {state}", *(_described(found) if found else "" for found in checks))


def _print_drift(figures: Figures) -> None:
    """Each round has one run for each batch. A third of the batches stands for the first, and a third for the last."""
    count, runs = figures.setting.get("batches", 0), figures.runs.get(OURS, {}).get("upsert", [])
    if runs and (third := count // 3):
        places = range(third), range(count - third, count)
        first, last = (median(run["seconds"] for n, run in enumerate(runs) if n % count in some) for some in places)
        print_header("First batches, seconds", "Last batches", "Ratio (target)")
        print_row(figure(first), figure(last), _against(last / first, DRIFT_TARGET, at_most=True))


def print_report(figures: Figures) -> None:
    print("; ".join(f"{name}: {value}" for name, value in figures.setting.items()))
    engines = [engine for engine in ENGINES if engine in figures.runs]
    _print_seconds(figures, engines)
    _print_targets(figures)
    _print_tables(figures, [engine for engine in engines if engine != LIMIT])
    _print_drift(figures)
    if (ours := figures.seconds("start_up", [OURS])) and (bare := figures.seconds("start_up", [LIMIT])):
        print_header("`lakewright --help`, seconds", "`import pyarrow`", "Ratio (target)")
        print_row(figure(ours), figure(bare), _against(ours / bare, START_UP_TARGET, at_most=True))
    for engine, trace in figures.failures.items():
        print(f"\n{ENGINES[engine]} FAILED, so some of its figures are missing:\n\n{trace}")
