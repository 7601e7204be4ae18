"""The light distribution, built and installed as a user would."""

import json
import os
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from bandit_worker.log.kafka.local import free_ports
from bandit_worker.log.kafka.topics import TopicPlan, create_topics
from bandit_worker.log.kafka.writer import KafkaWriter
from tests.support.events import settled
from tests.support.manual import typed
from tests.support.serving import request, running

ROOT = Path(__file__).parents[2]
PROJECTS = {
    folder: tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    for folder in (ROOT, ROOT / "client")
}
ALONE = {"PYTHONPATH": ""}

APPLICATION = """
import sys
from bandit_worker import Selector
with Selector.connect(sys.argv[1], wait_s=30) as selector:
    shown = selector.select("x")
    assert selector.send(shown) and selector.reward(shown.impression_id)
print(shown.model_dump_json())
"""

WATCHING_THE_LIBRARY = f"""
import logging, sys
import kafka
def contents():
    modules = [each for name, each in sys.modules.items() if name.split(".")[0] == "kafka"]
    classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    found = {{(owner, name): each for owner in modules + classes for name, each in vars(owner).items()}}
    return found | {{"log": (logging.getLogger("kafka").level, *logging.getLogger("kafka").handlers)}}
logging.getLogger().setLevel(logging.DEBUG)
before = contents()
{APPLICATION}
after = contents()
changed = [key for key in before if after[key] is not before[key] and after[key] != before[key]]
added = [key for key in after.keys() - before.keys() if callable(after[key])]
assert len(before) > 1000 and not changed + added, changed + added
"""


def run(*command, check=True):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=600, env=os.environ | ALONE, cwd=ROOT
    )
    assert not (check and done.returncode), done.stderr
    return done


def new_environment(folder):
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin" / "python"


def pip(python, *arguments):
    return run(python, "-m", "pip", *arguments).stdout


def size_bytes(python):
    files = (each for each in python.parents[1].rglob("*") if each.is_file() and not each.is_symlink())
    return sum(each.stat().st_size for each in files)


def publish_policy(site, codec="producer"):
    create_topics(site.store, {site.kafka.policies_topic: TopicPlan(1, {"compression.type": codec})})
    policy = settled({"learnt": (1, 30)}).policy("x")
    with KafkaWriter(site.kafka) as writer:
        writer.publish(site.kafka.policies_topic, policy.model_dump_json().encode(), b"x")
        writer.flush()
    return site


@pytest.fixture
def site(deploy):
    return deploy(experiments={"x": {"arms": ["a"]}}).create_inputs()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Each wheel is built from its sdist."""
    python, folder = new_environment(tmp_path_factory.mktemp("build")), tmp_path_factory.mktemp("dist")
    pip(python, "install", "build")
    for project in PROJECTS:
        run(python, "-m", "build", "--outdir", folder, project)
    return folder


def test_both_distributions_have_one_version_and_one_licence():
    assert (
        len({(each["version"], (folder / "LICENSE").read_text()) for folder, each in PROJECTS.items()}) == 1
    )


@pytest.mark.slow
def test_using_a_selector_changes_nothing_in_the_kafka_package(site):
    program = [sys.executable, "-c", WATCHING_THE_LIBRARY, publish_policy(site).file]
    done = subprocess.run(program, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["arm"] == "learnt"


@pytest.mark.slow
def test_no_wheel_or_sdist_holds_a_path_of_this_machine(built):
    contents = []
    for wheel in built.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            contents += [(name, archive.read(name)) for name in archive.namelist()]
    for sdist in built.glob("*.tar.gz"):
        with tarfile.open(sdist) as archive:
            contents += [(each.name, archive.extractfile(each).read()) for each in archive]
    assert sum(name.endswith("bandit_worker/client/selector.py") for name, _ in contents) == 4
    paths = [f"{each}/".encode() for each in (ROOT, Path(sys.prefix), built.parent)]
    assert not [name for name, data in contents if any(path in name.encode() + data for path in paths)]


@pytest.mark.slow
@pytest.mark.parametrize("oldest", ["kafka-python==3.0.0", None], ids=["oldest", "newest"])
def test_the_light_client_is_small_and_works_alone(built, deploy, site, tmp_path, oldest):
    python, (wheel,) = new_environment(tmp_path / "venv"), built.glob("bandit_worker_client-*.whl")
    command, empty_bytes = python.with_name("bandit-worker"), size_bytes(python)
    if oldest:
        pip(python, "install", wheel, oldest)
    else:
        run("env", f"PATH={python.parent}:{os.defpath}", *typed("pip install ./client"))
    assert size_bytes(python) - empty_bytes < 120_000_000
    installed = {each["name"].lower() for each in json.loads(pip(python, "list", "--format=json"))}
    assert not installed & {"bandit-worker", "llvmlite", "numba", "polars", "scikit-learn", "scipy"}

    shown = json.loads(run(python, "-c", APPLICATION, publish_policy(site, "lz4").file).stdout)
    assert shown["arm"] == "learnt"
    for topic in site.kafka.input_topics:
        assert [json.loads(each.value)["impression_id"] for each in site.read(topic)] == [
            shown["impression_id"]
        ]

    zstd = publish_policy(deploy(experiments={"x": {"arms": ["a"]}}).create_inputs(), "zstd")
    for attempt, remedy in (
        (
            (python, "-c", "from bandit_worker import Engine"),
            "Engine is not available. Only bandit-worker-client",
        ),
        ((command, "run", site.file), "error: Only bandit-worker-client"),
        ((command, "serve", site.file), "error: `serve` needs the `serve` extra"),
        ((python, "-c", APPLICATION.replace("=30", "=3"), zstd.file), "`zstd` extra"),
    ):
        assert remedy in run(*attempt, check=False).stderr

    pip(python, "install", f"{wheel}[serve,zstd]")
    (port,) = free_ports(1)
    with running(
        [command, "serve", zstd.file], tmp_path, port, "/readyz", BANDIT_SERVE__PORT=str(port), **ALONE
    ):
        assert json.loads(request(port, "/decide", {})[1])["arm"] == "learnt"
