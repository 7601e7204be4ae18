"""An impression that was served but is not yet in view."""

import json

import polars as pl
import pytest

from bandit_worker import Config
from tests.support.events import click, engine_with, shown
from tests.support.recordings import joined_rows, replay


@pytest.mark.parametrize("no", [False, "false"])  # the second takes the slow path
def test_it_is_skipped_until_it_is_sent_again(no):
    engine = engine_with()
    unknown = shown(9, 0, experiment="other", seen=no)
    assert engine.process([unknown, *(shown(n, 0, seen=no) for n in range(4))]) == []
    assert engine.process([shown(0, 0, seen=True), shown(1, 5), shown(1, 5, seen=no)], [click(0, 9)]) == []
    counts, (arm,) = engine.events.impressions, engine.policy("x").arms
    assert (counts.read, counts.skipped, counts.accepted) == (8, 6, 2)
    assert (arm.impressions, arm.clicks) == (2, 1)


def test_a_units_window_opens_with_the_first_exposure_that_was_seen():
    engine = engine_with(attribution="unit")
    engine.process([shown(1, 0, arm="a", unit_id=7, seen=False), shown(2, 5, arm="b", unit_id=7)])
    assert [(each.arm, each.impressions, each.crossovers) for each in engine.policy("x").arms] == [
        ("b", 1, 0)
    ]


def test_each_item_of_a_list_is_seen_or_not_and_keeps_its_place(tmp_path):
    fields = {"each": "items", "impression_id": "_item.id", "arm": "_item.id", "seen": "_item.seen"}
    config = Config.from_table({"experiments": {"x": {}}, "fields": {"impression": fields}})
    items = [{"id": "a", "seen": False}, {"id": "b", "seen": True}, {"id": "c", "seen": 7}, {"id": "d"}]
    (tmp_path / "impressions.jsonl").write_text(json.dumps(shown(1, 0, items=items)))
    (tmp_path / "clicks.jsonl").touch()
    assert joined_rows(config, tmp_path).select("arm", "position").rows() == [("b", 2), ("d", 4)]
    counts = replay(config, tmp_path).events.impressions
    assert (counts.accepted, counts.skipped, counts.invalid) == (2, 1, 1)


def test_a_spreadsheets_cell_says_whether_it_was_seen(tmp_path):
    cells = ["FALSE", "TRUE", None, "0", "yes"]
    pl.DataFrame([shown(n, 0, Seen=cell) for n, cell in enumerate(cells)]).write_csv(
        tmp_path / "impressions.csv"
    )
    (tmp_path / "clicks.jsonl").touch()
    rows = joined_rows(Config.from_table({"experiments": {"x": {}}}), tmp_path)
    assert rows["impression_id"].to_list() == ["1", "2", "4"]


def test_a_key_that_is_mapped_to_another_field_is_not_also_seen():
    engine = engine_with({"fields": {"impression": {"timestamp": "seen"}}})
    assert engine.process([{"impression_id": 1, "arm": "a", "seen": "2024-01-02T09:00:00Z"}]) == []
    assert engine.events.impressions.accepted == 1
