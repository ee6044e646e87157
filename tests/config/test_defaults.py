"""What a project file leaves unsaid is safe, and a slip that would destroy data is refused."""

from datetime import timedelta

import pytest

from lakewright.config.project import load_project
from lakewright.errors import ConfigError


def load(folder, text):
    (folder / "lakewright.yaml").write_text(text)
    return load_project(folder).tables["t"]


@pytest.mark.parametrize("setting", ["partition_ttl", "tombstone_ttl", "first_wins_ttl", "retain"])
def test_three_months_written_as_minutes_are_refused(tmp_path, setting):
    entry = "tables: {t: {key: id, partition_by: day, %s: %s}}"
    with pytest.raises(ConfigError, match=rf"{setting}.*write 90d"):
        load(tmp_path, entry % (setting, "3m"))
    assert getattr(load(tmp_path, entry % (setting, "90d")).policy, setting) == timedelta(days=90)


def test_a_short_retention_must_be_spelt_in_seconds_and_a_life_is_an_hour_or_more(tmp_path):
    with pytest.raises(ConfigError, match=r"cleaning\.retain.*180s"):
        load(tmp_path, "cleaning: {retain: 3m}\ntables: {t: {key: id}}")
    assert load(tmp_path, "cleaning: {retain: 180s}\ntables: {t: {key: id}}").policy.retain == timedelta(minutes=3)
    with pytest.raises(ConfigError, match="an hour or more"):
        load(tmp_path, "defaults: {partition_ttl: 3599s}\ntables: {t: {key: id, partition_by: day}}")


@pytest.mark.parametrize(
    ("settings", "version"),
    [("", 6), ("version: 9", 9), ("readers: [glue-5.1]", 8), ("catalog: null", 9), ("ordering: [a, b]", 9)],
)
def test_a_new_table_in_glue_is_one_that_athena_reads_unless_it_says_otherwise(tmp_path, settings, version):
    table = load(tmp_path, f"catalog: {{type: glue}}\ntables: {{t: {{key: id, {settings}}}}}")
    assert table.contract.version == version
