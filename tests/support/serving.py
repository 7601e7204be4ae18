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
TOKEN, ODD_NAME = "open-sesame", "<b>sale</b> 50% été?#"
FLAGS = {
    "banner": CONTEXTUAL["x"],
    "dark": {"arms": [True, False], "disabled": [False]},
    "size": {"arms": [20, 30], "disabled": [30]},
    ODD_NAME: {"arms": ["7"]},
    "checkout": {"arms": ["old", "new"], "attribution": "unit", "goal": "purchase", "reward": "gaussian"},
    "open": {},
    "article-*": {},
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


def ask(port, path, body=None):
    """With the token. Returns the status and the JSON."""
    status, text = request(port, path, body, Authorization=f"Bearer {TOKEN}")
    return status, json.loads(text or "null")


def series(port):
    text = request(port, "/metrics", Authorization=f"Bearer {TOKEN}")[1]
    lines = (line.rpartition(" ") for line in text.splitlines() if line.startswith("bandit_serve_"))
    return {name.removeprefix("bandit_serve_"): float(value) for name, _, value in lines}


def sent(site, topic=None):
    """The events in a topic, which is that of impressions by default."""
    return [json.loads(each.value) for each in site.read(topic or site.kafka.impressions_topic)]


async def call(app, path, body=None):
    """As `request`, of an application in this process."""
    data, messages = json.dumps(body).encode() if isinstance(body, dict) else body, []
    method, headers = "GET" if body is None else "POST", [(b"content-type", b"application/json")]

    async def receive():
        return {"type": "http.request", "body": data}

    async def send(message):
        messages.append(message)

    await app({"type": "http", "method": method, "path": path, "headers": headers}, receive, send)
    return messages[0]["status"], messages[1]["body"].decode()
