"""Follows docs/headlines.md on a real broker. The tests began four days ago, so that they can end."""

import json
import random
import tomllib
from datetime import UTC, datetime, timedelta

import pytest

from bandit_worker import NoPolicyError
from tests.support.deployment import eventually
from tests.support.manual import blocks, output_of, python_on, typed

WINNER, OTHER = "The bridge reopens on Monday", "Council statement on transport"
RATES = {WINNER: 0.3, OTHER: 0.05}


def test_tests_start_learn_are_steered_and_end_with_no_restart(deploy, tmp_path, monkeypatch, request):
    tables = tomllib.loads(blocks("docs/headlines.md", "toml")[0])["experiments"]
    site = deploy(experiments=tables).create_inputs(1, 1)
    (tmp_path / "bandit.toml").symlink_to(site.file)
    monkeypatch.chdir(tmp_path)
    exec(python_on("docs/headlines.md"), app := {})
    selector, rng, ago = app["selector"], random.Random(0), timedelta(days=4)
    request.addfinalizer(selector.close)
    send = selector.send
    selector.send = lambda event: send(event.model_copy(update={"timestamp": datetime.now(UTC) - ago}))

    def visit(article, visitors):
        shown = [app["choose_headline"](article, [OTHER, WINNER], rng.random()) for _ in range(visitors)]
        for headline, impression_id in shown:
            if rng.random() < RATES[headline]:
                app["on_click"](impression_id)
        return sum(headline == WINNER for headline, _ in shown) / visitors

    def output(command):
        print(text := output_of(command, tmp_path))
        return text

    assert 0.4 < visit(81, 600) < 0.6  # before any worker has run
    visit(82, 100)
    assert output(typed("bandit-worker check bandit.toml")).endswith("Ready to run.\n")
    site.start(command=typed("bandit-worker run bandit.toml"), options={"cwd": tmp_path}).wait_until_ready()
    eventually(lambda: site.weights("article-81").get(WINNER, 0) > 0.9 and bool(site.weights("article-82")))
    eventually(lambda: visit(81, 20) > 0.9)
    assert "article-*: 2 live experiments" in output(typed("bandit-worker status bandit.toml"))
    assert "article-82" not in output(typed("bandit-worker status bandit.toml article-81"))

    output(typed('bandit-worker control bandit.toml article-81 ship --arm "The bridge reopens on Monday"'))
    output(typed("bandit-worker control bandit.toml article-82 archive --yes"))
    eventually(lambda: app["choose_headline"](82, [OTHER, WINNER], "ann") == (OTHER, None))
    assert visit(81, 200) == 1

    ago = timedelta(0)
    visit(83, 1500)
    eventually(lambda: selector.policy("article-81") is selector.policy("article-82") is None)
    assert "Archived: 2 experiments" in output(typed("bandit-worker status bandit.toml --all"))
    policies = json.loads(output_of(typed("bandit-worker status bandit.toml --all", "--json"), tmp_path))[
        "policies"
    ]
    states = {each["experiment"]: each["state"] for each in policies}
    assert states == {"article-83": "learning", "article-82": "archived", "article-81": "archived"}
    assert 0.4 < visit(81, 600) < 0.6

    site.rewrite(experiments={"box-*": {"arms": ["only"]}})
    eventually(lambda: selector.policy("box-*") is not None and selector.policy("article-83") is None)
    assert selector.select("box-1").arm == "only"
    with pytest.raises(NoPolicyError, match="has ended"):
        selector.select("article-83", eligible=[WINNER])
