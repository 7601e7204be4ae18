"""Following a large policy, and the vectors for other languages."""

import gc
import json
import subprocess
from pathlib import Path

import pytest

from bandit_worker import Policy
from bandit_worker.client.published import read_policy
from bandit_worker.decision.chooser import Chooser
from tests.support.selectors import policy_with

VECTORS = Path(__file__).parents[2] / "schemas" / "test-vectors.json"


@pytest.fixture(scope="module")
def large():
    weights = {f'"arm" {number}': number / (1000 * 999 / 2) for number in range(1000)}
    comparison = {"metric": "click", "arm": "a", "lift": 0, "interval": (-1, 1), "significant": False}
    return policy_with(weights, comparisons=[comparison] * 1000).model_dump_json().encode()


def test_a_large_policy_decides_and_reads_as_if_it_were_read_at_once(large):
    chooser, whole = read_policy(large), Policy.model_validate_json(large)
    for eligible in (None, [f'"arm" {number}' for number in range(5)]):
        ours, theirs = (each.distribution(None, eligible) for each in (chooser, Chooser(whole)))
        assert all(ours.draw(3, u / 20, 0.3) == theirs.draw(3, u / 20, 0.3) for u in range(20))
    assert chooser.policy == whole


def test_a_large_policy_leaves_the_garbage_collector_little_to_look_at(large):
    gc.freeze()
    try:
        chooser = read_policy(large)
        gc.collect()
        assert len(gc.get_objects()) < len(chooser.statuses) / 5
    finally:
        gc.unfreeze()


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"beta",', b'"other",'), (b'"lift":0', b'"lost":0'), (b'"arms"', b'"legs"'), (b"]", b"")],
)
def test_a_large_policy_that_is_wrong_anywhere_is_refused_at_once(large, old, new):
    with pytest.raises(ValueError, match=r"validation error|JSON"):
        read_policy(large.replace(old, new))


def test_rankings_are_drawn_ahead_only_while_decisions_use_them():
    choosers = [Chooser(policy_with({"a": 0.5, "b": 0.5})) for _ in range(3)]
    choosers[0].distribution(None, None).draw(2, 0.5, 0.5)
    choosers[1].prepare_like(choosers[0])
    choosers[2].prepare_like(choosers[1])
    assert [each._score_table.cache_info().currsize for each in choosers] == [1, 1, 0]


def test_a_port_to_node_gives_the_published_vectors(program):
    port = [program("node"), Path(__file__).with_name("port.mjs"), VECTORS]
    answers = json.loads(subprocess.run(port, capture_output=True, check=True).stdout)
    vectors = json.loads(VECTORS.read_bytes())
    assert answers == {key: vectors[key] for key in ("units", "draws")}
    assert {each["holdout"] for each in vectors["draws"][1]["cases"]} == {True, False}
