"""Recording, replaying, playing and deploying, on a real broker."""

import json
import time

import polars as pl
import pytest

from bandit_worker import BanditError
from bandit_worker.log.ports import Partition
from bandit_worker.offline.recordings import deploy as deploying
from bandit_worker.offline.recordings import record as recording
from bandit_worker.offline.recordings.folder import open_recording
from bandit_worker.offline.recordings.play import play
from bandit_worker.offline.recordings.readers.topics import open_topics
from bandit_worker.offline.recordings.record import Bounds, record
from bandit_worker.offline.replay import Replay
from tests.support.deployment import cli, eventually
from tests.support.recordings import replay
from tests.support.traffic import EXPERIMENTS, START, Send, Traffic, generate, summary


def table(folder, role):
    return pl.read_parquet(folder / role / "*.parquet").sort("partition", "offset")


def numbered(first, last):
    event = {"experiment": "banner", "arm": "a"}
    return [Send(0, "impressions", event | {"impression_id": n}, n) for n in range(first, last)]


def replayed(site, folder):
    return Replay(site.config, open_recording(site.config, folder), lambda _: None).run()


def test_a_replay_equals_the_live_worker_and_a_deployment_goes_on_from_it(deploy, tmp_path):
    experiments = EXPERIMENTS | {
        "banner": EXPERIMENTS["banner"] | {"policy": "lin-ucb", "features": {"n": "number"}}
    }
    live, traffic = deploy(experiments=experiments).create_inputs(), generate(seed=11, count=2500)
    before, after = Traffic(traffic.sends[:2500]), Traffic(traffic.sends[2500:])
    live.play(before)
    worker = live.start()
    with open_topics(live.config) as topics:
        halfway = summary(Replay(live.config, topics, lambda _: None).run().status().model_dump())
    assert halfway["outcomes"]["clicks", "waiting"] > 0
    live.await_counts(halfway, timeout=120)
    worker.stop()
    record(live.config, tmp_path / "recording", Bounds())
    assert summary(replay(live.config, tmp_path / "recording").model_dump()) == halfway
    assert len(table(tmp_path / "recording", "policies")) == len(live.policies())
    with pytest.raises(BanditError, match="has been used"):
        deploying.deploy_replay(replayed(live, tmp_path / "recording"))

    version = max(policy["version"] for policy in live.policies())
    live.rewrite(kafka={"group": f"{live.kafka.group}-new"})
    first, second = Traffic(after.sends[:60]), Traffic(after.sends[60:])
    live.play(first)
    done = cli(
        "replay", live.file, tmp_path / "recording", "--deploy", "--json", "--rows", tmp_path / "rows.parquet"
    )
    assert summary(json.loads(done.stdout)) == halfway, done.stderr
    assert len(pl.read_parquet(tmp_path / "rows.parquet")) == halfway["outcomes"]["impressions", "accepted"]
    # A restart while the windows that were handed over are still open.
    worker = live.start()
    with open_topics(live.config) as topics:
        so_far = summary(Replay(live.config, topics, lambda _: None).run().status().model_dump())
    eventually(lambda: summary(live.status())["arms"] == so_far["arms"])
    worker.stop()
    live.play(second)
    live.start()
    live.await_counts(traffic.expected())
    assert min(policy["version"] for policy in live.status()["policies"]) > version


def test_a_deployment_from_files_does_not_count_again_what_the_topics_also_hold(deploy, tmp_path):
    site, traffic = deploy().create_inputs(), generate(seed=12, count=800, wild=False)
    Traffic(traffic.sends[:900]).write(tmp_path / "files")
    site.play(Traffic(traffic.sends[300:]))
    assert not deploying.deploy_replay(replayed(site, tmp_path / "files"))
    site.start()

    def totals_are_right():
        status = site.status()
        assert sum(each["read"] for each in status["events"].values()) == len(traffic.sends) + 600
        assert summary(status)["arms"] == traffic.expected()["arms"]

    eventually(totals_are_right)


def test_a_recording_keeps_every_byte_and_plays_back_the_same(deploy, tmp_path):
    site, copy = deploy().create_inputs(1, 1), deploy()
    producer, event = site.producer(), b'{"impression_id":1,"arm":"a","experiment":"banner"}'
    for value, key in ((event, "k"), (b"\xff\x00", b"\xfe"), (None, None)):
        producer.produce(site.kafka.impressions_topic, value, key, timestamp=int(time.time() - 5000) * 1000)
    producer.produce(
        site.kafka.clicks_topic, b'{"impression_id":1}', timestamp=int(time.time() - 4990) * 1000
    )
    producer.flush()
    record(site.config, tmp_path / "one", Bounds())
    assert table(tmp_path / "one", "impressions").select(
        "key", "key_bytes", "value", "value_bytes"
    ).rows() == [
        ("k", None, event.decode(), None),
        (None, b"\xfe", None, b"\xff\x00"),
        ("", None, "", None),
    ]
    assert table(tmp_path / "one", "impressions")["has_key"].to_list() == [True, True, False]
    assert not site.store.commits()
    play(copy.config, tmp_path / "one")
    record(copy.config, tmp_path / "two", Bounds())
    one, two = (table(tmp_path / name, "impressions").drop("partition", "offset") for name in ("one", "two"))
    assert set(one.rows()) == set(two.rows())
    assert replay(copy.config, tmp_path / "two").events.clicks.accepted == 1


def test_record_resumes_extends_and_reports_a_gap(deploy, tmp_path, monkeypatch):
    site, folder = deploy().create_inputs(2, 1), tmp_path / "recording"
    site.produce(numbered(0, 9000))
    monkeypatch.setattr(recording, "PART_BYTES", 1)

    def interrupt(_task, share):
        if share > 0.3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        record(site.config, folder, Bounds(), interrupt)
    assert 0 < len(table(folder, "impressions")) < 9000
    with pytest.raises(BanditError, match="interrupted"):
        replay(site.config, folder)
    site.produce(numbered(9000, 9010))
    for count in (9000, 9010):
        record(site.config, folder, Bounds())
        counts = replay(site.config, folder).events.impressions
        assert (counts.read, counts.accepted) == (count, count)

    site.produce(numbered(9010, 9020))
    site.store.trim(Partition(site.kafka.impressions_topic, 0), 4507)
    with pytest.raises(BanditError, match="would have a gap"):
        record(site.config, folder, Bounds())
    with pytest.raises(BanditError, match="some would be lost"):
        deploying.deploy_replay(replayed(site, folder))
    next((folder / "impressions").iterdir()).unlink()
    with pytest.raises(BanditError, match="lacks the file"):
        replay(site.config, folder)


def test_record_takes_a_range_of_times_or_offsets(deploy, tmp_path):
    site, start = deploy().create_inputs(1, 1), int(time.time()) - 100
    producer = site.producer()
    for second in range(10):
        producer.produce(site.kafka.impressions_topic, b"{}", timestamp=1000 * (start + second))
    producer.flush()
    ranges = {
        (3, 4, 5): Bounds(since=str(start + 3), until=str(start + 6)),
        (2, 3): Bounds(offsets=["2..4"]),
        (8, 9): Bounds(since="1h", offsets=[f"{site.kafka.impressions_topic}:0=8.."]),
    }
    for offsets, bounds in ranges.items():
        record(site.config, tmp_path / str(offsets[0]), bounds)
        assert tuple(table(tmp_path / str(offsets[0]), "impressions")["offset"]) == offsets


def test_play_keeps_a_multiple_of_the_pace(deploy, tmp_path):
    site = deploy().create_inputs(1, 1)
    sends = [
        Send(0, "impressions", each.event | {"timestamp": START + 20_000 * each.key}, 0)
        for each in numbered(0, 3)
    ]
    began_s, sent_s = time.monotonic(), []
    play(
        site.config,
        Traffic(sends).write(tmp_path / "files"),
        speed=40,
        on_progress=lambda *_: sent_s.append(time.monotonic() - began_s),
    )
    assert sent_s[-1] >= 0.98
    assert [json.loads(each.value) for each in site.read(site.kafka.impressions_topic)] == [
        each.event for each in sends
    ]
