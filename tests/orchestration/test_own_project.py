"""The example of a user's own Dagster project, loaded as Dagster loads it."""

import importlib
import shutil
import sys
from pathlib import Path

import dagster as dg
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "dagster_project"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = shutil.copytree(EXAMPLE, tmp_path / "own", ignore=lambda at, _: ["lake", "outbox"] * (at == str(EXAMPLE)))
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


@pytest.mark.slow
def test_a_user_s_asset_reads_each_change_of_a_table_once(folder, instance):
    definitions = importlib.import_module("shop.definitions").defs()
    everything = definitions.resolve_implicit_global_asset_job_def()

    def notices():
        keys = [dg.AssetKey(["lake", "orders"]), dg.AssetKey("shipment_notices")]
        everything.execute_in_process(instance=instance, asset_selection=keys)
        return [file.read_text().splitlines()[1:] for file in sorted(folder.glob("outbox/*"), reverse=True)]

    assert definitions.executor is None, "that is the user's to choose"
    assert notices() == [['"ord-1",2,"shipped"']]
    (folder / "changes/0002.csv").write_text("order_id,seq,status\nord-2,2,shipped\nord-3,1,created\n")
    assert notices() == [['"ord-1",2,"shipped"'], ['"ord-2",2,"shipped"']]
    assert len(notices()) == 2
