"""Each merge rule is registered here, with its class and what settings and table properties must know of it."""

from dataclasses import dataclass

# A table records a user's own rule as this prefix and the rule's name.
CUSTOM_RULE = "custom:"


@dataclass(frozen=True, slots=True)
class MergeRuleSpec:
    """This registers a rule. `merger` names its `RecordMerger` as `module:Class`, which is imported on first use."""

    merger: str
    compares_ordering: bool = True
    needs_ordering: bool = False
    # Otherwise the writer stores whole rows, and readers take the last one written.
    readers_compare_ordering: bool = False
    # Hudi's readers apply such a rule by themselves: the winning row replaces the other.
    is_native: bool = False
    takes_strategies: bool = False


MERGE_RULES = {
    "event_time": MergeRuleSpec(
        "lakewright.merge.event_time:EventTimeMerger",
        needs_ordering=True,
        readers_compare_ordering=True,
        is_native=True,
    ),
    "commit_time": MergeRuleSpec(
        "lakewright.merge.commit_time:CommitTimeMerger", compares_ordering=False, is_native=True
    ),
    "partial": MergeRuleSpec(
        "lakewright.merge.partial:PartialMerger", readers_compare_ordering=True, takes_strategies=True
    ),
    "first_wins": MergeRuleSpec("lakewright.merge.first_wins:FirstWinsMerger"),
}
_USERS_RULE = MergeRuleSpec("lakewright.merge.custom:CustomMerger")


def merge_rule_spec(name: str) -> MergeRuleSpec:
    return MERGE_RULES.get(name, _USERS_RULE)


def default_merge_rule(ordering: object) -> str:
    return "event_time" if ordering else "commit_time"
