"""Impressions that count only once they have come into view."""

import asyncio
import json

import numpy as np
import polars as pl
import pytest

from bandit_worker import Config, Engine, Selector, evaluate
from bandit_worker.client.serve.api import create_app
from bandit_worker.client.serve.decisions import Decisions
from bandit_worker.core.errors import SelectionError
from bandit_worker.log.kafka.local import free_ports
from tests.support.events import click, engine_with, outcomes, pass_time, shown
from tests.support.serving import call


@pytest.fixture
def connect():
    """To no broker, so that what is sent stays in the queues."""
    selectors = []

    def connected(**fields):
        kafka = {"bootstrap_servers": f"127.0.0.1:{free_ports(1)[0]}"}
        table = {
            "experiments": {"x": {"arms": list("abc")}},
            "kafka": kafka,
            "fields": {"impression": fields},
        }
        selectors.append(Selector.connect(config := Config.from_table(table), wait_s=0))
        return config, selectors[-1]

    yield connected
    for each in selectors:
        each.close(timeout_s=0)


def queued(selector):
    return [list(each.events) for each in selector.connection.ensure_started().by_topic.values()]


def counts(config, selector):
    engine = Engine(config)
    assert engine.process(*queued(selector)) == []
    return outcomes(engine.events.impressions), outcomes(engine.events.clicks)


@pytest.mark.parametrize("fields", [{}, {"seen": "view.visible"}], ids=str)
def test_a_mark_counts_once_and_a_click_brings_its_own(connect, fields):
    config, selector = connect(**fields)
    first, second, _ = slate = selector.select_slate("x", 3)
    assert selector.send(slate, seen=False)
    assert selector.seen(first)
    assert selector.seen([first])
    assert selector.reward(second)
    assert counts(config, selector) == ({"skipped": 3, "accepted": 2, "duplicate": 1}, {"accepted": 1})
    served, mark = (json.loads(queued(selector)[0][at])["timestamp"] for at in (0, 3))
    assert np.datetime64(mark[:-1]) > np.datetime64(served[:-1])


def test_what_would_be_miscounted_is_refused(connect):
    _, selector = connect(seen="")
    slate = selector.select_slate("x", 2)
    with pytest.raises(SelectionError, match="would count as seen"):
        selector.send(slate, seen=False)
    with pytest.raises(SelectionError, match="not their ids"):
        selector.seen([each.impression_id for each in slate])
    assert selector.seen(slate)


def test_a_stateless_server_posts_back_what_it_was_answered(connect):
    config, selector = connect()
    app = create_app(Decisions(config, selector), None, None)

    def post(path, **body):
        status, text = asyncio.run(call(app, path, body))
        return status, json.loads(text or "null")

    eligible = {arm: {"price": price} for price, arm in enumerate("abc")}
    _, slate = post("/slate", length=3, eligible=eligible, seen=False)
    assert {each["arm"]: each["arm_features"] for each in slate} == eligible
    assert post("/seen", impressions=slate[:1])[0] == post("/reward", impression=slate[1])[0] == 202
    assert counts(config, selector) == ({"skipped": 3, "accepted": 2}, {"accepted": 1})
    assert post("/seen", impressions=[{"impression_id": 1}]) == (
        422,
        {"detail": "impressions.0.arm: Field required"},
    )
    assert post("/decide", eligible={"a": {"tags": []}})[1]["detail"].startswith("eligible.a.tags: must be")
    _, flag = post("/ofrep/v1/evaluate/flags/x", context={"eligible": {"b": {"price": 7}}})
    assert (flag["value"], json.loads(queued(selector)[0][-1])["arm_features"]) == ("b", {"price": 7})


def test_slots_that_are_seldom_seen_bias_neither_the_model_nor_evaluate():
    """Once seen, b earns more than a. But b is mostly offered on phones, where few scroll to any slot."""
    rng, rows, rates = np.random.default_rng(0), 30_000, {"a": 0.2, "b": 0.3, "c": 0.1}
    is_phone, position = rng.random(rows) < 0.5, rng.integers(1, 3, rows)
    shares = np.where(is_phone[:, None], [0.1, 0.8, 0.1], [0.8, 0.1, 0.1])
    arm = (rng.random((rows, 1)) > shares.cumsum(axis=1)).sum(axis=1)
    is_seen = rng.random(rows) < np.where(is_phone, 0.2, 1) / position**2
    log = pl.DataFrame(
        {
            "arm": np.array(list(rates))[arm],
            "position": position,
            "propensity": shares[np.arange(rows), arm],
            "seen": is_seen,
            "reward": is_seen & (rng.random(rows) < np.array(list(rates.values()))[arm]),
        }
    )

    def results(log):
        engine = engine_with(arms=list(rates))
        engine.process(
            [shown(n, n / 100, **row) for n, row in enumerate(log.drop("reward").to_dicts())],
            [click(n, n / 100) for n in log["reward"].arg_true()],
        )
        pass_time(engine, 7200)
        estimate = evaluate(log, ["arm:b"]).candidates[0].estimates["snipw"]
        return max(engine.policy("x").arms, key=lambda each: each.weight), estimate.interval

    winner, (low, high) = results(log)
    assert (winner.arm, winner.mean) == ("b", pytest.approx(0.3, abs=0.03))
    assert 0.25 < low < 0.3 < high < 0.35
    winner, (_, high) = results(log.drop("seen"))
    assert winner.arm == "a"
    assert high < 0.15
