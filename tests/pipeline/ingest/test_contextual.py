"""What `policy = "contextual"` reads from an impression, and how it reaches the learner."""

import base64
import io
import json
from collections import Counter

import fastavro
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from bandit_worker import Config
from bandit_worker.columns.kernel import as_bytes
from bandit_worker.columns.tokens import TEXT, make_tokens
from bandit_worker.config.changes import classify
from bandit_worker.core.errors import ConfigError
from bandit_worker.core.feature_values import UNLISTED, arm_key, as_category
from bandit_worker.core.schemas import Schema
from bandit_worker.decision.sketch import read_sketch
from bandit_worker.offline.recordings.order import SortBuffer
from bandit_worker.pipeline.formats.categories import category_key
from bandit_worker.pipeline.formats.evidence import EVIDENCE
from bandit_worker.pipeline.formats.inputs import InputTopic
from bandit_worker.pipeline.formats.shuffle import AUDIENCE_SHIFT, RESTRICTED, SHUFFLE
from bandit_worker.pipeline.ingest.decoder import Decoder
from bandit_worker.pipeline.ingest.frames import as_json
from bandit_worker.pipeline.ingest.outbox import Cursor, Outbox
from bandit_worker.pipeline.ingest.sketches import malformed_sketches
from bandit_worker.pipeline.ingest.validate import ParsedRecord
from bandit_worker.pipeline.join.shard import Shard
from tests.pipeline.ingest.codecs.samples import as_records, message_class
from tests.pipeline.ingest.test_features import decode
from tests.support.events import T0, shown
from tests.support.recordings import joined_rows

NAN = np.nan
SHOP = {
    "policy": "contextual",
    "features": {"country": "category", "age": "number"},
    "arm_features": {"brand": "category", "price": "number", "size": ["s", "m"]},
}
ONE_CATEGORY = {"policy": "contextual", "features": {"c": "category"}}


def config_of(experiment, /, **fields):
    return Config.from_table({"experiments": {"x": experiment}, "fields": {"impression": fields}})


def sketch_of(arms, count=None, digest="0badcafe"):
    keys = np.array([arm_key(each) for each in arms], "<u4").tobytes()
    return f"{count or len(arms)}.{digest}.{base64.b64encode(keys).decode()}"


def read(config, events):
    """The rows, which the compiled path must find unaided, and the slow one alike."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ParsedRecord, "root", None)
        fast, letters = decode(config, events)
    slow, more_letters = decode(config, [each | {"holdout": "false"} for each in events])
    assert letters + more_letters == []
    np.testing.assert_array_equal(fast.contexts, slow.contexts)
    np.testing.assert_array_equal(fast.impressions, slow.impressions)
    for rows in (fast, slow):
        assert all(category_key(text) == key for key, text in rows.categories.items())
    assert fast.categories.keys() == slow.categories.keys()
    return fast


def keys_of(values):
    return read(config_of(ONE_CATEGORY), [{"context": {"c": each}} for each in values]).contexts[:, 1]


def test_a_row_has_the_contexts_features_then_the_arms_and_then_the_extras():
    config = config_of(SHOP)
    event = {
        "context": {"age": 31, "country": " De", "brand": "not this"},
        "arm_features": {"size": "M", "price": "9.5", "brand": "Acme", "unread": {"a": 1}},
        "eligible": ["a"],
    }
    rows = read(config, [event, {}])
    key, draw = config.experiments["x"].features_key, rows.contexts[0, 6]
    expected = [key, category_key("de"), 31, category_key("acme"), 9.5, 1, draw, 1, arm_key("a")]
    np.testing.assert_equal(rows.contexts.tolist(), [expected, [key, *[NAN] * 5, draw, NAN, NAN]])
    assert sorted(rows.categories.values()) == ["Acme", "De"]
    assert Decoder(config).context_width == 9


def test_each_experiment_has_its_own_layout():
    experiments = {"x": SHOP, "y": ONE_CATEGORY, "z": {"policy": "lin-ts", "features": {"c": ["a"]}}, "w": {}}
    events = [{"experiment": name, "context": {"c": "a", "country": "kr"}} for name in experiments]
    rows = read(Config.from_table({"experiments": experiments}), events).contexts[:, 1:]
    draw = rows[0, 5]
    np.testing.assert_equal(rows[0], [category_key("kr"), *[NAN] * 4, draw, NAN, NAN])
    np.testing.assert_equal(rows[1], [category_key("a"), draw, NAN, NAN, 0, 0, 0, 0])
    assert not rows[2:].any()


def test_spellings_of_one_category_share_a_key():
    groups = [["DE", " de", "\u00a0dE" + " " * 9000], [7, 7.0, "7"], [True, "true", "TRUE"], [2.5, "2.5"]]
    groups += [["Straße", "STRASSE"], [-0.0, 0], [2**63, float(2**63)], ["é" * 256], ["𐐀" * 256]]
    keys = [set(keys_of(group)) for group in groups]
    assert [len(each) for each in keys] == [1] * len(groups) == [1] * len(set.union(*keys))
    assert all(0 <= key < 2**52 and key.is_integer() for (key,) in keys)
    odd = [None, "", " \t", "x" * 257, "é" * 257, "x" * 9000, 1e300]
    np.testing.assert_equal(keys_of(odd), [NAN] * 3 + [UNLISTED] * 4)


words = st.text("aAßẞİi \u2003𐐀𐐨01.", max_size=3)
numbers = st.integers(-(2**63), 2**64 - 1) | st.floats(-1e19, 1e19)


@settings(max_examples=30)
@given(st.lists(words | st.booleans() | numbers, min_size=10))
def test_the_compiled_key_is_pythons(values):
    np.testing.assert_equal(keys_of(values), [category_key(as_category(each)) for each in values])


@pytest.mark.parametrize(
    ("fields", "item"),
    [
        ({"arm_features": "_item"}, {"brand": "Acme", "price": 2}),
        ({"arm_features": "_item.about"}, {"about": {"brand": "Acme", "price": 2}}),
        (
            {"arm_features": "_item", "features": {"arm_features.brand": "_item.maker.name"}},
            {"maker": {"name": "Acme"}, "price": 2},
        ),
    ],
)
def test_an_arms_features_may_be_in_each_item(fields, item):
    config = config_of(
        SHOP, each="items", arm="_item.id", impression_id=["impression_id", "_item.id"], **fields
    )
    rows = read(config, [{"items": [item | {"id": "a"}, {"id": "b"}]}])
    np.testing.assert_equal(rows.contexts[:, 3:5].tolist(), [[category_key("acme"), 2], [NAN, NAN]])


def test_bad_arm_features_are_invalid_only_where_they_are_read():
    events = [{"arm_features": "acme"}, {"arm_features": {"brand": {"name": "acme"}}}]
    _, (text, nested) = decode(config_of(SHOP), events)
    assert "arm_features: Input should be a valid dictionary" in text.reason
    assert 'features = { "arm_features.brand" = "arm_features.brand.name" }' in nested.reason
    assert len(read(config_of(ONE_CATEGORY), events).impressions) == 2
    with pytest.raises(ConfigError, match=r"read from `arm_features`.*'arm_features\.brand' a path"):
        config_of(SHOP, arm_features="")


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("is_sketched", [False, True])
def test_the_draw_and_the_rival_are_uniform_and_independent(count, is_sketched):
    arms = ["sku-é", 17, True, -4, "b", "c" * 256, "d"][:count]
    names = [as_category(each) for each in arms]
    offer = {"eligible_sketch": sketch_of(names, 5000)} if is_sketched else {"eligible": arms}
    rows, _ = decode(config_of(ONE_CATEGORY), [offer | {"impression_id": n} for n in range(3000)])
    draws, offered, rivals = rows.contexts[:, 2:].T
    assert set(offered) == {5000 if is_sketched else count}
    assert set(rivals) == set(map(arm_key, names))
    assert len(set(draws)) == len(draws)
    assert stats.kstest(draws, "uniform").pvalue > 0.001
    assert stats.chisquare(list(Counter(zip(rivals, draws // 0.25, strict=True)).values())).pvalue > 0.001


def test_the_draw_follows_the_id_and_the_time_or_else_the_unit():
    events = [shown(1, 0), shown(1, 0, arm="b"), shown(2, 0), shown(1, 1)]
    draws = read(config_of(ONE_CATEGORY), events).contexts[:, 2]
    assert (draws == draws[0]).tolist() == [True, True, False, False]
    events = [shown(1, 0, unit_id=1), shown(2, 0, unit_id=1), shown(1, 0, unit_id=2), shown(1, 1, unit_id=1)]
    draws = read(config_of(ONE_CATEGORY | {"attribution": "unit"}), events).contexts[:, 2]
    assert (draws == draws[0]).tolist() == [True, True, False, False]


def test_a_sketch_restricts_as_a_list_does():
    offers = [sketch_of("ab"), sketch_of("ba"), sketch_of("ab", digest="00000001")]
    events = [*({"eligible_sketch": each} for each in offers), {"eligible": ["a", "b"]}, {}]
    rows = read(config_of({"control": "a"}), [each | {"policy_version": 3} for each in events]).impressions
    assert rows["policy_version"].tolist() == [RESTRICTED] * 4 + [3]
    first, same, other, listed, everyone = (rows["flags"] >> AUDIENCE_SHIFT).tolist()
    assert (same, everyone) == (first, 0)
    assert len({first, other, listed, everyone}) == 4


def test_both_paths_agree_on_what_is_a_sketch():
    valid = [sketch_of(list(map(str, range(count)))) for count in range(1, 243)]
    texts = [
        *valid,
        "",
        "1",
        "1.0badcafe.",
        sketch_of("abc", 2),
        *(sketch_of("a", count) for count in (10**9 - 1, 10**9)),
    ]
    for text in (*valid[:4], valid[10]):
        for at in range(len(text) + 1):
            texts += [
                text[:at] + new + text[at + gone :] for new in ["", *"0.=/:@Zg[`{*,\né"] for gone in (0, 1)
            ]
    sizes = np.array([len(each.encode()) for each in texts])
    tokens = make_tokens(len(texts), TEXT, sizes.cumsum() - sizes, sizes).reshape(-1, 1)
    is_malformed = malformed_sketches(tokens, 0, as_bytes("".join(texts).encode()).copy())
    assert is_malformed[:242].tolist() == [False] * 240 + [True] * 2
    events = [{"eligible_sketch": each, "holdout": "false"} for each in (*texts, 7, ["a"])]  # all are slow
    rows, letters = decode(config_of({}), events)
    assert len(letters) == is_malformed.sum() + 2
    assert rows.impressions["offset"].tolist() == np.flatnonzero(~is_malformed).tolist()
    for text in (texts[at] for at in rows.impressions["offset"]):
        assert read_sketch(text).size == int(text.partition(".")[0])
    assert all("eligible_sketch: must be COUNT.DIGEST.KEYS" in each.reason for each in letters)


def test_each_shards_evidence_spells_its_own_categories_and_few_others():
    config, shards = config_of(ONE_CATEGORY), [Shard(number) for number in range(4)]
    outbox = Outbox({0: Cursor()}, config, len(shards))
    for start in (0, 1000):  # half of the second round's were in the first
        users = {n: f"User-{n - start // 2}-" + "é" * 100 for n in range(start, start + 1000)}
        rows, _ = decode(config, [shown(n, 0, context={"c": user}) for n, user in users.items()])
        rows.impressions["offset"] += start
        outbox.add(0, rows, start + 1000)
        bound, found = outbox.round.most_message_bytes(Decoder(config).context_width), []
        for shard, message in zip(shards, outbox.take_round((InputTopic(0, 1),)), strict=True):
            sent = EVIDENCE.encode(shard.apply(SHUFFLE.decode(SHUFFLE.encode(message))).evidence)
            evidence = EVIDENCE.decode(sent)
            assert len(sent) < bound
            assert set(evidence.samples.values[:, 1]) == set(evidence.categories)
            found += evidence.categories.values()
        assert sorted(found) == sorted(users.values())


SAME_IN_ALL = [
    shown(
        n,
        n,
        context={"country": country, "age": 30.5},
        arm_features={"brand": "Acme", "price": 2.5, "size": "m"},
        eligible_sketch=sketch_of("abc") if n else None,
        seen=n < 2,
    )
    for n, country in enumerate(["De", "FR", "kr"])
]
PROTO = """syntax = "proto3";
message Event {
  int64 impression_id = 1; string arm = 2; int64 timestamp = 3; string eligible_sketch = 4;
  optional bool seen = 5;
  message Context { string country = 1; double age = 2; }
  message Arm { string brand = 1; double price = 2; string size = 3; }
  Context context = 6; Arm arm_features = 7;
}"""
_MAP = {"type": "map", "values": ["string", "double"]}
_AVRO_TYPES = {"impression_id": "long", "arm": "string", "timestamp": "long", "seen": "boolean"}
_AVRO_TYPES |= {"eligible_sketch": ["null", "string"], "context": _MAP, "arm_features": _MAP}
AVRO = {"type": "record", "name": "Event", "fields": [{"name": n, "type": t} for n, t in _AVRO_TYPES.items()]}


def as_avro(event):
    fastavro.schemaless_writer(written := io.BytesIO(), AVRO, event)
    return b"\0\0\0\0\1" + written.getvalue()


def as_protobuf(event):
    return b"\0\0\0\0\1\0" + message_class(PROTO)(**event).SerializeToString()


@pytest.mark.parametrize(
    ("schema", "encode"),
    [(Schema("AVRO", json.dumps(AVRO)), as_avro), (Schema("PROTOBUF", PROTO), as_protobuf)],
)
def test_binary_records_read_as_json_does(schema, encode, monkeypatch):
    config = config_of(SHOP)
    expected = read(config, SAME_IN_ALL)
    monkeypatch.setattr(ParsedRecord, "root", None)
    decoder = Decoder(config, find_schemas=lambda ids: dict.fromkeys(ids, schema))
    rows, _ = decoder.decode("impressions", 0, as_records(list(map(encode, SAME_IN_ALL))), T0 * 10**6)
    np.testing.assert_array_equal(rows.contexts, expected.contexts)
    assert (rows.categories, len(rows.unseen)) == (expected.categories, 1)


def test_a_data_frame_reads_as_json_does():
    config = config_of(SHOP)
    rows, _ = decode(config, as_json(pl.DataFrame(SAME_IN_ALL)))
    np.testing.assert_array_equal(rows.contexts, read(config, SAME_IN_ALL).contexts)


@pytest.mark.parametrize("form", ["jsonl", "parquet", "dotted csv", "bare csv"])
def test_a_recordings_rows_have_the_arms_features_and_the_sketch(tmp_path, form):
    frame = pl.DataFrame(SAME_IN_ALL)
    if form.endswith("csv"):
        frame = frame.unnest("context", "arm_features", separator="." if form == "dotted csv" else None)
    write = {"jsonl": frame.write_ndjson, "parquet": frame.write_parquet}.get(form, frame.write_csv)
    write(tmp_path / f"impressions.{form.split()[-1]}")
    (tmp_path / "clicks.jsonl").touch()
    rows = joined_rows(config_of(SHOP | {"policy": "adaptive"}), tmp_path)
    assert rows.select(
        "context.country", "arm_features.brand", "arm_features.price", "eligible_sketch"
    ).rows() == [
        ("De", "Acme", 2.5, None),
        ("FR", "Acme", 2.5, sketch_of("abc")),
    ]
    assert json.loads(rows["arm_features"][0]) == SAME_IN_ALL[0]["arm_features"]


def test_a_replay_that_sorts_keeps_the_spellings():
    config, buffer = config_of(ONE_CATEGORY), SortBuffer()
    for start in (0, 200):
        buffer.add(decode(config, [shown(n, -n, context={"c": n}) for n in range(start, start + 200)])[0])
    (rows,) = buffer.take(buffer.order(0)[:3]).values()
    assert [rows.categories[key] for key in rows.contexts[:, 1]] == ["399", "398", "397"]
    assert len(rows.categories) == 3


@pytest.mark.parametrize(
    ("before", "change", "effect"),
    [
        (SHOP, {"arm_features": {"size": ["m", "s"], "price": "number", "brand": "category"}}, "harmless"),
        (SHOP, {"arm_features": {"brand": "category"}}, "afresh"),
        (
            SHOP,
            {"features": {"country": ["c", "a", "t", "e", "g", "o", "r", "y"], "age": "number"}},
            "afresh",
        ),
        ({"policy": "contextual"}, {"policy": "logistic-ts"}, "afresh"),
        ({"policy": "lin-ts"}, {"policy": "contextual"}, "afresh"),
        ({"policy": "adaptive"}, {"policy": "contextual"}, "afresh"),
        ({"policy": "lin-ts"}, {"arm_features": {"brand": "category"}}, "harmless"),
    ],
)
def test_a_change_to_what_it_reads_starts_the_model_afresh(before, change, effect):
    (found,) = classify(config_of(before), config_of(before | change))
    assert found.effect == effect
