"""What a selector writes is what the worker reads, under every shape of config."""

import json
import re
import time
from datetime import UTC, datetime

import numpy as np
import pytest

from bandit_worker import Config, Selector
from bandit_worker.client.outgoing import EventWriter
from bandit_worker.columns.slices import Slices
from bandit_worker.core.errors import SelectionError
from bandit_worker.log.kafka.local import free_ports
from bandit_worker.messages.events import ID_PART_SEPARATOR, Click, Impression
from bandit_worker.pipeline.formats.inputs import input_id_of, topic_ids
from bandit_worker.pipeline.ingest.decoder import Decoder
from bandit_worker.pipeline.ingest.headers import encode_headers
from bandit_worker.pipeline.ingest.records import Records, Rows
from tests.support.events import settled

EXPERIMENTS = {
    "x": {"arms": ["a", "b"], "policy": "lin-ucb", "reward": "gaussian", "features": {"age": "number"}}
}
AT = datetime(2026, 3, 4, 9, 30, tzinfo=UTC)
SHOWN = Impression(
    impression_id="5e" * 16,
    timestamp=AT,
    arm="b",
    experiment="x",
    position=2,
    propensity=0.5,
    eligible=["a", "b"],
    holdout=True,
    context={"age": 31},
)


def parameter(name, kind="string"):
    return f"params[?key == '{name}'].value.{kind}_value | [0]"


def config_of(impression=None, click=None, kind=None, shared=False, **more):
    fields = {"impression": impression or {}, "click": click or {}} | ({"kind": kind} if kind else {})
    kafka = {"bootstrap_servers": f"127.0.0.1:{free_ports(1)[0]}"}
    kafka |= {"clicks_topic": "impressions"} if shared or kind else {}
    return Config.from_table({"experiments": EXPERIMENTS, "fields": fields, "kafka": kafka} | more)


def read_back(config, events):
    writer, decoder, pieces = EventWriter(config), Decoder(config), []
    for offset, (topic, value) in enumerate(map(writer.encode, events)):
        key, headers = getattr(value, "key", None), encode_headers(getattr(value, "headers", []))
        columns = (np.array([offset]), np.zeros(1, np.int64), key and Slices.of([key]), Slices.of([headers]))
        records = Records(topic, 0, Slices.of([bytes(value)]), *columns)
        input_id = input_id_of(topic_ids(config)[topic])
        rows, letters = decoder.decode_topic(input_id, records, time.time_ns() // 1000)
        assert (letters, len(rows.invalid)) == ([], 0)
        pieces.append(rows)
    return Rows.merge(pieces)


def meaning(config):
    ids = EventWriter(config).ids
    shown = ids.identify(SHOWN) if ids.shared else SHOWN
    click = Click(impression_id=shown.impression_id, timestamp=AT, reward=0, click_id="c")
    rows = read_back(config, [shown, click])
    assert rows.impressions[["id_low", "id_high"]].tolist() == rows.clicks[["id_low", "id_high"]].tolist()
    return (
        rows.impressions[["time", "arm", "position", "flags", "policy_version"]].tolist(),
        rows.contexts.tolist(),
        rows.clicks[["time", "reward", "refused_by"]].tolist(),
        (rows.clicks["click_id"] != 0).tolist(),
    )


SHAPES = {
    "quoted keys": {"impression": {"arm": '"item.id"', "context": "user-info"}},
    "indexes": {"impression": {"arm": "items[0].id", "position": "items[0].at", "holdout": "flags[-1]"}},
    "key-value lists": {
        "impression": {
            "impression_id": parameter("id"),
            "arm": parameter("arm"),
            "position": "params[?key == 'at'] | [0].value.int_value",
            "features": {"age": parameter("age", "int")},
        },
        "click": {"impression_id": parameter("id"), "reward": parameter("value", "double")},
    },
    "fall-backs": {"click": {"reward": "order.revenue || order.total", "click_id": "not_null(a, b)"}},
    "gathered arms": {"impression": {"eligible": "candidates[*].id"}},
    "where": {
        "impression": {"where": "type == 'track' && (event == 'View' || event == 'Seen') && !context.bot"},
        "click": {"where": "contains(['Click', 'Tap'], event) && paid && reward != `null`"},
        "shared": True,
    },
    "kind": {"kind": {"path": "_headers.ce_type", "impression": "view", "click": [7, "tap"]}},
    "key": {"impression": {"impression_id": "_key"}, "click": {"impression_id": "_key.payload.id"}},
    "headers": {"impression": {"arm": '_headers."x-arm"', "position": "_headers.at", "context": "_headers"}},
    "each": {"impression": {"each": "items[?visible]", "arm": "_item.id", "first_position": 0}},
    "each of text": {"impression": {"each": "page.slots[*].shown", "arm": "_item"}},
    "context at the root": {"impression": {"context": "@"}},
    "constant experiment": {"impression": {"experiment": "'x'"}},
    "composite ids": {
        "impression": {"impression_id": ["session", "request"]},
        "click": {"impression_id": ["s", "r"], "click_id": ["r", "nonce"]},
    },
    "an id with the arm": {
        "impression": {"each": "items", "impression_id": ["id", "_item.id"], "arm": "_item.id"},
        "click": {"impression_id": ["ranking", "item"]},
    },
    "an id with the position": {
        "impression": {"impression_id": ["position", "query"], "first_position": 0},
        "click": {"impression_id": ["ordinal", "query"]},
    },
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_worker_reads_a_shape_as_it_reads_plain_events(name):
    config = config_of(**SHAPES[name])
    assert EventWriter(config).problems == []
    assert meaning(config) == meaning(config_of())


@pytest.mark.parametrize(
    "fields",
    [
        {"arm": "product.id", "arm_features": "product", "eligible_sketch": "_headers.offered"},
        {"each": "items", "arm": "_item.id", "arm_features": "_item", "seen": "_item.visible"},
        {"features": {"arm_features.price": "offer.amount"}, "context": "@"},
    ],
    ids=str,
)
def test_the_worker_reads_an_arms_features_and_a_sketch_in_any_shape(fields):
    catalogue = {"policy": "contextual", "arm_features": {"brand": "category", "price": "number"}}
    more = {"arm_features": {"brand": "x", "price": 9.5}, "eligible_sketch": "2.00000000.AAAAAAEAAAA="}
    shown, found = SHOWN.model_copy(update=more | {"eligible": None}), []
    for config in (config_of(each, experiments={"x": catalogue}) for each in (fields, {})):
        assert EventWriter(config).problems == []
        rows = read_back(config, [shown])
        found.append((rows.impressions.tolist(), rows.contexts.tolist()))
    assert found[0] == found[1]
    assert [9.5 in each for each in found[0][1]] == [True]


def written(config, event):
    return json.loads(EventWriter(config).encode(event)[1])


def test_a_key_value_list_has_one_element_for_each_key():
    click = Click(impression_id="i", reward=2)
    assert written(config_of(**SHAPES["key-value lists"]), click) == {
        "params": [
            {"key": "id", "value": {"string_value": "i"}},
            {"key": "value", "value": {"double_value": 2}},
        ]
    }


def test_a_time_is_written_in_its_format_in_utc():
    click = Click(impression_id="i", timestamp="2026-03-04T10:30:00+01:00")
    assert (
        written(config_of(click={"time_format": "%d/%m/%Y %H:%M"}), click)["timestamp"] == "04/03/2026 09:30"
    )
    assert written(config_of(click={"time_format": "%s"}), click)["timestamp"] == 1_772_616_600


def test_a_field_that_the_config_derives_from_another_does_not_overwrite_it():
    config = config_of({"features": {"age": "position"}}, {"click_id": "impression_id"})
    assert written(config, Click(impression_id="i", click_id="c")) == {"impression_id": "i"}
    assert (written(config, SHOWN)["position"], EventWriter(config).problems) == (2, [])


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"impression": {"arm": "join('-', [a, b])"}}, r"impressions: what it writes as arm .* from join"),
        ({"impression": {"arm": "impression_id"}}, r"as arm would not be read back"),
        ({"impression": {"experiment": "'y'"}}, r"as experiment would not be read back"),
        ({"impression": {"where": "score > `3`"}}, r"a record for which score > `3` holds"),
        ({"impression": {"where": "arm == 'a'"}}, r"a record for which arm == 'a' holds"),
        ({"impression": {"each": "values(slots)"}}, r"a list of one at values\(slots\)"),
        ({"impression": {"each": "items", "position": ""}}, r"that have `position`"),
        ({"impression": {"eligible": "_headers.arms"}}, r"that have `eligible`"),
        ({"impression": {"features": {"age": "length(name)"}}}, r"that have `context`.*the feature age"),
        ({"impression": {"where": "kind == 'view'"}, "shared": True}, r"another kind of event too"),
        ({"impression": {"schema_file": "view.avsc"}}, r"has a schema_file, and it writes only JSON"),
        ({"registry": {"url": "http://127.0.0.1:1"}}, r"has a \[registry\], and it writes only JSON"),
    ],
)
def test_what_cannot_be_written_is_said_on_connecting_and_selecting_still_works(
    shape, cause, caplog, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "view.avsc").write_text('{"type": "record", "name": "View", "fields": []}')
    selector = Selector.connect(config_of(**shape), wait_s=0)
    assert re.search(f"{cause}.*your own producer", caplog.text)
    assert selector.select("x").arm in ("a", "b")
    with pytest.raises(SelectionError, match=cause):
        selector.send(SHOWN)
    assert "registry" in shape or selector.reward("i", 1)
    selector.close(timeout_s=0)


def test_a_selector_makes_ids_from_which_a_click_can_name_the_arm():
    config = config_of(**SHAPES["an id with the arm"])
    selector, writer = Selector.connect(config, wait_s=0), EventWriter(config)
    for shown in selector.select_slate("x", 2):
        assert shown.impression_id.isalnum()
        assert written(config, Click(impression_id=shown.impression_id))["item"] == shown.arm
    assert written(config, Click(impression_id=f"r{ID_PART_SEPARATOR}a")) == {"ranking": "r", "item": "a"}
    assert selector.reward(["r", "a"], 1)
    for wrong in ("r", ["r", "a", "b"], "0" * 32 + "7b"):
        with pytest.raises(SelectionError, match=r"of ranking and item.*a list of the 2 parts"):
            selector.reward(wrong, 1)
    with pytest.raises(SelectionError, match="arm a part of impression_id"):
        writer.encode(shown.model_copy(update={"arm": "c"}))
    selector.close(timeout_s=0)


def test_a_reward_carries_its_metric():
    selector = Selector.connect(config_of(click={"metric": "event.name"}), wait_s=0)
    assert selector.reward("i", 2, metric="purchase")
    (value,) = selector.connection.ensure_started().by_topic["clicks"].events
    assert json.loads(value)["event"] == {"name": "purchase"}
    selector.close(timeout_s=0)


def test_a_boolean_is_an_arm():
    policy = settled({"true": (5, 30), "false": (5, 30)}, arms=[True, False], pinned={True: 0.5}).policy("x")
    for flag, name in ((True, "true"), (np.False_, "false")):
        shown = Selector([policy]).select("x", eligible=[flag])
        assert (shown.arm, shown.eligible) == (name, [name])
