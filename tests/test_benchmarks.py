"""The benchmarks' own counts. Nothing here is timed."""

import pytest

from benchmarks.experiments import time_newsroom
from benchmarks.newsroom import Newsroom
from benchmarks.paths import SHAPES
from benchmarks.rig import Rig
from benchmarks.schemas import registry
from benchmarks.throughput import DESERIALIZING_LOOP, HAND_LOOP, time_peer, time_worker
from benchmarks.units import UnitWorkload, time_units
from benchmarks.workload import Workload

EVERYTHING = {"experiments": 3, "iso_times": True, "padded": True, "bad_share": 0.01, "batches": "tiny-lz4"}


@pytest.fixture
def rig(broker, tmp_path):
    rig = Rig(broker.address, tmp_path, rounds=1, scale=1)
    with rig.store:
        yield rig


@pytest.mark.parametrize(("settings", "job"), [(EVERYTHING, "iso"), ({"nested": True}, "nested")])
def test_the_worker_and_the_hand_loop_count_a_workload_exactly(rig, settings, job):
    workload = Workload(3000, **settings)
    with rig.loaded(workload) as topics:
        assert time_peer(rig, topics, workload, HAND_LOOP, job).events_per_second > 0
        assert time_worker(rig, topics, workload).events_per_second > 0


@pytest.mark.parametrize("name", ["avro", "protobuf"])
def test_the_worker_and_confluents_deserializers_count_a_binary_workload_exactly(rig, name):
    workload = Workload(3000, format=name)
    with registry() as url, rig.loaded(workload) as topics:
        assert time_peer(rig, topics, workload, DESERIALIZING_LOOP, name, url).events_per_second > 0
        assert time_worker(rig, topics, workload, tables=f'[registry]\nurl = "{url}"').events_per_second > 0


@pytest.mark.parametrize("name", SHAPES)
def test_the_worker_and_the_hand_loop_count_each_shape_of_path_exactly(rig, name):
    workload = SHAPES[name](3000)
    with rig.loaded(workload) as topics:
        assert time_peer(rig, topics, workload, HAND_LOOP, name).events_per_second > 0
        assert time_worker(rig, topics, workload).events_per_second > 0


def test_the_worker_counts_a_workload_of_units_exactly(rig):
    with rig.loaded(workload := UnitWorkload(30_000, has_burst_times=True)) as topics:
        assert time_units(rig, topics, workload).events_per_second > 0


def test_counts_that_are_not_exact_fail_the_benchmark(rig):
    with rig.loaded(Workload(3000)) as topics, pytest.raises(RuntimeError, match="not exact"):
        time_worker(rig, topics, Workload(3000, arms=79, click_rate=0.04))


def test_the_worker_goes_on_exactly_from_the_past_of_many_experiments(rig, capsys):
    time_newsroom(rig, Newsroom(impressions=1500, per_second=1000, experiments=20, mean_delay_ms=100))
    assert "click to policy" in capsys.readouterr().out
