"""A unit experiment that goes wrong, as a real browser and a real Prometheus see it."""

import random
import time

import pytest
from playwright.sync_api import expect

from tests.support.deployment import eventually
from tests.support.processes import running
from tests.support.prometheus import CHOICES, PANELS, Prometheus, filled_in
from tests.support.traffic import Send

UNITS, HARMFUL = 4000, "<b>new</b>"
SETTINGS = {
    "arms": ["old", HARMFUL],
    "attribution": "unit",
    "attribution_window": "7d",
    "goal": "purchase",
    "reward": "gaussian",
    "watch": {"refund": {"max_lift": 0.1}},
}


def traffic():
    """Both arms sell alike, and the new one has six times the refunds. Each fifth old unit crosses over."""
    rng, start_s = random.Random(0), time.time() - 3000
    for unit in range(UNITS):
        event, is_new = {"unit_id": unit, "timestamp": start_s + unit / 2}, unit % 2
        yield "impressions", event | {"arm": SETTINGS["arms"][is_new]}
        event["timestamp"] += 1
        if unit % 10 == 0:
            yield "impressions", event | {"arm": HARMFUL}
        if rng.random() < 0.5:
            yield "clicks", event | {"metric": "purchase", "reward": 20_000}
        if unit // 2 % 20 < (12 if is_new else 2):
            yield "clicks", event | {"metric": "refund"}


def test_a_stopped_arm_and_crossovers_reach_the_page_the_panels_and_the_alerts(
    deploy, page, program, tmp_path
):
    site = deploy(experiments={CHOICES["experiment"]: SETTINGS}).create_inputs(1, 1)
    site.produce([Send(0, stream, event, 0) for stream, event in traffic()])
    worker = site.start().wait_until_ready()

    page.goto(f"http://127.0.0.1:{worker.port}/")
    expect(page.locator(".facts")).to_contain_text("Units4,000Events of purchase")
    expect(page.locator(".facts")).to_contain_text("Crossovers400")
    expect(page.locator(".stop")).to_contain_text(f"{HARMFUL} was stopped. Its 'refund' was at least")
    expect(page.locator(".verdict")).to_have_count(0)  # one arm is left, so there is nothing to decide
    refund, purchase = page.locator(".comparison").all_inner_texts()
    assert refund.split("\t")[:2] + refund.split("\t")[4:] == [HARMFUL, "refund", "worse", "broken"]
    assert purchase.split("\t")[4] == "cannot tell yet"
    expect(page.locator("#warnings")).to_contain_text("20 crossovers for each 100 units")
    assert (page.errors, page.locator("main b").count()) == ([], 0)
    page.close()

    (policy,) = site.status()["policies"]
    lifts = sorted((each["lift"], *each["interval"]) for each in policy["comparisons"])
    assert lifts[1][1] < 5 < lifts[1][2]
    expected = {
        "Lift over the control": list(zip(*lifts, strict=True)),
        "Stopped arms": [[1]],
        "Reward": [sorted(arm["reward"] for arm in policy["arms"])],
        "Watched totals": [[200, 1200]],
        "Crossovers for each unit": [[0.2]],
    }
    prometheus = Prometheus(program("prometheus"), tmp_path, [worker])

    def check():
        for title, lines in expected.items():
            for target, values in zip(PANELS[title], lines, strict=True):
                found = sorted(prometheus.values(filled_in(target["expr"], 1, 2, 300)))
                assert found == pytest.approx(values, abs=0.05), title
        assert prometheus.values('ALERTS{alertname="BanditArmStopped", alertstate="firing"}') == [1]

    with running(*prometheus.command):
        eventually(check)
        crossing = {"unit_id": 2, "arm": HARMFUL, "timestamp": time.time()}
        site.produce([Send(0, "impressions", crossing, 0)])
        eventually(lambda: prometheus.values('ALERTS{alertname="BanditCrossovers"}') == [1])
        assert prometheus.values("ALERTS") == [1, 1]
