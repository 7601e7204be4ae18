"""Ordinary proto3 events, whose unset fields read as zeros, from records to rows."""

import json

import numpy as np
import pytest

from bandit_worker import Config
from bandit_worker.columns.slices import Slices
from bandit_worker.columns.tokens import UNKNOWN
from bandit_worker.core.schemas import Schema
from bandit_worker.offline.recordings.details import DetailReader
from bandit_worker.pipeline.ingest.codecs.binary import BinaryReader
from bandit_worker.pipeline.ingest.decoder import Decoder
from bandit_worker.pipeline.ingest.records import Records
from bandit_worker.pipeline.ingest.validate import ParsedRecord
from tests.pipeline.ingest.codecs.samples import message_class

T0 = 1_700_000_000_000_000
SCHEMA = """syntax = "proto3";
message Event {
  int64 impression_id = 1; int32 arm = 2; string experiment = 3; int64 timestamp = 4; int32 position = 5;
  double propensity = 6; int64 policy_version = 7; repeated string eligible = 8; bool holdout = 9;
  double reward = 10; int64 click_id = 11; repeated Event items = 12; string unit_id = 13; bool kept = 14;
  int64 user = 15;
}"""


@pytest.fixture(params=["fast", "slow"])
def decode(request, monkeypatch):
    read = BinaryReader.read

    def decline(self, values):
        document = read(self, values)
        document.tables[()]["kind"][:, :-1] = UNKNOWN
        return document

    def run(stream, events, fields=None, observer=None):
        """An event is a Protobuf message's fields, or else JSON."""
        values = [
            each.encode()
            if isinstance(each, str)
            else b"\0\0\0\0\1\0" + message_class(SCHEMA)(**each).SerializeToString()
            for each in events
        ]
        config = Config.from_table({"experiments": {"x": {}}, "fields": {stream[:-1]: fields or {}}})
        records = Records("t", 0, Slices.of(values), np.arange(len(values)), np.full(len(values), T0))
        decoder = Decoder(
            config, find_schemas=lambda ids: dict.fromkeys(ids, Schema("PROTOBUF", SCHEMA)), observer=observer
        )
        return decoder.decode(stream, 0, records, T0)[0]

    if request.param == "slow":
        monkeypatch.setattr(BinaryReader, "read", decline)
    elif "fast_only" in request.fixturenames:
        monkeypatch.setattr(ParsedRecord, "event", None)
    return run


@pytest.fixture
def fast_only():
    """With it, the fast run may not fall back to the slow path."""


@pytest.mark.usefixtures("fast_only")
def test_an_unset_field_is_absent_unless_zero_is_an_ordinary_value_of_it(decode):
    as_json = json.dumps({"impression_id": 0, "arm": 0, "reward": 0})
    for stream in ("impressions", "clicks"):
        ours, expected = (getattr(decode(stream, [each]), stream) for each in ({}, as_json))
        assert ours.tolist() == expected.tolist()
        assert ours["time"].tolist() == [T0]
    assert ours["reward"].tolist() == [0]


@pytest.mark.usefixtures("fast_only")
@pytest.mark.parametrize(
    ("fields", "positions"),
    [
        ({"first_position": 0}, [1]),
        ({"each": "items", "position": "_item.position"}, [1, 2, 7]),
        ({"each": "items", "position": "_item.position", "first_position": 0}, [1, 1, 8]),
    ],
)
def test_an_unset_position_is_the_first_only_if_the_producer_counts_from_zero(decode, fields, positions):
    rows = decode("impressions", [{"items": [{}, {}, {"position": 7}]}], fields)
    assert rows.impressions["position"].tolist() == positions


@pytest.mark.usefixtures("fast_only")
def test_a_test_still_sees_the_empty_string(decode):
    rows = decode("impressions", [{}, {"experiment": "x"}], {"where": "experiment != ''"})
    assert (rows.impressions["offset"].tolist(), rows.invalid["is_skipped"].tolist()) == ([1], [True])


def test_a_zero_in_json_beside_them_is_still_invalid(decode):
    rows = decode("impressions", [{}, '{"impression_id": 1, "arm": 1, "propensity": 0}', {}])
    assert (rows.impressions["offset"].tolist(), rows.invalid["offset"].tolist()) == ([0, 2], [1])


def test_a_zero_may_be_one_field_and_absent_for_another_or_part_of_an_id(decode):
    rows = decode("impressions", [{}], {"arm": "position"})
    assert [rows.names[arm] for arm in rows.impressions["arm"]] == [("x", "0")]
    assert decode("clicks", [{"arm": 3}], {"click_id": ["arm", "click_id"]}).clicks["click_id"].all()


def test_evaluation_takes_an_unset_propensity_and_list_of_arms_for_absent(decode):
    details = DetailReader(Config.from_table({"experiments": {"x": {}}}), {}, in_full=False)
    decode("impressions", [{}, {"propensity": 0.5, "eligible": ["0"]}], observer=details)
    assert details.take().select("propensity", "eligible").rows() == [(None, None), (0.5, '["0"]')]


def test_an_unset_metric_is_a_click(decode):
    clicks = decode("clicks", [{}], {"metric": "experiment"}).clicks
    assert (
        clicks.tolist()
        == decode("clicks", [{"experiment": "click"}], {"metric": "experiment"}).clicks.tolist()
    )
    assert len(clicks) == 1


@pytest.mark.usefixtures("fast_only")
@pytest.mark.parametrize(
    ("path", "event", "as_json"),
    [
        ("unit_id", {"unit_id": "7", "kept": True}, {"unit_id": 7, "kept": True}),
        ("unit_id", {}, {}),
        ("user", {"user": 7}, {"user": "7"}),
        ("user", {}, {}),
        (["unit_id", "user"], {"unit_id": "shop"}, {"unit_id": "shop", "user": 0}),
        (["unit_id", "user"], {"user": 7}, {"user": 7}),
    ],
)
def test_a_unit_is_the_same_as_in_json_and_absent_if_unset(decode, path, event, as_json):
    for stream in ("impressions", "clicks"):
        ours, expected = (
            getattr(decode(stream, [each], {"unit_id": path}), stream)
            for each in (event, json.dumps({"impression_id": 0, "arm": 0, "reward": 0} | as_json))
        )
        assert ours.tolist() == expected.tolist()
        assert (ours["unit"] != 0).tolist() == [bool(event) and (isinstance(path, str) or path[0] in event)]
