"""Runs `serve`, or another program that speaks HTTP, and asks it."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection

from tests.support.deployment import eventually
from tests.support.manual import typed

CONTEXTUAL = {
    "x": {
        "arms": ["a", "b"],
        "policy": "logistic-ts",
        "features": {"side": ["a", "b"]},
        "attribution_window": "2s",
    }
}


def accepted(site):
    return [counts["accepted"] for counts in site.status()["events"].values()]


def request(port, path, body=None, **headers):
    connection = HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(
            "GET" if body is None else "POST", path, data, {"Content-Type": "application/json"} | headers
        )
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionRefusedError:
        return None, ""
    finally:
        connection.close()


@contextmanager
def running(command, folder, port, ready_path, **environment):
    with subprocess.Popen(
        command, cwd=folder, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            eventually(lambda: process.poll() is not None or request(port, ready_path)[0] == 200)
            yield process
        finally:
            process.terminate()
            print(log := process.stderr.read())
    assert "Traceback" not in log


def as_bandit_toml(site):
    """Returns the folder that it is in."""
    return shutil.copyfile(site.file, site.file.with_name("bandit.toml")).parent


def serving(site, port, **environment):
    command, folder = typed("bandit-worker serve bandit.toml"), as_bandit_toml(site)
    return running(command, folder, port, "/readyz", BANDIT_SERVE__PORT=str(port), **environment)
