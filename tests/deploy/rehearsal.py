"""The image's install steps and the manifests' command, without a container engine: `make rehearse`.

It installs and compiles from scratch, which takes minutes, so `make test` leaves it out. Run by root, it
runs the worker as the image's user; that user must be able to run the `python3` in /usr/bin.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from deploy.generate import FOLDER
from tests.support.deployment import eventually
from tests.support.manifests import kubernetes_objects
from tests.support.traffic import HOUR, generate


def install(root, environment):
    """Runs the Dockerfile's RUN on the files that .dockerignore lets in."""
    (root / "source/deploy").mkdir(parents=True)
    for name in re.findall(r"^!(.*)", (FOLDER.parent / ".dockerignore").read_text(), re.M):
        subprocess.run(["cp", "-R", FOLDER.parent / name, root / "source" / name], check=True)
    (command,) = re.findall(r"^RUN (.*)", (FOLDER / "Dockerfile").read_text(), re.M)
    outside = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run(command.replace(" /", f" {root}/").split(), env=outside | environment, check=True)
    shutil.rmtree(root / "source")


def test_the_installed_worker_runs_as_the_pod_does_and_compiles_nothing(deploy, program):
    dockerfile = (FOLDER / "Dockerfile").read_text()
    pod = kubernetes_objects(program("kubectl"))["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    (entry_point,) = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.M)[1])
    environment = dict(re.findall(r"^ENV (\w+)=(.*)", dockerfile, re.M)) | {"PATH": "/usr/bin:/bin"}
    site, traffic = deploy().create_inputs(), generate(0, 3000, span=HOUR)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        root.chmod(0o755)
        install(root, environment)
        for name in ("etc/bandit", "tmp"):
            (root / name).mkdir(parents=True)
        (root / "tmp").chmod(0o1777)
        shutil.copy(site.file, root / "etc/bandit/bandit.toml")
        installed = sorted((root / "opt").rglob("*"))
        environment |= {each["name"]: each["value"] for each in container["env"]}
        environment |= {
            "BANDIT_METRICS__HOST": "127.0.0.1",
            "TMPDIR": f"{root}/tmp",
            "NUMBA_DEBUG_CACHE": "1",
        }
        command = [
            f"{root}{each}" if each.startswith("/") else each for each in (entry_point, *container["args"])
        ]
        user = {"user": pod["securityContext"]["runAsUser"], "group": pod["securityContext"]["runAsGroup"]}

        started_s = time.monotonic()
        worker = site.start(
            command=command, base={}, options=user if os.geteuid() == 0 else {}, **environment
        )
        worker.wait_until_ready()
        print(f"Ready after {time.monotonic() - started_s:.1f} s.")
        site.play(traffic)
        site.await_counts(traffic.expected())
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert worker.get(container[probe]["httpGet"]["path"]) == (200, "ok\n")
        eventually(lambda: '"times_s"' in worker.get("/status.json")[1])
        assert worker.get("/status.js")[0] == 200
        worker.stop()
        assert "data loaded from" in worker.log
        assert re.findall(r"data saved to .*", worker.log) == []
        assert sorted((root / "opt").rglob("*")) == installed
        print(subprocess.check_output(["du", "-sh", "opt", "tmp"], cwd=root, text=True))
