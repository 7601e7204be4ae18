import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from bandit_worker.log.kafka.local import LocalKafka, NoLocalKafkaError, kafka_jars
from tests.support.deployment import Deployment

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
threadpool_limits(1, "blas")  # as the commands have it; idle threads would spin on the other tests' core
# A test's broker is gone before Java's optimising compiler has paid for itself.
os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")


def pytest_collection_modifyitems(items):
    for item in items:
        if {"java", "deploy", "program", "shared"} & set(item.fixturenames):
            item.add_marker("slow")


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def program():
    """Finds a program on the PATH."""
    return lambda name: shutil.which(name) or skip_outside_ci(f"`{name}` is not on the PATH.")


@pytest.fixture(scope="session")
def java():
    try:
        kafka_jars()
    except NoLocalKafkaError as error:
        skip_outside_ci(str(error))


@pytest.fixture(scope="session")
def shared():
    """Public logs and reference values, which are kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        skip_outside_ci("The folder of public logs is not beside the checkout.")
    return folder


@pytest.fixture(scope="session")
def broker(java, tmp_path_factory):
    kafka = LocalKafka(tmp_path_factory.mktemp("kafka"))
    with kafka:
        yield kafka
        kafka.kill()


@pytest.fixture
def deploy(request, tmp_path):
    """Makes deployments, on the shared broker unless given `servers`, and kills their workers afterwards."""
    with ExitStack() as stack:

        def make(servers=None, **settings):
            servers = servers or request.getfixturevalue("broker").address
            return stack.enter_context(Deployment(tmp_path, servers, **settings))

        yield make
