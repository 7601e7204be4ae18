"""The selector and the examples, closing the loop through a real broker."""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bandit_worker import Config, Selector
from bandit_worker.client import connection as connection_module
from bandit_worker.log.kafka.local import free_ports
from bandit_worker.log.ports import Partition
from tests.conftest import skip_outside_ci
from tests.support.deployment import eventually
from tests.support.events import settled
from tests.support.manual import output_of, typed
from tests.support.serving import CONTEXTUAL, accepted, as_bandit_toml, request, running

ROOT = Path(__file__).parents[2]


def test_it_serves_evenly_at_first_then_learns_from_what_it_sends_in_the_mapped_shape(deploy):
    fields = {"impression": {"arm": "item.id", "context": "user"}, "click": {"impression_id": "ref.id"}}
    site = deploy(experiments=CONTEXTUAL, fields=fields).create_inputs()
    with Selector.connect(site.file) as selector:
        first = selector.select("x", {"side": "a"})
        assert (first.propensity, first.policy_version) == (0.5, None)
        clicks = 0
        for number in range(400):
            shown = selector.select("x", {"side": "ab"[number % 2]})
            assert selector.send(shown)
            clicks += shown.arm == shown.context["side"] and selector.reward(shown.impression_id)
        site.start()
        eventually(lambda: accepted(site) == [400, clicks])
        for side in "ab":
            eventually(
                lambda side=side: (
                    sum(selector.select("x", {"side": side}).arm == side for _ in range(100)) > 90
                ),
                20,
            )
    assert json.loads(site.read(site.kafka.impressions_topic)[0].value).keys() >= {"item", "user"}


FORKING = """
import os, sys, time
from bandit_worker import Selector
selector = Selector.connect(sys.argv[1])
def decide():
    for _ in range(50):
        selector.send(selector.select("x"))
decide()
time.sleep(0.5)
decide()
children = [os.fork() or (decide(), sys.exit()) for _ in range(2)]
assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
decide()
"""


EXITING = """
import sys, time
from bandit_worker import Selector
selector = Selector.connect(sys.argv[1])
selector.send(selector.select("x"))
while selector.connection.queued_events:
    time.sleep(0.005)
selector.send(selector.select("x"))
"""


def test_exit_delivers_the_last_events_on_a_connection_that_is_open(deploy):
    site = deploy(experiments={"x": {"arms": ["a", "b"]}}).create_inputs()
    subprocess.run([sys.executable, "-c", EXITING, site.file], check=True, timeout=90)
    assert len(list(site.read(site.kafka.impressions_topic))) == 2


def test_forked_children_send_their_own_events_and_exit_delivers_them(deploy):
    site = deploy(experiments={"x": {"arms": ["a", "b"]}}).create_inputs()
    subprocess.run([sys.executable, "-c", FORKING, site.file], check=True, timeout=90)
    ids = [json.loads(record.value)["impression_id"] for record in site.read(site.kafka.impressions_topic)]
    assert len(ids) == len(set(ids)) == 250


def test_without_kafka_it_keeps_its_policy_and_a_bounded_queue(monkeypatch):
    monkeypatch.setattr(connection_module, "MAX_QUEUED_BYTES", 10_000)
    config = Config.from_table(
        {"kafka": {"bootstrap_servers": f"127.0.0.1:{free_ports(1)[0]}"}, "experiments": {"x": {}}}
    )
    selector = Selector.connect(config, wait_s=0)
    assert selector.select("x", eligible=["new", "newer"]).propensity == 0.5
    selector.update(settled({"a": (1, 30)}).policy("x"))
    sent = [selector.send(selector.select("x")) for _ in range(100)]
    assert (sent[0], sent[-1], selector.connection.dropped_events) == (True, False, sent.count(False))
    assert (selector.select("x").arm, selector.connection.is_current) == ("a", False)
    assert selector.reward("has room of its own")
    selector.close(timeout_s=0)


def test_keys_headers_and_lists_reach_the_worker_and_a_key_chooses_its_partition(deploy):
    fields = {
        "impression": {"each": "items", "impression_id": ["_key", "_item.id"], "arm": "_item.id"},
        "click": {"where": "_headers.type == 'tap'", "impression_id": ["_headers.ranking", "item"]},
    }
    site = deploy(experiments={"x": {"arms": [True, False]}}, fields=fields).create_inputs()
    with Selector.connect(site.file) as selector:
        shown = [selector.select("x", eligible=[True]) for _ in range(30)]
        assert selector.send(shown)
        assert all(selector.reward(each.impression_id) for each in shown[:10])
    producer, topic = site.producer(partitioner="murmur2"), site.kafka.impressions_topic
    ours, theirs = {}, {}
    for number in range(3):
        ours |= {record.key: number for record in site.store.read(Partition(topic, number), 0)}
    site.start()
    eventually(lambda: accepted(site) == [30, 10])
    for key in ours:
        producer.produce(
            topic, b"{}", key, on_delivery=lambda _, sent: theirs.update({sent.key(): sent.partition()})
        )
    assert (producer.flush(30), len(ours), ours) == (0, 30, theirs)


def test_the_example_shop_learns_from_its_visitors(deploy):
    config = Config.load(ROOT / "examples/shop/bandit.toml")
    site = deploy(experiments=config.model_dump(mode="json", exclude_defaults=True)["experiments"])
    (port,), folder = free_ports(1), as_bandit_toml(site)
    shutil.copy(ROOT / "examples/shop/shop.py", folder)
    worker = site.start(command=typed("bandit-worker run bandit.toml"), options={"cwd": folder})
    output_of(typed("mkdir -p empty && touch empty/impressions.jsonl empty/clicks.jsonl"), folder)
    output_of(typed("bandit-worker play bandit.toml empty"), folder)
    worker.wait_until_ready()
    with running(typed("python shop.py bandit.toml", port), folder, port, "/style.css"):

        def visit(weather, wanted):
            links = dict(
                re.findall(r'href="(/products/(\w+)\?[^"]+)"', request(port, f"/?weather={weather}")[1])
            )
            for path in (path for path, product in links.items() if product == wanted):
                assert request(port, path)[0] == 200
            time.sleep(0.005)
            return next(iter(links.values())) == wanted

        eventually(
            lambda: sum(visit("rain", "umbrella") + visit("sun", "sunglasses") for _ in range(30)) > 54
        )


def test_the_javascript_client_in_the_docs_follows_the_weights():
    if not shutil.which("node"):
        skip_outside_ci("Node.js is not installed.")
    (client,) = re.findall(r"```js\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    policy = settled({"a": (12, 40), "b": (10, 40), "off": (1, 1)}, holdout=0.2).policy("x")
    program = f"""{client}
        const policy = {policy.model_dump_json()};
        console.log(JSON.stringify(Array.from({{length: 20000}}, () => decide(policy))));"""
    ran = subprocess.run(
        ["node", "--input-type=module"], input=program, capture_output=True, text=True, check=True
    )
    impressions = json.loads(ran.stdout)
    for arm in policy.arms:
        own = [each for each in impressions if each["arm"] == arm.arm]
        assert len(own) / 20_000 == pytest.approx(arm.weight, abs=0.02)
        assert sum(each["holdout"] for each in own) / 20_000 == pytest.approx(
            0.1 * (arm.weight > 0), abs=0.015
        )
        assert {each["propensity"] for each in own} <= {arm.weight}
    assert settled({"a": (1, 1)}).process(impressions[:10]) == []
