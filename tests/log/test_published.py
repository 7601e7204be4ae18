"""Parts and replay positions, under compaction, crashes and stale writers."""

import json
import random

import pytest

from bandit_worker.log import published as publishing
from bandit_worker.log.ports import Partition
from bandit_worker.log.published import GroupConflictError, Published
from tests.support.memory_log import MemoryClient, MemoryCluster
from tests.support.publications import Note

TOPIC = "policies"


class Reader(MemoryClient):
    """It counts what it reads. If `compacted`, it finds only the last record of each key."""

    def __init__(self, cluster, compacted=False):
        super().__init__(cluster, "")
        self.compacted, self.records_read = compacted, 0

    def read(self, partition, start):
        last = {each.key: each for each in self.cluster.records[partition]}
        for record in super().read(partition, start):
            if not self.compacted or last[record.key] is record:
                self.records_read += 1
                yield record


class Author:
    def __init__(self, cluster, group="ours"):
        self.client, self.group = MemoryClient(cluster, group), group
        self.published = Published(self.client, TOPIC)

    def write(self, key, version, length=10):
        self.published.write(self.client, self.group, {key: Note.of(version, length)})
        self.published.refresh()


def notes(reader):
    return {
        key: Note.model_validate_json(each.value) for key, each in Published(reader, TOPIC).highest.items()
    }


@pytest.fixture(params=[1, 3])
def cluster(request, monkeypatch):
    monkeypatch.setattr(publishing, "LEAST_GENERATION_BYTES", 20_000)
    made = MemoryCluster(random.Random(0), {TOPIC: request.param}, [])
    made.most_bytes = 40_000
    return made


def test_a_message_is_whole_while_it_fits_and_in_parts_otherwise(cluster):
    author = Author(cluster)
    for version, length in enumerate([10, 100_000, 200_000, 70_000, 10, 100_000]):
        author.write(b"x", version, length)
        assert (length > 10) == all(
            each[-1].key.startswith(b"x/parts/") for each in cluster.records.values() if each
        )
        assert notes(Reader(cluster)) == notes(Reader(cluster, True)) == {b"x": Note.of(version, length)}


@pytest.mark.parametrize("landed", range(4))
def test_crashes_between_parts_leave_the_last_whole_message_even_after_compaction(cluster, landed):
    for version in (1, 2):
        Author(cluster).write(b"x", version, 100_000)
    for version in (3, 4):
        author = Author(cluster)
        author.client.flush = lambda: None
        author.published.write(author.client, "ours", {b"x": Note.of(version, 100_000)})
        for write in [each for each in author.client.unflushed if b'{"version":%d' % version in each[1]][
            :landed
        ]:
            cluster.append(*write)
        assert notes(Reader(cluster, compacted=True)) == {b"x": Note.of(2, 100_000)}


def test_a_stale_writers_parts_never_mix_in_and_the_owner_sees_that_it_must_publish_again(
    cluster, monkeypatch
):
    monkeypatch.setattr(publishing, "LEAST_GENERATION_BYTES", 1 << 30)
    stale, owner = Author(cluster), Author(cluster)
    for version in (5, 6, 7):
        owner.write(b"x", version, 100_000)
    stale.client.flush = lambda: None
    stale.published.write(stale.client, "ours", {b"x": Note.of(4, 100_000)})
    for write in stale.client.unflushed:
        cluster.append(*write)
        assert notes(Reader(cluster)) == {b"x": Note.of(7, 100_000)}
        assert notes(Reader(cluster, compacted=True)) == {b"x": Note.of(6, 100_000)}
        assert owner.published.refresh() == {b"x"}
        assert owner.published.last.get(b"x") != owner.published.highest[b"x"]


def test_a_new_reader_finds_quiet_keys_and_other_groups_without_reading_the_history(cluster):
    other, costs = Author(cluster, "theirs"), []
    other.write(b"theirs", 9)
    other.write(b"large", 3, 100_000)
    other.write(b"quiet", 8)
    other.write(b"quiet", 7)  # as a stale writer would
    for versions in (range(300), range(300, 3000)):
        for version in versions:
            if version % 100 == 0:
                author = Author(cluster)
            author.write(b"busy", version)
        found = Published(reader := Reader(cluster), TOPIC)
        costs.append(reader.records_read)
        assert {key: (each.version, each.group) for key, each in found.highest.items()} == {
            b"theirs": (9, "theirs"),
            b"large": (3, "theirs"),
            b"quiet": (8, "theirs"),
            b"busy": (version, "ours"),
        }
        assert Note.model_validate_json(found.highest[b"large"].value) == Note.of(3, 100_000)
    assert max(costs) < 250
    reader.group_is_live = lambda group: group == "theirs"
    with pytest.raises(GroupConflictError, match="Group theirs"):
        found.check_group_conflicts("ours", ["theirs"])


def test_a_deleted_key_is_not_brought_back(cluster):
    author = Author(cluster)
    author.write(b"old", 1)
    cluster.records[home := author.client._partition_of(TOPIC, b"old")].append(
        cluster.records[home][-1]._replace(offset=1, value=None)
    )
    for version in range(100):
        author.write(b"busy", version)
    assert notes(Reader(cluster, compacted=True)).keys() == {b"busy"}


@pytest.mark.parametrize("offsets", [[20], [10**6], [-1], [0] * 9, "junk"])
def test_a_replay_position_from_another_topic_is_not_trusted(offsets):
    cluster, home = MemoryCluster(random.Random(0), {TOPIC: 1}, []), Partition(TOPIC, 0)
    cluster.append(home, Note.of(1).model_dump_json().encode(), b"quiet")
    for version in range(30):
        marked = Note.of(version).model_dump() | {"bookmark": {"offsets": offsets, "keys": 2}}
        cluster.append(home, json.dumps(marked).encode(), b"busy")
    assert notes(Reader(cluster)) == {b"quiet": Note.of(1), b"busy": Note.of(29)}
