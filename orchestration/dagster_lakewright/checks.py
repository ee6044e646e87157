"""The engine's monitor makes each table's checks, and this module shows their results on the assets."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import dagster as dg

from dagster_lakewright.fleet import OPTIONAL_OUT, Fleet
from dagster_lakewright.reporting import errors_as_failures
from dagster_lakewright.resource import LakewrightResource

if TYPE_CHECKING:
    from lakewright.monitoring.status import CheckResult, TableStatus

_TABLES_PER_OP = 50  # Dagster's time to load an op grows with the square of its checks
_TABLES_PER_QUERY, _CHECKS_PER_QUERY = 25, 200


def seconds_between_sweeps(fleet: Fleet) -> int:
    return 15 if len(fleet.specs) <= 50 else 60


def build_checks(fleet: Fleet) -> Iterator[dg.AssetChecksDefinition]:
    """The checks have ops of their own, since the tables' op would run every check with every commit."""
    names = list(fleet.specs)
    for number, start in enumerate(range(0, len(names), _TABLES_PER_OP), 1):
        yield _checks_of(fleet, f"check__{number}", {fleet.key(n): n for n in names[start : start + _TABLES_PER_OP]})


def _checks_of(fleet: Fleet, op_name: str, tables: Mapping[dg.AssetKey, str]) -> dg.AssetChecksDefinition:
    specs = {
        f"{name}_{number}": dg.AssetCheckSpec(name, asset=key, description=description)
        for number, (key, table) in enumerate(tables.items())
        for name, description in fleet.config.tables[table].checks.items()
    }
    inputs = {f"table_{number}": key for number, key in enumerate(tables)}
    ins, out = dict.fromkeys(inputs, dg.In(dg.Nothing)), dict.fromkeys(specs, OPTIONAL_OUT)

    @dg.op(name=fleet.op_name(op_name), ins=ins, out=out)
    def check(context: dg.OpExecutionContext, lakewright: LakewrightResource) -> Iterator[dg.AssetCheckResult]:
        wanted = context.selected_asset_check_keys
        with errors_as_failures():
            monitor = lakewright.project_of_run(context.run_id).monitor
            statuses = monitor.sweep(tables={tables[key.asset_key] for key in wanted})
        for status in statuses:
            for name, verdict in status.checks.items():
                if dg.AssetCheckKey(key := fleet.key(status.table), name) in wanted:
                    yield dg.AssetCheckResult(asset_key=key, check_name=name, **_result_fields(verdict))

    checks: dg.AssetChecksDefinition = dg.AssetChecksDefinition.create(
        node_def=check, keys_by_input_name=inputs, check_specs_by_output_name=specs, resource_defs={}, can_subset=True
    )
    return checks


def outdated_results(
    instance: dg.DagsterInstance, fleet: Fleet, statuses: Sequence["TableStatus"]
) -> Iterator[dg.AssetCheckEvaluation]:
    """Yield the results that the UI does not show: those that changed, and those that a later commit has hidden.

    It asks the instance and keeps no cursor, since runs set checks too.
    """
    for start in range(0, len(statuses), _TABLES_PER_QUERY):
        batch = statuses[start : start + _TABLES_PER_QUERY]
        verdicts = {dg.AssetCheckKey(fleet.key(s.table), name): each for s in batch for name, each in s.checks.items()}
        records = instance.event_log_storage.get_latest_asset_check_execution_by_key(list(verdicts))
        assets = instance.get_asset_records([fleet.key(status.table) for status in batch])
        commits = {each.asset_entry.asset_key: each.asset_entry.last_materialization for each in assets}
        for key, verdict in verdicts.items():
            record, commit = records.get(key), commits.get(key.asset_key)
            if record and record.event and isinstance(shown := record.evaluation, dg.AssetCheckEvaluation):
                is_hidden = commit and commit.run_id != record.run_id and commit.timestamp > record.event.timestamp
                since = dg.MetadataValue.timestamp(verdict.since.timestamp())
                if (shown.passed, shown.metadata.get("since")) == (verdict.passed, since) and not is_hidden:
                    continue
            yield evaluation(key, verdict)


def superseded_checks(
    instance: dg.DagsterInstance, run_id: str, keys: Sequence[dg.AssetCheckKey]
) -> Iterator[dg.AssetCheckKey]:
    """Yield the checks whose latest result is not this run's."""
    for start in range(0, len(keys), _CHECKS_PER_QUERY):
        batch = keys[start : start + _CHECKS_PER_QUERY]
        records = instance.event_log_storage.get_latest_asset_check_execution_by_key(batch)
        yield from (key for key, record in records.items() if record.run_id != run_id)


def evaluation(key: dg.AssetCheckKey, verdict: "CheckResult") -> dg.AssetCheckEvaluation:
    return dg.AssetCheckEvaluation(asset_key=key.asset_key, check_name=key.name, **_result_fields(verdict))


def _result_fields(verdict: "CheckResult") -> dict[str, Any]:
    # The UI reads a description as Markdown. Indented, users' text in it stays text.
    text = "\n".join(filter(None, (verdict.cause, verdict.remedy)))
    since = dg.MetadataValue.timestamp(verdict.since.timestamp())
    return {
        "passed": verdict.passed,
        "description": None if verdict.passed else textwrap.indent("\n".join(textwrap.wrap(text, 100)), "    "),
        "metadata": {"since": since, **({"instant": verdict.instant} if verdict.instant else {})},
    }
