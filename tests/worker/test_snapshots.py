import random

import numpy as np

from bandit_worker.columns.slices import Slices
from bandit_worker.log.ports import Fetch, Partition
from bandit_worker.pipeline.formats.fragments import as_records
from bandit_worker.pipeline.ingest.records import Records
from bandit_worker.worker.snapshots import SnapshotStore
from tests.support.memory_log import MemoryClient, MemoryCluster

HOME, INPUT = Partition("snapshots", 0), Partition("input", 0)


def stores():
    cluster = MemoryCluster(random.Random(0), {"snapshots": 1, "input": 1}, [])
    for _ in range(100):
        cluster.append(INPUT, b"")
    clients = [MemoryClient(cluster, "group") for _ in range(2)]
    return cluster, clients, [SnapshotStore(client.log, HOME, INPUT) for client in clients]


def save(store, state, at, is_whole=True):
    store._place.offset = at
    store.save_section(store.draft(is_whole), [state], is_last=True)


def load(cluster):
    return SnapshotStore(MemoryClient(cluster, "group").log, HOME, INPUT).load()


def test_a_stale_snapshot_that_lands_last_is_ignored():
    cluster, _, (current, stale) = stores()
    save(current, b"new", 80)
    save(stale, b"old", 20)
    assert (load(cluster), cluster.trimmed[INPUT]) == ([b"new"], 80)


def test_one_workers_changes_follow_on_from_anothers_whole_snapshot():
    cluster, _, (one, other) = stores()
    save(one, b"whole at 10", 10)
    save(one, b"10 to 30", 30, is_whole=False)
    save(one, b"30 to 60", 60, is_whole=False)
    assert load(cluster) == [b"whole at 10", b"10 to 30", b"30 to 60"]
    save(other, b"whole at 40", 40)
    save(one, b"60 to 70", 70, is_whole=False)
    save(other, b"40 to 50", 50, is_whole=False)
    assert load(cluster) == [b"whole at 40", b"30 to 60", b"60 to 70"]
    assert (cluster.trimmed[HOME], cluster.trimmed[INPUT]) == (2, 70)


def test_a_large_snapshot_counts_only_once_it_is_whole_and_survives_another_writers_trim():
    cluster, (client, _), (slow, other) = stores()
    large = random.Random(0).randbytes(2_000_000)

    def interrupt():
        if len(cluster.records[HOME]) == 1:
            save(other, b"small", 10)
            assert load(cluster) == [b"small"]

    client.before_call = interrupt
    save(slow, large, 50)
    assert load(cluster) == [large]


def test_a_message_in_fragments_survives_other_writers_and_a_restart_in_its_middle():
    cluster, _, (store, _) = stores()
    large, lost = (random.Random(seed).randbytes(2_000_000) for seed in range(2))
    first, *rest = as_records(large)

    def read(store, values):
        offsets = np.arange(len(values)) + store.offset
        chunk = Records(*INPUT, Slices.of(values), offsets, offsets)
        return list(store.messages(Fetch(INPUT, iter([chunk]), 0, 0, False)))

    assert read(store, [first, as_records(lost)[0], b"\2small"]) == [b"\2small"]
    store.save_section(store.draft(), [b"state"], is_last=True)
    restarted = SnapshotStore(MemoryClient(cluster, "group").log, HOME, INPUT)
    restarted.load()
    assert read(restarted, rest) == [large]


def test_a_snapshot_in_sections_counts_only_once_it_is_whole():
    cluster, _, (one, other) = stores()
    save(one, b"whole at 10", 10)
    one._place.offset = 50
    draft = one.draft()
    one.save_section(draft, [b"a", b"b"], is_last=False)
    assert (load(cluster), cluster.trimmed[INPUT]) == ([b"whole at 10"], 10)
    save(other, b"whole at 20", 20)
    one._place.offset = 70
    one.save_section(draft, [b"c"], is_last=True)
    assert (load(cluster), cluster.trimmed[INPUT], one.unsaved) == ([b"a", b"b", b"c"], 50, 20)
