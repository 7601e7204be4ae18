"""`bandit-worker control` on a real broker: with a selector, through a crash, and through a rebuild."""

import json
import os
import pty
import subprocess
import time

from bandit_worker import Selector
from tests.support.deployment import COMMAND, cli, eventually
from tests.support.events import T0, batch
from tests.support.manual import output_of, typed
from tests.support.traffic import Send

NAME, HOUR = "home-banner", 3600


def send(site, results, hours_ago):
    events = batch(results, at=time.time() - T0 - hours_ago * HOUR, experiment=NAME)
    site.produce(
        [
            Send(0, stream, each, 0)
            for stream, some in zip(("impressions", "clicks"), events, strict=True)
            for each in some
        ]
    )


def await_policy(site, check):
    def found():
        policies = {each["experiment"]: each for each in site.status()["policies"]}
        assert NAME in policies
        assert check(policies[NAME])
        return policies[NAME]

    return eventually(found)


def has_clicks(count):
    return lambda policy: sum(arm["clicks"] for arm in policy["arms"]) == count


def test_actions_reach_selectors_and_survive_a_crash_and_a_rebuild(deploy, tmp_path):
    experiments = {NAME: {"arms": ["a", "b"]}, "other": {"arms": ["a", "b"]}}
    site = deploy(experiments=experiments, publish_interval="1s").create_inputs(1, 1)
    (tmp_path / "bandit.toml").symlink_to(site.file)
    assert "No worker has run" in cli("control", site.file, NAME, "freeze").stderr
    worker = site.start()
    send(site, {"a": (300, 1000), "b": (100, 1000)}, hours_ago=3)
    await_policy(site, has_clicks(400))
    good = site.weights(NAME)

    assert "are held" in output_of(typed("bandit-worker control bandit.toml home-banner freeze"), tmp_path)
    send(site, {"a": (300, 3000), "b": (2700, 3000)}, hours_ago=1)
    await_policy(site, has_clicks(3400))
    worker.kill()
    worker = site.start()
    command = typed("bandit-worker control bandit.toml home-banner exclude --since 2h --until 30m --yes")
    assert "are taken out" in output_of(command, tmp_path)
    before = await_policy(site, lambda policy: policy["excluded"])
    assert (site.weights(NAME), before["state"]) == (good, "frozen")

    worker.stop()
    site.rewrite(kafka={"group": f"{site.kafka.group}-rebuilt"})
    site.start()
    after = await_policy(
        site, lambda policy: policy["version"] > before["version"] and has_clicks(3400)(policy)
    )
    assert (site.weights(NAME), after["actions"], after["excluded"]) == (
        good,
        before["actions"],
        before["excluded"],
    )
    output_of(typed("bandit-worker control bandit.toml home-banner resume"), tmp_path)
    assert site.weights(NAME)["a"] > 0.95

    with Selector.connect(site.config) as selector:
        assert cli("control", site.file, NAME, "ship", "--arm", "b", "--author", "ana").returncode == 0
        eventually(lambda: selector.policy(NAME).state == "shipped")
        assert {selector.select(NAME).arm for _ in range(1000)} == {"b"}
    shipped, other = json.loads(cli("status", site.file, "--json").stdout)["policies"]
    assert [each["action"] for each in shipped["actions"]] == ["freeze", "exclude", "resume", "ship"]
    assert (shipped["actions"][-1]["author"], other["actions"], other["state"]) == ("ana", [], "learning")
    assert "ship by ana" in cli("status", site.file).stdout

    assert "did you mean 'home-banner'" in cli("control", site.file, "home-baner", "resume").stderr
    for answer, actions in ((None, 4), (b"n\n", 4), (b"y\n", 5)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer or b"")
        stdin = terminal if answer else subprocess.DEVNULL
        done = subprocess.run(
            [*COMMAND, "control", site.file, NAME, "reset"], stdin=stdin, capture_output=True
        )
        for each in (keyboard, terminal):
            os.close(each)
        assert (done.returncode, len(site.status()["policies"][0]["actions"])) == (actions == 4, actions)
        assert (b"Add --yes" in done.stderr) == (answer is None)
