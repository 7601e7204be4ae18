"""Who stays on an arm, who leaves it, and what is logged, with an application's mapping."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from threading import Barrier

import pytest

from bandit_worker import Impression, Selector
from bandit_worker.client.assignments.breaker import Breaker
from bandit_worker.client.assignments.store import StoreError
from bandit_worker.core.errors import SelectionError
from tests.support.selectors import connected, policy_with

EVEN = {"a": 1 / 3, "b": 1 / 3, "c": 1 / 3}
UNITS = [f"user-{number}" for number in range(600)]


def visit(selector, **request):
    return {unit: selector.select("x", unit=unit, **request) for unit in UNITS}


def arms(shown):
    return {unit: each.arm for unit, each in shown.items()}


def started(**fields):
    selector = Selector([policy_with(EVEN, **fields)], assignments={})
    return selector, visit(selector)


@pytest.mark.parametrize("attribution", ["unit", "impression"])
def test_a_repeat_keeps_its_arm_and_holdout_mark_and_claims_no_draw(attribution):
    selector, first = started(attribution=attribution, holdout=0.2, uniform_share=0.2)
    assert {(each.kept, each.propensity, each.policy_version) for each in first.values()} == {
        (None, 1 / 3, 1)
    }
    selector.update(policy_with({"a": 1, "b": 0, "c": 0}, 2, attribution=attribution))
    for unit, again in visit(selector).items():
        assert (again.arm, again.holdout) == (first[unit].arm, first[unit].holdout)
        assert (again.kept, again.propensity, again.policy_version) == (True, None, None)
        assert again.impression_id != first[unit].impression_id
        assert Impression.model_validate_json(again.model_dump_json()) == again
    assert 80 < sum(each.holdout for each in first.values()) < 160
    assert Counter(selector.assignments.counts) == Counter(new=600, kept=600)


def test_only_a_unit_experiment_logs_the_unit_and_no_store_holds_it():
    held, digest = {}, sha256(b"ann@example.com").hexdigest()[:32]
    for attribution, logged in (("unit", "ann@example.com"), ("impression", digest)):
        selector = Selector([policy_with(EVEN, attribution=attribution)], 0, held)
        assert selector.select("x", unit="ann@example.com").unit_id == logged
    assert list(held) == [f"x:{digest}"]
    assert "ann" not in str(held)
    assert selector.select("x", unit=7).unit_id == selector.select("x", unit="7").unit_id
    assert selector.select("x", unit="").unit_id is selector.select("x").unit_id is None


@pytest.mark.parametrize("status", ["serving", "new", "retired"])
def test_no_weight_moves_nobody(status):
    selector, first = started()
    selector.update(policy_with({"a": 0, "b": 0.5, "c": 0.5}, 2, {"a": status}))
    assert arms(visit(selector)) == arms(first)
    assert selector.select("x", eligible=["a"], unit=next(u for u in UNITS if first[u].arm == "a")).kept


@pytest.mark.parametrize("status", ["disabled", "stopped", "unlisted", None])
def test_a_withdrawn_arms_units_move_once_by_a_fair_draw_and_do_not_return(status):
    selector, first = started()
    selector.update(policy_with({"b": 0.5, "c": 0.5} | ({"a": 0} if status else {}), 2, {"a": status}))
    second = visit(selector)
    moved = [second[unit] for unit in UNITS if first[unit].arm == "a"]
    assert {(each.kept, each.propensity, each.policy_version) for each in moved} == {(None, 0.5, 2)}
    assert sum(each.arm == "b" for each in moved) / len(moved) == pytest.approx(0.5, abs=0.12)
    assert all(second[unit].arm == each.arm for unit, each in first.items() if each.arm != "a")
    selector.update(policy_with({"a": 0.9, "b": 0.05, "c": 0.05}, 3))
    assert arms(visit(selector)) == arms(second)
    assert selector.assignments.counts["moved"] == len(moved)


def test_a_shipment_takes_everyone_and_undoing_it_gives_them_back():
    selector, first = started()
    selector.update(policy_with({"a": 0, "b": 1, "c": 0}, 2, state="shipped"))
    assert {each.arm for each in (*visit(selector).values(), selector.select("x", keep="a"))} == {"b"}
    selector.update(policy_with(EVEN, 3))
    assert arms(visit(selector)) == arms(first)


def test_an_arm_that_is_not_eligible_is_replaced_for_that_request_alone():
    selector, first = started()
    for unit, shown in visit(selector, eligible=["b", "c"]).items():
        assert (shown.kept, shown.propensity) == ((None, 0.5) if first[unit].arm == "a" else (True, None))
        assert shown.arm != "a"
    assert arms(visit(selector)) == arms(first)


@pytest.mark.parametrize("older", [{"b": 1}, {"a": 0, "b": 1}])
def test_a_process_with_an_older_policy_undoes_no_assignment(older):
    held = {}
    ahead = Selector([policy_with({"a": 1, "b": 0}, 2)], assignments=held)
    behind = Selector([policy_with(older, 1, {"a": "disabled"})], assignments=held)
    assert [each.select("x", unit=1).arm for each in (ahead, behind)] == ["a", "b" if "a" in older else "a"]
    assert ahead.select("x", unit=1).kept


def test_a_discovered_arm_is_kept_where_the_request_offers_it():
    selector = Selector([policy_with({"a": 1}, new_arm_share=1)], assignments={})
    offers = (["fresh"], None, ["a", "fresh"])
    assert [selector.select("x", None, each, 1).arm for each in offers] == ["fresh", "a", "fresh"]
    assert selector.select("x", keep="invented").arm == "a"


def test_keep_needs_no_store():
    policy = policy_with(EVEN, attribution="unit", holdout=0.2, uniform_share=0.2)
    selector = Selector([policy])
    for unit, first in visit(selector, keep=None).items():
        again = selector.select("x", unit=unit, keep=first.arm)
        assert (first.kept, again.kept, again.arm, again.holdout) == (None, True, first.arm, first.holdout)
    selector.update(policy_with({"a": 0, "b": 1}, 2, {"a": "stopped"}))
    for arm in ("a", "invented"):
        shown = selector.select("x", keep=arm)
        assert (shown.arm, shown.kept, shown.propensity) == ("b", None, 1)


def test_looking_assigns_nothing():
    selector, first = started()
    assert arms(visit(selector, assign=False)) == arms(first)
    assert not any(selector.select("x", unit="new", assign=assign).kept for assign in (False, False, True))
    assert Counter(selector.assignments.counts) == Counter(new=601)


def test_slates_and_experiments_that_are_not_sticky_use_no_store():
    held = {}
    Selector([policy_with(EVEN)], assignments=held).select_slate("x", 2, unit=1)
    loose = policy_with(EVEN, attribution="unit", sticky=False)
    assert (
        Selector([loose], assignments=held).select("x", unit=1).arm
        == Selector([loose]).select("x", unit=1).arm
    )
    assert held == {}


@pytest.mark.parametrize("has_policy", [True, False])
def test_a_unit_experiment_refuses_what_would_spoil_it(has_policy):
    with connected(experiments={"x": {"attribution": "unit", "arms": list(EVEN)}}) as selector:
        if has_policy:
            selector.update(policy_with(EVEN, attribution="unit"))
        for call, remedy in (
            (lambda: selector.select("x", keep="a"), "Give the `unit`"),
            (lambda: selector.select("x", unit="", keep="a"), "Give the `unit`"),
            (lambda: selector.select("x", unit="u" * 1025, keep="a"), "at most 1,024"),
            (lambda: selector.select("x", unit=1), r"\[assignments\].*`keep`.*sticky = false"),
            (lambda: selector.select_slate("x", 2, unit=1), "Use `select`"),
        ):
            with pytest.raises(SelectionError, match=remedy):
                call()
        assert selector.select("x", unit=1, keep="c").arm == "c"


def test_before_the_first_policy_units_are_assigned_and_a_disabled_arm_is_not_served():
    held = {}
    with connected(held, experiments={"x": {"arms": list(EVEN)}}) as selector:
        first = arms(visit(selector))
    with connected(held, experiments={"x": {"arms": list(EVEN), "disabled": ["a"]}}) as selector:
        assert "a" not in arms(visit(selector)).values()
        selector.update(policy_with({"a": 0.01, "b": 0.01, "c": 0.98}))
        assert arms(visit(selector)) == first


@pytest.mark.parametrize("is_move", [False, True])
def test_two_that_both_find_nothing_usable_agree_and_one_logs_the_draw(is_move):
    class Racing(dict):
        def get(self, key):
            found = super().get(key)
            barrier.wait(10)
            return found

    held, barrier = {}, Barrier(2)
    if is_move:
        Selector([policy_with({"c": 1})], assignments=held).select("x", unit=1)
    held = Racing(held)
    policies = [policy_with({"a": share, "b": 1 - share}, 2) for share in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda each: Selector([each], assignments=held).select("x", unit=1), policies)
    assert one.arm == other.arm != "c"
    assert {one.kept, other.kept} == {True, None}


def test_a_mapping_that_fails_is_counted_and_its_error_is_not_quoted(caplog):
    class Broken(dict):
        def setdefault(self, key, value):
            raise OSError("hunter2")

    held = {}
    Selector([policy_with({"a": 1})], assignments=held).select("x", unit="known")
    selector = Selector([policy_with(EVEN)], assignments=Broken(held))
    assert arms(visit(selector)) == arms(visit(Selector([policy_with(EVEN)])))
    assert selector.select("x", unit="known").kept
    assert (selector.assignments.counts["failed"], selector.assignments.is_up) == (600, False)
    assert (caplog.text.count("cannot be written: OSError"), caplog.text.count("hunter2")) == (1, 0)


def test_a_value_that_cannot_be_read_is_replaced():
    held = {}
    selector = Selector([policy_with(EVEN)], assignments=held)
    selector.select("x", unit=1)
    held.update(dict.fromkeys(held, b"\xff"))
    assert [selector.select("x", unit=1).kept for _ in range(2)] == [None, True]


@pytest.mark.parametrize("fails", [True, False])
def test_a_store_that_hangs_or_is_slow_takes_a_twentieth_of_the_time_and_is_used_again(fails):
    now_s, waited_s = 0.0, 0.0

    def hang():
        nonlocal now_s, waited_s
        now_s, waited_s = now_s + 0.25, waited_s + 0.25
        if fails:
            raise StoreError("timed out")

    breaker = Breaker("read", lambda: now_s)
    while now_s < 200:
        now_s += 0.1
        with suppress(StoreError):
            breaker.call(hang)
    assert 0.04 < waited_s / now_s < 0.055
    assert not breaker.is_up
    now_s += 5
    assert (breaker.call(str.upper, "a"), breaker.call(str.upper, "b"), breaker.is_up) == ("A", "B", True)
