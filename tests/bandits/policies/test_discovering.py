"""`contextual`, which finds its own terms. Most tests give it a log of random choices, and check its own."""

import zlib
from base64 import b64decode
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from bandit_worker import Config, Policy, Selector
from bandit_worker.core.errors import ConfigError, SelectionError
from bandit_worker.decision.scoring import Scorer
from bandit_worker.pipeline.formats.snapshot import SNAPSHOT
from bandit_worker.pipeline.learn.effects import sampling
from bandit_worker.pipeline.learn.learner import Learner
from tests.bandits.policies.test_contextual import feed
from tests.support.context_loop import closed_loop
from tests.support.events import T0, engine_with, pass_time

FEATURES = {"country": "category", "device": "category", "age": "number"}
PRODUCT = {"brand": "category", "price": "number"}


def visitors(rng, count):
    country, device = rng.choice(["de", "fr"], count), rng.choice(["phone", "desktop"], count)
    return {"country": country, "device": device, "age": rng.uniform(18, 80, count)}


def crossed(count, seed=0):
    """Arm 1 wins on German phones and French desktops, and arm 0 elsewhere. Neither feature tells alone."""
    rng = np.random.default_rng(seed)
    contexts, arms = visitors(rng, count), rng.integers(2, size=count)
    is_best = arms == ((contexts["country"] == "de") == (contexts["device"] == "phone"))
    return arms, contexts, rng.random(count) < np.where(is_best, 0.2, 0.1), is_best


def contextual(**settings):
    return engine_with(**{"policy": "contextual", "features": FEATURES} | settings)


def share(policy, arm, context=None, eligible=None):
    selector = Selector([Policy.model_validate_json(policy.model_dump_json())], seed=0)
    return np.mean([selector.select("x", context, eligible).arm == arm for _ in range(40)])


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_ROWS", 3000)


@pytest.mark.parametrize("reward", ["bernoulli", "gaussian"])
def test_it_finds_winners_that_depend_on_two_features_together(reward):
    arms, contexts, rewards, is_best = crossed(8000)
    policy = feed(contextual(reward=reward), arms, contexts, rewards)
    assert policy.effects == [["country", "device"]]
    for country, device, winner in (("DE ", "phone", "1"), ("de", "desktop", "0"), ("fr", "desktop", "1")):
        assert share(policy, winner, {"country": country, "device": device, "age": 30}) >= 0.95
    winners = {tuple(each.when): each.rates[0].arm for each in policy.segments}
    assert winners == {
        (f"country = {country}", f"device = {device}"): str(int((country == "de") == (device == "phone")))
        for country in ("de", "fr")
        for device in ("phone", "desktop")
    }
    for segment in policy.segments:
        assert [each.mean for each in segment.rates] == pytest.approx([0.2, 0.1], abs=0.03)
    assert [arm.p_best for arm in policy.arms] == pytest.approx([0.5, 0.5], abs=0.06)
    low, high = policy.regret_interval
    assert low < 0.1 * np.count_nonzero(~is_best) < high < 2 * low


def test_it_finds_a_band_of_a_number():
    rng = np.random.default_rng(1)
    contexts, arms = visitors(rng, 8000), rng.integers(2, size=8000)
    rates = np.where(arms, np.where(np.abs(contexts["age"] - 49) < 15, 0.3, 0.1), 0.2)
    policy = feed(contextual(), arms, contexts, rng.random(8000) < rates)
    assert policy.effects == [["age"]]
    assert [round(share(policy, "1", {"age": age})) for age in (20, 49, 78)] == [0, 1, 0]


def test_features_that_say_nothing_make_no_segments():
    rng = np.random.default_rng(2)
    arms = rng.integers(3, size=9000)
    policy = feed(contextual(), arms, visitors(rng, 9000), rng.random(9000) < 0.1 + 0.03 * arms)
    assert policy.effects == []
    assert [(each.when, each.rates[0].arm) for each in policy.segments] == [([], "2")]
    assert share(policy, "2", {"country": "never seen", "age": "old"}) >= 0.9


def test_it_follows_winners_that_change():
    def visit(rng, time):
        side = int(rng.integers(2))
        winner = side ^ (time >= 720)
        return {"side": side}, {str(winner): 0.4, str(1 - winner): 0.15}

    settings = {"policy": "contextual", "arms": [0, 1], "features": {"side": "category"}}
    rounds = list(closed_loop(visit, rounds=20, visitors=600, seconds=60, delays=(0, 10), **settings))
    assert rounds[11].best_share > 0.95 > 0.05 > rounds[12].best_share
    assert rounds[-1].best_share > 0.9
    assert rounds[-1].policy.estimated_regret == pytest.approx(sum(each.regret for each in rounds), rel=0.4)


def test_clicks_that_come_after_the_last_impression_are_learned():
    (arms, contexts, rewards, _), engine = crossed(8000), contextual()
    frame = pl.DataFrame({"impression_id": np.arange(8000), "arm": arms, "timestamp": T0})
    engine.process(frame.with_columns(context=pl.DataFrame(contexts).to_struct()))
    assert engine.policy("x").effects == []
    engine.process(clicks=frame.filter(rewards).select("impression_id", pl.col("timestamp") + 5))
    pass_time(engine, 7200)
    assert share(engine.policy("x"), "1", {"country": "de", "device": "phone"}) >= 0.95


def test_a_young_arm_is_not_blamed_for_clicks_that_are_still_to_come():
    rng, engine = np.random.default_rng(3), contextual(features={})
    times = np.linspace(0, 1800, 12_000)
    arms = np.where(times > 1560, rng.integers(2, size=len(times)), 0)
    frame = pl.DataFrame({"impression_id": np.arange(len(times)), "arm": arms, "timestamp": T0 + times})
    clicks = frame.with_columns(pl.col("timestamp") + rng.uniform(0, 480, len(times))).drop("arm")
    is_due = (rng.random(len(times)) < np.where(arms, 0.4, 0.2)) & (
        clicks["timestamp"] < T0 + 1800
    ).to_numpy()
    engine.process(frame, clicks.filter(is_due).sort("timestamp"))
    rates = engine.policy("x").segments[0].rates
    assert {each.arm: each.mean for each in rates} == pytest.approx({"1": 0.4, "0": 0.2}, rel=0.2)


def test_an_arm_is_not_blamed_for_its_position():
    rng = np.random.default_rng(4)
    arms = rng.integers(2, size=8000)
    positions = 1 + (rng.random(8000) < np.where(arms, 0.8, 0.2))
    rewards = rng.random(8000) < np.where(arms, 0.4, 0.3) * np.where(positions == 2, 0.4, 1)
    policy = feed(contextual(features={}), arms, {"unused": arms}, rewards, batches=4, position=positions)
    assert share(policy, "1") >= 0.95
    assert policy.visibility == pytest.approx([1, 0.4], abs=0.06)


def products(rng, count):
    brands, prices = rng.integers(4, size=count), rng.uniform(10, 90, count)
    return pl.DataFrame({"brand": [f"b{each}" for each in brands], "price": prices}), brands, prices


def feed_catalogue(engine, count, size, batches=1, hit=None):
    """Germans like the brand b1, and all mind the price. The `hit` is better than it looks."""
    rng = np.random.default_rng(5)
    (table, brands, prices), contexts = products(rng, size), visitors(rng, count)
    arms = rng.integers(size, size=count)
    if hit is not None:
        arms[(rng.random(count) < 0.05) & (np.arange(count) > count / 2)] = hit
    likes = (brands[arms] == 1) * np.where(contexts["country"] == "de", 1, -1)
    own = rng.normal(0, 0.2, size)[arms] + 1.5 * (arms == hit)
    rewards = rng.random(count) < expit(-2 + likes - (prices[arms] - 50) / 40 + own)
    policy = feed(engine, arms, contexts, rewards, batches=batches, arm_features=table[arms].to_struct())
    return policy, table, arms, rewards


def test_a_new_product_is_scored_from_its_features():
    policy, *_ = feed_catalogue(contextual(arm_features=PRODUCT, disabled=["gone"]), 8000, 1000)
    offered = {
        "liked": {"brand": "b1", "price": 30},
        "cheap": {"brand": "B2", "price": "25"},
        "dear": {"brand": "b1", "price": 90},
        "unknown": None,
        "gone": {"brand": "b1", "price": 10},
    }
    assert share(policy, "liked", {"country": "de"}, offered) >= 0.9
    assert share(policy, "cheap", {"country": "fr"}, offered) >= 0.9
    assert policy.effects == [["country"]]
    with pytest.raises(SelectionError, match="map each arm to a mapping"):
        share(policy, "liked", None, {"liked": 5})


@pytest.mark.usefixtures("small_sample")
def test_a_catalogue_is_counted_exactly_in_a_bounded_policy_and_goes_on_once_restored():
    engine = contextual(arm_features=PRODUCT)
    policy, table, arms, rewards = feed_catalogue(engine, 24_000, 3000, batches=4, hit=7)
    assert len(policy.arms) == 200
    assert (policy.impressions, engine.status().warnings) == (24_000, [])
    assert policy.other_arms.arms == len(set(arms)) - 200
    assert policy.other_arms.clicks + sum(arm.clicks for arm in policy.arms) == rewards.sum()
    shown, clicked = np.bincount(arms), np.bincount(arms, rewards)
    assert {arm.arm: (arm.impressions, arm.clicks) for arm in policy.arms} == {
        arm.arm: (shown[int(arm.arm)], clicked[int(arm.arm)]) for arm in policy.arms
    }
    assert max(policy.arms, key=lambda arm: arm.impressions).arm == "7"
    twins = dict.fromkeys(["7", "new", "newer"], table.row(7, named=True))
    assert share(policy, "7", {"country": "de"}, twins) >= 0.95

    learner, moment = engine._driver.learner, datetime.now(UTC)
    engine._driver.learner = Learner(1, SNAPSHOT.decode(SNAPSHOT.encode(learner.snapshot())))
    assert engine._driver.learner.policy("x", moment) == learner.policy("x", moment)


def test_a_click_on_an_unlisted_product_counts_after_a_restart():
    engine = contextual(features={})
    frame = pl.DataFrame({"impression_id": np.arange(500), "arm": np.arange(500), "timestamp": T0})
    engine.process(frame)
    engine._driver.learner = Learner(1, SNAPSHOT.decode(SNAPSHOT.encode(engine._driver.learner.snapshot())))
    engine.process(clicks=frame.drop("arm"))
    policy = engine.policy("x")
    assert (policy.other_arms.clicks, sum(arm.clicks for arm in policy.arms)) == (300, 200)


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("reward", ["bernoulli", "poisson"])
def test_a_thinned_sample_gives_the_true_rates(reward):
    arms, contexts, rewards, _ = crossed(40_000, seed=6)
    engine = contextual(reward=reward)
    policy = feed(engine, arms, contexts, rewards, batches=5)
    assert len(engine._driver.learner.experiments["x"].state.effects.sample.rows) <= 3000
    rates = np.array([[rate.mean for rate in each.rates] for each in policy.segments])
    assert rates.shape == (4, 2)
    assert rates.mean(axis=0) == pytest.approx([0.2, 0.1], rel=0.12)


@pytest.mark.parametrize("count", [30, 200])
def test_the_propensities_of_a_slate_are_its_frequencies(count):
    rng = np.random.default_rng(7)
    policy, *_ = feed_catalogue(contextual(arm_features=PRODUCT, pinned={"p0": 0.2}), 1000, 100)
    offered = {f"p{at}": row for at, row in enumerate(products(rng, count)[0].to_dicts())}
    chooser = Selector([policy])._chooser("x")
    distribution = chooser.distribution({"country": "de"}, offered)
    expected, found = distribution.propensities(np.arange(3)), np.zeros((3, count))
    for u, v in rng.random((4000, 2)).tolist():
        slate = distribution.draw(3, u, v)
        places = [distribution.arms.index(arm) for arm in slate.arms]
        found[range(3), places] += 1 / 4000
        assert slate.propensities == pytest.approx(expected[range(3), places].tolist())
    assert expected.sum(axis=1) == pytest.approx(1)
    assert expected[0, distribution.arms.index("p0")] == pytest.approx(0.2, abs=0.01)
    assert np.abs(found - expected).max() < 0.03


def test_an_excluded_span_is_forgotten_and_the_rest_is_kept():
    (arms, contexts, rewards, _), engine = crossed(7000), contextual()
    feed(engine, arms, contexts, rewards)
    wrong = feed(engine, arms, contexts, arms == 0, start=86_400)
    assert share(wrong, "0", {"country": "de", "device": "phone"}) >= 0.95
    engine.control("x", "exclude", since=datetime.fromtimestamp(T0 + 80_000, UTC))
    assert share(engine.policy("x"), "1", {"country": "de", "device": "phone"}) >= 0.95


def test_a_slate_that_is_too_long_for_its_arms_is_refused():
    selector = Selector([feed_catalogue(contextual(arm_features=PRODUCT), 300, 20)[0]])
    assert len({each.arm for each in selector.select_slate("x", 60, None, range(20_000))}) == 60
    with pytest.raises(SelectionError, match="at most 10,000 arms"):
        selector.select_slate("x", 1000, None, range(20_000))


def documented_moments(model, context, arm, features):
    """Step by step as docs/contextual.md says, from the JSON alone."""

    def entries(feature, value):
        if feature["kind"] == "category":
            return [float(each == value) for each in feature["categories"]]
        number = np.clip((value - feature["center"]) / feature["scale"], -feature["limit"], feature["limit"])
        return [
            number,
            *(np.interp(number, feature["knots"], each) for each in np.eye(len(feature["knots"]))),
        ]

    def array(text, kind="<f4"):
        return np.frombuffer(b64decode(text), kind)

    x = np.array(
        [1, *(entry for each in model["features"] for entry in entries(each, context[each["name"]]))]
    )
    terms = np.array([x[each].prod() for each in model["terms"]])
    loadings = [[1.0]]
    for each in model["arm_features"]:
        own = entries(each, features[each["name"]])
        loadings.append([*own, each["kind"] == "category" and not any(own)])
    is_own = array(model["effects"][-1]["keys"], "<u4") == zlib.crc32(arm.encode())
    loadings.append([*is_own, not is_own.any()])
    mean = variance = 0.0
    for effect, own in zip(model["effects"], loadings, strict=True):
        intercepts = array(effect["intercepts"]).reshape(-1, 2)
        slopes = array(effect["slopes"]).reshape(-1, 2, len(terms) - 1)
        for row, loading in enumerate(own):
            means, variances = slopes[min(row, len(slopes) - 1)]
            mean += loading * (intercepts[row, 0] + means @ terms[1:])
            variance += loading**2 * (intercepts[row, 1] + variances @ terms[1:] ** 2)
    return mean + model["optimism"] * variance**0.5, model["exploration"] * variance**0.5


def test_the_published_model_is_scored_as_documented():
    policy, *_ = feed_catalogue(contextual(arm_features=PRODUCT), 3000, 100)
    offered = {"7": {"brand": "b1", "price": 33.0}, "new": {"brand": "other", "price": 1000}}
    context, scorer = {"country": "de", "device": "tablet", "age": 41}, Scorer(policy.model, seed=0)
    vectors = scorer.encoder.vectors(scorer.encoder.values(context))
    found = np.vstack(scorer.moments(vectors, scorer.effects.of_arms(list(offered), offered))).T
    model = policy.model.model_dump(mode="json")
    assert found == pytest.approx(
        np.array([documented_moments(model, context, *each) for each in offered.items()])
    )


def test_a_model_whose_parts_do_not_fit_is_refused():
    policy, *_ = feed_catalogue(contextual(arm_features=PRODUCT), 300, 20)
    damaged = policy.model.model_copy(update={"arm_features": policy.model.arm_features[:1]})
    with pytest.raises(ValueError, match="do not match"):
        Selector([policy.model_copy(update={"model": damaged})])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": "lin-ts", "features": FEATURES}, "needs the categories of 'country' listed"),
        ({"policy": "contextual", "exploration": 2}, "exploration is for the named regressions"),
        ({"policy": "contextual", "features": {f"n{n}": "number" for n in range(101)}}, "at most 100"),
    ],
)
def test_settings_that_do_not_apply_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        Config.from_table({"experiments": {"x": settings}})
