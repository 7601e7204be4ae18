"""SQLite and a real Redis, from several processes, and when they fail."""

import json
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing

import pytest
import trustme
from redis import Redis

from bandit_worker import Config
from bandit_worker.cli.check import assignment_findings
from bandit_worker.client.assignments.sqlite import SqliteStore
from bandit_worker.core.errors import ConfigError
from bandit_worker.log.kafka.local import free_ports
from tests.support.deployment import eventually, to_toml
from tests.support.selectors import connected, policy_with

EXPERIMENTS = {"x": {"attribution": "unit", "arms": ["a", "b"]}}
DAY_S = 86_400


@pytest.fixture
def start_redis(program, tmp_path):
    def start(port, *options):
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", "", *options]
        server = stack.enter_context(
            subprocess.Popen(map(str, command), cwd=tmp_path, stdout=subprocess.PIPE)
        )
        stack.callback(server.kill)
        assert any(b"Ready to accept" in line for line in server.stdout)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def port():
    return free_ports(1)[0]


def selector_on(url, **more):
    return connected(experiments=EXPERIMENTS, assignments={"url": url} | more)


# The parent has used the store, and its threads are using it, when it forks. It ends before its children.
RACE = """
import json, os, sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Barrier
from bandit_worker import Policy, Selector
selector, barrier = Selector.connect(sys.argv[1], wait_s=0), Barrier(2)
select = lambda unit: selector.select("x", unit=unit)
with ThreadPoolExecutor(2) as pool:
    list(pool.map(select, range(1000, 1010)))
    pool.map(select, range(2000, 2200))
    for policy in sys.argv[2:]:
        if not os.fork():
            selector.update(Policy.model_validate_json(policy))
            shown = []
            with ThreadPoolExecutor(2) as own:
                for unit in range(150):
                    barrier.wait(60)
                    shown += [(unit, each.arm, each.kept) for each in own.map(select, [unit, unit])]
            for row in shown:
                os.write(1, json.dumps(row).encode() + b"\\n")
            os._exit(0)
selector.close(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_processes_and_threads_that_meet_a_new_unit_at_once_agree(kind, start_redis, port, tmp_path):
    url = f"redis://127.0.0.1:{port}" if kind == "redis" and start_redis(port) else "sqlite:///kept.db"
    kafka = {"bootstrap_servers": f"127.0.0.1:{free_ports(1)[0]}"}
    file = tmp_path / "bandit.toml"
    file.write_text(to_toml({"kafka": kafka, "experiments": EXPERIMENTS, "assignments": {"url": url}}))
    # Left to themselves, the two would disagree about every unit.
    policies = [policy_with({"a": each, "b": 1 - each}, attribution="unit") for each in (0, 1)]
    command = [sys.executable, "-c", RACE, file, *(each.model_dump_json() for each in policies)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    rows = list(map(json.loads, done.stdout.splitlines()))
    assert len(rows) == 600, done.stderr
    assert len(given := {(unit, arm) for unit, arm, _ in rows}) == 150, done.stderr
    assert sorted(unit for unit, _, kept in rows if not kept) == list(range(150))
    with selector_on(url.replace("kept.db", str(tmp_path / "kept.db"))) as later:
        assert {(unit, later.select("x", unit=unit).arm) for unit in range(150)} == given
        assert later.assignments.counts["kept"] == 150


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_move_is_stored(kind, start_redis, port, tmp_path):
    url = (
        f"redis://127.0.0.1:{port}" if kind == "redis" and start_redis(port) else f"sqlite:///{tmp_path}/a.db"
    )
    with selector_on(url) as selector:
        shown = []
        for version, weights in enumerate([{"a": 1}, {"b": 1}, {"a": 1, "b": 0}]):
            selector.update(policy_with(weights, version))
            shown.append(selector.select("x", unit=1).arm)
    assert shown == ["a", "b", "b"]


def test_sqlite_forgets_what_is_not_used_and_stays_small(tmp_path):
    now_s = 0
    with closing(SqliteStore(tmp_path / "a.db", 10 * DAY_S, lambda: now_s)) as store:
        store.setdefault("regular", "a")
        for day in range(60):
            now_s = day * DAY_S
            assert store.setdefault("regular", "b") == store.get("regular") == "a"
            for number in range(20):
                store.setdefault(f"{day}-{number}", "a")
        assert (store.get("49-0"), store.get("48-0"), store.setdefault("48-19", "b")) == ("a", None, "b")
    with closing(sqlite3.connect(tmp_path / "a.db")) as file:
        assert file.execute("SELECT count(*) FROM assignments").fetchone()[0] < 13 * 20


@pytest.mark.slow
def test_a_locked_file_still_keeps_returning_units_and_new_ones_stop_waiting(tmp_path, caplog):
    with (
        selector_on(f"sqlite:///{tmp_path}/a.db") as selector,
        closing(sqlite3.connect(tmp_path / "a.db")) as other,
    ):
        selector.select("x", unit="known")
        other.execute("BEGIN EXCLUSIVE")
        for unit in range(200):
            assert not selector.select("x", unit=unit).kept
            assert selector.select("x", unit="known").kept
        assert Counter(selector.assignments.counts) == Counter(new=1, kept=200, failed=200)
    assert "a.db locked" in caplog.text


def test_a_file_that_cannot_be_made_is_named_at_once_and_used_when_it_can(tmp_path, caplog):
    with selector_on(f"sqlite:///{tmp_path}/missing/a.db") as selector:
        assert "missing/a.db: unable to open" in caplog.text
        assert (selector.select("x", unit=1).propensity, selector.assignments.is_up) == (0.5, False)
        (tmp_path / "missing").mkdir()
        eventually(lambda: selector.select("x", unit=1).kept)


def test_redis_holds_digests_that_expire_unless_used(start_redis, port):
    start_redis(port)
    with selector_on(f"redis://127.0.0.1:{port}/3") as selector, Redis("127.0.0.1", port, 3) as redis:
        selector.select("x", unit="ann")
        (key,) = redis.keys()
        assert b"ann" not in key.removeprefix(b"bandit") + redis.get(key)
        assert 89 * DAY_S < redis.ttl(key) <= 90 * DAY_S
        redis.expire(key, 100)
        assert selector.select("x", unit="ann").kept
        assert redis.ttl(key) > 89 * DAY_S


def test_decisions_go_on_while_redis_hangs_or_is_gone_and_stick_again_afterwards(start_redis, port):
    server = start_redis(port)
    with selector_on(f"redis://127.0.0.1:{port}") as selector:
        first = [selector.select("x", unit=unit).arm for unit in range(200)]
        server.kill()
        server.wait()
        assert [selector.select("x", unit=unit).arm for unit in range(200)] == first
        assert (selector.assignments.counts["failed"], selector.assignments.is_up) == (200, False)
        server = start_redis(port)
        eventually(lambda: selector.select("x", unit=0).kept and selector.assignments.is_up)

        with Redis("127.0.0.1", port) as redis:
            before = redis.info()["total_connections_received"]
            server.send_signal(signal.SIGSTOP)
            assert [selector.select("x", unit=unit).arm for unit in range(200)] == first
            server.send_signal(signal.SIGCONT)
            assert redis.info()["total_connections_received"] - before < 5  # each timeout takes one


def test_tls_and_a_password_that_no_log_shows(start_redis, port, tmp_path, caplog):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    tls = ["--tls-cert-file", "own.pem", "--tls-key-file", "own.pem", "--tls-auth-clients", "no"]
    start_redis(0, "--tls-port", port, *tls, "--requirepass", "hunter/2")
    (tmp_path / "password").write_text("hunter/2\n")
    trusting = f"127.0.0.1:{port}?ssl_ca_certs={tmp_path}/ca.pem"
    caplog.set_level("DEBUG")
    for url, more in (
        (f"rediss://:hunter%2F2@{trusting}", {}),
        (f"rediss://{trusting}", {"password_file": tmp_path / "password"}),
    ):
        with selector_on(url, **more) as selector:
            eventually(lambda selector=selector: selector.select("x", unit=1).kept)
    for url, cause in (
        (f"rediss://:hunter3@{trusting}", "password"),
        (f"rediss://:hunter%2F2@127.0.0.1:{port}", "CERTIFICATE_VERIFY_FAILED"),
    ):
        with selector_on(url) as selector:
            assert not selector.select("x", unit=1).kept
            assert cause in caplog.text
    assert "hunter" not in caplog.text


def test_a_server_that_echoes_the_password_is_not_quoted(start_redis, port, caplog):
    start_redis(port, "--rename-command", "AUTH", "")
    with selector_on(f"redis://:hunter2@127.0.0.1:{port}"):
        assert "unknown command" in caplog.text
    assert "hunter" not in caplog.text


@pytest.mark.parametrize(
    ("table", "remedy"),
    [
        ({"url": "postgres://me:hunter2@127.0.0.1"}, "write url as"),
        ({"url": "redis://:hunter/2@127.0.0.1"}, "percent-encoded"),
        ({"url": "redis://hunter:2?x@127.0.0.1"}, "percent-encoded"),
        ({"url": "redis://127.0.0.1:99999"}, "write url as"),
        ({"url": "redis://127.0.0.1:1?passwd=hunter2"}, "redis-py does not take"),
        ({"url": "redis://127.0.0.1:1?db=hunter2"}, "redis-py does not take"),
        ({"url": "sqlite://a.db"}, "needs a file"),
        ({"url": "sqlite:///:memory:"}, "needs a file"),
        ({"url": "sqlite:///a.db", "password_file": "p"}, "it is for Redis"),
        ({"url": "sqlite:///a.db", "expire_after": "15m"}, "twice the attribution_window"),
    ],
)
def test_a_bad_table_is_refused_without_its_secret(table, remedy):
    with pytest.raises(ConfigError, match=remedy) as caught, selector_on(**table):
        pass
    assert "hunter" not in str(caught.value)


def test_redis_without_its_library_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, "bandit_worker.client.assignments.redis", raising=False)
    with pytest.raises(ConfigError, match="`redis` extra"), selector_on("redis://127.0.0.1:1"):
        pass


def test_check_asks_redis_and_writes_nothing(start_redis, port):
    start_redis(port)
    url = f"redis://127.0.0.1:{port}"
    (finding,) = assignment_findings(
        Config.from_table({"experiments": EXPERIMENTS, "assignments": {"url": url}})
    )
    with Redis.from_url(url, protocol=2) as client:
        assert (finding.level, client.dbsize()) == ("ok", 0)
