"""The manual's examples work, and its links lead somewhere."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from bandit_worker import Config
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.policy import Policy
from tests.support.deployment import eventually

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/**/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_python(page, folder):
    (program,) = blocks(page, "python")
    return subprocess.run(
        [sys.executable, "-c", program], cwd=folder, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_configs_load(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    for text in blocks(page, "toml"):
        Config.from_table({"experiments": {"x": {}}} | tomllib.loads(text))


def test_the_config_page_has_every_key_and_its_numeric_default():
    page = (ROOT / "docs/config.md").read_text()
    for name, field in (ExperimentConfig.model_fields | Config.model_fields).items():
        assert re.search(rf"`\[?{name}\b", page), name
        if isinstance(field.default, float):
            assert f"| `{name}` | {field.default} |" in page


def test_the_example_messages_are_valid():
    assert DeadLetter.model_validate_json(blocks("docs/events.md", "json")[1]).value.size == 19
    assert Policy.model_validate_json(blocks("docs/policies.md", "json")[0]).version == 42


def test_the_engine_example(tmp_path):
    (tmp_path / "bandit.toml").write_text("[experiments.home-banner]")
    assert run_python("docs/commands.md", tmp_path) == "1 a\n"


def test_the_selector_example(deploy, tmp_path):
    site = deploy(experiments={"home-banner": {"arms": ["a", "b"]}}).create_inputs()
    (tmp_path / "bandit.toml").write_text(site.file.read_text())
    site.start()
    run_python("docs/serving.md", tmp_path)
    eventually(lambda: [each["accepted"] for each in site.status()["events"].values()] == [3, 1])
