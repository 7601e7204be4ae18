"""Kafka in memory, with a hook before every call at which a test may crash or suspend the caller."""

import zlib
from collections import defaultdict

import numpy as np

from bandit_worker.columns.slices import Slices
from bandit_worker.core.errors import LogError
from bandit_worker.kafka_common.records import Record
from bandit_worker.log.ports import Fetch, Log, Partition, TopicInfo
from bandit_worker.pipeline.ingest.records import Records


class MemoryCluster:
    def __init__(self, rng, topics, subscribed):
        self.rng, self.sizes, self.subscribed = rng, dict(topics), subscribed
        self.records, self.trimmed = defaultdict(list), defaultdict(int)
        self.committed, self.members, self.generation = {}, [], 0
        self.most_bytes = 1 << 20
        """Of an offered record."""

    def append(self, partition, value, key=None, group=None):
        assert key or len(value) < 1_000_000, "Kafka would refuse this by default."
        self.records[partition].append(Record(len(self.records[partition]), key, value, group))

    def partitions(self, topics):
        return [Partition(topic, number) for topic in topics for number in range(self.sizes[topic])]

    def rebalance(self):
        self.generation += 1
        self.rng.shuffle(self.members)


class MemoryClient:
    """One worker's store, writer and member."""

    def __init__(self, cluster, group, before_call=lambda: None):
        self.cluster, self.group, self.before_call = cluster, group, before_call
        self.unflushed, self.positions, self.paused = [], {}, set()
        self.generation, self.subscribed = None, cluster.subscribed
        self.deaf_polls = 0
        """For this many polls it does not hear of rebalances, and goes on with what it had."""
        self.log = Log(self, self, self)

    def topics(self, names):
        self.before_call()
        return {
            name: TopicInfo(name, self.cluster.sizes[name]) for name in names if name in self.cluster.sizes
        }

    def starts(self, partitions):
        self.before_call()
        return {partition: self.cluster.trimmed[partition] for partition in partitions}

    def ends(self, partitions):
        self.before_call()
        return {partition: len(self.cluster.records[partition]) for partition in partitions}

    def commits(self):
        self.before_call()
        return dict(self.cluster.committed)

    def read(self, partition, start):
        for offset in range(start, self.ends([partition])[partition]):
            if offset >= self.cluster.trimmed[partition]:
                yield self.cluster.records[partition][offset]
                self.before_call()

    def trim(self, partition, before):
        self.before_call()
        self.cluster.trimmed[partition] = max(self.cluster.trimmed[partition], before)

    def group_is_live(self, group):
        return group == self.group and bool(self.cluster.members)

    def send(self, partition, value):
        self.unflushed.append((partition, value))

    def send_together(self, messages):
        for partition, values in messages.items():
            for value in values:
                self.send(partition, value)

    def troubles(self):
        return []

    def send_letters(self, topic, values):
        for value in values:
            self.publish(topic, value)

    def publish(self, topic, value, key=None):
        self.unflushed.append((self._partition_of(topic, key), value, key, self.group))

    def offer(self, topic, offers):
        for offer in offers:
            records, refusals = offer.records, 0
            while any(len(value or b"") > self.cluster.most_bytes for _, value in records):
                refusals += 1
                records = offer.smaller(offer, refusals)
            partition, offer.written = self._partition_of(topic, offer.key), records or None
            self.unflushed += [(partition, value, key, offer.group) for key, value in records]

    def _partition_of(self, topic, key):
        return Partition(topic, zlib.crc32(key or b"") % self.cluster.sizes[topic])

    def flush(self):
        while self.unflushed:
            self.before_call()
            self.cluster.append(*self.unflushed.pop(0))

    def is_rebalancing(self):
        return self.generation is None or (
            self.generation != self.cluster.generation and self.deaf_polls <= 0
        )

    def rejoin(self):
        self.before_call()
        cluster = self.cluster
        if self not in cluster.members:
            cluster.members.append(self)
            cluster.rebalance()
        self.generation, self.positions = cluster.generation, {}
        assigned, topics = set(), dict.fromkeys(name for each in cluster.members for name in each.subscribed)
        for turn, partition in enumerate(cluster.partitions(topics)):
            takers = [each for each in cluster.members if partition.topic in each.subscribed]
            if takers[turn % len(takers)] is self:
                assigned.add(partition)
        return assigned

    def seek(self, partition, offset):
        self.positions[partition] = offset

    def pause_only(self, partitions):
        self.paused = set(partitions)

    def poll(self, timeout_s):
        self.before_call()
        self.deaf_polls -= 1
        fetches, rng = [], self.cluster.rng
        for partition, position in self.positions.items():
            if position < self.cluster.trimmed[partition]:
                raise LogError("offset out of range")
            records = self.cluster.records[partition]
            taken = records[position : position + rng.choice([0, 1, 3, 20, 200])]
            if taken and partition not in self.paused:
                self.positions[partition] = end = position + len(taken)
                values, offsets = [each.value for each in taken], np.arange(position, end)
                chunk = Records(*partition, Slices.of(values), offsets, np.full(len(taken), -1))
                fetches.append(Fetch(partition, iter([chunk]), end, len(records) - end, end < len(records)))
        return fetches

    def read_again(self, partition, offsets):
        self.before_call()
        values = [self.cluster.records[partition][offset].value for offset in offsets]
        yield Records(*partition, Slices.of(values), offsets, np.full(len(values), -1))

    def commit(self, commits, wait):
        self.before_call()
        if self.generation == self.cluster.generation and (wait or self.cluster.rng.random() < 0.8):
            self.cluster.committed |= commits
