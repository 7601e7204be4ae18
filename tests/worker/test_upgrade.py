"""This code takes over from the released one, on a real broker."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

from tests.conftest import skip_outside_ci
from tests.support.deployment import COMMAND, cli, eventually
from tests.support.manual import ROOT, output_of
from tests.support.traffic import EXPERIMENTS, HOUR, Traffic, generate, summary

RELEASE = "1113259"
CONTEXTUAL = {"policy": "logistic-ts", "features": {"n": "number", "country": ["kr", "jp"]}}
SELECTING = """
import json, bandit_worker
with bandit_worker.Selector.connect({config!r}, wait_s=30) as selector:
    shown = [selector.select(name, dict(n=3, country="kr")) for name in ("banner", "basket")]
    print(json.dumps([bandit_worker.__file__, *(each.policy_version for each in shown)]))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment in which `bandit_worker` is the release."""
    folder = tmp_path_factory.mktemp("released")
    archive = folder / "release.tar"
    if subprocess.run(["git", "archive", "-o", archive, RELEASE, "worker"], cwd=ROOT).returncode:
        skip_outside_ci(f"This checkout lacks the released commit {RELEASE}.")
    with tarfile.open(archive) as source:
        source.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder / "worker")}


def test_a_released_group_its_recording_and_its_selectors_go_on(deploy, released, tmp_path):
    site = deploy(experiments=EXPERIMENTS | {"banner": EXPERIMENTS["banner"] | CONTEXTUAL}).create_inputs()
    traffic = generate(0, 6000, span=6 * HOUR)
    slices, sent = traffic.slices(), []

    def send(some):
        for sends in some:
            site.produce(sends)
            sent.extend(sends)
        eventually(lambda: sum(each["read"] for each in site.status()["events"].values()) == len(sent), 240)

    def select(**environment):
        program = SELECTING.format(config=str(site.file))
        return json.loads(output_of([sys.executable, "-c", program], tmp_path, **environment))

    # A clean stop leaves snapshots, and a kill leaves logs beyond them. Windows are open at both.
    old = site.start(**released)
    send(slices[:7])
    old.stop()
    old = site.start(**released)
    send(slices[7:10])
    old.kill()
    assert {record.value[0] for record in site.read(site.kafka.shuffle_topic)} == {1}
    before = site.status()["policies"][0]
    assert select()[1] == before["version"]
    output_of([*COMMAND, "record", site.file, "old"], tmp_path, **released)
    recorded = Traffic(list(sent)).expected()["arms"]

    site.start()
    send(slices[10:])
    site.await_counts(traffic.expected())
    eventually(lambda: any(record.value[0] > 1 for record in site.read(site.kafka.snapshots_topic)))
    after = site.status()["policies"][0]
    assert after["discarded_events"] == 0
    # What was learned before the upgrade still narrows the model.
    assert after["model"]["arms"][0]["factor"][-1] < before["model"]["arms"][0]["factor"][-1]

    module, *versions = select(**released)
    assert module.startswith(released["PYTHONPATH"] + os.sep)
    assert min(versions) > before["version"]
    replayed = cli("replay", site.file, tmp_path / "old", "--json")
    assert summary(json.loads(replayed.stdout))["arms"] == recorded


def test_a_rolling_upgrade_keeps_the_counts_exact_and_an_old_worker_says_why_it_stops(deploy, released):
    site, traffic = deploy().create_inputs(), generate(1, 3000, span=6 * HOUR)
    slices = traffic.slices()
    old = [site.start(**released), site.start(**released)]
    for worker in old:
        eventually(lambda worker=worker: worker.get("/readyz")[0] == 200, 240)
    for number, sends in enumerate(slices):
        site.produce(sends)
        if number == 5:  # a new pod first, as a Deployment's surge does
            site.start().wait_until_ready()
        if number == 12:
            site.start()
    site.await_counts(traffic.expected())
    for worker in old:
        assert (worker.process.wait(60), "upgrade this worker" in worker.log) == (1, True)
