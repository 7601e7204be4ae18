"""OpenFeature's stock providers ask a real `serve` the same six things, by the programs in providers/."""

import json
import shutil
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

from bandit_worker.log.kafka.local import free_ports
from tests.support.deployment import eventually
from tests.support.manual import output_of, python_on
from tests.support.serving import ODD_NAME, TOKEN, sent, serving

# Commands that fetch the provider, and then the one that asks.
COMMANDS = {
    "node": ["npm install --no-package-lock --ignore-scripts --no-audit --no-fund", "node ask.mjs"],
    "go": ["go run ."],
    "java": ["mvn -B -q dependency:copy-dependencies -DoutputDirectory=jars", "java -cp jars/* Ask.java"],
    "python": ["python ask.py"],
}
QUICK_GO_BUILD = {"CGO_ENABLED": "0", "GOFLAGS": "'-gcflags=all=-N -l -dwarf=false' -buildvcs=false"}


@pytest.mark.parametrize("language", COMMANDS)
def test_a_provider_gets_typed_arms_with_their_metadata_and_errors(language, served, program, tmp_path):
    (site, port), folder = (
        served,
        shutil.copytree(Path(__file__).with_name("providers") / language, tmp_path / "ask"),
    )

    def run(command, *more):
        name, *arguments = command.split()
        found = sys.executable if name == "python" else program(name)
        return output_of([found, *arguments, *more], folder, **QUICK_GO_BUILD)

    *installs, asking = COMMANDS[language]
    for command in installs:
        run(command)
    output = run(asking, f"http://127.0.0.1:{port}", TOKEN, quote(ODD_NAME, safe=""))
    answers = [json.loads(line) for line in output.splitlines()]
    if language == "java":
        assert answers.pop()["arm"] == "b"  # a plain POST

    assert [(type(value), value, variant or None, error or None) for value, variant, error, _ in answers] == [
        (str, "b", "b", None),
        (bool, True, "true", None),
        (int, 20, "20", None),
        (str, "7", "7", None),
        (str, "default", None, "FLAG_NOT_FOUND"),
        # Java's provider gives every 400 the same code.
        (str, "default", None, "INVALID_CONTEXT" if language == "java" else "TARGETING_KEY_MISSING"),
    ]
    ids = [each[3]["impression_id"] for each in answers[:4]]
    eventually(lambda: set(ids) <= {each.get("impression_id") for each in sent(site)})
    logged = {each.get("impression_id"): each for each in sent(site)}
    assert [logged[each]["experiment"] for each in ids] == ["banner", "dark", "size", ODD_NAME]
    assert logged[ids[0]]["context"] == {"side": "a"}
    assert answers[0][3] == {
        key: logged[ids[0]][key] for key in ("impression_id", "propensity", "policy_version")
    }


def test_the_example_in_the_manual(deploy, tmp_path):
    site, (port,) = deploy(experiments={"home-banner": {"arms": ["b"]}}).create_inputs(), free_ports(1)
    with serving(site, port):
        example = python_on("docs/http.md").replace(":8080", f":{port}")
        printed = output_of([sys.executable, "-c", example], tmp_path)
    assert [printed.split()] == [["b", each["impression_id"]] for each in sent(site)]
