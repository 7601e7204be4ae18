import random

from bandit_worker.runtime.log import Partition
from bandit_worker.runtime.snapshots import Position, SnapshotStore
from tests.support.memory_log import MemoryClient, MemoryCluster

HOME, INPUT = Partition("snapshots", 0), Partition("input", 0)


def stores():
    cluster = MemoryCluster(random.Random(0), {"snapshots": 1, "input": 1}, [])
    for _ in range(100):
        cluster.append(INPUT, b"")
    clients = [MemoryClient(cluster, "group") for _ in range(2)]
    return cluster, clients, [SnapshotStore(client.log, HOME, INPUT) for client in clients]


def test_a_stale_snapshot_that_lands_last_is_ignored():
    cluster, _, (current, stale) = stores()
    current.save(b"new", Position(80, 80))
    stale.save(b"old", Position(20, 20))
    assert (stale.load(), cluster.trimmed[INPUT]) == (b"new", 80)


def test_a_large_snapshot_counts_only_once_it_is_whole_and_survives_another_writers_trim():
    cluster, (client, _), (slow, other) = stores()
    large = random.Random(0).randbytes(2_000_000)

    def interrupt():
        if len(cluster.records[HOME]) == 1:
            other.save(b"small", Position(10, 10))
            assert other.load() == b"small"

    client.before_call = interrupt
    slow.save(large, Position(50, 50))
    assert other.load() == large
    assert max(len(each.value) for each in cluster.records[HOME]) < 1_000_000
