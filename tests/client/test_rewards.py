"""`reward` sends what the worker can credit, and units in the shape that the config reads."""

import json
import re

import pytest

from bandit_worker import Config
from bandit_worker.client.outgoing import EventWriter
from bandit_worker.core.errors import SelectionError
from bandit_worker.decision.units import unit_digest
from tests.support.selectors import connected, queued

BANNER = {"banner": {"arms": ["a"]}}
CHECKOUT = {
    "checkout": {
        "arms": ["a"],
        "attribution": "unit",
        "goal": "purchase",
        "reward": "gaussian",
        "watch": {"refund": {}},
    }
}


def without_time(record):
    return {key: value for key, value in record.items() if key != "timestamp"}


def test_a_reward_has_its_default_and_the_unit_only_where_it_is_needed():
    with connected(experiments=BANNER | CHECKOUT) as selector:
        assert selector.reward("i")
        assert selector.reward("i", 2, "c", "click", "ann")
        assert selector.reward(unit=7, metric="purchase", reward=-20)
        assert selector.reward("i", unit="ann", metric="refund")
        assert list(map(without_time, queued(selector, "clicks"))) == [
            {"impression_id": "i", "reward": 1},
            {
                "impression_id": "i",
                "unit_id": unit_digest("ann"),
                "reward": 2,
                "click_id": "c",
                "metric": "click",
            },
            {"unit_id": "7", "reward": -20, "metric": "purchase"},
            {"impression_id": "i", "unit_id": "ann", "reward": 1, "metric": "refund"},
        ]


@pytest.mark.parametrize(
    ("experiments", "arguments", "remedy"),
    [
        (BANNER, {}, "`impression_id`, a `unit` or both"),
        (BANNER, {"unit": ""}, "`impression_id`, a `unit` or both"),
        (BANNER, {"impression_id": "i", "reward": -1}, "negative"),
        (BANNER, {"impression_id": "i", "reward": float("nan")}, "reward"),
        (BANNER | CHECKOUT, {"unit": "u"}, "Give its `impression_id`"),
        (CHECKOUT, {"unit": "u", "reward": 5}, "needs a `metric`.*purchase, refund"),
        (CHECKOUT, {"unit": "u", "metric": "purchase"}, "Give it as `reward`"),
        (CHECKOUT, {"unit": "u", "metric": "refund", "reward": -5}, "negative"),
        (CHECKOUT, {"impression_id": "i", "metric": "refund"}, "Give its `unit`"),
        ({"x": {"reward": "gaussian"}}, {"impression_id": "i"}, "Give it as `reward`"),
    ],
)
def test_a_reward_that_could_not_count_is_refused(experiments, arguments, remedy):
    with connected(experiments=experiments) as selector:
        with pytest.raises(SelectionError, match=remedy):
            selector.reward(**arguments)
        assert queued(selector, "clicks") == []


@pytest.mark.parametrize(
    "table",
    [
        {"experiments": BANNER | {"x": {"reward": "gaussian"}}},
        {"experiments": {"x": {"goal": "view"}}, "fields": {"click": {"metric": "'view'"}}},
        {"experiments": {"x": {"goal": "view"}}, "sources": {"s": {"topic": "clicks", "metric": "view"}}},
    ],
)
def test_a_reward_that_may_count_is_sent(table):
    with connected(**table) as selector:
        assert selector.reward("i")


def test_a_metric_that_nothing_takes_is_sent_with_one_warning(caplog):
    with connected(experiments=CHECKOUT) as selector:
        assert all(selector.reward(unit="u", metric="purchse") for _ in range(3))
    assert caplog.text.count("did you mean 'purchase'") == 1


def test_units_and_repeats_are_written_where_the_config_reads_them():
    impression = {"unit_id": ["shop", "user.id"], "impression_id": "", "kept": "flags.repeat"}
    fields = {"impression": impression, "click": {"unit_id": ["store", "buyer"], "impression_id": ""}}
    with connected(experiments=CHECKOUT, fields=fields) as selector:
        assert EventWriter(selector.connection._config).problems == []
        assert selector.send(selector.select("checkout", unit=["uk", 7], keep="a"))
        assert selector.reward(unit=("uk", 7), metric="refund")
        (shown,), (click,) = queued(selector, "impressions"), queued(selector, "clicks")
        assert (shown["shop"], shown["user"], shown["flags"]) == ("uk", {"id": "7"}, {"repeat": True})
        assert without_time(click) == {"store": "uk", "buyer": "7", "metric": "refund", "reward": 1}
        for unit in ("7", "7" * 32, ["uk", "a", "b"]):
            with pytest.raises(SelectionError, match="a list of the 2 parts"):
                selector.send(selector.select("checkout", unit=unit, keep=None))


@pytest.mark.parametrize("unit_id", ["user", ["shop", "user"]])
def test_an_impressions_id_may_hold_its_unit(unit_id):
    table = {"impression_id": ["user", "request"], "unit_id": unit_id}
    with connected(experiments=BANNER, fields={"impression": table, "click": table}) as selector:
        shown = selector.select("banner", unit="ann")
        assert selector.send(shown)
        assert selector.reward(shown.impression_id)
        assert selector.reward(shown.impression_id, unit="ann")
        records = queued(selector, "impressions") + queued(selector, "clicks")
        assert {(each["user"], each["request"]) for each in records} == {
            (unit_digest("ann"), shown.impression_id)
        }
        with pytest.raises(SelectionError, match="only one of the two"):
            selector.reward(shown.impression_id, unit="bob")


@pytest.mark.parametrize(
    "impression",
    [
        {"arm": "unit_id"},
        {"arm": "unit_id.name"},
        {"arm": "kept"},
        {"impression_id": "unit_id"},
        {"unit_id": ""},
        {"where": "!unit_id"},
        {"unit_id": "join('-', [a, b])"},
    ],
)
def test_a_config_with_no_room_for_a_digest_goes_without(impression):
    with connected(experiments=BANNER, fields={"impression": impression}) as selector:
        assert selector.send(selector.select("banner", unit="ann"))
        (record,) = queued(selector, "impressions")
        assert (unit_digest("ann") in json.dumps(record)) == (impression == {"arm": "kept"})
        assert selector.connection._config.mappings["impressions"].paths["arm"][0].search(record) == "a"


@pytest.mark.parametrize(
    ("experiments", "fields", "problem"),
    [
        (
            CHECKOUT,
            {"impression": {"unit_id": ""}},
            "does not read their unit_id",
        ),
        (CHECKOUT, {"click": {"unit_id": "join('-', [a, b])"}}, "clicks that have `unit_id`: what it writes"),
        (CHECKOUT, {"impression": {"kept": "visits > `1`"}}, "impressions that have `kept`"),
        (CHECKOUT, {"impression": {"kept": ""}}, "no place for `kept`"),
        (BANNER, {"impression": {"unit_id": "join('-', [a, b])"}}, "cannot tell bots from people"),
    ],
)
def test_what_cannot_be_written_of_units_is_said_at_the_start(experiments, fields, problem):
    (said,) = EventWriter(Config.from_table({"experiments": experiments, "fields": fields})).problems
    assert re.search(problem, said)
