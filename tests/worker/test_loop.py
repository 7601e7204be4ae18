"""Single behaviours of the loop, on the in-memory log."""

from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest

from bandit_worker import BanditError, Config
from bandit_worker.log.ports import Clock, Partition
from bandit_worker.worker.health import Health
from bandit_worker.worker.memory_limit import default_limit
from bandit_worker.worker.monitoring.server import monitoring_app
from tests.support.schedules import World
from tests.support.traffic import CLOSERS, EXPERIMENTS, HOUR, START, Send, closers, generate, summary


def config_with(**settings):
    return Config.from_table({"experiments": {"x": {"arms": ["a", "b"], "policy": "random"} | settings}})


def weights(world):
    return [[arm["weight"] for arm in policy["arms"]] for policy in world.published()]


@pytest.mark.parametrize("wild", [False, True])
@pytest.mark.slow
def test_what_a_restart_replays_depends_on_the_window_and_not_on_the_run(wild):
    world, kept = World(0, shards=1), []
    kafka, cluster = world.config.kafka, world.cluster
    for sends in generate(0, 1500, span=48 * HOUR, wild=wild, close=False).slices():
        world.produce(sends)
        world.drain()
        logs = cluster.partitions([kafka.shuffle_topic, kafka.evidence_topic, kafka.snapshots_topic])
        kept.append(sum(len(cluster.records[each]) - cluster.trimmed[each] for each in logs))
    assert max(kept[-40:]) < 2 * max(kept[:25])
    assert max(kept) < len(cluster.records[Partition(kafka.shuffle_topic, 0)]) / 5


def test_a_partition_far_ahead_is_paused_until_the_slowest_catches_up():
    world = World(0)
    world.cluster.sizes |= {"impressions": 2, "clicks": 1}
    slow = [
        Send(
            0, "impressions", {"impression_id": n, "experiment": "banner", "arm": "a", "timestamp": START}, 1
        )
        for n in range(3000)
    ]
    world.produce(slow + closers(START + 5 * HOUR))
    process = world.start()
    world.settle(lambda: Partition("impressions", 0) in process.client.paused)
    world.drain()
    world.idle(5)
    assert process.client.paused == set()
    assert summary(world.status())["outcomes"] == {("impressions", "accepted"): 3000 + CLOSERS}


def test_the_end_of_a_backlog_is_published_without_waiting_for_the_interval():
    world = World(0, config_with().model_copy(update={"publish_interval": timedelta(hours=1)}), shards=2)
    event = {"arm": "a", "timestamp": START}
    world.produce([Send(0, "impressions", event | {"impression_id": n}, n) for n in range(3000)])
    world.drain()
    assert world.seconds < 3600
    assert world.published()[-1]["arms"][0]["impressions"] == 3000


@pytest.mark.parametrize("fetches_ahead", [False, True])
def test_a_policy_includes_what_came_just_before_it_was_due(fetches_ahead):
    world = World(0, config_with().model_copy(update={"publish_interval": timedelta(minutes=1)}), shards=2)
    world.cluster.rng = SimpleNamespace(choice=max, random=lambda: 0, shuffle=list.sort)  # no fetch is short
    process = world.start()
    for number, wait_s in enumerate([100, 100, 5, 100]):
        world.produce([Send(0, "impressions", {"impression_id": number, "arm": "a", "timestamp": START}, 0)])
        world.seconds += wait_s
        if fetches_ahead and number:  # as Kafka's client does, so this fetch is from before the wait
            with patch.object(process.client, "poll", return_value=[]):
                process.worker.turn()
        for _ in range(10):
            process.worker.turn()
    assert [each["arms"][0]["impressions"] for each in world.published()][-2:] == [2, 4]


@pytest.mark.slow
def test_wide_contexts_huge_records_and_long_configs_travel_in_messages_that_kafka_takes():
    features, arms = {f"f{n}": "number" for n in range(300)}, [f"{n:0200}" for n in range(9000)]
    experiments = {"x": {"policy": "lin-ucb", "features": features}, "y": {"arms": arms, "policy": "random"}}
    world = World(0, Config.from_table({"experiments": experiments, "default_experiment": "x"}), shards=1)
    events = [
        {"impression_id": n, "arm": "a", "timestamp": START, "context": {f"f{n % 300}": -n}}
        for n in range(2000)
    ]
    refused = {"impression_id": 1, "timestamp": START, "reward": -1, "padding": "x" * 990_000}
    world.produce([*(Send(0, "impressions", each, 0) for each in events), Send(0, "clicks", refused, 0)])
    world.drain()  # the log refuses a value of 1 MB
    assert summary(world.status())["outcomes"] == {
        ("impressions", "accepted"): 2000,
        ("clicks", "invalid"): 1,
    }
    assert len(world.status()["policies"][1]["arms"]) == 9000


def test_too_much_memory_stops_the_worker_and_loses_nothing():
    world, traffic = World(0), generate(0, 300, span=HOUR // 6)
    world.produce(traffic.sends)
    process = world.start()
    world.idle(4)
    process.worker.configure(Config.from_table({"experiments": EXPERIMENTS, "max_memory": "20MiB"}), 0)
    with pytest.raises(BanditError, match=r"over its limit of 20 MiB \(max_memory\)"):
        world.drain()
    world.kill(process)
    world.settle(lambda: summary(world.status()) == traffic.expected())


def test_the_default_limit_is_most_of_what_the_container_allows(tmp_path):
    for name, text in (("limited", "1000000000\n"), ("unlimited", "max\n")):
        (tmp_path / name).write_text(text)
    assert default_limit((tmp_path / "absent", tmp_path / "limited")) == 800_000_000
    assert default_limit((tmp_path / "unlimited",)) == int(0.8 * psutil.virtual_memory().total)


def test_a_worker_with_an_older_file_does_not_bring_the_old_config_back():
    old, new = config_with(), config_with(disabled=["a"])
    world = World(0, old)
    first, second = world.start(), world.start()
    world.idle(6)
    first.worker.configure(new, world.clock.wall())
    world.idle(6)
    world.kill(first)
    world.start(old, revision=0)
    world.turn(world.processes[-1])
    world.idle(8)
    assert weights(world)[-1] == [0, 1]
    assert [0.5, 0.5] not in weights(world)[weights(world).index([0, 1]) :]

    # If the newer file never reaches the others, it was rolled back.
    world.settle(lambda: weights(world)[-1] == [0.5, 0.5])
    assert second in world.processes


def test_a_lone_worker_applies_its_file_however_old():
    world = World(0, config_with())
    world.start(config_with(disabled=["a"]), revision=world.clock.wall())
    world.settle(lambda: weights(world) == [[0, 1]])
    world.kill(world.processes[0])
    world.start(revision=0)
    world.settle(lambda: weights(world)[-1] == [0.5, 0.5], turns=20)


def test_versions_continue_above_any_already_published():
    world = World(0, config_with())
    world.cluster.append(Partition("policies", 0), b'{"version": 5000}', b"x", "a stopped group")
    world.settle(lambda: len(world.published()) == 2)
    assert world.published()[-1]["version"] > 5000


def test_liveness_fails_when_the_loop_stops_and_readiness_when_it_cannot_work():
    now = [0.0]
    health = Health(Clock(seconds=lambda: now[0]))

    def codes():
        seen = []
        for path in ("/healthz", "/readyz"):
            request = {"REQUEST_METHOD": "GET", "PATH_INFO": path}
            monitoring_app(health, None)(request, lambda status, _: seen.append(int(status[:3])))
        return seen

    assert codes() == [200, 503]
    health.note_work()
    assert codes() == [200, 200]
    now[0] += 11
    assert codes() == [200, 503]
    now[0] += 120
    assert codes() == [503, 503]
    health.note_not_ready("Kafka is down")
    assert codes() == [200, 503]


@pytest.mark.slow
def test_under_a_long_window_a_trickle_is_kept_as_its_events_and_not_as_its_rounds(monkeypatch):
    monkeypatch.setattr("bandit_worker.worker.join_task.MOST_REPLAY_COST", 50_000)
    world = World(0, config_with(attribution_window="30d"), shards=1)
    cluster, kafka, shown = world.cluster, world.config.kafka, {"arm": "a", "timestamp": START}
    world.produce([Send(0, "impressions", shown | {"impression_id": n}, n) for n in range(12_000)])
    world.drain()
    for number in range(12_000, 12_900):
        event = {"impression_id": number, "arm": "b", "timestamp": START + 60_000 * (number - 12_000)}
        world.produce([Send(0, "impressions", event, number)])
        world.idle(1)
    world.drain()
    logs = cluster.partitions([kafka.shuffle_topic, kafka.evidence_topic, kafka.snapshots_topic])
    held = {each: cluster.records[each][cluster.trimmed[each] :] for each in logs}
    assert sum(len(record.value) for records in held.values() for record in records) < 50 * 12_900
    assert len(held[kafka.shuffle_topic, 0]) < 60 < len(cluster.records[kafka.shuffle_topic, 0]) / 5

    world.kill(world.processes[0])
    world.produce(
        [Send(0, "clicks", {"impression_id": n, "timestamp": START + 9 * HOUR}, n) for n in (0, 12_500)]
    )
    world.drain()
    assert summary(world.status())["arms"] == {("x", "a"): [12_000, 1, 1], ("x", "b"): [900, 1, 1]}
