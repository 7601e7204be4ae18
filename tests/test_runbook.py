"""Follows the runbook's procedures on a real broker."""

import json
import time

import pytest

from tests.support.deployment import cli, eventually
from tests.support.events import T0, batch
from tests.support.manual import output_of, typed
from tests.support.traffic import Send

NAME, HOUR = "home-banner", 3600


@pytest.fixture
def site(deploy, tmp_path):
    site = deploy(experiments={NAME: {"arms": ["a", "b"]}}).create_inputs(1, 1)
    (tmp_path / "bandit.toml").symlink_to(site.file)
    return site


def send(site, results, hours_ago, **more):
    shown, clicks = batch(results, at=time.time() - T0 - hours_ago * HOUR, experiment=NAME)
    site.produce([Send(0, "impressions", each | more, 0) for each in shown])
    site.produce([Send(0, "clicks", each, 0) for each in clicks])


def await_impressions(site, **counts):
    def check():
        found = site.status()["events"]["impressions"]
        assert {name: found[name] for name in counts} == counts

    eventually(check)


def test_bad_events_were_counted(site, tmp_path):
    worker = site.start()
    send(site, {"a": (300, 1000), "b": (100, 1000)}, hours_ago=3)
    eventually(lambda: site.weights(NAME).get("a", 0) > 0.95)
    send(site, {"a": (150, 1500), "b": (1350, 1500)}, hours_ago=1, source="load-test")
    await_impressions(site, accepted=5000)
    eventually(lambda: site.weights(NAME)["b"] > 0.95)

    output_of(typed("bandit-worker control bandit.toml home-banner rollback --to 2h"), tmp_path)
    assert site.weights(NAME)["a"] > 0.95
    worker.stop()
    site.rewrite(
        kafka={"group": f"{site.kafka.group}-rebuilt"},
        fields={"impression": {"where": "source != 'load-test'"}},
    )
    site.start()
    await_impressions(site, accepted=2000, skipped=3000)
    assert site.status()["policies"][0]["state"] == "frozen"
    output_of(typed("bandit-worker control bandit.toml home-banner resume"), tmp_path)
    (policy,) = site.status()["policies"]
    assert (policy["state"], [arm["impressions"] for arm in policy["arms"]]) == ("learning", [1000, 1000])
    assert site.weights(NAME)["a"] > 0.95  # tests/worker/test_control.py takes the way of `exclude`


def test_dead_letters_have_been_mended(site, tmp_path):
    def misspelled(name, hours_ago):
        event = {"impression_id": name, "variant": "b", "timestamp": time.time() - hours_ago * HOUR}
        return Send(0, "impressions", event, 0)

    site.start()
    site.produce([misspelled("old", 5)])
    send(site, {"a": (300, 1000)}, hours_ago=0.2)
    site.produce([misspelled("recent", 0.1), misspelled("left", 0.1)])
    site.produce([Send(0, "impressions", {"padding": "x" * 800_000}, 0)])
    await_impressions(site, accepted=1000, invalid=4)
    eventually(lambda: len(site.read(site.kafka.dead_letters_topic)) == 4)

    command = typed("bandit-worker letters bandit.toml > letters.jsonl")
    printed = cli(*command[3:5], cwd=tmp_path)
    assert "1 letters hold only part of a record" in printed.stderr
    letters = list(map(json.loads, printed.stdout.splitlines()))
    for letter in letters:
        if '"left"' not in letter["value"]["data"]:
            letter["value"]["data"] = letter["value"]["data"].replace("variant", "arm")
    lines = "".join(json.dumps(each) + "\n" for each in letters)
    (tmp_path / "letters.jsonl").write_text(lines + "{}\n")
    assert "Line 4 of letters.jsonl" in cli(*command[3:5], "--resend", "letters.jsonl", cwd=tmp_path).stderr
    (tmp_path / "letters.jsonl").write_text(lines)
    for times in (1, 2):
        said = output_of(typed("bandit-worker letters bandit.toml --resend letters.jsonl"), tmp_path)
        assert said.startswith("Sent 3 of 3 records")
        await_impressions(site, accepted=1001, late=times, duplicate=times - 1, invalid=4 + times)
    assert [arm["impressions"] for arm in site.status()["policies"][0]["arms"]] == [1000, 1]
