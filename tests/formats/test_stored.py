"""What a release stored must open in every later one.

Each file here holds all of a group's topics in mid-run, the events still to come, and the counts that
must result. A `.units` file has all the events instead, for the oracle. Never rewrite a released one.
When a format changes, add others with `python -m tests.formats.test_stored NAME`.
"""

import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import zstandard

from bandit_worker import Config
from bandit_worker.core.errors import StateError
from bandit_worker.kafka_common.records import Record
from bandit_worker.log.ports import Commit, Partition
from bandit_worker.pipeline.formats.shuffle import SHUFFLE
from tests.support.schedules import World, in_small_pieces
from tests.support.shaped_traffic import SHAPED, reshape
from tests.support.traffic import DAY, EXPERIMENTS, HOUR, WILD, Send, closers, generate, summary
from tests.support.unit_traffic import UNIT_EXPERIMENTS, UnitTraffic, generate_units, unit_summary

FOLDER = Path(__file__).parent


@in_small_pieces()
def store(name):
    contextual = {"policy": "logistic-ts", "features": {"n": "number", "country": ["kr", "jp"]}}
    table = SHAPED | {"experiments": SHAPED["experiments"] | {"banner": EXPERIMENTS["banner"] | contextual}}
    traffic = reshape(generate(0, 5000, span=20 * HOUR), 0)
    expected = {key: list(each.items()) for key, each in traffic.expected().items()}
    _store(FOLDER / f"{name}.state", table, traffic, 8, expected)
    traffic = generate_units(0, 300)
    _store(FOLDER / f"{name}.units", {"experiments": UNIT_EXPERIMENTS}, traffic, 20, traffic.sends)


def _store(path, table, traffic, slices_left, expected):
    world = World(0, Config.from_table(table), shards=2)
    slices = traffic.slices()
    for sends in slices[:-slices_left]:
        world.produce(sends)
        world.drain()
    world.produce(slices[-slices_left])
    world.idle(3)
    cluster, inputs = world.cluster, world.config.consumed_topics
    logs = []
    for partition, records in cluster.records.items():
        start = (
            cluster.committed[partition].offset if partition.topic in inputs else cluster.trimmed[partition]
        )
        if partition.topic in ("policies", "dead-letters"):
            start = max(len(records) - 4, 0)
        logs.append((partition, start, records[start:]))
    rest = [send for sends in slices[1 - slices_left :] for send in sends]
    state = (table, cluster.sizes, logs, list(cluster.committed.items()), rest, expected)
    path.write_bytes(zstandard.compress(msgspec.msgpack.encode(state), 19))


def _resume(path):
    table, sizes, logs, commits, rest, expected = msgspec.msgpack.decode(
        zstandard.decompress(path.read_bytes())
    )
    world = World(0, Config.from_table(table))
    cluster = world.cluster
    cluster.sizes, cluster.committed = sizes, {Partition(*at): Commit(*commit) for at, commit in commits}
    for partition, start, records in logs:
        cluster.records[Partition(*partition)] = [None] * start + [Record(*each) for each in records]
        cluster.trimmed[Partition(*partition)] = start
    world.produce([Send(**each) for each in rest])
    return world, table, expected


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.units")), ids=lambda path: path.stem)
def test_a_group_goes_on_from_the_units_that_were_stored(path):
    world, _, sends = _resume(path)
    expected = UnitTraffic([Send(**each) for each in sends]).expected()
    world.settle(lambda: unit_summary(world.status()) == expected)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.state")), ids=lambda path: path.stem)
def test_a_group_goes_on_from_what_was_stored(path):
    world, table, expected = _resume(path)
    wanted = {key: {tuple(name): value for name, value in each} for key, each in expected.items()}
    for send in closers(WILD + DAY, "more"):  # the first release needed only three
        in_list = {"timestamp": send.at, "items": [send.event]}
        world.produce([replace(send, event=in_list) if "sources" in table else send])
        wanted["arms"]["banner", str(send.event["arm"])][0] += 1
        wanted["outcomes"]["impressions", "accepted"] += 1
    world.settle(lambda: summary(world.status()) == wanted)
    assert world.status()["policies"][0]["model"]["features"][0]["center"] == pytest.approx(3, abs=0.2)


def test_a_newer_or_damaged_message_is_refused():
    with pytest.raises(StateError, match="upgrade this worker"):
        SHUFFLE.decode(b"\x7f")
    with pytest.raises(StateError, match="damaged"):
        SHUFFLE.decode(b"\x01\x80")


if __name__ == "__main__":
    store(sys.argv[1])
