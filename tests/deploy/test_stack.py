"""The Compose stack as processes: its config, visitors and rules, and the dashboard, on a real Prometheus."""

import math
import re
import subprocess
import time
import tomllib
from contextlib import ExitStack

import pytest

from bandit_worker.log.kafka.local import free_ports
from deploy.generate import FOLDER
from tests.support.deployment import COMMAND, cli, eventually
from tests.support.manifests import compose_services
from tests.support.processes import running
from tests.support.prometheus import CHOICES, DASHBOARD, PANELS, Prometheus, filled_in
from tests.support.traffic import Send

SPANS = {"step_s": 1, "scrape_s": 2, "range_s": 300}
# The workers declare these, but the stack has no trouble, features, units or frozen experiment.
ABSENT = {
    "bandit_trouble",
    "bandit_frozen_seconds",
    "bandit_rate_jump",
    "bandit_unusable_feature_ratio",
    "bandit_arm_stopped",
    "bandit_crossover_ratio",
    "bandit_crossovers_total",
}
# For each panel, what its largest value must lie between. The pages' true rates are 0.7, 0.8 and 0.9.
SENSIBLE = {
    "Regret": (0.1, 1000),
    "Traffic share": (0.33, 1),
    "Regret for each impression": (0.01, 0.3),
    "Mean reward where shown": (0.8, 1),
    "P(best)": (0.33, 1),
    "Policy weight": (0.33, 1),
    "Lift over the control": (0, 100),
    "Gain over an even split": (0.1, 1000),
    "Reward": (10, 1e4),
    "Ready workers": (2, 2),
    "Policy version": (2, 1e6),
    "Policy age": (0, 10),
    "Clicks that join": (0.95, 1),
    "Pending impressions": (40, 200),
    "Traffic mismatch": (0, 0),
    "Events read": (10, 40),
    "Events dropped": (0, 1),
    "Click delay": (1, 5),
    "Consumer lag": (0, 200),
    "Watermark delay": (60, 80),
    "Batch time": (0.0005, 5),
    "Waiting clicks": (0, 100),
    "Events held by the join": (50, 1e4),
    "Memory": (5e7, 2e9),
}
# See tests/worker/monitoring/test_units.py.
EMPTY = {"Stopped arms", "Watched totals", "Crossovers for each unit"}


def check_dashboard(prometheus):
    for variable in DASHBOARD["templating"]["list"][1:]:
        query = filled_in(variable["query"], **SPANS)
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        choices = prometheus.get(f"label/{label}/values", **{"match[]": series})
        assert choices == [CHOICES[label]]
    assert PANELS.keys() == SENSIBLE.keys() | EMPTY
    for title, (least, most) in SENSIBLE.items():
        values = []
        for target in PANELS[title]:
            found = prometheus.get("query", query=filled_in(target["expr"], **SPANS))["result"]
            assert found, title
            assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= found[0]["metric"].keys()
            values += [float(each["value"][1]) for each in found]
        assert all(map(math.isfinite, values)), (title, values)
        assert least <= max(values) <= most, (title, values)


def check_rules(prometheus):
    (group,) = prometheus.get("rules")["groups"]
    for rule in group["rules"]:
        assert (rule["health"], rule.get("state")) in (("ok", None), ("ok", "inactive")), rule
        # An alert on a misspelt series would be silent too.
        for name in re.findall(r"[\w:]*bandit_[\w:]+", f"{rule['name']} {rule['query']}"):
            if name.startswith("bandit_serve_"):  # the stack has no `serve`; see tests/client/serve
                continue
            if name in ABSENT:
                assert prometheus.get("metadata", metric=name), name
            else:
                assert prometheus.values(name), name
    assert prometheus.values("job:bandit_click_join:ratio10m") == [pytest.approx(1, abs=0.1)]


def test_every_panel_and_rule_has_sensible_data_before_and_after_a_hand_over(deploy, program, tmp_path):
    settings = tomllib.loads((FOLDER / "compose/bandit.toml").read_text())
    del settings["kafka"]["bootstrap_servers"]
    site = deploy(**settings)
    workers = [site.start(), site.start()]
    prometheus = Prometheus(program("prometheus"), tmp_path, workers)
    verb, _, *options = compose_services()["visitors"]["command"]
    with ExitStack() as stack:
        visitors = stack.enter_context(running(*COMMAND, verb, site.file, *options))
        stack.enter_context(running(*prometheus.command))
        for worker in workers:
            worker.wait_until_ready()
        eventually(lambda: check_dashboard(prometheus), 90)
        eventually(lambda: check_rules(prometheus))
        for worker in workers:
            subprocess.run(
                [program("promtool"), "check", "metrics"],
                input=worker.get("/metrics")[1].encode(),
                check=True,
            )

        (learner,) = eventually(
            lambda: [each for each in workers if "bandit_policy_weight" in each.get("/metrics")[1]] or False
        )
        (heir,) = set(workers) - {learner}
        learner.stop()
        eventually(
            lambda: bool(prometheus.values(f'bandit_clicks_total{{instance="127.0.0.1:{heir.port}"}}'))
        )
        time.sleep(1)
        visitors.kill()

        def check_totals():
            accepted = site.status()["events"]["impressions"]["accepted"]
            assert prometheus.values("sum(bandit_impressions_total)") == [accepted]
            assert prometheus.values('sum(bandit_consumer_lag_records{topic=~".*impressions"})') == [0]

        eventually(check_totals)
        for counter in (
            "impressions_total",
            "clicks_total",
            "read_events_total",
            "click_delay_seconds_count",
        ):
            assert set(prometheus.values(f"resets(max without (instance) (bandit_{counter})[5m:250ms])")) == {
                0
            }

        # A site that says it follows the policy, and shows only the worst page.
        (policy,) = site.status()["policies"]
        event = {"arm": "page-a", "policy_version": policy["version"], "timestamp": time.time()}
        site.produce([Send(0, "impressions", event | {"impression_id": n}, n) for n in range(3000)])
        eventually(lambda: prometheus.values('ALERTS{alertname="BanditTrafficMismatch"}') == [1])


@pytest.mark.slow
def test_simulated_visitors_refuse_a_real_experiment(tmp_path):
    (tmp_path / "bandit.toml").write_text(
        f'[kafka]\nbootstrap_servers = "127.0.0.1:{free_ports(1)[0]}"\n[experiments.real]'
    )
    assert "error: Simulated visitors need a config" in cli("visit", tmp_path / "bandit.toml").stderr
