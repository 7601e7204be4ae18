import pytest

from bandit_worker.log.kafka.local import free_ports
from tests.support.deployment import Deployment, eventually
from tests.support.serving import FLAGS, TOKEN, ask, serving


@pytest.fixture(scope="session")
def served(broker, tmp_path_factory):
    """One `serve` with a token and real policies, for tests that leave it running."""
    folder, (port,) = tmp_path_factory.mktemp("serve"), free_ports(1)
    assignments = {"url": f"sqlite:///{folder}/assignments.db"}
    with Deployment(folder, broker.address, FLAGS, assignments=assignments).create_inputs() as site:
        worker = site.start()
        with serving(site, port, BANDIT_SERVE__TOKEN=TOKEN, BANDIT_SERVE__IDLE_TIMEOUT="5m"):
            eventually(
                lambda: all(ask(port, f"/policies/{name}")[0] == 200 for name in ("banner", "dark", "size"))
            )
            worker.kill()  # or it would run beside all the later tests
            yield site, port
