"""The series and alerts of `serve`, on a real Prometheus."""

import sqlite3
import subprocess
from contextlib import closing
from itertools import count
from types import SimpleNamespace

from bandit_worker.log.kafka.local import free_ports
from tests.support.deployment import eventually
from tests.support.processes import running
from tests.support.prometheus import Prometheus
from tests.support.serving import CONTEXTUAL, request, series, serving


def test_decisions_go_on_without_the_store_or_a_topic_and_each_starts_its_alert(deploy, program, tmp_path):
    file, (port,), units = tmp_path / "assignments.db", free_ports(1), count()
    site = deploy(experiments=CONTEXTUAL, assignments={"url": f"sqlite:///{file}"})
    prometheus = Prometheus(program("prometheus"), tmp_path, [SimpleNamespace(port=port)])

    def decide():
        assert request(port, "/decide", {"unit": next(units)})[0] == 200
        return series(port)

    def alerts_have_begun():
        decide()
        return {each["labels"]["alertname"] for each in prometheus.get("alerts")["alerts"]} >= {
            "BanditServeAssignmentsFailing",
            "BanditServeDeliveryFailing",
        }

    with running(*prometheus.command), serving(site, port, BANDIT_SERVE__PROCESSES="2"):
        assert decide()['assignments_total{outcome="new"}'] == 1
        with closing(sqlite3.connect(file)) as other:
            other.execute("BEGIN EXCLUSIVE")
            scraped = decide()
            assert (scraped['assignments_total{outcome="failed"}'], scraped["assignments_up"]) == (1, 0)
            eventually(alerts_have_begun)
        eventually(lambda: decide()["assignments_up"] == 1)
        text = request(port, "/metrics")[1].encode()
        subprocess.run([program("promtool"), "check", "metrics"], input=text, check=True)
        site.create_inputs()
        eventually(lambda: series(port)["queued_events"] == 0)
