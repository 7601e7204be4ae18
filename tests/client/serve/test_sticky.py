"""Units through `serve`."""

import asyncio
import json
from threading import Event

from bandit_worker import Config, Selector
from bandit_worker.client.serve.api import create_app
from bandit_worker.client.serve.decisions import Decisions
from tests.support.deployment import eventually
from tests.support.events import settled
from tests.support.serving import ask, call, sent


def decide(port, unit, **more):
    return ask(port, "/decide", {"experiment": "checkout", "unit": unit, **more})[1]


def test_a_unit_stays_on_its_arm_and_is_rewarded_by_its_id(served):
    site, port = served
    for arm in ("old", "new"):
        assert not decide(port, f"on-{arm}", eligible=[arm]).get("kept")
        for again in (decide(port, f"on-{arm}"), decide(port, f"had-{arm}", keep=arm)):
            assert (again["arm"], again["kept"]) == (arm, True)

    order = {"unit": "on-new", "metric": "purchase", "reward": 42.5}
    for without, cause in (("reward", "reward"), ("unit", "unit")):
        status, problem = ask(port, "/reward", {key: order[key] for key in order.keys() - {without}})
        assert (status, cause in problem["detail"]) == (422, True), problem
    assert ask(port, "/reward", order)[0] == 202

    def its_clicks():
        return [
            each for each in sent(site, site.kafka.clicks_topic) if each.get("unit_id") == "on-new"
        ] or False

    assert [(each["metric"], each["reward"]) for each in eventually(its_clicks)] == [("purchase", 42.5)]


def test_a_request_that_waits_for_the_store_holds_up_no_other():
    entered, released = Event(), Event()

    class SlowStore(dict):
        def get(self, key):
            entered.set()
            return released.wait(20) and None

    selector = Selector([settled({"a": (1, 30)}).policy("x")], assignments=SlowStore())
    selector.assignments.is_remote = True
    decisions = Decisions(Config.from_table({"experiments": {"other": {}}}), selector)
    app, body = create_app(decisions, None, None), {"experiment": "x", "send": False}

    async def both():
        waiting = asyncio.create_task(call(app, "/decide", body | {"unit": "u"}))
        await asyncio.to_thread(entered.wait, 20)
        assert ((await call(app, "/decide", body))[0], waiting.done()) == (200, False)
        released.set()
        return json.loads((await waiting)[1])["arm"]

    assert asyncio.run(both()) == "a"
    assert decisions.counts == {"other": 0, "(other)": 2}  # a name that the config lacks adds no series
