"""Writes the files in deploy/ that are made from others: `make deploy-files`."""

import json
from pathlib import Path

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana.dashboard import build_dashboard

FOLDER = Path(__file__).parent


def generated_files() -> dict[Path, str]:
    rules = {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {"name": "bandit-worker"},
        "spec": yaml.safe_load((FOLDER / "prometheus/rules.yml").read_text()),
    }
    documents = {"grafana/dashboard.json": build_dashboard(), "kubernetes/monitoring/rules.json": rules}
    return {
        FOLDER / name: json.dumps(each, cls=JSONEncoder, indent=1) + "\n" for name, each in documents.items()
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
