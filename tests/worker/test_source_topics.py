"""Sources that come and go in a running group."""

from unittest.mock import patch

import pytest

from bandit_worker import BanditError, Config
from bandit_worker.log.ports import Partition, TopicInfo
from bandit_worker.offline.recordings.deploy import deploy_replay
from bandit_worker.offline.recordings.folder import open_recording
from bandit_worker.offline.recordings.play import play
from bandit_worker.offline.recordings.record import Bounds, record
from bandit_worker.offline.replay import Replay
from bandit_worker.worker.stalls import STALLED_AFTER_S
from tests.support.memory_log import MemoryClient
from tests.support.schedules import World
from tests.support.shaped_traffic import SHAPED, reshape
from tests.support.traffic import EXPERIMENTS, HOUR, MINUTE, START, Send, Traffic, closers, generate, summary


def reading(*names):
    return Config.from_table(
        {"experiments": EXPERIMENTS, "sources": {each: {"topic": each} for each in names}}
    )


def clicks_in(sources, sends):
    """The clicks are dealt out among these too."""
    for send in sends:
        if send.stream == "clicks":
            send.stream = ["clicks", *sources][send.key % (1 + len(sources))]
    return sends


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_rolling_restart_adds_and_removes_sources_with_exact_counts(seed):
    world, traffic = World(seed, reading("a", "b")), generate(seed, 300, span=8 * HOUR)
    expected, slices = traffic.expected(), traffic.slices(8 * MINUTE)
    stages = [("b",), ("a", "b"), ("a",), ("b", "a"), ()]
    size = len(slices) // len(stages) + 1
    for number, sources in enumerate(stages):
        config, old = reading(*sources), list(world.processes) or [None] * 3
        if number == 3:  # Kafka forgets the offsets of a topic that the group has left
            world.cluster.committed = {
                at: each for at, each in world.cluster.committed.items() if at.topic != "b"
            }
        for sends in slices[number * size : (number + 1) * size]:
            if old:
                if process := old.pop():
                    world.kill(process)
                world.start(config)
            world.produce(clicks_in(sources, sends))
            world.idle(4)
        world.drain()
    for write in world.stray_writes:
        world.cluster.append(*write)
    world.settle(lambda: summary(world.status()) == expected)
    assert not world.status()["warnings"]


def test_a_partition_may_be_read_before_the_broker_lists_it():
    world, traffic = World(0, shards=1), generate(0, 100)
    world.cluster.sizes["impressions"], topics = 2, MemoryClient.topics

    def behind(client, names):
        return topics(client, names) | {"impressions": TopicInfo("impressions", 1)}

    with patch.object(MemoryClient, "topics", behind):
        for sends in traffic.slices():
            world.produce(sends)
            world.drain()
    world.settle(lambda: summary(world.status()) == traffic.expected())


def test_a_topic_that_was_made_anew_while_no_source_read_it_is_refused():
    world = World(0, reading("a"))
    for config in (reading(), reading("a"), reading()):
        world.kill(world.start(config))
    topics = MemoryClient.topics

    def with_another_id(client, names):
        return {
            name: TopicInfo("new", 1) if name == "a" else info for name, info in topics(client, names).items()
        }

    with patch.object(MemoryClient, "topics", with_another_id):
        world.start(reading())
        with pytest.raises(BanditError, match="a was made anew after a source read it"):
            world.start()


def test_a_busy_partition_of_skipped_records_holds_nothing_back_and_is_no_trouble():
    fields = {"impression": {"where": "arm"}}
    world = World(0, Config.from_table({"experiments": EXPERIMENTS, "fields": fields}))
    world.cluster.sizes["impressions"] = 2
    world.produce(
        [
            Send(0, "clicks", {"impression_id": "nobody", "timestamp": START}, 0),
            *closers(START + 5 * HOUR),
            *closers(START + 6 * HOUR, "later"),
        ]
    )
    for _ in range(3000):
        world.cluster.append(Partition("impressions", 1), b'{"type":"page"}')
    process = world.start()
    while not world.status()["events"]["clicks"]["orphan"]:
        for _ in range(20):
            world.cluster.append(Partition("impressions", 1), b'{"type":"page"}')
        world.idle(1)
        assert not process.health.troubles
        assert world.seconds < 3600
    assert world.seconds > STALLED_AFTER_S
    assert world.status()["events"]["impressions"]["skipped"] > 1000


@pytest.mark.slow
def test_on_kafka_sources_are_played_recorded_deployed_and_rolled_out(deploy, tmp_path):
    site = deploy(experiments=SHAPED["experiments"], fields=SHAPED["fields"])
    orders = SHAPED["sources"]["orders"] | {"topic": f"{site.kafka.group}-orders"}
    tips = SHAPED["sources"]["tips"] | {"topic": site.kafka.clicks_topic}
    site.rewrite(sources={"orders": orders, "tips": tips})
    shaped = reshape(generate(0, 300), 0)
    first, rest = (Traffic(part) for part in (shaped.sends[:400], shaped.sends[400:]))
    # Copies of an impression are in different lists, and the first read wins, so they share a partition.
    site.create_inputs(impressions=1)
    assert sum(play(site.config, first.write(tmp_path / "files")).values()) == 400

    record(site.config, tmp_path / "recording", Bounds())
    replayed = Replay(site.config, open_recording(site.config, tmp_path / "recording"), lambda _: None).run()
    assert deploy_replay(replayed)
    site.play(rest)
    old = site.start()
    site.await_counts(expected := shaped.expected())

    refunds = {"topic": f"{site.kafka.group}-refunds"}
    site.rewrite(sources={"a-refund": refunds, "tips": tips})
    site.create_inputs()
    site.start()
    site.produce([Send(0, "a-refund", b"{", key) for key in range(2)])
    expected["outcomes"]["clicks", "invalid"] += 2
    site.await_counts(expected)
    assert "[sources.a-refund] is refused: it changes the topics" in old.log
    old.kill()
    site.produce([Send(0, "clicks", {"ping": True}, key) for key in range(2)])
    expected["outcomes"]["clicks", "skipped"] += 2
    site.await_counts(expected)
