import tomllib
from datetime import UTC, datetime

import pytest

from bandit_worker import Config
from bandit_worker.client.outgoing import EventWriter
from bandit_worker.worker.checkup.decoded import DecodedSample
from bandit_worker.worker.drafting.draft import Hints, UndecidedError
from bandit_worker.worker.drafting.fields import SeenRecord
from bandit_worker.worker.drafting.inference import infer
from bandit_worker.worker.drafting.toml import as_toml
from bandit_worker.worker.drafting.window import fit_window
from tests.support.samples import sample_of
from tests.support.traffic import DAY, START
from tests.worker.drafting import producers
from tests.worker.drafting.producers import one_topic, two_topics, visits

CLICKS = sum(bool(each.clicked_at) for each in visits())


def drafted(topics, **hints):
    seen = [
        [
            SeenRecord.of(each.value | {"_key": each.key, "_headers": each.headers or {}}, each.at_ms * 1000)
            for each in sent
        ]
        for sent in topics.values()
    ]
    return infer(seen[0], seen[-1], Hints(**hints))


def decoded(draft, topics):
    config = Config.from_table(tomllib.loads(as_toml(draft)) | {"kafka": {"clicks_topic": list(topics)[-1]}})
    return DecodedSample(config, sample_of(config, **topics), (START + 100 * DAY) * 1000)


def parameter(name, kind="string"):
    return f"event_params[?key == '{name}'].value.{kind}_value | [0]"


EXPECTED = {
    "segment": (
        {
            "where": "event == 'Experiment Viewed'",
            "impression_id": "properties.view_id",
            "arm": "properties.variation_id",
            "timestamp": "timestamp",
            "experiment": "properties.experiment_name",
        },
        {
            "where": "event == 'Button Clicked'",
            "impression_id": "properties.view_id",
            "timestamp": "timestamp",
        },
        {"hero 0": {}, "hero 1": {}},
    ),
    "ga4": (
        {
            "where": "event_name == 'view_promotion'",
            "impression_id": parameter("rid"),
            "arm": parameter("creative_name"),
            "timestamp": "event_timestamp",
        },
        {
            "where": "event_name == 'purchase'",
            "impression_id": parameter("rid"),
            "timestamp": "event_timestamp",
            "reward": parameter("value", "double"),
        },
        {"main": {"reward": "gaussian"}},
    ),
    "metarank": (
        {
            "where": "event == 'ranking'",
            "each": "items",
            "impression_id": ["id", "_item.id"],
            "arm": "_item.id",
            "timestamp": "timestamp",
        },
        {"where": "event == 'interaction'", "impression_id": ["ranking", "item"], "timestamp": "timestamp"},
        {"main": {}},
    ),
    "debezium": (
        {
            "where": "payload.after",
            "impression_id": "payload.after.id",
            "arm": "payload.after.offer",
            "timestamp": "payload.after.created_at",
        },
        {
            "where": "payload.after",
            "impression_id": "payload.after.shown",
            "timestamp": "payload.ts_ms",
            "reward": "payload.after.total",
            "click_id": "payload.after.id",
        },
        {"main": {"reward": "gaussian"}},
    ),
    "cloud_events": (
        {
            "where": "_headers.ce_type == 'com.shop.banner.shown'",
            "impression_id": "_headers.ce_id",
            "arm": "banner",
            "timestamp": "_headers.ce_time",
            "propensity": "probability",
        },
        {
            "where": "_headers.ce_type == 'com.shop.banner.clicked'",
            "impression_id": "cause",
            "timestamp": "_headers.ce_time",
        },
        {"main": {}},
    ),
    "ubi": (
        {
            "where": "action_name == 'impression'",
            "impression_id": ["query_id", "event_attributes.object.object_id"],
            "arm": "event_attributes.object.object_id",
            "timestamp": "timestamp",
            "position": "event_attributes.position.ordinal",
            "first_position": 0,
        },
        {
            "where": "action_name == 'click'",
            "impression_id": ["query_id", "event_attributes.object.object_id"],
            "timestamp": "timestamp",
        },
        {"main": {}},
    ),
    "ubi_queries": (
        {
            "each": "query_response_hit_ids",
            "impression_id": ["query_id", "_item"],
            "arm": "_item",
            "timestamp": "timestamp",
        },
        {"impression_id": ["query_id", "object.object_id"], "timestamp": "timestamp"},
        {"main": {}},
    ),
    "keyed": (
        {"impression_id": "_key", "arm": '"flag.variant"', "timestamp": "", "position": "", "eligible": ""},
        {"impression_id": "_key", "timestamp": "", "metric": ""},
        {"main": {}},
    ),
    "oneof": (
        {
            "where": "impression",
            "impression_id": "impression.id",
            "arm": "impression.treatment",
            "timestamp": "ts",
        },
        {"where": "click", "impression_id": "click.impression_id", "timestamp": "ts"},
        {"main": {}},
    ),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_known_shape_needs_no_question_and_every_click_joins(name):
    draft = drafted(topics := getattr(producers, name)())
    print(as_toml(draft))
    table = tomllib.loads(as_toml(draft))
    assert (*table["fields"].values(), table["experiments"]) == EXPECTED[name]
    assert draft.doubts == []
    sample = decoded(draft, topics)
    assert (sample.joined.by_impression.found.sum(), sample.rows.invalid["is_skipped"].all()) == (
        CLICKS,
        True,
    )
    assert EventWriter(sample.config).problems == []


def click(v):
    return {"request": v.id, "ts": v.clicked_at}


def settings(draft):
    return {each.key: each.value for each in draft.impression}, {each.key: each.value for each in draft.click}


def settled(topics, answer):
    """The draft after each question has had that answer."""
    hints = {}
    for _ in range(4):
        if not (draft := drafted(topics, **hints)).doubts:
            return settings(draft)
        hints |= draft.doubts[0].answers[answer].hints
    raise AssertionError(draft.doubts)


def test_an_arm_with_no_telling_name_is_a_marked_guess_that_an_answer_settles():
    topics = two_topics(lambda v: {"request": v.id, "country": v.country, "x": v.arm, "y": v.place}, click)
    assert "# GUESS. Which field says what was shown?" in (text := as_toml(drafted(topics)))
    assert '#   --arm x\n#   --arm y\narm = "x"' in text
    assert settled(topics, 1)[0]["arm"] == "y"


def test_it_asks_whether_the_click_or_the_purchase_is_the_reward():
    topics = one_topic(
        lambda v: {"type": "view", "request": v.id, "variant": v.arm},
        lambda v: click(v) | {"type": "click" if v.number % 3 else "purchase"},
    )
    assert [settled(topics, each)[1]["where"] for each in (0, 1)] == ["type == 'click'", "type == 'purchase'"]


def test_a_field_that_all_events_share_is_no_part_of_the_id():
    alike = {"type": "track", "event_date": "20260302", "locale": "en"}
    topics = two_topics(
        lambda v: alike | {"user": v.id, "arm": v.arm}, lambda v: alike | {"user": v.id}, count=8
    )
    assert (settings(draft := drafted(topics))[0]["impression_id"], draft.doubts) == ("user", [])


def test_an_id_that_impressions_repeat_is_doubted():
    topics = two_topics(lambda v: {"page": v.user, "variant": v.arm}, lambda v: {"page": v.user})
    assert "of the impressions lack it or repeat it" in as_toml(draft := drafted(topics))
    assert (len(draft.doubts), settled(topics, 0)[0]["impression_id"]) == (1, "page")


@pytest.mark.parametrize("users", [12, 200])
def test_a_user_id_that_repeats_makes_a_unit_experiment(users):
    def user(v):
        return v.number % users

    topics = two_topics(
        lambda v: {"view_id": v.id, "userId": user(v), "variant": ["Control", "new"][user(v) % 2]},
        lambda v: {"order_id": v.other_id, "customer": {"id": user(v)}, "total": 10 + v.number},
    )
    table = tomllib.loads(as_toml(draft := drafted(topics)))
    assert table["fields"] == {
        "impression": {"unit_id": "userId", "arm": "variant", "timestamp": ""},
        "click": {"unit_id": "customer.id", "timestamp": "", "reward": "total", "click_id": "order_id"},
    }
    expected = {"attribution": "unit", "attribution_window": "7d", "control": "Control", "reward": "gaussian"}
    assert (table["experiments"]["main"], draft.doubts) == (expected, [])
    assert decoded(draft, topics).joined.by_unit["main"].found.sum() == CLICKS


def test_the_goal_of_a_unit_experiment_is_among_the_metrics_of_its_events():
    topics = two_topics(
        lambda v: {"unit_id": v.user, "arm": v.arm},
        lambda v: (
            {"unit_id": v.user}
            | ({"metric": "scroll"} if v.number % 3 else {"metric": "purchase", "reward": 5})
        ),
    )
    experiment = tomllib.loads(text := as_toml(drafted(topics)))["experiments"]["main"]
    assert (experiment["goal"], experiment["reward"], "`watch` it: scroll" in text) == (
        "purchase",
        "gaussian",
        True,
    )


def test_a_kind_of_device_is_no_unit():
    topics = two_topics(lambda v: {"device": v.country, "arm": v.arm}, lambda v: {"device": v.country})
    with pytest.raises(UndecidedError, match="No id is in both"):
        drafted(topics)


def test_a_request_id_beats_a_user_id_when_few_clicks_have_their_impression_in_the_sample():
    topics = two_topics(
        lambda v: {"user": v.user, "variant": v.arm, "r": v.id}, lambda v: {"user": v.user, "q": v.id}
    )
    topics["impressions"] = topics["impressions"][-25:]
    assert settings(drafted(topics))[1]["impression_id"] == "q"


def test_a_day_and_a_month_are_told_apart_by_kafkas_times_or_else_asked_about():
    def topics(shift):
        def at(ms):
            return (
                datetime.fromtimestamp((ms + shift) / 1000, UTC)
                .replace(month=3, day=4)
                .strftime("%m/%d/%Y %H:%M:%S")
            )

        return two_topics(
            lambda v: {"request": v.id, "arm": v.arm, "time": at(v.at)}, lambda v: {"request": v.id}
        )

    made = topics(0)
    assert {settled(made, each)[0]["time_format"][:5] for each in (0, 1)} == {"%m/%d", "%d/%m"}
    march = int(datetime.fromtimestamp(START / 1000, UTC).replace(month=3, day=4).timestamp() * 1000)
    made = {
        topic: [each._replace(at_ms=each.at_ms - START + march) for each in sent]
        for topic, sent in made.items()
    }
    assert (drafted(made).doubts, settings(drafted(made))[0]["time_format"]) == ([], "%m/%d/%Y %H:%M:%S")


def test_a_missing_amount_falls_back_to_another():
    topics = two_topics(
        lambda v: {"request": v.id, "arm": v.arm},
        lambda v: click(v) | {"total": 12} | ({"revenue": 10} if v.number % 2 else {}),
    )
    assert settings(drafted(topics))[1]["reward"] == "revenue || total"


@pytest.mark.parametrize(
    ("topics", "option", "hints"),
    [
        (
            two_topics(lambda v: {"a": v.id, "arm": v.arm}, lambda v: {"a": v.other_id}),
            "--id",
            {"id": ("a",)},
        ),
        (two_topics(lambda v: {"a": v.id, "arm": v.arm}, lambda v: []), "no clicks.*--id", {"id": ("a",)}),
        (two_topics(lambda v: {"request": v.id, "z": v.other_id}, click), "--arm", {"arm": "z"}),
        (
            one_topic(lambda v: {"request": v.id, "arm": v.id}, click),
            "--impressions-where",
            {"impressions_where": "arm", "clicks_where": "!arm"},
        ),
    ],
)
def test_with_no_guess_it_names_the_option_that_settles_it(topics, option, hints):
    with pytest.raises(UndecidedError, match=option):
        drafted(topics)
    assert len(decoded(drafted(topics, **hints), topics).rows.impressions) == 300


def test_keys_and_values_stay_text():
    odd = "\n[serve]\nhost = \"0.0.0.0\" # '''\\ \x7f\x1b\u2028`😀=="
    key = "] # ' \x7f\u2028`😀"
    topics = one_topic(
        lambda v: {
            "type": f"view{odd}",
            key: v.id,
            f"a{key}": odd + v.arm,
            "b": v.place,
            odd: v.id,
            "experiment": odd,
        },
        lambda v: {"type": f"click{odd}", key: v.id},
    )
    text = as_toml(draft := drafted(topics))
    assert (tomllib.loads(text).keys(), text.replace("\n", "").isprintable()) == (
        {"fields", "experiments"},
        True,
    )
    sample = decoded(draft, topics)
    assert (sample.joined.by_impression.found.sum(), set(sample.rows.names.values())) == (
        CLICKS,
        {(odd, odd + arm) for arm in producers.ARMS},
    )


def test_no_secret_is_written():
    kafka = {
        "security_protocol": "SASL_SSL",
        "sasl_mechanism": "PLAIN",
        "sasl_username": "me",
        "sasl_password": "s3",
    }
    registry = {"url": "https://localhost", "username": "me", "password": "s3"}
    connection = Config.from_table({"kafka": kafka, "registry": registry, "experiments": {"x": {}}})
    text = as_toml(drafted(producers.keyed()), connection)
    assert ("s3" in text, "*" in text, "BANDIT_KAFKA__SASL_PASSWORD" in text) == (False, False, True)
    del kafka["sasl_password"], registry["password"]
    assert (tomllib.loads(text)["kafka"], tomllib.loads(text)["registry"]) == (kafka, registry)


@pytest.mark.parametrize(
    ("traffic", "window", "is_guess"),
    [
        ({"longest_delay_s": 40}, "1m", False),
        ({"longest_delay_s": 4000, "every_s": 100}, "2h", False),
        ({"longest_delay_s": 40, "count": 40}, "10m", True),
        ({"longest_delay_s": 800, "every_s": 1}, "30m", True),
    ],
)
def test_the_window_fits_the_delays_but_a_thin_sample_never_shortens_it(traffic, window, is_guess):
    topics = two_topics(lambda v: {"request": v.id, "arm": v.arm}, click, **traffic)
    sample = decoded(drafted(topics), topics)
    setting = fit_window(sample.rows, sample.joined)
    assert (setting.value, "GUESS" in setting.comment) == (window, is_guess)
