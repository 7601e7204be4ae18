"""The example shop with no Kafka behind it. tests/client/test_connected.py has it learn from a real one."""

import runpy
import sys
from datetime import timedelta
from threading import Thread

import pytest
import uvicorn
from playwright.sync_api import expect

from bandit_worker.client import connection
from bandit_worker.log.kafka.local import free_ports
from tests.support.deployment import eventually
from tests.support.manual import ROOT
from tests.worker.monitoring.conftest import page as page


@pytest.fixture
def shop(monkeypatch):
    """The program's globals, and its address."""
    folder, (port, nowhere) = ROOT / "examples/shop", free_ports(2)
    monkeypatch.setenv("BANDIT_KAFKA__BOOTSTRAP_SERVERS", f"127.0.0.1:{nowhere}")
    monkeypatch.setattr(sys, "argv", ["shop.py", str(folder / "bandit.toml")])
    program = runpy.run_path(str(folder / "shop.py"))
    server = uvicorn.Server(uvicorn.Config(program["app"], host="127.0.0.1", port=port, log_config=None))
    (thread := Thread(target=server.run)).start()
    try:
        eventually(lambda: server.started)
        yield program, f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()
        program["selector"].close(timeout_s=0)


def test_it_fits_a_phone_and_says_only_what_became_of_a_click(shop, page, monkeypatch):
    program, address = shop
    phone = page.context.browser.new_page(viewport={"width": 320, "height": 568}, is_mobile=True)
    clicks = program["selector"].connection.ensure_started().by_topic[program["config"].kafka.clicks_topic]

    def links():
        phone.goto(f"{address}/?weather=rain")
        return [each.get_attribute("href") for each in phone.locator(".product").all()]

    def said(link):
        phone.goto(address + link)
        assert phone.evaluate("document.documentElement.scrollWidth") == 320
        return phone.locator("p").inner_text()

    first, second = links()
    assert phone.evaluate("document.documentElement.scrollWidth") == 320
    for link in phone.locator("a").all():
        expect(link).to_be_in_viewport(ratio=1)
        assert link.bounding_box()["height"] >= 44

    product = first.partition("?")[0]
    assert said(product) == ""
    for impression_id in ("forged", second.partition("=")[2]):
        assert said(f"{product}?from_impression={impression_id}").startswith("No click was sent")
    eventually(lambda: any(program["selector"].connection.failures.values()))
    assert said(first) == "Your click is waiting in the shop, since Kafka is not taking events."
    assert "used already" in said(first)

    with monkeypatch.context() as patch:
        patch.setattr(connection, "MAX_QUEUED_BYTES", 0)
        assert said(second) == "No click was sent: the queue for Kafka is full."
        unlogged, _ = links()
    assert "no record" in said(unlogged)

    ((key, shown),) = program["unclicked"].items()
    program["unclicked"][key] = shown.model_copy(
        update={"timestamp": shown.timestamp - timedelta(seconds=61)}
    )
    assert said(second) == "No click was sent: it came after the attribution window."
    assert len(clicks.events) == 1
