import gc
import json
import weakref
from datetime import timedelta, timezone

import mmh3
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bandit_worker import Config
from bandit_worker.core.errors import InvalidRecordError
from bandit_worker.core.units import EPOCH, micros
from bandit_worker.pipeline.formats.shuffle import (
    BY_BOTH,
    BY_IMPRESSION,
    BY_NEITHER,
    BY_UNIT,
    KEPT,
    UNIT_BITS,
)
from bandit_worker.pipeline.ingest.codecs.json import parse_object
from bandit_worker.pipeline.ingest.decoder import Decoder
from bandit_worker.pipeline.ingest.records import Records
from bandit_worker.pipeline.ingest.validate import ParsedRecord

NOW = 1_800_000_000_000_000
PLAIN = Config.from_table({"experiments": {"x": {}}})
MAPPED = Config.from_table(
    {
        "experiments": {"x": {}},
        "fields": {
            "impression": {
                "impression_id": ["request", "item.id"],
                "arm": "item.id",
                "timestamp": "context.at",
            },
            "click": {
                "impression_id": ["request", "item.id"],
                "click_id": ["request", "n"],
                "reward": "item.price",
            },
        },
    }
)
DECODERS = {id(config): Decoder(config) for config in (PLAIN, MAPPED)}


def decode(values, stream="impressions", config=PLAIN):
    values = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in values]
    return DECODERS[id(config)].decode(
        stream, 0, Records.without_kafka("test", values, np.arange(len(values))), NOW
    )


def event(**fields):
    return {"impression_id": 1, "arm": "a", "timestamp": 1_700_000_000} | fields


@pytest.fixture
def fast_path_only(monkeypatch):
    monkeypatch.setattr(ParsedRecord, "root", None)


@pytest.mark.parametrize(
    "spelling",
    [
        *(1700000000.25, 1700000000250, 1700000000250000, 1700000000250000999, 1700000000250.0),
        *("1700000000.25", "1700000000250", "1700000000250000", "1700000000250000000"),
        *("2023-11-14T22:13:20.25Z", "2023-11-14 22:13:20.250", "2023-11-14T22:13:20.2500009Z"),
        *("2023-11-15T07:13:20.25+09:00", "2023-11-14T16:43:20.25-0530", "2023-11-14 23:13:20.25+01"),
    ],
)
def test_common_timestamps_stay_on_the_fast_path(spelling, fast_path_only):
    assert decode([event(timestamp=spelling)])[0].impressions["time"].tolist() == [1_700_000_000_250_000]


@pytest.mark.parametrize("spelling", ["20231114T221320,25Z", "2023-11-14t22:13:20.25z", " 1.70000000025e9 "])
def test_rarer_timestamps_give_the_same_time(spelling):
    assert decode([event(timestamp=spelling)])[0].impressions["time"].tolist() == [1_700_000_000_250_000]


def test_nested_composite_ids_in_any_script_stay_on_the_fast_path(fast_path_only):
    shown = {
        "request": 2**64 - 1,
        "item": {"id": "배너 🙂"},
        "context": {"at": 1_700_000_000, "app": {}},
        "position": None,
    }
    rows, _ = decode([json.dumps(shown, indent=2).encode()], config=MAPPED)
    clicks, _ = decode(
        [{"request": str(2**64 - 1), "item": {"id": "배너 🙂"}, "timestamp": NOW}], "clicks", MAPPED
    )
    assert list(rows.names.values()) == [("x", "배너 🙂")]
    assert rows.impressions[["id_low", "id_high"]].tolist() == clicks.clicks[["id_low", "id_high"]].tolist()


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (b"", "tombstone"),
        (b'{"impression_id":1,', "not JSON"),
        (b"{}{}", "not JSON"),
        (b"[]", "not a JSON object"),
        (b'{"impression_id":"\xff","arm":"a"}', "not JSON"),
        (b"\0\0\0\0\7\2a\2b", "with the schema id 7; give the schema registry's url in"),
        (b"\x0a\x03abc\x12\x01a", "binary, such as Avro or Protobuf"),
        (
            json.dumps(event()).encode()[:-1] + b',"x":' + b"[" * 300 + b"]" * 300 + b"}",
            "nested deeper than 200",
        ),
        (b"[" * 500_000, "nested deeper than 200"),
        (event(padding="x" * 2**20), "larger than 1,048,576 bytes"),
        (event(arm=None), "arm: Field required"),
        (event(arm="x" * 257), "arm: "),
        (event(impression_id=""), "impression_id: must be an integer or a string that is not empty"),
        (event(impression_id=True), "impression_id: must be"),
        (event(impression_id=1.5), "impression_id: must be"),
        (event(timestamp=None), "timestamp: Field required"),
        (event(timestamp="01/02/2024"), "timestamp: the day and the month could be either way round"),
        (event(timestamp="2023-02-29T00:00:00Z"), "timestamp: not a time"),
        (event(timestamp=NOW + 300_000_001), "5 minutes in the future"),
        (event(timestamp="9999-12-31T23:59Z"), "5 minutes in the future"),
        (event(experiment="y"), "experiment: not in the config"),
        (event(propensity=0), "propensity: Input should be greater than 0"),
        (event(position=0), "position: "),
        (event(eligible=["a", ""]), "eligible.1: must be"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_bad_record_gets_a_reason_and_spoils_nothing_around_it(value, reason):
    rows, (letter,) = decode([event(), value, event(impression_id=2)])
    assert (rows.impressions["offset"].tolist(), rows.invalid["offset"].tolist()) == ([0, 2], [1])
    assert reason in letter.reason
    original = value if isinstance(value, bytes) else json.dumps(value).encode()
    assert (letter.value.to_bytes(), letter.value.size) == (original[:700_000], len(original))
    assert len(letter.model_dump_json()) < 1_000_000


def test_bad_records_leave_their_chunk_to_be_freed_at_once():
    values = [b"{oops}", b"\xff", b"", b"{}", json.dumps(event(propensity="high")).encode()]
    records = Records.without_kafka("test", values, np.arange(len(values)))
    decode(values)  # compiling leaves garbage of its own
    chunk = weakref.ref(records)
    gc.disable()
    try:
        _, letters = DECODERS[id(PLAIN)].decode("impressions", 0, records, NOW)
        del records
        assert (len(letters), chunk()) == (len(values), None)
    finally:
        gc.enable()


def test_only_the_bad_record_of_a_batch_reaches_pydantic(monkeypatch):
    seen, read = [], ParsedRecord.event
    monkeypatch.setattr(
        ParsedRecord, "event", lambda record, *rest: seen.append(record._index) or read(record, *rest)
    )
    assert len(decode([event()] * 500 + [b"oops"] + [event()] * 500)[0].impressions) == 1000
    assert seen == [500]


@pytest.mark.parametrize("reward", [b"NaN", b"Infinity", b"1e999", b'"many"'])
def test_a_reward_must_be_a_finite_number(reward):
    rows, (letter,) = decode([b'{"impression_id":1,"timestamp":1e9,"reward":%s}' % reward], "clicks")
    assert (len(rows.clicks), "reward" in letter.reason or "number" in letter.reason) == (0, True)


zones = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))
iso_times = st.datetimes(timezones=st.none() | zones).map(
    lambda moment: moment.replace(year=1968 + moment.year % 15 * 4).isoformat()
)
near_times = st.from_regex(
    r"20[0-2]\d-[01]\d-[0-3]\d[T ][0-2]\d:[0-6]\d:[0-6]\d(\.\d{0,11})?(Z|[+-][0-2]\d(:?[0-6]\d)?)?",
    fullmatch=True,
)
unix_times = (
    st.integers(-5, 2**64)
    | st.floats(0, 2e18)
    | st.builds(lambda seconds, digits: seconds * 10**digits, st.floats(6e8, 5e9), st.integers(0, 9))
    | st.from_regex(r"1[0-7][0-9]{8}([0-9]{3}){0,3}(\.[0-9]{0,11})?", fullmatch=True)
    | st.from_regex(r"[0-9]{1,21}(\.[0-9]{0,11})?", fullmatch=True)
)
times = iso_times | near_times | unix_times
names = (
    st.text(max_size=40)
    | st.integers()
    | st.sampled_from(["x" * 256, "é" * 257, "x" * 1020, 2**63, -(2**63)])
)
junk = st.recursive(
    st.none() | st.booleans() | st.floats() | names,
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=3,
)


def mostly(strategy):
    return st.integers(0, 15).flatmap(lambda roll: strategy if roll else junk)


events = st.fixed_dictionaries(
    {
        "impression_id": mostly(names),
        "arm": mostly(names),
        "request": mostly(names),
        "timestamp": mostly(times),
        "item": mostly(st.fixed_dictionaries({"id": mostly(names)}, optional={"price": mostly(st.floats())})),
        "context": mostly(st.fixed_dictionaries({"at": mostly(times)})),
    },
    optional={
        "experiment": mostly(st.just("x")),
        "position": mostly(st.integers(0, 1001) | st.just("2")),
        "propensity": mostly(st.floats(0, 1.1)),
        "policy_version": mostly(st.integers(-1, 2**64)),
        "eligible": mostly(st.lists(names, max_size=20)),
        "holdout": mostly(st.booleans()),
        "reward": mostly(st.floats() | st.integers()),
        "click_id": mostly(names),
        "n": mostly(names),
    },
)


def row_by_pydantic(value, stream, config):
    try:
        records = Records.without_kafka("", [value], np.arange(1))
        model = ParsedRecord(records, 0, lambda *_: parse_object(value)).event(config.mappings[stream], {}, 0)
    except InvalidRecordError:
        return None
    if model.timestamp is None or micros(model.timestamp - EPOCH) > NOW + 300_000_000:
        return None
    low, high = mmh3.hash64(model.impression_id.encode())
    common = (low, high & 0xFFFFFFFF, micros(model.timestamp - EPOCH))
    if stream == "clicks":
        click_id = mmh3.hash64(model.click_id.encode())[0] if model.click_id else 0
        return (*common, click_id, 1 if model.reward is None else model.reward)
    version = -1 if model.policy_version is None else model.policy_version
    version = version if model.eligible is None else -2
    return (
        (*common, model.position or 0, bool(model.holdout), version, model.arm)
        if model.experiment in (None, "x")
        else None
    )


@settings(max_examples=150)
@given(st.lists(events, min_size=1, max_size=4), st.booleans())
def test_the_fast_path_agrees_with_pydantic(batch, ascii_only):
    values = [json.dumps(each, ensure_ascii=ascii_only).encode() for each in batch]
    for config in (PLAIN, MAPPED):
        for stream in ("impressions", "clicks"):
            rows, letters = decode(values, stream, config)
            found = rows.clicks[["id_low", "id_high", "time", "click_id", "reward"]].tolist() + [
                (
                    *row[["id_low", "id_high", "time", "position", "flags", "policy_version"]].tolist(),
                    rows.names[row["arm"]][1],
                )
                for row in rows.impressions
            ]
            expected = [row_by_pydantic(value, stream, config) for value in values]
            assert found == [row for row in expected if row]
            assert [letter.offset for letter in letters] == [at for at, row in enumerate(expected) if not row]


unit_events = st.fixed_dictionaries(
    {"arm": st.just("a"), "timestamp": st.just(1_700_000_000), "experiment": st.sampled_from("xy")},
    optional={
        **dict.fromkeys(("impression_id", "unit_id", "shop"), mostly(names)),
        "kept": mostly(st.booleans() | st.sampled_from(["true", 0])),
        "metric": mostly(st.sampled_from(["click", "refund", "scroll"])),
    },
)
WITH_UNITS = [
    Config.from_table(
        {
            "experiments": {"x": {}, "y": {"attribution": "unit", "watch": {"refund": {}}}},
            "fields": {each: {"unit_id": path} for each in ("impression", "click")},
        }
    )
    for path in ("unit_id", ["shop", "unit_id"])
]
DECODERS |= {id(config): Decoder(config) for config in WITH_UNITS}


def unit_row_by_pydantic(value, stream, config):
    """Its id, its unit, and its flags or its route."""
    records = Records.without_kafka("", [value], np.arange(1))
    try:
        model = ParsedRecord(records, 0, lambda *_: parse_object(value)).event(config.mappings[stream], {}, 0)
    except InvalidRecordError:
        return None
    unit = mmh3.hash64(model.unit_id.encode())[0] if model.unit_id else 0
    own = mmh3.hash64(model.impression_id.encode())[0] if model.impression_id else None
    if stream == "impressions":
        id_low = own if model.experiment == "x" else unit & UNIT_BITS
        return (id_low, unit, KEPT * bool(model.kept)) if id_low else None
    routes = {"click": BY_BOTH if own else BY_UNIT, "refund": BY_UNIT}
    route = routes.get(model.metric or "click", BY_NEITHER) if unit else BY_IMPRESSION
    return (own if own and route != BY_UNIT else unit & UNIT_BITS, unit, route)


@settings(max_examples=150)
@given(st.lists(unit_events, min_size=1, max_size=4))
def test_the_fast_path_agrees_with_pydantic_on_units(batch):
    values = [json.dumps(each).encode() for each in batch]
    for config in WITH_UNITS:
        for stream, last in (("impressions", "flags"), ("clicks", "route")):
            rows, letters = decode(values, stream, config)
            expected = [unit_row_by_pydantic(value, stream, config) for value in values]
            assert getattr(rows, stream)[["id_low", "unit", last]].tolist() == [
                row for row in expected if row
            ]
            assert [letter.offset for letter in letters] == [at for at, row in enumerate(expected) if not row]


@settings(max_examples=300)
@given(st.lists(times, min_size=1, max_size=10))
def test_the_compiled_time_parser_agrees_with_pydantic(spellings):
    values = [json.dumps(event(timestamp=each)).encode() for each in spellings]
    expected = [row[2] for value in values if (row := row_by_pydantic(value, "clicks", PLAIN))]
    assert decode(values, "clicks")[0].clicks["time"].tolist() == expected


GOOD = json.dumps(event()).encode()


@pytest.mark.parametrize(
    "bad",
    [
        [GOOD + b" " + GOOD],
        [GOOD + b"\n" + GOOD, GOOD[:-1] + b',"a":', b"{}}"],
        [GOOD + GOOD, GOOD[:-1] + b',"a":[{}', b"{}]}"],
        [GOOD + GOOD, GOOD[:-1] + b',"a":"}', b'{"}'],
        [GOOD + GOOD, b" "],
    ],
)
def test_broken_records_never_borrow_from_their_neighbours(bad):
    rows, letters = decode([GOOD, *bad, b" \n" + GOOD.replace(b",", b",\n") + b"\r\n"])
    assert [letter.offset for letter in letters] == list(range(1, len(bad) + 1))
    assert rows.impressions["offset"].tolist() == [0, len(bad) + 1]
