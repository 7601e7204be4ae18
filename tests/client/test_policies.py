"""A selector follows experiments that come and go. The topic is in memory, and is read by hand."""

import random
from collections import Counter
from contextlib import ExitStack

import pytest

from bandit_worker import Config, Engine, Selector
from bandit_worker.client import policies
from bandit_worker.core.errors import NoPolicyError, SelectionError
from bandit_worker.decision.units import unit_digest
from bandit_worker.log.ports import Partition
from bandit_worker.log.published import Published
from tests.support.events import batch
from tests.support.memory_log import MemoryClient, MemoryCluster
from tests.support.selectors import connected, policy_with, queued

CHECKOUT = {
    "arms": ["a", "b"],
    "attribution": "unit",
    "goal": "purchase",
    "reward": "gaussian",
    "sticky": False,
}


def starting(name, table):
    return Engine(Config.from_table({"experiments": {name: table}})).policy(name)


def article(number, winner, version=1, **more):
    name = f"article-{number}"
    return policy_with({winner: 1}, version, experiment=name, template_name="article-*", **more)


class Site:
    def __init__(self, selector):
        self.selector, self.cluster = selector, MemoryCluster(random.Random(0), {"policies": 1}, [])
        self.client = MemoryClient(self.cluster, "ours")
        self.writer, self.reader = Published(self.client, "policies"), Published(self.client, "policies")

    def publish(self, *some, ended=(), is_read=True):
        messages = {each.experiment.encode(): each for each in some} | dict.fromkeys(map(str.encode, ended))
        self.writer.write(self.client, "ours", messages)
        if is_read:
            self.read()

    def read(self):
        self.selector._policies.follow(self.reader.highest, self.reader.refresh())

    def arms(self, name, eligible=None):
        return {self.selector.select(name, eligible=eligible).arm for _ in range(60)}


@pytest.fixture
def open_site():
    with ExitStack() as stack:
        yield lambda tables, **more: Site(stack.enter_context(connected(experiments=tables, **more)))


def test_a_template_serves_before_any_policy_and_again_after_the_end(open_site):
    site = open_site({"article-*": {}, "article-0": {"arms": ["own"]}})
    assert site.arms("article-1", ["a", "b", "z"]) == {"a", "b", "z"}
    site.publish(starting("article-*", {"disabled": ["z"]}))
    assert (site.arms("article-1", ["a", "b", "z"]), site.arms("article-0")) == ({"a", "b"}, {"own"})
    shown = site.selector.select("article-1", eligible=["a", "b", "z"])
    assert (shown.experiment, shown.propensity, shown.policy_version) == ("article-1", 0.5, None)
    site.publish(article(1, "a"))
    assert site.arms("article-1", ["a", "b"]) == {"a"}
    site.publish(article(1, "b", version=2))
    assert site.arms("article-1", ["a", "b"]) == {"b"}
    site.publish(ended=["article-1"])
    assert (site.arms("article-1", ["a", "b"]), site.selector.policy("article-1")) == ({"a", "b"}, None)
    with pytest.raises(NoPolicyError, match="pass `eligible`"):
        site.selector.select("article-1")
    with pytest.raises(NoPolicyError, match="name of one experiment"):
        site.selector.select("article-*", eligible=["a"])


def test_tables_that_its_config_lacks_are_served_and_removed_ones_are_not(open_site):
    site = open_site({"x": {"arms": ["a"]}, "article-*": {}})
    site.publish(starting("box-*", {"arms": ["p", "q"]}), starting("new", {"arms": ["n"]}))
    assert (site.arms("box-1"), site.arms("new"), site.selector.experiments()) == (
        {"p", "q"},
        {"n"},
        ["x", "new"],
    )
    removed = starting("article-*", {}).model_copy(update={"state": "archived"})
    site.publish(policy_with({"a": 1}, state="archived"), removed)
    for name, said in (("x", "is archived"), ("article-1", "no longer has"), ("neww", "did you mean 'new'")):
        with pytest.raises(NoPolicyError, match=said):
            site.selector.select(name, eligible=["a"])
    assert site.selector.experiments() == ["new"]
    site.publish(policy_with({"b": 1}, version=2))
    assert site.arms("x") == {"b"}


def test_only_a_templates_experiment_ends_with_a_tombstone_also_one_that_was_missed(open_site):
    site = open_site({"article-*": {}})
    site.publish(policy_with({"a": 1}), article(1, "a"), article(2, "a"))
    assert site.arms("article-1") == {"a"}
    site.cluster.append(Partition("policies", 0), None, b"article-2")  # by hand
    site.publish(ended=["x", "article-1"], is_read=False)
    site.selector._policies.follow(Published(site.client, "policies").highest, None)
    assert (site.arms("x"), site.arms("article-2"), site.selector.policy("article-1")) == ({"a"}, {"a"}, None)


def test_it_parses_only_what_it_uses_and_holds_nothing_of_what_has_ended(open_site, monkeypatch):
    site, parsed, read = open_site({"article-*": {}}), [], policies.read_policy
    monkeypatch.setattr(policies, "read_policy", lambda value: parsed.append(value) or read(value))
    monkeypatch.setattr(policies, "MAX_PARSED_POLICIES", 10)
    site.publish(*(article(n, "a") for n in range(300)))
    assert site.arms("article-7") == {"a"}
    site.publish(*(article(n, "b", version=2) for n in range(300)))
    assert (site.arms("article-7"), len(parsed)) == ({"b"}, 2)
    assert {site.selector.select(f"article-{n}").arm for n in range(300)} == {"b"}
    known = site.selector._policies
    assert len(known._choosers) == 10
    site.publish(ended=[f"article-{n}" for n in range(300)])
    assert known._choosers == known._published == known._parsed_on_demand == site.reader.highest == {}


@pytest.mark.parametrize("table", ["checkout", "check*"])
def test_rewards_follow_a_unit_experiment_that_its_config_lacks(open_site, table):
    site = open_site({"x": {"arms": ["a"], "watch": {"purchase": {}}}})
    selector = site.selector
    selector.reward("shown", unit="ann", metric="purchase")
    site.publish(policy := starting(table, CHECKOUT))
    selector.send(selector.select("checkout", unit="ann"))
    selector.reward(unit="ann", metric="purchase", reward=-5)
    with pytest.raises(SelectionError, match="summed as an amount"):
        selector.reward(unit="ann", metric="purchase")
    site.publish(policy.model_copy(update={"state": "archived", "version": 99}))
    selector.reward("shown", unit="ann", metric="purchase")
    sent = [(each["unit_id"], each["reward"]) for each in queued(selector, "clicks")]
    assert sent == [(unit_digest("ann"), 1), ("ann", -5), (unit_digest("ann"), 1)]
    assert queued(selector, "impressions")[0]["unit_id"] == "ann"


def test_a_unit_that_a_templates_experiment_needs_is_never_dropped_in_silence(open_site):
    site = open_site({"x": {}}, fields={"impression": {"unit_id": ""}})
    site.publish(starting("check*", CHECKOUT))
    with pytest.raises(SelectionError, match="unit_id"):
        site.selector.send(site.selector.select("checkout", unit="ann"))


@pytest.mark.parametrize("table", [{}, {"arms": ["a", "b", "c"]}])
def test_held_weights_work_with_eligible_arms_and_sticky_units(table):
    engine = Engine(Config.from_table({"experiments": {"article-*": table | {"policy": "random"}}}))
    selector, arms = Selector([engine.policy("article-*")], seed=0, assignments={}), ["a", "b", "c"]

    def by_unit(eligible=arms):
        return [selector.select("article-1", eligible=eligible, unit=n).arm for n in range(90)]

    def act(action, **options):
        engine.control("article-1", action, **options)
        selector.update(engine.policy("article-1"))

    first = by_unit()
    engine.process(*batch(dict.fromkeys(arms, (5, 50)), experiment="article-1"))
    act("freeze")
    assert (by_unit(), set(first), set(by_unit(["b", "c"]))) == (first, set(arms), {"b", "c"})
    act("ship", arm="a")
    assert set(by_unit()) == set(by_unit(["a", "brand-new"])) == {"a"}
    others = Counter(
        (each.arm, each.propensity)
        for each in (selector.select("article-1", eligible=["b", "c"]) for _ in range(60))
    )
    assert others.keys() == {("b", 0.5), ("c", 0.5)}
    act("resume")
    assert by_unit() == first
