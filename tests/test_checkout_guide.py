"""Follows docs/checkout.md on a real broker, with shoppers whose days pass quickly."""

import random
import re
import time
import tomllib
from collections import Counter, defaultdict
from datetime import UTC, datetime

import pytest

from tests.support.deployment import eventually
from tests.support.manual import blocks, output_of, python_on, typed

DAY_S, DAYS, NEWCOMERS = 86_400, 8, 500
# The split depends on when policies arrive, so the difference is too large for that to matter.
BUYING, REFUNDING = {"old": 0.15, "new": 0.5}, {"old": 0.3, "new": 0.05}


class Shop:
    """Calls the guide's functions, and keeps its own books."""

    def __init__(self, app):
        self.app, self.selector, self.rng = app, app["selector"], random.Random(0)
        self.seen, self.revenue, self.refunded, self.sent = defaultdict(set), Counter(), set(), 0
        self._send, self.selector.send = self.selector.send, self._send_backdated

    def _send_backdated(self, event):
        self.sent += 1
        return self._send(event.model_copy(update={"timestamp": datetime.fromtimestamp(self.now_s, UTC)}))

    def visit(self, user):
        arm = self.app["checkout_variant"](user)
        self.seen[user].add(arm)
        self.selector.send(self.selector.select("delivery", unit=user))
        if self.rng.random() < BUYING[arm]:
            order, amount = f"order-{self.sent}", round(self.rng.lognormvariate(3.8, 0.5), 2)
            self.now_s += 2
            for _ in range(1 + (self.rng.random() < 0.05)):  # a retry
                self.app["on_order"](user, order, amount)
            self.revenue[arm] += amount
            if self.rng.random() < REFUNDING[arm]:
                self.app["on_refund"](user, order)
                self.refunded.add(user)

    def pass_day(self, day, start_s):
        """Each user of the last three days may come back, and some orders are of users in no test."""
        earlier = range(max(day - 3, 0) * NEWCOMERS, day * NEWCOMERS)
        users = [*range(day * NEWCOMERS, (day + 1) * NEWCOMERS), *self.rng.sample(earlier, len(earlier) // 4)]
        self.rng.shuffle(users)
        for number, user in enumerate(users):
            self.now_s = start_s + DAY_S * (day + number / len(users))
            self.visit(f"user-{user}")
            if number % 10 == 0:
                self.app["on_order"](f"outsider-{self.sent}", f"order-{self.sent}", 20)


def test_users_keep_their_arms_no_revenue_is_lost_and_the_winner_is_shipped(deploy, tmp_path, monkeypatch):
    guide = tomllib.loads(blocks("docs/checkout.md", "toml")[0])
    del guide["kafka"]
    second = {"arms": ["slow", "fast"], "attribution": "unit", "goal": "purchase", "reward": "gaussian"}
    guide["experiments"]["delivery"] = second | {"attribution_window": "7d"}
    site = deploy(**guide).create_inputs(1, 1)
    (tmp_path / "bandit.toml").symlink_to(site.file)
    monkeypatch.chdir(tmp_path)
    assert output_of(typed("bandit-worker check bandit.toml"), tmp_path).endswith("Ready to run.\n")
    site.start(command=typed("bandit-worker run bandit.toml"), options={"cwd": tmp_path}).wait_until_ready()
    exec(python_on("docs/checkout.md"), app := {})
    shop, start_s = Shop(app), time.time() - DAYS * DAY_S

    def await_policy():
        eventually(lambda: sum(each["read"] for each in site.status()["events"].values()) == shop.sent)
        version = site.status()["policies"][0]["version"]
        eventually(lambda: (shop.selector.policy_version("checkout") or 0) >= version)

    with shop.selector:
        for day in range(DAYS):
            shop.pass_day(day, start_s)
            await_policy()
        assert {len(arms) for arms in shop.seen.values()} == {1}
        checkout, delivery = site.status()["policies"]
        for policy in (checkout, delivery):
            assert sum(arm["impressions"] for arm in policy["arms"]) == DAYS * NEWCOMERS
            assert sum(arm["reward"] for arm in policy["arms"]) == pytest.approx(shop.revenue.total())
            assert policy["crossovers"] == 0
        assert {arm["arm"]: arm["reward"] for arm in checkout["arms"]} == pytest.approx(shop.revenue)
        assert sum(arm["metrics"]["refund"]["reward"] for arm in checkout["arms"]) == len(shop.refunded)
        status = output_of(typed("bandit-worker status bandit.toml"), tmp_path)
        assert "find their unit" in output_of(typed("bandit-worker check bandit.toml"), tmp_path)
        assert re.search(r"\nnew +purchase .* better", status), status
        assert site.status()["warnings"] == []

        output_of(typed("bandit-worker control bandit.toml checkout ship --arm new"), tmp_path)
        eventually(lambda: shop.selector.policy("checkout").state == "shipped")
        latest = range((DAYS - 1) * NEWCOMERS, DAYS * NEWCOMERS)
        assert {app["checkout_variant"](f"user-{user}") for user in latest} == {"new"}
        await_policy()
        assert site.status()["policies"][0]["crossovers"] == sum(
            shop.seen[f"user-{user}"] == {"old"} for user in latest
        )
        assert site.status()["warnings"] == []
