"""What `check` says of units and metrics."""

import re
import socket

import pytest

from bandit_worker import Config
from bandit_worker.cli.check import assignment_findings
from bandit_worker.worker.checkup.events import sample_findings
from tests.support.samples import sample_of
from tests.support.shop import CHECKOUT, shoppers
from tests.support.traffic import DAY, HOUR, START
from tests.support.unit_traffic import UNIT_EXPERIMENTS, generate_units

SHOWN, CLICKS = shoppers(2000)


def report(impressions=SHOWN, clicks=CLICKS, table=None, **settings):
    config = Config.from_table({"experiments": {"checkout": CHECKOUT | settings}} | (table or {}))
    sample = sample_of(config, impressions=impressions, clicks=clicks)
    text = "".join(
        f"{each.level} {each.text}\n" for each in sample_findings(config, sample, (START + 30 * DAY) * 1000)
    )
    print(text)
    return re.sub(" +", " ", text)


def changed(events, drop=None, **fields):
    return [
        {key: value for key, value in each.items() if key != drop}
        | {key: make(each) for key, make in fields.items()}
        for each in events
    ]


def number(event):
    return int(event["unit_id"][2:])


def test_a_sound_experiment_has_nothing_to_note():
    text = report()
    assert not re.search("^(note|problem)", text, re.MULTILINE)
    assert f"ok 100.0% of {len(CLICKS):,} clicks that checkout aims at or watches find their unit." in text
    assert ("0 saw more than one arm" in text, "0.0% miss the window" in text) == (True, True)


def test_experiments_of_both_kinds_are_told_apart():
    traffic = generate_units(1, 300)
    text = report(traffic.events("impressions"), traffic.events("clicks"), {"experiments": UNIT_EXPERIMENTS})
    assert ("problem" in text, text.count("find their unit"), "clicks join an impression" in text) == (
        False,
        4,
        True,
    )
    assert (
        "clicks of the metric 'purchase' have no impression_id, so they are never credited in banner" in text
    )
    assert "so they are skipped: scroll (" in text
    assert "note No sampled click has the metric 'click', the goal of banner." in text


def test_a_short_sample_cannot_judge_a_long_window():
    shown, clicks = (
        [each for each in events if each["timestamp"] < START + 12 * HOUR] for events in (SHOWN, CLICKS)
    )
    text = report(shown, clicks, attribution_window="7d")
    assert ("cannot judge a window of 7d" in text, "attribution_window =" in text, "problem" in text) == (
        True,
        False,
        False,
    )
    earlier = changed(CLICKS, unit_id=lambda each: f"u-{number(each) + 10_000}")
    assert "note None of" in report(SHOWN, earlier, attribution_window="7d")
    assert "problem None of" in report(SHOWN, earlier)
    assert "problem None of" in report(SHOWN, changed(CLICKS, unit_id=number), attribution_window="7d")


def test_a_window_that_cuts_off_purchases_gets_a_longer_one():
    text = report([each for each in SHOWN if "kept" not in each], CLICKS, attribution_window="2h")
    assert re.search(
        r'note Half of .* [5-7]\d\.\d% miss the window. Suggested: attribution_window = "2d"', text
    )


def test_units_that_change_arms_are_noted_unless_they_may():
    shown = changed(SHOWN, arm=lambda each: "new" if "kept" in each else "old")
    returned = len({each["unit_id"] for each in SHOWN if "kept" in each})
    line = f"checkout has {len(SHOWN):,} exposures of 2,000 units. Of the {returned:,} that came back, "
    line += f"{returned:,} saw more than one arm"
    assert (f"note {line}" in report(shown), f"ok {line}" in report(shown, sticky=False)) == (True, True)


@pytest.mark.parametrize("ids", [{}, {"impression_id": number}])
def test_exposures_without_a_unit_get_its_likely_path(ids):
    moved = {"session_id": number, "user": lambda each: {"agent": "x", "id": each["unit_id"]}}
    text = report(changed(SHOWN, "unit_id", **moved, **ids))
    assert ("problem Of the last" in text, 'put unit_id = "user.id" in [fields.impression]' in text) == (
        True,
        True,
    )


def test_clicks_with_the_wrong_kind_of_id_are_never_credited():
    text = report(SHOWN, changed(CLICKS, "unit_id", impression_id=number, customerId=number))
    assert re.search(
        r"problem (\d+) of \1 clicks of the metric 'purchase' have no unit_id, so they are never", text
    )
    assert ('put unit_id = "customerId" in [fields.click]' in text, "join an impression" in text) == (
        True,
        False,
    )
    text = report(changed(SHOWN, impression_id=number), attribution="impression")
    assert re.search(r"problem (\d+) of \1 clicks of the metric 'purchase' have no impression_id", text)


@pytest.mark.parametrize(
    ("clicks", "line"),
    [
        (
            changed(CLICKS, metric=lambda each: each["metric"].title() + "d"),
            "problem {} The nearest name seen is 'Purchased'.",
        ),
        (changed(CLICKS, "metric"), "problem {} The nearest name seen is 'click'. A click with no `metric`"),
        ([each for each in CLICKS if each["metric"] == "refund"], "note {} If it is rare"),
        (changed(CLICKS, metric=lambda _: "scroll"), "note {} The nearest name seen is 'scroll'."),
    ],
)
def test_a_goal_that_never_occurs(clicks, line):
    assert line.format("No sampled click has the metric 'purchase', the goal of checkout.") in report(
        SHOWN, clicks
    )


def test_purchases_without_an_amount_would_be_rejected():
    purchases = sum(each["metric"] == "purchase" for each in CLICKS)
    text = report(reward="gaussian")
    assert f"{purchases:,} of {len(CLICKS):,} clicks in checkout would be invalid for their amount" in text
    assert f"are valid and {purchases:,} would be rejected" in text


def test_one_unit_with_many_of_the_events_is_named():
    shown = changed(SHOWN, unit_id=lambda each: each["unit_id"] if number(each) % 30 else "anonymous")
    assert re.search(r'note One unit, "anonymous", has 3\.\d% of the [\d,]+ impressions', report(shown))


def advice(folder, url=None, **settings):
    table = {"experiments": {"x": CHECKOUT | settings}} | ({"assignments": {"url": url}} if url else {})
    return " ".join(" ".join(each) for each in assignment_findings(Config.from_table(table, folder=folder)))


def test_the_store_of_assignments_is_looked_at_and_not_made(tmp_path):
    assert advice(tmp_path).startswith("note The units of x must keep their arms")
    assert not advice(tmp_path, sticky=False)
    assert (advice(tmp_path, "sqlite:///a.db")[:2], list(tmp_path.iterdir())) == ("ok", [])
    assert "is not a folder that may be written" in advice(tmp_path, "sqlite:///no/a.db")
    (tmp_path / "a.db").write_text("text")
    assert "is not a SQLite file" in advice(tmp_path, "sqlite:///a.db")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        text = advice(tmp_path, f"redis://:s3cret@127.0.0.1:{deaf.getsockname()[1]}")
    assert (text.startswith("note A selector on this machine could not"), "s3cret" in text) == (True, False)


def test_the_experiments_of_a_template_are_checked_each():
    shown = changed(SHOWN, experiment=lambda each: f"shop-{number(each) % 2}")
    text = report(shown, CLICKS, {"experiments": {"shop-*": CHECKOUT}})
    assert (text.count("exposures of 1,000 units"), "problem" in text) == (2, False)
