"""The status page in Chromium."""

import re
import signal
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import expect

from bandit_worker.messages.status import Tally
from bandit_worker.worker.monitoring import overview
from tests.support.deployment import eventually
from tests.support.events import batch
from tests.support.manual import typed
from tests.support.results import catalogue
from tests.support.traffic import Send

MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'


def send(site, experiment, results, at):
    impressions, clicks = batch(results, at=at, experiment=experiment)
    site.produce(
        [Send(0, "impressions", each, 0) for each in impressions]
        + [Send(0, "clicks", each, 0) for each in clicks]
    )


def test_a_worker_without_the_learner_shows_everything_and_keeps_it_up_to_date(deploy, page):
    experiments = {MARKUP: {"attribution_window": "10s"}, "empty": {}} | {
        f"test-{n}": {"arms": list(range(30))} for n in range(10)
    }
    site = deploy(experiments=experiments).create_inputs(1, 1)
    workers = [site.start(), site.start()]
    send(site, MARKUP, {MARKUP: (300, 1000), "__proto__": (100, 1000)}, at=0)
    for worker in workers:
        worker.wait_until_ready()

    def find_other():
        others = [each for each in workers if ("bandit_lost_offsets_total",) not in each.metrics()]
        return len(others) == 1 and others[0]

    other = eventually(find_other)
    address = f"http://127.0.0.1:{other.port}/"
    page.goto(address)
    card = page.locator(".experiment").first
    expect(card.locator("h2")).to_have_text(MARKUP)
    expect(card.locator(".verdict")).to_contain_text(f"Decided {MARKUP} leads")
    expect(card.locator("tbody tr").first).to_contain_text(
        re.compile(r"</b>(29|30)\.\d%2\d\.\d% to 3\d\.\d%.*1,000300$")
    )
    expect(card.locator(".facts")).to_contain_text(re.compile(r"Estimated regret(19|20)\d"))
    expect(card.locator("polygon")).to_have_count(2)
    expect(card.locator("polyline")).to_have_count(2)
    best, worst = page.evaluate(
        "[...document.querySelectorAll('circle')].slice(0, 2).map(dot => dot.cx.baseVal.value)"
    )
    assert best > worst
    expect(page.locator(".experiment").nth(1)).to_contain_text("No policy yet")
    assert page.locator("main img, main b").count() == 0

    site.produce([Send(0, "clicks", {"no": "id"}, 0)] * 7)
    send(site, MARKUP, {"__proto__": (50, 500)}, at=60)
    expect(card.locator(".facts")).to_contain_text("Impressions2,500")
    expect(page.locator("#events .dropped")).to_have_text("7")

    expect(page.locator("#more")).to_contain_text("10 of 12 experiments")
    page.get_by_label("Find an experiment").fill("test-9")
    expect(card).to_contain_text(re.compile("test-9.*and 18 more arms"))
    assert page.errors == []
    assert all(url.startswith(address) for url in page.requested)
    with pytest.raises(urllib.error.HTTPError, match="405"):
        urllib.request.urlopen(address, data=b"", timeout=5)

    other.kill()
    expect(page.get_by_role("status")).to_have_text("The worker does not answer")


def test_a_contextual_policy_has_a_table_of_segments_and_no_best_arm_for_everyone(page):
    view = overview.overview_of(["carousel"], "", lambda _: (catalogue(MARKUP), None), Tally(), [])
    folder = Path(overview.__file__).with_name("page")
    page.route("**/*", lambda route: route.fulfill(path=folder / route.request.url.rpartition("/")[2]))
    page.route("**/status.json*", lambda route: route.fulfill(body=view.model_dump_json()))
    page.goto("http://127.0.0.1/index.html")
    expect(page.locator(".segment").first).to_contain_text(f"country = de, age < 3570.0%{MARKUP}12.0")
    expect(page.locator(".experiment thead").last).to_have_text("ArmMean where shownTrafficImpressionsClicks")
    expect(page.locator(".facts")).to_contain_text("Impressions72,000Clicks1,300")
    expect(page.locator(".experiment")).to_contain_text("and 5,000 more arms")
    assert (page.errors, page.locator("main img, main b").count()) == ([], 0)


def test_the_demo_prints_the_address_and_can_keep_running(page, tmp_path):
    command = typed("bandit-worker demo --keep-running", "--in-process", "--seconds", 2)
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        try:
            line = next(line for line in demo.stdout if "Ctrl-C" in line)
            page.goto(re.search(r"http://\S+", line)[0])
            impressions = page.locator(".facts dd").first
            expect(impressions).not_to_have_text(impressions.inner_text())
            expect(page.locator("tbody th").first).to_have_text("page-a")
        finally:
            demo.send_signal(signal.SIGTERM)
        assert (demo.wait(30), page.errors) == (0, [])
