"""What `status` prints."""

import re

import pytest

from bandit_worker.cli.status import print_status
from bandit_worker.core.errors import NoPolicyError
from bandit_worker.messages.status import Status, Tally
from tests.support.events import settled
from tests.support.results import REASON, arm_with, catalogue, checkout, compared, crowded
from tests.support.selectors import policy_with


@pytest.fixture
def printed(capsys):
    def run(policy):
        print_status(Status.of([policy], Tally()), as_json=False)
        out, err = capsys.readouterr()
        return re.sub(r" +", " ", out), err

    return run


@pytest.mark.slow
def test_a_banner_test_is_short_and_says_what_is_proven(printed):
    engine = settled({"a": (300, 3000), "b": (1200, 6000), "c": (105, 1000)}, arms=["a", "b", "c"])
    out, err = printed(engine.policy("x"))
    lines = out.split("\n\n")[0].splitlines()
    assert lines[1] == "arm weight impressions clicks mean 95% interval P(best) status"
    assert re.fullmatch(r"b \+\d+\.\d% \+\S+ to \+\S+ better", lines[6])
    assert lines[7] == "Cannot tell yet whether c is better or worse than a, the control."
    # An even split would have earned (0.1 + 0.2 + 0.105) / 3 of 10,000, and this earned 1,605.
    earned = r"The bandit has earned more than an even split: about \+\d+ clicks .* interval (\S+) to (\S+)\."
    low, high = map(int, re.fullmatch(earned, lines[9]).groups())
    assert low < 255 < high
    assert (len(lines), err) == (10, "")


def test_a_contextual_policy_has_a_winner_for_each_segment_and_none_for_everyone(printed):
    out, _ = printed(catalogue("\x1b[2J"))
    lines = [line.strip() for line in out.splitlines()]
    assert lines[1] == "arm traffic impressions clicks reward mean where shown status"
    assert lines[3] == "sku-2 0.0% 1,000 200 10,000.50 10.00 serving"
    assert lines[4] == "and 5,000 arms that were shown less, with 70,000 impressions and 900 clicks in all"
    assert lines[7:13] == [
        "segment share best arms mean 95% interval P(best)",
        r"country = de, age < 35 70% \x1b[2J 12.0 11.0 to 13.0 97.0%",
        "sku-2 8.0 7.0 to 9.0 3.0%",
        "country != de 30% sku-2 12.0 11.0 to 13.0 97.0%",
        r"\x1b[2J 8.0 7.0 to 9.0 3.0%",
        "What changes the best arm: country with age; arm_features.price.",
    ]
    assert "The feature arm_features.price was absent from 4 impressions." in lines
    assert "No feature has been found" in printed(catalogue(effects=[], segments=[]))[0]
    assert "segment" not in printed(catalogue(has_data=False))[0]
    assert "72,000 by segment - - learning" in printed(catalogue(template_name="car*"))[0]


def test_amounts_have_the_digits_that_tell_them_apart(printed):
    arms = [
        arm_with(name, mean=mean, interval=(mean - 8, mean + 8), reward=1000 * mean + 0.25)
        for name, mean in (("old", 10_010), ("new", 10_040))
    ]
    out, _ = printed(checkout(arms=arms, crossovers=3))
    assert "by unit, goal purchase" in out
    assert "arm weight units events reward mean" in out
    assert "old 50.0% 1,000 200 10,010,000.25 10,010 10,002 to 10,018" in out
    assert "new 50.0% 1,000 200 10,040,000.25 10,040 10,032 to 10,048" in out
    assert "new purchase - - cannot tell yet" in out
    assert "than its first: 3." in out


@pytest.mark.parametrize(
    ("bounds", "interval", "expected"),
    [
        ({"max_lift": 0.1}, (0.2, 0.4), "worse max +10%: broken"),
        ({"max_lift": 0.1}, (0.02, 0.08), "worse max +10%: kept"),
        ({"max_lift": 0.1}, (-0.3, -0.1), "better max +10%: kept"),
        ({"max_lift": 0.1}, (-0.1, 0.3), "cannot tell yet max +10%: cannot tell yet"),
        ({"min_lift": -0.02}, (-0.3, -0.1), "worse min -2%: broken"),
        ({"min_lift": 0}, (0.1, 0.3), "better min +0%: kept"),
        ({"min_lift": -0.1, "max_lift": 0.1}, (0.05, 0.2), "higher -10% to +10%: cannot tell yet"),
        (None, (-0.3, -0.1), "lower\n"),
    ],
)
def test_a_watched_metric_is_better_or_worse_only_as_its_guardrail_says(printed, bounds, interval, expected):
    arms = [
        arm_with(name, metrics={"refund": {"clicks": 2, "reward": total}})
        for name, total in (("old", 20), ("new", 31.5))
    ]
    guardrails, comparisons = {"refund": bounds} if bounds else {}, [compared("refund", "new", *interval)]
    out, _ = printed(checkout(arms=arms, guardrails=guardrails, comparisons=comparisons))
    assert "watched totals old new\nrefund 20.00 31.50\n" in out
    assert f"{interval[1]:+.1%} {expected}" in out


@pytest.mark.parametrize(
    ("leader", "decided", "interval", "expected"),
    [
        ("new", True, (0.01, 0.2), ""),
        ("new", True, (-0.01, 0.2), " So little is at stake, but new is not proven better than old."),
        ("old", True, (-0.2, 0.01), " So little is at stake, but not every other arm is proven worse."),
        ("old", True, (-0.2, -0.01), ""),
        ("new", False, (-0.01, 0.2), ""),
        ("new", False, (0.01, 0.2), " It is proven better than old, but .*"),
        ("new", True, (-0.2, -0.01), " .* Over the whole test, new has done worse than old."),
        ("old", True, (0.01, 0.2), " .* Over the whole test, old has done worse than new."),
    ],
)
def test_the_verdict_explains_itself_beside_the_comparison(printed, leader, decided, interval, expected):
    verdict = {"leader": leader, "expected_loss": 0.001, "decided": decided}
    out, _ = printed(checkout(verdict=verdict, comparisons=[compared("purchase", "new", *interval)]))
    assert re.search(rf"lose 0.01% against the best arm\.{expected}\n", out), out


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ((100, 2900), "earned more"),
        ((-2900, -100), "earned less"),
        ((-5, 9), "not clearly earned more or less"),
    ],
)
def test_a_gain_is_claimed_only_if_its_interval_allows(printed, interval, expected):
    out, _ = printed(checkout(gain={"reward": sum(interval) / 2, "interval": interval}))
    assert f"The bandit has {expected} than an even split: about {sum(interval) // 2:+,} in purchase," in out


def test_many_arms_and_metrics_fit_two_screens_with_the_worst_news_first(printed):
    out, err = printed(crowded())
    assert len(out.splitlines()) < 80
    assert max(map(len, out.splitlines())) < 120
    assert "\nold 0.1% " in out
    assert "guardrail\narm-3 metric-0 +30.0% +20.0% to +40.0% worse max +10%: broken" in out
    assert "and 804 more comparisons (804 cannot tell yet)" in out
    assert f"Stopped: arm-3. {REASON}" in out
    assert err.startswith("warning: A guardrail has stopped 'arm-3' and 9 more arms in 'checkout'.")


@pytest.mark.parametrize(
    ("new", "fields", "is_warned"),
    [
        ({"crossovers": 400}, {}, True),
        ({"crossovers": 60}, {}, False),
        ({"crossovers": 400}, {"sticky": False}, False),
        ({"crossovers": 400, "weight": 0, "status": "disabled"}, {}, False),
    ],
)
def test_crossovers_are_a_warning_only_where_units_should_have_stayed(printed, new, fields, is_warned):
    _, err = printed(checkout(arms=[arm_with("old"), arm_with("new", **new)], crossovers=400, **fields))
    assert ("there are 20 crossovers for each 100 units" in err) if is_warned else not err


def test_thousands_of_experiments_fit_a_screen_and_any_can_be_named(capsys):
    def article(number, **more):
        policy = policy_with({"a": 1}, experiment=f"article-{number}", template_name="article-*", **more)
        return policy.model_copy(update={"arms": [policy.arms[0].model_copy(update={"impressions": number})]})

    policies = [article(n, state="archived" if n > 2000 else "learning") for n in range(1, 3001)]
    status = Status.of([policy_with({"a": 1}), article(0, state="frozen"), *policies], Tally())

    def printed(wanted=None):
        print_status(status, False, wanted)
        return capsys.readouterr().out

    lines = printed().splitlines()
    start = lines.index("article-*: 2,001 live experiments, 1 frozen, 2,001,000 impressions")
    assert [line.split()[0] for line in lines[start + 2 : start + 5]] == [
        "article-0",
        "article-2000",
        "article-1999",
    ]
    assert (lines[0].startswith("x: thompson"), "Archived: 1,000 experiments" in lines, len(lines) < 45) == (
        True,
    ) * 3
    assert printed("article-2500").startswith("article-2500: thompson, version 1, archived")
    assert printed("article-77*").count("article-77") == 11
    with pytest.raises(NoPolicyError, match="did you mean 'article-7"):
        printed("artcle-777")
