"""`serve` on several cores, and what one connection may hold."""

import signal
import socket
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from bandit_worker.log.kafka.local import free_ports
from bandit_worker.log.kafka.topics import TopicPlan, create_topics
from tests.support.deployment import cli, eventually
from tests.support.serving import CONTEXTUAL, request, sent, series, serving


@contextmanager
def two_processes(site):
    (port,) = free_ports(1)
    with serving(site, port, BANDIT_SERVE__PROCESSES="2") as server:
        yield server, port, psutil.Process(server.pid).children()


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=20)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_processes_share_the_port_answer_as_one_and_each_delivers_before_it_stops(deploy):
    site = deploy(experiments=CONTEXTUAL)
    with two_processes(site) as (server, port, children):
        assert (
            "Choose another port"
            in cli("serve", site.file, BANDIT_SERVE__PORT=str(port), BANDIT_SERVE__PROCESSES="2").stderr
        )
        with ExitStack() as stack:
            for _ in range(40):
                stack.enter_context(connect(port))
            eventually(
                lambda: (
                    min(sum(c.laddr.port == port for c in each.net_connections()) for each in children) > 4
                )
            )

        # The topic is missing, so the one process that took this is not ready, and events stay queued.
        assert request(port, "/decide", {})[0] == 200
        eventually(lambda: request(port, "/readyz")[0] == 503)
        assert {request(port, "/readyz")[0] for _ in range(20)} == {503}
        assert Counter(request(port, "/decide", {})[0] for _ in range(39)) == {200: 39}
        for scraped in (series(port) for _ in range(10)):
            assert (scraped['decisions_total{experiment="x"}'], scraped["queued_events"]) == (40, 40)

        server.terminate()
        eventually(lambda: not any(c.status == "LISTEN" for each in children for c in each.net_connections()))
        for child in children:
            child.terminate()  # as systemd does, to every process
        create_topics(site.store, {site.kafka.impressions_topic: TopicPlan(1, {})})
        assert server.wait(60) == 0
    assert len({each["impression_id"] for each in sent(site)}) == 40


def test_a_stuck_process_fails_readiness_and_a_dead_one_ends_them_all(deploy):
    with two_processes(deploy(experiments=CONTEXTUAL).create_inputs()) as (server, port, (first, second)):
        with ExitStack() as stack:
            probes = {
                each.getsockname()[1]: each
                for each in (stack.enter_context(connect(port)) for _ in range(30))
            }

            def probe_of_second():
                return next(
                    (
                        probes[c.raddr.port]
                        for c in second.net_connections()
                        if c.raddr and c.raddr.port in probes
                    ),
                    False,
                )

            probe = eventually(probe_of_second)
            first.suspend()
            stack.callback(first.resume)
            probe.sendall(b"GET /readyz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert probe.recv(12) == b"HTTP/1.1 503"
        eventually(lambda: request(port, "/readyz")[0] == 200)
        first.kill()
        assert (server.wait(60), has_ended(second)) == (1, True)
        assert f"error: Process {first.pid} was killed by SIGKILL." in server.stderr.read()


def test_no_process_outlives_its_parent(deploy):
    with two_processes(deploy(experiments=CONTEXTUAL).create_inputs()) as (server, _, children):
        server.send_signal(signal.SIGKILL)
        eventually(lambda: len(children) == 2 and all(map(has_ended, children)))


HEAD = b"POST /decide HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


def test_idle_slow_and_deaf_connections_are_dropped_and_a_busy_one_stays(deploy):
    site, (port,) = deploy(experiments=CONTEXTUAL).create_inputs(), free_ports(1)
    with serving(site, port, BANDIT_SERVE__IDLE_TIMEOUT="2s") as server, ExitStack() as stack:
        _silent, answered, slow_head, slow_body, deaf, busy = (
            stack.enter_context(connect(port)) for _ in range(6)
        )
        answered.sendall(HEAD + b"Content-Length: 2\r\n\r\n{}")
        slow_head.sendall(HEAD + b"X-Slow: ")
        slow_body.sendall(HEAD + b"Content-Length: 100000\r\n\r\n")
        deaf.sendall(b"GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1000)

        def only_the_busy_one_is_left():
            for slow in (slow_head, slow_body):
                with suppress(ConnectionError):
                    slow.sendall(b" ")
            busy.sendall(b"HEAD /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert busy.recv(1000).startswith(b"HTTP/1.1 200")
            held = psutil.Process(server.pid).net_connections()
            assert [each.raddr for each in held if each.laddr.port == port and each.raddr] == [
                busy.getsockname()
            ]

        eventually(only_the_busy_one_is_left)


@pytest.mark.parametrize(
    ("start", "again"),
    [(HEAD + b"X-Long: ", b"x"), (b"", b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")],
    ids=["headers", "requests"],
)
def test_a_connection_that_would_fill_the_memory_is_closed(served, start, again):
    with connect(served[1]) as connection, pytest.raises(ConnectionError):
        connection.sendall(start + again * ((64 << 20) // len(again)))
