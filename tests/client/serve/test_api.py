"""`serve`, on a real broker."""

import asyncio
import json
import socket
import time
from http.client import HTTPResponse

import jsonschema
import pytest

from bandit_worker import Config, Selector
from bandit_worker.client.serve.api import create_app
from bandit_worker.client.serve.decisions import Decisions
from bandit_worker.log.kafka.local import free_ports
from bandit_worker.log.kafka.topics import TopicPlan, create_topics
from tests.support.deployment import cli, eventually
from tests.support.serving import CONTEXTUAL, accepted, call, request, serving


def test_serve_decides_takes_rewards_and_refuses_bad_requests(deploy):
    site, (port,) = deploy(experiments=CONTEXTUAL).create_inputs(), free_ports(1)
    site.start()
    with serving(site, port) as server:
        eventually(lambda: request(port, "/policies/x")[0] == 200)
        shown = json.loads(request(port, "/decide", {"context": {"side": "a"}, "eligible": ["b"]})[1])
        assert (shown["arm"], shown["propensity"]) == ("b", 1)
        assert [each["position"] for each in json.loads(request(port, "/slate", {"length": 2})[1])] == [1, 2]
        assert request(port, "/decide", {"send": False})[0] == 200
        assert request(port, "/decide", iter([b'\xef\xbb\xbf{"send":', b" false}"]))[0] == 200
        assert request(port, "/decide", {"send": False}, **{"Content-Type": "application/x+json"})[0] == 200
        assert request(port, "/reward", {"impression_id": shown["impression_id"]})[0] == 202
        assert 'bandit_serve_decisions_total{experiment="x"} 5.0' in request(port, "/metrics")[1]
        document = json.loads(request(port, "/openapi.json")[1])
        assert {"/decide", "/slate", "/reward", "/policies/{experiment}"} <= document["paths"].keys()
        answer = document["paths"]["/decide"]["post"]["responses"]["200"]["content"]["application/json"]
        jsonschema.validate(shown, document | answer["schema"])
        assert "openapi.json" in request(port, "/docs")[1]
        for path, body, headers, status, complaint in (
            ("/decide", {"experiment": "y"}, {}, 404, "no experiment"),
            ("/decide", {"contxt": {}}, {}, 422, "contxt"),
            ("/decide", {"context": {"a": [1]}}, {}, 422, "context.a"),
            ("/decide", b'{"context": {"a": "\\ud800"}}', {}, 422, ""),
            ("/decide", b"{", {}, 422, "JSON"),
            ("/decide", b"[" * 100_000, {}, 422, "recursion limit"),
            ("/decide", b"{}", {"Content-Type": "text/plain"}, 415, "application/json"),
            ("/decide", b"{}", {"Host": "elsewhere.example"}, 403, "localhost"),
            ("/decide", b" " * 600_000, {}, 413, "arge"),
            ("/decide", iter([b" " * 600_000]), {}, 413, "arge"),
            ("/decide", b"", {}, 422, "body: Invalid JSON"),
            ("/decide", None, {}, 405, '"detail"'),
            ("/nowhere", None, {}, 404, '"detail"'),
            ("/slate", {"length": 3}, {}, 422, "from the 2 arms"),
            ("/reward", b'{"impression_id": 1, "reward": NaN}', {}, 422, "finite"),
        ):
            answer = request(port, path, body, **headers)
            assert (answer[0], complaint in answer[1]) == (status, True), answer
    assert server.returncode == 0
    eventually(lambda: accepted(site) == [3, 1])


JAVA_HEAD = (
    b"POST /decide HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\n"
)


def answer_to(connection, *pieces):
    for piece in pieces:
        connection.sendall(piece)
        time.sleep(0.05)  # so that each is read by itself
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read()).get("arm")


def test_serve_reads_the_body_of_a_request_that_offers_to_upgrade(deploy):
    site, (port,) = deploy(experiments=CONTEXTUAL).create_inputs(), free_ports(1)
    head, body = JAVA_HEAD + b"Content-Length: 18\r\n\r\n", b'{"eligible":["b"]}'
    chunked = JAVA_HEAD + b"Transfer-Encoding: chunked\r\n\r\n12\r\n%b\r\n0\r\n\r\n" % body
    with serving(site, port), socket.create_connection(("127.0.0.1", port), timeout=20) as connection:
        for pieces in ([head + body], [head, body], [head[:-9], head[-9:] + body[:5], body[5:]], [chunked]):
            assert answer_to(connection, *pieces) == (200, "b")
        assert 'bandit_serve_decisions_total{experiment="x"} 4.0' in request(port, "/metrics")[1]
    assert len(site.read(site.kafka.impressions_topic)) == 4


def test_a_missing_topic_holds_up_only_its_own_events_and_is_named(deploy):
    site, (port,) = deploy(experiments=CONTEXTUAL), free_ports(1)
    impressions, clicks = site.kafka.impressions_topic, site.kafka.clicks_topic
    create_topics(site.store, {impressions: TopicPlan(1, {"max.message.bytes": "5000"})})
    with serving(site, port):
        assert request(port, "/reward", {"impression_id": "first"})[0] == 202
        for context in ({"too": "large" * 1200}, {}, {}):
            assert request(port, "/decide", {"context": context})[0] == 200
        eventually(lambda: request(port, "/readyz")[0] == 503)
        assert f"write to {clicks}: the topic does not exist" in request(port, "/readyz")[1]
        eventually(lambda: len({each.value for each in site.read(impressions)}) == 2)
        metrics = request(port, "/metrics")[1]
        assert f'bandit_serve_delivery_failing{{topic="{clicks}"}} 1.0' in metrics
        assert f'bandit_serve_delivery_failing{{topic="{impressions}"}} 0.0' in metrics
        assert "bandit_serve_dropped_events_total 1.0" in metrics
        create_topics(site.store, {clicks: TopicPlan(1, {})})
        eventually(lambda: request(port, "/readyz")[0] == 200)
    assert [json.loads(each.value)["impression_id"] for each in site.read(clicks)] == ["first"]


def test_serve_needs_a_token_off_loopback_and_then_checks_it(deploy):
    site, (port,) = deploy(experiments=CONTEXTUAL).create_inputs(), free_ports(1)
    assert "needs a token" in cli("serve", site.file, BANDIT_SERVE__HOST="0.0.0.0").stderr
    with serving(site, port, BANDIT_SERVE__TOKEN="open sesame"):
        assert [
            request(port, "/decide", {}, Authorization=each)[0]
            for each in ("", "Bearer open", "Bearer open sesame")
        ] == [401, 401, 200]
        assert request(port, "/policies/x")[0] == request(port, "/metrics")[0] == 401


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/decide", {"unit": {}}, "unit"),
        ("/decide", {"keep": []}, "keep"),
        ("/reward", {"impression_id": [""]}, "impression_id"),
        ("/ofrep/v1/evaluate/flags/x", {"context": {"eligible": [1.5]}}, "context.eligible.0"),
    ],
)
def test_an_error_names_a_field_of_several_types_once_and_plainly(path, body, field):
    app = create_app(Decisions(Config.from_table({"experiments": CONTEXTUAL}), Selector()), None, None)
    problem = json.loads(asyncio.run(call(app, path, body))[1])
    text = problem.get("detail") or problem["errorDetails"]
    assert (text.partition(": ")[0], text.count(field), "[" in text) == (field, 1, False), text
