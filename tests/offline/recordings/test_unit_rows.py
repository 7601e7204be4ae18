"""`replay --rows` with units and metrics."""

from collections import Counter

import numpy as np
import pytest

from bandit_worker import Config
from bandit_worker.offline import replay as replaying
from bandit_worker.offline.recordings.folder import open_recording
from bandit_worker.offline.recordings.joined import RowCollector
from tests.support.events import shown
from tests.support.manual import python_on
from tests.support.recordings import joined_rows, replay
from tests.support.shop import CHECKOUT, recording, shoppers
from tests.support.traffic import DAY
from tests.support.unit_traffic import UNIT_EXPERIMENTS, generate_units, unit_oracle


@pytest.mark.parametrize("lateness", ["5m", "40m"], ids=["sorted", "streamed"])
@pytest.mark.slow
def test_the_rows_sum_to_what_the_oracle_says(tmp_path, monkeypatch, lateness):
    """Small rounds make the join withdraw windows that an earlier exposure overtakes."""
    monkeypatch.setattr(replaying, "_ROUND_ROWS", 20)
    events = [generate_units(1, 400).events(stream) for stream in ("impressions", "clicks")]
    config = Config.from_table({"experiments": UNIT_EXPERIMENTS, "allowed_lateness": lateness})
    source, collector = open_recording(config, recording(tmp_path, *events)), RowCollector(config, {}, True)
    for number, each in enumerate(source.inputs):
        pieces = [chunk.take(slice(at, at + 20)) for chunk in each.read() for at in range(0, len(chunk), 20)]
        source.inputs[number] = each._replace(read=pieces.__iter__)
    replaying.Replay(config, source, print, collector, learns=False).run()
    withdrawn = sum((each["opened"] < 0).sum() for each in collector.ledger._windows)
    assert withdrawn
    (rows, clicks), (expected, _) = collector.finish(None), unit_oracle(*events)

    arms, crossovers, watched = {}, Counter(), Counter()
    for key, own in rows.group_by("experiment", "arm"):
        arms[key], crossovers[key] = (len(own), own["reward"].sum()), own["crossovers"].sum()
        for metric in ("purchase", "complaint"):
            is_watched = metric in UNIT_EXPERIMENTS[key[0]].get("watch", {})
            assert own[f"watch.{metric}"].null_count() == (0 if is_watched else len(own))
            watched[*key, metric, "reward"] = own[f"watch.{metric}"].sum()
    assert arms == {key: (count, reward) for key, (count, _, reward) in expected["arms"].items()}
    assert crossovers == Counter(expected["crossovers"])
    assert watched == Counter({key: each for key, each in expected["watched"].items() if key[-1] == "reward"})
    assert len(clicks) == sum(count for _, count, _ in expected["arms"].values())


def test_a_row_has_its_unit_and_flags_as_logged(tmp_path):
    experiments = {"x": {"attribution": "unit", "watch": {"^.*$": {}}}, "y": {}}
    events = [
        shown(None, 0, unit_id="007", experiment="x", kept=True, policy_version=2**62 + 1),
        shown(None, 1, "b", unit_id="007", experiment="x"),
        shown(1, 2, unit_id=7, experiment="y", holdout=True),
        shown(2, 3, unit_id="", experiment="y", policy_version="3"),
    ]
    clicks = [{"unit_id": "007", "metric": "^.*$", "timestamp": events[1]["timestamp"]}]
    rows = joined_rows(Config.from_table({"experiments": experiments}), recording(tmp_path, events, clicks))
    assert rows.select("unit_id", "kept", "holdout", "crossovers", "policy_version").rows() == [
        ("007", True, False, 1, 2**62 + 1),
        ("7", False, True, None, None),
        (None, False, False, None, 3),
    ]
    assert rows["watch.^.*$"].to_list() == [1, None, None]


def test_a_unit_in_a_csv_file_stays_text(tmp_path):
    (tmp_path / "impressions.csv").write_text(
        "unit_id,arm,timestamp,kept\n007,a,1700000000,false\n7,b,1700000001,TRUE\n"
    )
    (tmp_path / "clicks.csv").write_text("unit_id,metric,timestamp\n007,01,1700000002\n7,1,1700000002\n")
    config = Config.from_table({"experiments": {"x": {"attribution": "unit", "goal": "01"}}})
    rows = joined_rows(config, tmp_path).select("unit_id", "kept", "reward")
    assert rows.rows() == [("007", False, 1), ("7", True, 0)]


@pytest.mark.parametrize(("days", "cap"), [(1, "none"), (7, "auto"), (7, 40)])
@pytest.mark.slow
def test_the_lines_in_the_docs_give_the_published_lifts(tmp_path, monkeypatch, days, cap):
    settings = CHECKOUT | {"attribution_window": f"{days}d", "cap": cap, "reward": "gaussian"}
    config = Config.from_table({"experiments": {"checkout": settings}})
    impressions, clicks = shoppers(8000)
    orders = [each for each in clicks if each["metric"] == "purchase"]
    for order, amount in zip(orders, np.random.default_rng(0).lognormal(3, 1, len(orders)), strict=True):
        order["reward"] = 5000 if order is orders[50] else amount
    recording(tmp_path, impressions, clicks + closers(clicks[-1]["timestamp"] + 8 * DAY))
    joined_rows(config, tmp_path).write_parquet(tmp_path / "joined.parquet")
    monkeypatch.chdir(tmp_path)
    published = {each.metric: each for each in replay(config, tmp_path).policies[0].comparisons}
    assert (published["purchase"].cap or 5000) < 5000 or cap == "none"
    for metric, column in (("purchase", "reward"), ("refund", "watch.refund")):
        program = python_on("docs/rows.md").replace("= 7 *", f"= {days} *").replace('"reward"', repr(column))
        exec(program.replace('"inf"', repr(published[metric].cap or "inf")), found := {})
        assert found["lift"] == pytest.approx(published[metric].lift, rel=1e-9)


def closers(time):
    return [
        {"unit_id": -1, "metric": each, "timestamp": time, "reward": 1}
        for each in ("purchase", "refund") * 200
    ]


def test_the_experiments_of_a_template_have_its_columns(tmp_path):
    config = Config.from_table({"experiments": {"shop-*": CHECKOUT}})
    impressions, clicks = shoppers(200)
    recording(tmp_path, [each | {"experiment": "shop-1"} for each in impressions], clicks)
    rows = joined_rows(config, tmp_path)
    assert (rows["reward"].sum() + rows["watch.refund"].sum(), rows["crossovers"].null_count()) == (
        len(clicks),
        0,
    )
