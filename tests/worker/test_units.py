"""Attribution by unit in the worker: on a real broker, and on the in-memory log where time must be moved."""

import json
import random
import time

import pytest

from bandit_worker import Config
from bandit_worker.log.ports import Partition
from bandit_worker.offline.recordings.deploy import deploy_replay
from bandit_worker.offline.recordings.folder import open_recording
from bandit_worker.offline.recordings.readers.topics import open_topics
from bandit_worker.offline.replay import Replay
from tests.support.deployment import eventually
from tests.support.schedules import World, check_model
from tests.support.traffic import START, Send
from tests.support.unit_traffic import (
    FIRST_UNIT,
    UNIT_EXPERIMENTS,
    UnitTraffic,
    generate_units,
    has_a_raw_unit,
    stored_bytes,
    unit_summary,
)

COUNTED = {"attribution": "unit", "reward": "poisson", "policy": "thompson"}


def letters_in(site):
    return [json.loads(each.value) for each in site.read(site.kafka.dead_letters_topic)]


def read_so_far(site):
    return unit_summary(site.status())["read"]


def test_a_replay_hands_over_to_workers_that_are_killed(deploy):
    site, rng = deploy(experiments=UNIT_EXPERIMENTS).create_inputs(), random.Random(0)
    traffic, replayed_letters = generate_units(1, 1500), []
    slices = traffic.slices()
    site.play(UnitTraffic([send for sends in slices[:6] for send in sends]))
    with open_topics(site.config) as topics:
        replay = Replay(site.config, topics, lambda each: replayed_letters.append(each.model_dump())).run()
    assert deploy_replay(replay)
    assert not has_a_raw_unit(stored_bytes(site.kafka, site.read))
    workers, sent = [site.start(), site.start()], sum(map(len, slices[:6]))
    for number, sends in enumerate(slices[6:]):
        site.produce(sends)
        if number in (3, 8):
            eventually(lambda sent=sent: read_so_far(site) > sent, 120)
            time.sleep(rng.random() / 4)
            workers.pop(rng.randrange(2)).kill()
            workers.append(site.start())
        sent += len(sends)
    site.await_counts(traffic.expected(), 120, unit_summary)
    eventually(lambda: check_model(site.config, site.status(), traffic, "layout"))
    traffic.check_letters(replayed_letters + letters_in(site))
    assert not has_a_raw_unit(stored_bytes(site.kafka, site.read))


def test_a_letter_has_its_record_as_long_as_the_input_topic_does(deploy):
    site = deploy(experiments={"x": COUNTED}, fields={"click": {"reward": "count"}}).create_inputs(1, 1)
    producer, kafka = site.producer(**{"compression.type": "lz4"}), site.kafka
    event = {"unit_id": FIRST_UNIT, "timestamp": START, "count": -1, "arm": "a"}
    for n in range(6):
        value = json.dumps(event | {"count": n - 9, "pad": random.Random(n).randbytes(300_000).hex()})
        producer.produce(kafka.clicks_topic, value, str(FIRST_UNIT), headers={"user": str(FIRST_UNIT)})
    producer.flush()
    site.start()
    eventually(lambda: site.status()["events"]["clicks"]["waiting"] == 6, 120)
    site.store.trim(Partition(kafka.clicks_topic, 0), 1)
    site.produce([Send(0, "impressions", event, 0)])
    eventually(lambda: len(letters_in(site)) == 6)
    gone, *whole = sorted(letters_in(site), key=lambda each: each["offset"])
    assert (gone["topic"], gone["offset"], gone["value"]["size"]) == (kafka.clicks_topic, 0, 0)
    assert gone["reason"].endswith("This letter lacks the record, since the input topics no longer hold it")
    for letter in whole:
        assert letter["reason"].startswith("reward (at count): negative")
        assert letter["key"]["data"] == letter["headers"][0]["value"]["data"] == str(FIRST_UNIT)
        assert letter["value"]["size"] > 600_000
    site.workers.pop().stop()
    assert not has_a_raw_unit(stored_bytes(kafka, site.read))


def test_a_deployment_from_files_never_takes_another_record_for_a_letter(deploy, tmp_path):
    site = deploy(experiments={"x": COUNTED}).create_inputs(1, 1)
    event = {"unit_id": FIRST_UNIT, "timestamp": START, "arm": "a"}
    folder = UnitTraffic([Send(0, "clicks", event | {"reward": -1}, 0)]).write(tmp_path / "files")
    site.produce([Send(0, "impressions", event, 0), *[Send(0, "clicks", event, 0)] * 3])
    assert not deploy_replay(Replay(site.config, open_recording(site.config, folder), print).run())
    assert not has_a_raw_unit(stored_bytes(site.kafka, site.read))
    site.start()
    (letter,) = eventually(lambda: letters_in(site) or False, 120)
    assert (letter["topic"].endswith("clicks.jsonl"), letter["offset"], letter["value"]["size"]) == (
        True,
        1,
        0,
    )


def expose_early(count):
    world = World(0, Config.from_table({"experiments": {"x": {}}}), shards=3)
    same = {"experiment": "new", "arm": "a", "timestamp": world.clock.wall() // 1000}
    events = [same | {"impression_id": f"both-{n}", "unit_id": FIRST_UNIT + n // 2} for n in range(count)]
    events += [same | {"impression_id": "no unit"}, same | {"unit_id": FIRST_UNIT - 1 + count}]
    world.produce([Send(0, "impressions", each, n) for n, each in enumerate(events)])
    world.drain()
    return world, events


def add_experiment(world, attribution):
    world.idle(8)
    world.kill(world.processes[0])
    world.config = Config.from_table({"experiments": {"x": {}, "new": {"attribution": attribution}}})
    world.settle(lambda: not world.status()["events"]["impressions"]["waiting"])
    world.idle(8)
    assert not has_a_raw_unit(stored_bytes(world.config.kafka, world.read))
    return world.status()["events"]["impressions"], [
        json.loads(each.value) for each in world.read("dead-letters")
    ]


@pytest.mark.parametrize(
    ("attribution", "counts", "refused", "reason"),
    [("unit", (11, 10), -2, "unit_id: Field required"), ("impression", (21, 0), -1, "impression_id: Field")],
)
def test_exposures_wait_for_their_experiment_without_their_bytes(attribution, counts, refused, reason):
    world, events = expose_early(20)
    assert world.status()["events"]["impressions"]["waiting"] == 22
    found, (letter,) = add_experiment(world, attribution)
    assert (found["accepted"], found["duplicate"], found["invalid"], found["read"]) == (*counts, 1, 22)
    assert (json.loads(letter["value"]["data"]), letter["reason"].startswith(reason)) == (
        events[refused],
        True,
    )


@pytest.mark.parametrize("attribution", ["unit", "impression"])
def test_each_early_exposure_has_one_count_when_there_is_no_room_for_all(attribution, monkeypatch):
    monkeypatch.setattr("bandit_worker.pipeline.join.early.MAX_EARLY_BYTES", 5000)
    world, _ = expose_early(200)
    found, letters = add_experiment(world, attribution)
    assert (found["read"], len(letters) >= found["invalid"] > 100, found["accepted"] > 10) == (
        202,
        True,
        True,
    )


def test_a_record_is_not_stored_if_any_of_its_events_has_a_unit():
    fields = {"impression": {"where": "arm"}, "click": {"unit_id": "", "impression_id": "of"}}
    table = {"kafka": {"clicks_topic": "impressions"}, "fields": fields, "experiments": {"banner": {}}}
    world = World(0, Config.from_table(table), shards=1)
    event = {"unit_id": FIRST_UNIT, "impression_id": 1, "of": 1, "arm": "a", "reward": -1, "timestamp": START}
    world.produce([Send(0, "impressions", event, 0)])
    world.drain()
    world.idle(8)
    (letter,) = world.read("dead-letters")
    assert json.loads(json.loads(letter.value)["value"]["data"]) == event
    assert not has_a_raw_unit(stored_bytes(world.config.kafka, world.read))
