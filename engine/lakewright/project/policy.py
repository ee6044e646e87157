"""`validate` checks here that a table's sort columns exist, and that its partitions can expire."""

from lakewright.config.project import TableConfig
from lakewright.errors import LakewrightError
from lakewright.ingest.tables import open_if_created


def policy_problems(config: TableConfig, columns: dict[str, str]) -> list[str]:
    """`columns` are the names of the types that the table has or would have. It is empty while no source has a row."""
    policy, contract, problems = config.policy, config.contract, []
    sortable = [name for name, kind in columns.items() if not kind.startswith(("list", "map", "struct"))]
    for name in policy.sort_by if columns else ():
        if name not in sortable and name not in contract.derived_columns:
            fault = "holds lists, maps or structs, which have no order" if name in columns else "is not a column"
            problems.append(f"sort_by: {name!r} {fault}. Choose from: {', '.join(sortable)}.")
    if policy.partition_ttl is None:
        return problems
    if not contract.partition_by:
        return [*problems, "The table has no partitions, so `partition_ttl` would keep nothing. Leave it out."]
    try:
        if table := open_if_created(config):
            table.maintenance.expire(dry_run=True)
            return problems
    except LakewrightError as error:
        return [*problems, str(error)]
    kinds = [columns[name] for name in contract.partition_columns if name in columns]
    dated = [kind for kind in kinds if kind.startswith(("date", "time"))] or [k for k in kinds if k == "string"]
    if policy.partition_ttl_by == "date" and kinds and len(dated) != 1:
        problems.append(
            "partition_ttl_by 'date' needs one partition column of dates or times, but the table is partitioned by "
            f"{', '.join(contract.partition_by)}. Use 'last_write'."
        )
    return problems
