"""Logs that offer a few of many arms in each row, against known answers."""

import os
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.tree import DecisionTreeRegressor

from bandit_worker import BanditError, Config, Selector, evaluate
from bandit_worker.core.feature_values import arm_key
from bandit_worker.decision.sketch import write_sketches
from bandit_worker.offline.evaluation.log import make_log
from bandit_worker.offline.evaluation.propensities import PolicyPropensities
from tests.support.events import click, engine_with, shown

ARMS = np.array([f"sku-{n}" for n in range(2000)])
IS_GOOD = np.arange(len(ARMS)) % 4 == 0
RATES = np.where(IS_GOOD, 0.6, 0.1)
GOOD_ONES = dict.fromkeys(ARMS[IS_GOOD].tolist(), 4 / len(ARMS))
KINDS = {"arm": ARMS, "kind": np.where(IS_GOOD, "good", "poor")}


def catalogue_log(offered, rows=1200, is_repeated=False):
    """A quarter of each set is good. The logged policy favours the poor arms whose keys are low."""
    rng, made = np.random.default_rng(0), []
    liking = np.array(
        [3 if arm_key(arm) < 2**30 and not good else 1 for arm, good in zip(ARMS, IS_GOOD, strict=True)]
    )
    groups = np.arange(len(ARMS)).reshape(-1, 4)
    for row in range(rows):
        if not (row and is_repeated):
            among = rng.choice(groups, offered // 4, replace=False).ravel()
            names, shares = ARMS[among].tolist(), liking[among] / liking[among].sum()
        at = rng.choice(offered, p=shares)
        made.append(
            {
                "arm": names[at],
                "propensity": shares[at],
                "reward": rng.random() < RATES[among[at]],
                "eligible": names if offered < 100 else None,
                "eligible_sketch": write_sketches(names, [names[at]], rng.bytes)[0]
                if offered >= 100
                else None,
            }
        )
    return pl.DataFrame(made)


@pytest.mark.parametrize(("offered", "is_repeated"), [(12, False), (200, False), (2000, True), (1000, False)])
def test_a_candidate_is_judged_among_the_arms_that_each_row_offered(offered, is_repeated):
    log = catalogue_log(offered, is_repeated=is_repeated)
    rewards = dict(zip(ARMS, RATES + 0.2 * (np.array(list(map(arm_key, ARMS))) < 2**30), strict=True))
    result = evaluate(log, {"random": "random", "good": GOOD_ONES}, reward_model=rewards, arm_features=KINDS)
    for found, truth in zip(result.candidates, (0.225, 0.6), strict=True):
        for name in ("ipw", "snipw", "dr"):
            low, high = found.estimates[name].interval
            assert truth - 0.2 < low < truth < high < truth + 0.2, (found.name, name)
    assert result.candidates[1].verdict == "better"
    exact = (log["reward"] / (offered * log["propensity"])).mean()
    assert result.candidates[0].estimates["ipw"].value == pytest.approx(exact)
    assert ["only 240 of" in each for each in result.warnings] == [True] * (offered == 1000)


def test_a_key_of_no_known_arm_is_an_arm_that_has_that_key():
    names = ARMS[:200].tolist()
    row = {
        "arm": names[0],
        "reward": 0,
        "propensity": 0.1,
        "eligible_sketch": write_sketches(names, names[:1], os.urandom),
    }
    log = make_log(pl.DataFrame(row), None, (), (), None, pl.DataFrame({"arm": [names[1], "other"], "x": 1}))
    assert (log.arms[: log.offers.named], len(log.arms)) == (names[:2], 200)
    assert set(map(arm_key, log.arms)) == set(map(arm_key, names))


def test_two_arms_with_one_key_do_not_keep_a_set_from_being_rebuilt():
    names = ["plumless", "buckeroo", *ARMS[:300].tolist()]
    sketches = write_sketches(names, names, np.random.default_rng(0).bytes)
    frame = pl.DataFrame({"arm": names, "reward": 0, "propensity": 0.1, "eligible_sketch": sketches})
    assert arm_key(names[0]) == arm_key(names[1])
    assert make_log(frame, None, (), (), None).offers.mean_size == 301


def test_an_arms_features_are_those_of_the_nearest_other_request():
    start = datetime(2026, 1, 1)
    frame = pl.DataFrame(
        {
            "arm": list("abaca"),
            "timestamp": [start + timedelta(days=each) for each in (0, 1, 8, 8, 10)],
            "position": [1, 1, 1, 2, 1],
            "arm_features": [{"price": each} for each in (1, 2, 3, 4, 5)],
        }
    ).with_columns(reward=0, propensity=0.5)
    table = pl.DataFrame({"arm": ["b", "a"], "price": ["20", "10"], "brand": ["y", "x"]})
    catalogue = make_log(frame, None, (), (), None, table, {"price": True}).catalogue
    rows = np.arange(5)
    prices = [catalogue.versions["price"][catalogue.at(rows, np.full(5, arm))].to_list() for arm in range(3)]
    assert prices == [[3, 1, 5, 5, 3], [2, 20, 2, 2, 2], [4, 4, None, None, 4]]
    assert catalogue.versions[catalogue.shown(rows)].rows() == [
        (1, "x"),
        (2, "y"),
        (3, "x"),
        (4, None),
        (5, "x"),
    ]


@pytest.mark.parametrize(
    "model", [None, DecisionTreeRegressor(max_depth=2, random_state=0)], ids=["default", "given"]
)
def test_the_reward_model_learns_from_the_features_in_the_log(model):
    log = catalogue_log(12, rows=6000)
    kinds = pl.col("arm").is_in(list(GOOD_ONES)).alias("arm_features.is_good")
    result = evaluate(log.with_columns(kinds), {"good": GOOD_ONES}, reward_model=model)
    assert result.reward_model.loss < 0.85 * result.reward_model.constant_loss
    assert result.candidates[0].estimates["dm"].value == pytest.approx(0.57, abs=0.06)


CONTEXTUAL = {"policy": "contextual", "features": {"land": "category"}, "arm_features": {"kind": "category"}}


@pytest.mark.parametrize("offered", [None, 12, 200])
def test_a_contextual_policys_probabilities_are_those_that_the_selector_logs(offered):
    rng, engine, kinds = np.random.default_rng(0), engine_with(**CONTEXTUAL), KINDS["kind"].tolist()
    lands = [{"land": each} for each in ("kr", "jp")]
    engine.process(
        [
            shown(n, n, f"sku-{n % 99}", context=lands[n % 2], arm_features={"kind": kinds[n % 99]})
            for n in range(600)
        ],
        [click(n, n) for n in range(600) if rng.random() < RATES[n % 99]],
    )
    selector, events = Selector([engine.policy("x")], seed=0), []
    for n in range(20):
        eligible = offered and {
            f"sku-{arm}": {"kind": kinds[arm]} for arm in rng.choice(400, offered, replace=False)
        }
        events += [each.model_dump() for each in selector.select_slate("x", 3, lands[n % 2], eligible)]
    frame, table = pl.DataFrame(events).with_columns(reward=0), offered and pl.DataFrame(KINDS)
    log = make_log(frame, None, ["land"], ARMS[:99].tolist(), None, table)
    found = PolicyPropensities(log, engine.policy("x")).at(np.arange(len(log)))
    assert found[np.arange(len(log)), log.arm] == pytest.approx(log.propensity, rel=1e-9)
    assert found.sum(axis=1) == pytest.approx(1)


def test_a_contextual_candidate_learns_from_the_arms_features_what_their_names_cannot_teach():
    log = catalogue_log(4, rows=2500).with_columns(land=pl.lit("kr"))
    log = log.with_columns(arm_features=pl.struct(kind=pl.col("arm").is_in(list(GOOD_ONES))))
    config = Config.from_table({"experiments": {"x": CONTEXTUAL}})
    table = {"arm": ARMS, "kind": IS_GOOD}
    result = evaluate(log, ["contextual", "adaptive"], config=config, arm_features=table, batch_size=100)
    informed, plain = (each.estimates["snipw"].value for each in result.candidates)
    assert (informed, plain) == (pytest.approx(0.55, abs=0.07), pytest.approx(0.225, abs=0.05))


def test_a_named_regression_takes_its_categories_from_the_log():
    rng = np.random.default_rng(0)
    arms, lands = rng.integers(2, size=(2, 2000))
    log = {"arm": arms, "land": lands + 81, "reward": arms == lands, "propensity": np.full(2000, 0.5)}
    config = Config.from_table(
        {"experiments": {"x": {"policy": "contextual", "features": {"land": "category"}}}}
    )
    (found,) = evaluate(log, ["frozen:lin-ucb"], config=config).candidates
    assert found.estimates["snipw"].value > 0.95


@pytest.mark.parametrize(
    ("column", "text"), [("eligible", "a, b"), ("eligible_sketch", "3.0.AAA"), ("eligible_sketch", "a")]
)
def test_a_set_that_cannot_be_read_is_named(column, text):
    with pytest.raises(BanditError, match=f"{column} is '{text}'"):
        evaluate({"arm": ["a"], "reward": [1], "propensity": [0.5], column: [text]}, ["random"])
