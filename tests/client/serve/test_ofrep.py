import asyncio
import json

import pytest

from bandit_worker import Config, Selector
from bandit_worker.client.serve.api import create_app
from bandit_worker.client.serve.decisions import Decisions
from bandit_worker.config.experiment import ExperimentConfig
from tests.support.deployment import eventually
from tests.support.events import settled
from tests.support.serving import FLAGS, TOKEN, ask, call, request, sent, series

ROUTE = "/ofrep/v1/evaluate/flags"


def evaluate(port, flag, **context):
    return ask(port, f"{ROUTE}/{flag}", {"context": context})[1]


@pytest.mark.parametrize(
    ("flag", "body", "status", "code", "cause"),
    [
        ("banner", b"{", 400, "PARSE_ERROR", "JSON"),
        ("banner", b"[]", 400, "PARSE_ERROR", "object"),
        ("banner", {"context": 1}, 400, "INVALID_CONTEXT", "context"),
        ("banner", {"context": {"targetingKey": [1]}}, 400, "INVALID_CONTEXT", "targetingKey"),
        ("banner", {"context": {"eligible": "a"}}, 400, "INVALID_CONTEXT", "eligible"),
        ("banner", {"context": {"side": ["a"]}}, 400, "INVALID_CONTEXT", "context.side"),
        ("banner", {"context": {"eligible": ["z"]}}, 400, "GENERAL", "eligible"),
        ("banner", b" " * 600_000, 400, "GENERAL", "too large"),
        ("checkout", {"context": {"targetingKey": ""}}, 400, "TARGETING_KEY_MISSING", "targetingKey"),
        ("banners", {}, 404, "FLAG_NOT_FOUND", "did you mean 'banner'"),
        ("a/b", {}, 404, "FLAG_NOT_FOUND", "no experiment"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_an_error_has_the_protocols_code_and_names_its_cause(served, flag, body, status, code, cause):
    got, failure = ask(served[1], f"{ROUTE}/{flag}", body)
    assert (got, failure["key"], failure["errorCode"]) == (status, flag, code)
    assert cause in failure["errorDetails"]


def test_the_token_comes_as_a_bearer_or_as_a_key(served):
    tries = (
        {},
        {"X-API-Key": ""},
        {"X-API-Key": "open"},
        {"X-API-Key": TOKEN},
        {"Authorization": f"bearer {TOKEN}"},
    )
    for path in (ROUTE, f"{ROUTE}/dark"):
        assert [request(served[1], path, {}, **each)[0] for each in tries] == [401, 401, 401, 200, 200]


def test_a_value_has_the_type_that_the_config_gives_it_or_else_the_caller(served):
    for flag, arm, value in (("open", 7, 7), ("open", "7", "7"), ("open", False, False), ("size", "20", 20)):
        got = evaluate(served[1], flag, eligible=[arm], send=False)["value"]
        assert (type(got), got) == (type(value), value)


def test_a_unit_that_returns_has_the_same_arm_and_all_its_metadata(served):
    first, again = (evaluate(served[1], "banner", targetingKey="returning") for _ in range(2))
    assert (first["metadata"]["propensity"], again["variant"]) == (0.5, first["variant"])
    assert again["metadata"].pop("impression_id") != first["metadata"]["impression_id"]
    assert again["metadata"] == {
        "kept": True,
        "propensity": 1,
        "policy_version": first["metadata"]["policy_version"],
    }


def test_the_bulk_route_shows_each_arm_and_leaves_no_trace(served):
    site, port = served

    def prefetch(**context):
        answer = ask(port, ROUTE, {"context": {"targetingKey": "prefetcher", "via": "bulk", **context}})[1]
        return {each["key"]: each for each in answer["flags"]}

    before, flags = series(port), prefetch()
    named = [name for name in FLAGS if name != "article-*"]  # a template is no flag
    assert (list(flags), flags["dark"]["value"]) == (named, True)
    assert "impression_id" not in flags["banner"]["metadata"]
    assert {key: value for key, value in series(port).items() if "decisions" in key} == {
        key: value for key, value in before.items() if "decisions" in key
    }
    assert prefetch(targetingKey=None)["checkout"]["errorCode"] == "TARGETING_KEY_MISSING"

    (other,) = {"old", "new"} - {flags["checkout"]["variant"]}
    shown = evaluate(port, "checkout", targetingKey="prefetcher", eligible=[other])
    assert series(port)['assignments_total{outcome="new"}'] == before['assignments_total{outcome="new"}'] + 1
    assert prefetch()["checkout"]["variant"] == shown["variant"] == other
    eventually(lambda: any(each.get("unit_id") == "prefetcher" for each in sent(site)))
    assert not [each for each in sent(site) if "via" in each.get("context", {})]


def test_how_arms_are_written_does_not_make_another_config():
    typed, named = (ExperimentConfig(arms=arms) for arms in ([True, 7, "8"], ["true", "7", "8"]))
    assert (typed.typed_arms, named.typed_arms) == ({"true": True, "7": 7}, {})
    assert (typed, typed.model_dump_json()) == (named, named.model_dump_json())


def test_a_templates_experiment_has_its_types_and_its_label_and_is_not_prefetched():
    config = Config.from_table({"experiments": {"x*": {"arms": [7]}}})
    decisions = Decisions(config, Selector([settled({"7": (1, 30)}).policy("x")]))
    app = create_app(decisions, None, None)

    def answer(path):
        return json.loads(asyncio.run(call(app, path, {"context": {"send": False}}))[1])

    assert (answer(f"{ROUTE}/x")["value"], decisions.counts, answer(ROUTE)) == (7, {"x*": 1}, {"flags": []})
    assert "at most 256 characters" in answer(f"{ROUTE}/{'x' * 257}")["errorDetails"]
