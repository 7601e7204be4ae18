"""Faults on real brokers, each against the batch oracle."""

import json
import random
import signal
import time
from contextlib import ExitStack
from threading import Event, Thread

import psutil
import pytest
from kafka import TopicPartition

from bandit_worker.log.kafka.local import HOST, LocalKafka, free_ports, new_cluster_id
from bandit_worker.log.kafka.member import KafkaMember
from bandit_worker.log.kafka.topics import TopicPlan, create_topics, own_topics
from bandit_worker.log.kafka.writer import KafkaWriter
from bandit_worker.log.ports import Clock, Log, Partition
from bandit_worker.worker.health import Health
from bandit_worker.worker.loop import Worker
from tests.support.deployment import cli, eventually
from tests.support.traffic import (
    EXPERIMENTS,
    HOUR,
    MINUTE,
    START,
    WILD,
    Send,
    Traffic,
    closers,
    encode,
    generate,
    oracle,
)


class Feeder(Thread):
    """Keeps the input flowing while faults happen. `finish` sends the rest at once."""

    def __init__(self, site, traffic):
        super().__init__(daemon=True)
        self.site, self.traffic, self._is_finishing = site, traffic, Event()
        self.start()

    def run(self):
        slices = iter(self.traffic.slices(2 * MINUTE))
        for sends in slices:
            self.site.produce(sends)
            if self._is_finishing.wait(0.15):
                break
        self.site.play(Traffic([send for sends in slices for send in sends]))

    def finish(self):
        self._is_finishing.set()
        self.join(120)
        self.site.await_counts(self.traffic.expected(), timeout=120)


def impressions_read(site):
    return site.status()["events"]["impressions"]["read"]


def await_progress(site):
    before = impressions_read(site)
    eventually(lambda: impressions_read(site) > before, 90)


def learner_of(workers):
    def find():
        (owner,) = [each for each in workers if ("bandit_lost_offsets_total",) in each.metrics()] or [False]
        return owner

    return eventually(find)


def test_kill_9_at_random_moments_among_three_workers(deploy):
    site, rng = deploy().create_inputs(), random.Random(0)
    workers = [site.start() for _ in range(3)]
    workers[0].wait_until_ready()
    feeder = Feeder(site, generate(10, 15_000, span=10 * HOUR))
    for _ in range(5):
        await_progress(site)
        time.sleep(rng.random())
        workers.pop(rng.randrange(3)).kill()
        workers.append(site.start())
    feeder.finish()


def test_scaling_from_one_to_three_to_two_under_load(deploy):
    site, traffic = deploy().create_inputs(), generate(11, 10_000, span=8 * HOUR)
    workers = [site.start().wait_until_ready()]
    feeder = Feeder(site, traffic)
    await_progress(site)
    workers += [site.start(), site.start()]
    eventually(lambda: all("1 of 3 join shards" in each.log for each in workers))
    await_progress(site)
    learner = learner_of(workers)
    learner.stop()
    feeder.finish()
    learner_of([each for each in workers if each is not learner])


def test_a_frozen_worker_wakes_and_writes(deploy):
    site = deploy().create_inputs()
    workers = [site.start(), site.start()]
    eventually(lambda: all(each.get("/readyz")[0] == 200 for each in workers))
    feeder = Feeder(site, generate(12, 10_000, span=8 * HOUR))
    await_progress(site)
    frozen = learner_of(workers)
    (other,) = set(workers) - {frozen}
    seen = len(other.log)
    frozen.process.send_signal(signal.SIGSTOP)
    eventually(lambda: "3 of 3 join shards, and learning" in other.log[seen:])
    await_progress(site)
    frozen.process.send_signal(signal.SIGCONT)
    await_progress(site)
    feeder.finish()
    assert frozen.process.poll() is None

    def highest_is_last():
        versions = [each["version"] for each in site.policies() if each["experiment"] == "banner"]
        return versions[-1] == max(versions)

    eventually(highest_is_last, 10)


def test_a_crashed_workers_partitions_are_taken_over_after_the_default_session_timeout(deploy):
    site = deploy().create_inputs()
    del site.table["kafka"]["session_timeout"]
    site.rewrite()
    workers = [site.start(), site.start()]
    eventually(
        lambda: all(
            " of 3 join" in each.log and "3 of 3" not in each.log.splitlines()[-1] for each in workers
        )
    )
    learner_of(workers).kill()
    traffic = generate(13, 300)
    site.play(traffic)
    site.await_counts(traffic.expected(), timeout=20)


def test_a_broker_restart(java, deploy, tmp_path):
    with LocalKafka(tmp_path / "kafka") as kafka:
        site = deploy(kafka.address).create_inputs()
        worker = site.start().wait_until_ready()
        traffic = generate(14, 5000, span=6 * HOUR)
        slices = traffic.slices()
        for sends in slices[:8]:
            site.produce(sends)
        kafka.stop()
        eventually(lambda: worker.get("/readyz")[0] == 503)
        assert worker.get("/healthz")[0] == 200
        kafka.start()
        kafka.wait_until_ready()
        for sends in slices[8:]:
            site.produce(sends)
        site.await_counts(traffic.expected(), timeout=120)
        worker.wait_until_ready()
        kafka.kill()


def test_a_rolling_restart_of_three_brokers(java, deploy, tmp_path):
    ports, cluster_id = free_ports(6), new_cluster_id()
    voters = ",".join(f"{node}@{HOST}:{ports[3 + node]}" for node in range(3))
    brokers = [
        LocalKafka(
            tmp_path / f"kafka-{node}",
            ports[node],
            {
                "node.id": str(node),
                "listeners": f"PLAINTEXT://{HOST}:{ports[node]},CONTROLLER://{HOST}:{ports[3 + node]}",
                "controller.quorum.voters": voters,
                "offsets.topic.replication.factor": "3",
            },
        )
        for node in range(3)
    ]
    with ExitStack() as stack:
        for broker in brokers:
            stack.callback(broker.kill)
            broker.start(cluster_id)
        for broker in brokers:
            broker.wait_until_ready()
        site = deploy(",".join(broker.address for broker in brokers))
        eventually(lambda: len(site.store.admin.describe_cluster()["brokers"]) == 3)
        workers = [site.create_inputs().start(), site.start()]
        workers[0].wait_until_ready()

        def all_in_sync():
            topics = site.store.admin.describe_topics([*site.kafka.all_topics, "__consumer_offsets"])
            return all(len(each["isr_nodes"]) == 3 for topic in topics for each in topic["partitions"])

        feeder = Feeder(site, generate(15, 15_000, span=20 * HOUR))
        for broker in brokers:
            eventually(lambda: site.store.ask("describe the topics", all_in_sync))
            await_progress(site)
            broker.stop()
            broker.start()
            broker.wait_until_ready()
        feeder.finish()
        assert [each.process.poll() for each in workers] == [None, None]


def test_an_empty_partition_and_one_added_while_running(deploy):
    site = deploy().create_inputs(2, 2)
    site.start().wait_until_ready()
    before, after = generate(16, 1500, close=False, wild=False), generate(17, 1500, start=START + 5 * HOUR)
    site.play(before, partitions=1)
    eventually(lambda: impressions_read(site) > 0)
    site.store.admin.create_partitions(dict.fromkeys(site.kafka.input_topics, 4))
    eventually(
        lambda: {each.partitions for each in site.store.topics(site.kafka.input_topics).values()} == {4}
    )
    site._producer = None  # so that it sees them
    site.play(after)
    site.await_counts(Traffic(before.sends + after.sends).expected())


def test_a_backlog_with_partitions_hours_apart_is_joined_in_bounded_memory(deploy):
    # The sparse partitions reach their end in one fetch; the dense one takes twenty.
    site = deploy(experiments={"banner": EXPERIMENTS["banner"]}, allowed_lateness="15m").create_inputs(2, 1)
    sends = []
    for number in range(100_000):
        shown = {
            "impression_id": number,
            "experiment": "banner",
            "arm": "a",
            "timestamp": START + 1000 * number,
        }
        sends.append(
            Send(0, "impressions", shown | {"padding": "x" * (700 if number % 2 else 200)}, number % 2)
        )
        if number % 10 == 0:
            sends.append(
                Send(0, "clicks", {"impression_id": number, "timestamp": shown["timestamp"] + 5000}, 0)
            )
    for start in range(0, len(sends), 20_000):
        site.produce(sends[start : start + 20_000])
    create_topics(site.store, own_topics(site.kafka, site.kafka.shards))
    with KafkaWriter(site.kafka) as writer, KafkaMember(site.kafka) as member:
        worker = Worker(site.config, 0, Log(site.store, writer, member), Clock(), health := Health(Clock()))
        deadline, held = time.monotonic() + 120, []
        while not (health.last_published and health.last_published.tally.events.clicks.read == 10_000):
            assert time.monotonic() < deadline
            worker.turn()
            held.append(sum(task.shard.live_rows() for task in worker._joins.values()))
        worker.stop()
    assert 0 < max(held) <= 25_000
    site.start()
    site.await_counts(Traffic(sends).expected())


def test_clicks_that_stop_for_half_an_hour_do_not_collapse_rates_and_are_all_credited(deploy):
    site = deploy(experiments={"banner": EXPERIMENTS["banner"]}).create_inputs()
    site.start().wait_until_ready()
    shown = [
        {"impression_id": n, "experiment": "banner", "arm": "a", "timestamp": START + 1000 * n}
        for n in range(3600)
    ]
    clicks = [{"impression_id": n, "timestamp": START + 1000 * n + 3000} for n in range(0, 3600, 2)]
    impressions = [Send(0, "impressions", each, n) for n, each in enumerate(shown)]
    site.produce(impressions + [Send(0, "clicks", each, n) for n, each in enumerate(clicks[:900])])
    site.await_counts(oracle(shown, clicks[:900]))
    eventually(lambda: site.status()["policies"][0]["arms"][0]["mean"] == pytest.approx(0.5, abs=0.02), 10)
    site.produce([Send(0, "clicks", each, n) for n, each in enumerate(clicks[900:])])
    site.await_counts(oracle(shown, clicks))


def test_aborted_transactions_upstream_are_not_read(deploy):
    site, traffic = deploy().create_inputs(1, 1), generate(18, 600)
    site.start()
    producer = site.producer(**{"transactional.id": site.kafka.group})
    producer.init_transactions(60)
    for sends in traffic.slices():
        for batch, end in (
            (closers(WILD, "aborted") + sends, producer.abort_transaction),
            (sends, producer.commit_transaction),
        ):
            producer.begin_transaction()
            for send in batch:
                producer.produce(getattr(site.kafka, f"{send.stream}_topic"), encode(send.event))
            producer.flush(30)
            end(30)
    site.await_counts(traffic.expected())


def test_an_impression_keeps_its_window_when_the_config_changes_between_restarts(deploy):
    site = deploy(experiments={"banner": {"attribution_window": "10m"}}).create_inputs()
    shown = [
        {"impression_id": n, "experiment": "banner", "arm": "a", "timestamp": START + n} for n in range(200)
    ]
    clicks = [{"impression_id": n, "timestamp": START + 5 * MINUTE} for n in range(200)]
    worker = site.start()
    site.produce([Send(0, "impressions", each, n) for n, each in enumerate(shown[:100])])
    site.await_counts(oracle(shown[:100], []))
    worker.kill()
    site.rewrite(experiments={"banner": {"attribution_window": "1m"}})
    site.produce([Send(0, "impressions", each, n) for n, each in enumerate(shown[100:])])
    site.produce([Send(0, "clicks", each, n) for n, each in enumerate(clicks)])
    site.start()
    site.await_counts(oracle(shown, clicks, lambda each: (10 if each["impression_id"] < 100 else 1) * MINUTE))


def test_input_that_aged_out_is_reported_for_good(deploy):
    site = deploy().create_inputs(1, 1)
    worker = site.start()
    site.produce(closers(START, "read")[:3])
    eventually(lambda: impressions_read(site) == 3)
    worker.stop()
    site.produce(closers(START, "lost")[:3] + closers(START, "kept")[:3])
    site.store.admin.delete_records({TopicPartition(site.kafka.impressions_topic, 0): 6})
    worker = site.start()
    eventually(lambda: impressions_read(site) == 6)
    assert "Offsets 3 to 5" in worker.log
    worker.stop()
    worker = site.start()
    eventually(lambda: worker.metrics().get(("bandit_lost_offsets_total",)) == 3)
    shown = cli("status", site.file, "--json")
    assert "counts are incomplete" in json.loads(shown.stdout)["warnings"][0]
    assert "counts are incomplete" in shown.stderr


@pytest.mark.parametrize(
    ("role", "while_running"),
    [("shuffle", True), ("evidence", False), ("snapshots", True), ("status", False), ("impressions", True)],
)
def test_a_deleted_topic_stops_the_worker_rather_than_give_wrong_counts(deploy, role, while_running):
    site = deploy().create_inputs()
    worker, topic = site.start(), getattr(site.kafka, f"{role}_topic")
    site.produce(closers(START)[:3])
    eventually(lambda: impressions_read(site) == 3)
    if not while_running:
        worker.stop()
    site.store.admin.delete_topics([topic])
    eventually(lambda: not site.store.topics([topic]))
    if role == "impressions":
        eventually(lambda: "does not exist" in worker.log)
        assert not site.store.topics([topic])
    if role in ("impressions", "evidence"):
        create_topics(site.store, {topic: own_topics(site.kafka, 3).get(topic, TopicPlan(3, {}))})
    worker = worker if while_running else site.start()
    assert worker.process.wait(90) == 1
    assert f"topic {topic} was deleted" in worker.log.splitlines()[-1]
    assert f"topic {topic} was deleted" in site.status()["warnings"][0]


def test_records_deleted_from_an_internal_topic_stop_the_worker(deploy):
    site = deploy().create_inputs()
    worker = site.start()
    site.produce(closers(START)[:3])
    eventually(lambda: impressions_read(site) == 3)
    worker.stop()
    partition = Partition(site.kafka.snapshots_topic, 0)
    site.store.trim(partition, site.store.ends([partition])[partition])
    worker = site.start()
    assert worker.process.wait(60) == 1
    assert "counts cannot be exact" in worker.log


def test_an_internal_topic_that_could_lose_state_is_refused(deploy):
    site = deploy().create_inputs()
    create_topics(site.store, {site.kafka.evidence_topic: TopicPlan(2, {"retention.ms": "86400000"})})
    worker = site.start()
    assert worker.process.wait(60) == 1
    assert "needs retention.ms=-1, 1 partition(s)" in worker.log


def test_a_topic_that_is_all_bad_drains_in_bounded_memory(deploy):
    site, peaks = deploy().create_inputs(1, 1), []
    worker, producer = site.start().wait_until_ready(), site.producer(**{"compression.type": "zstd"})
    for wave in range(1, 5):
        for _ in range(12_000):
            producer.produce(site.kafka.impressions_topic, b"not json " * 200)
        assert producer.flush(60) == 0
        site.await_counts({"arms": {}, "outcomes": {("impressions", "invalid"): 12_000 * wave}})
        peaks.append(psutil.Process(worker.process.pid).memory_info().rss)
    assert peaks[-1] - peaks[0] < 60 << 20
    letters = Partition(site.kafka.dead_letters_topic, 0)
    assert site.store.ends([letters])[letters] == 48_000
    assert worker.log.count("Invalid records") == 1
