"""Experiments come and go on the policies and status topics, through crashes and stale writers."""

import pytest

from bandit_worker.log import published as publishing
from bandit_worker.log.published import GroupConflictError, follow_status
from tests.support.newsroom import TABLES, Newsroom


@pytest.fixture
def room():
    room = Newsroom()
    room.show("article-1", "article-2")
    room.run()
    return room


def test_silence_stores_the_results_and_ends_the_policy_and_a_name_can_be_used_again(room):
    template, first = room.topic()["article-*"], room.topic()["article-1"]
    assert (template["template_name"], template["arms"], template["new_arm_share"]) == ("article-*", [], 1)
    assert (first["template_name"], first["rewards"]) == ("article-*", {"click": "bernoulli"})
    assert [each["experiment"] for each in room.status()["policies"]] == ["x", "article-1", "article-2"]
    room.wait(hours=2)
    room.run()
    assert room.topic().keys() == {"article-*", "x"}
    assert follow_status(room.reader, room.config.kafka.status_topic).highest.keys() == {
        b"tally",
        b"report/x",
    }
    room.show("article-1", times=5)
    room.run()
    assert room.topic()["article-1"]["started_at"] > first["started_at"]
    room.wait(hours=2)
    room.run()
    assert room.results() == [("article-1", 2), ("article-1", 5), ("article-2", 2)]
    assert room.processes[0].health.last_published.tally.archived_experiments == 3


def test_what_leaves_the_config_is_archived_once_and_comes_back_with_its_counts(room):
    room.show("x")
    room.run()
    room.change({"y": {}})
    assert room.states() == {"article-*": "archived", "x": "archived", "y": "learning"}
    assert room.results() == [("article-1", 2), ("article-2", 2), ("x", 2)]
    assert room.status()["policies"] == []
    room.kill(room.processes[0])
    room.start()
    room.idle(12)
    assert [each["state"] for each in room.published() if each["experiment"] == "x"].count("archived") == 1
    room.change(TABLES)
    assert room.results() == []
    assert [sum(arm["clicks"] for arm in each["arms"]) for each in room.status()["policies"]] == [2, 2, 2]


def test_an_operator_archives_and_resumes_one_whose_arms_are_discovered(room):
    room.act("article-1", "archive")
    room.act("article-2", "archive")
    assert (room.states()["article-1"], room.results()) == ("archived", [("article-1", 2), ("article-2", 2)])
    room.act("article-1", "resume")
    resumed = room.topic()["article-1"]
    assert (resumed["state"], resumed["arms"], len(resumed["actions"])) == ("learning", [], 2)
    room.wait(hours=2)
    room.run()
    assert (room.topic().keys(), room.results()) == ({"article-*", "x"}, [("article-1", 2), ("article-2", 2)])


def test_a_stale_writers_policy_and_tombstone_are_both_undone(room):
    stale = [each for each in room.cluster.records[room.home] if each.key == b"article-1"][-1]
    room.wait(hours=2)
    room.show("article-3")
    room.run()
    room.cluster.append(room.home, stale.value, stale.key, stale.group)
    room.cluster.append(room.home, None, b"article-3", stale.group)
    room.idle(8)
    assert room.topic().keys() == {"article-*", "article-3", "x"}


def test_no_snapshot_forgets_an_experiment_whose_results_were_refused(room):
    client = room.processes[0].client
    offer = client.offer
    client.offer = lambda topic, offers: offer(topic, [each for each in offers if b"result/" not in each.key])
    room.wait(hours=2)
    room.run()
    room.idle(30)
    assert room.results() == []
    room.kill(room.processes[0])
    room.start()
    room.idle(30)
    assert room.results() == [("article-1", 2), ("article-2", 2)]


def test_a_policy_in_parts_ends_with_all_its_parts():
    room = Newsroom()
    room.cluster.most_bytes = 40_000
    for _ in range(2):
        room.show("article-1", times=150, arms=[f"arm {n}" for n in range(150)])
        room.run()
    room.wait(hours=2)
    room.run()
    last = {each.key: each.value for each in room.cluster.records[room.home]}
    assert {b"article-1/parts/0/0", b"article-1/parts/1/1"} < last.keys()
    assert {key for key, value in last.items() if value} == {b"article-*", b"x"}
    assert room.results() == [("article-1", 300)]


def test_another_live_group_with_the_same_template_is_a_conflict(room):
    room.processes[0].client.group_is_live = lambda _: True
    theirs = next(each for each in room.cluster.records[room.home] if each.key == b"article-*")
    room.cluster.append(room.home, theirs.value, theirs.key, "another")
    with pytest.raises(GroupConflictError, match="article-"):
        room.idle(8)


def test_what_an_earlier_groups_template_left_goes_once_this_one_has_caught_up(room):
    left = next(each for each in room.cluster.records[room.home] if each.key == b"article-1")
    room.kill(room.processes[0])
    room.cluster.append(room.home, left.value, b"article-0", "earlier")
    room.start()
    room.idle(8)
    assert "article-0" in room.topic()
    room.seconds += 60
    room.idle(8)
    assert "article-0" not in room.topic()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(7))
def test_under_crashes_every_result_is_kept_once_and_nothing_is_left_over(seed):
    room, names = Newsroom(seed), [f"article-{n}" for n in range(12)]
    room.fault_rate = 0.02
    for start in range(0, 12, 3):
        room.show(*names[start : start + 3])
        room.wait(hours=2)
        for _ in range(25):
            room.step()
    room.fault_rate = 0
    room.run()
    for write in room.stray_writes:
        room.cluster.append(*write)
    room.idle(10)
    assert (room.topic().keys(), room.results()) == ({"article-*", "x"}, sorted((name, 2) for name in names))


@pytest.mark.slow
def test_nothing_grows_and_a_new_reader_reads_little_as_experiments_come_and_go(monkeypatch):
    monkeypatch.setattr(publishing, "LEAST_GENERATION_BYTES", 20_000)
    monkeypatch.setattr("bandit_worker.pipeline.learn.learner._SPARE_ARM_NAMES", 10)
    room = Newsroom()
    for day in range(12):
        room.show(*(f"article-{day}-{n}" for n in range(30)))
        room.run()
        room.wait(hours=2)
        room.run()
    task = room.processes[0].worker._learn
    publisher = task._publisher
    for holder in (
        publisher,
        publisher._policies,
        publisher.status,
        publisher.reporter,
        task.learner.experiments,
    ):
        sizes = {
            name: len(each) for name, each in vars(holder).items() if isinstance(each, dict | set | list)
        }
        assert max(sizes.values()) < 70, sizes
    assert len(task.learner._arm_names) < 200
    assert len(room.results()) == 360
    keys = [each.key for each in room.read(room.config.kafka.status_topic)]
    assert (keys.count(b"manifest"), sum(key.startswith(b"result/") for key in keys)) == (1, 360)
    read, starts = room.reader.read, []
    room.reader.read = lambda partition, start: starts.append(start) or read(partition, start)
    assert room.topic().keys() == {"article-*", "x"}
    assert min(starts) > 0.6 * len(room.cluster.records[room.home])
