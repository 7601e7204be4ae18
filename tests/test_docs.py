"""The manual's examples work, its links lead somewhere, and a test runs each of its commands."""

import argparse
import ast
import json
import random
import re
import runpy
import shlex
import sys
import time
import tomllib
from collections import Counter
from importlib.util import find_spec

import polars as pl
import pytest

from bandit_worker import Config
from bandit_worker.cli.arguments import make_parser
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.policy import Policy
from tests.support.deployment import eventually, to_toml
from tests.support.manifests import kubernetes_objects
from tests.support.manual import PAGES, ROOT, blocks, commands_on, output_of, prose, python_on, typed
from tests.support.traffic import Send

COMMANDS = sorted({command for page in PAGES for command in commands_on(page)})
SIMULATIONS = [each for each in COMMANDS if each.startswith("bandit-worker simulate")]


class ParsedError(Exception):
    pass


def check_make(words, request):
    output_of([request.getfixturevalue("program")("make"), "--dry-run", *words[1:]], ROOT)


def check_pip(words, _request):
    known = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    extras = re.fullmatch(r"(?:\.|path/to/bandit-worker)(?:\[(.*)\])?", words[-1])[1]
    assert not extras or set(extras.split(",")) <= known.keys()


def check_benchmark(words, request):
    """Runs it as far as its arguments."""
    words = [word for word in words if not word.startswith("[")]  # a synopsis's optional parts
    name, parse = words[2], argparse.ArgumentParser.parse_args
    if find_spec(name).submodule_search_locations:
        name += ".__main__"
    if "parse_args(" not in find_spec(name).loader.get_source(name):
        assert words[3:] == []
        return

    def stop(parser, *given):
        raise ParsedError(parse(parser, *given))

    patch = request.getfixturevalue("monkeypatch")
    patch.setattr(argparse.ArgumentParser, "parse_args", stop)
    patch.setattr(sys, "argv", words[2:])
    patch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ParsedError):
        runpy.run_module(name, run_name="__main__")


def check_paths(words, _request):
    assert all((ROOT / word).exists() for word in words if word.startswith(("deploy/", ".ci/")))


def check_kubectl(words, request):
    kubectl = request.getfixturevalue("program")("kubectl")
    output_of([kubectl, *words[1:], "--help"], ROOT)  # it checks the options, and connects to nothing
    check_paths(words, request)
    for kind, name in re.findall(r"\b(service|deployment)/(\S+)", " ".join(words)):
        assert kubernetes_objects(kubectl)[kind.title()]["metadata"]["name"] == name


def check_synopsis(words, _request):
    make_parser().parse_args(words[1:])


# What no test runs, with the reason, and what is checked instead.
NOT_RUN = {
    r"\.ci/run": ("It is what runs these tests.", check_paths),
    r"make (test|test-fast|test-bounds|lint)": ("CI runs it.", check_make),
    r"make (demo|schemas|deploy-files)": (
        "It writes into the checkout. Tests run what it calls.",
        check_make,
    ),
    r"make (benchmark|soak|rehearse|oracle|outage|test-pythons)": ("It takes minutes.", check_make),
    r"python -m benchmarks\b.*": ("It takes minutes, on a quiet machine.", check_benchmark),
    r"pip install \S+": ("It takes minutes. `make rehearse` installs the package.", check_pip),
    r"docker (build|run|compose) .*": ("It needs a container engine. See tests/deploy.", check_paths),
    r"kubectl (create|apply|port-forward|rollout) .*": ("It needs a cluster.", check_kubectl),
    r"docker-compose config|kubectl kustomize": ("It names what tests/deploy does.", check_paths),
    r"bandit-worker \w+ .*\b(CONFIG|RECORDING)\b.*": ("It has placeholders.", check_synopsis),
}


@pytest.fixture(scope="module")
def calls():
    """Each function that a test calls with a literal first argument, and that argument."""
    paths = [*ROOT.glob("tests/**/test_*.py"), ROOT / "tests/support/serving.py"]
    trees = (ast.parse(path.read_text()) for path in paths)
    return {
        (node.func.id, node.args[0].value)
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        if node.args and isinstance(node.args[0], ast.Constant)
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_is_run_by_a_test_or_has_a_reason_not_to_be(command, calls, request):
    run = [each for function, each in calls if function == "typed"]
    is_named = len(command.split()) == 2 and any(each.startswith(f"{command} ") for each in run)
    if command in run + SIMULATIONS or is_named:  # as in "see `bandit-worker check`"
        return
    checks = [check for pattern, (_, check) in NOT_RUN.items() if re.fullmatch(pattern, command)]
    assert checks, f"Run it in a test with typed({command!r}), or add it to NOT_RUN."
    checks[0](shlex.split(command), request)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_no_broken_link_config_or_option_and_no_untested_python(page, calls):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    for text in blocks(page, "toml"):
        Config.from_table({"experiments": {"x": {}}} | tomllib.loads(text))
    subcommands = make_parser()._subparsers._group_actions[0].choices
    for name, rest in re.findall(rf"`({'|'.join(subcommands)}) ([^`]+)`", prose(page)):
        assert set(re.findall(r"--[\w-]+", rest)) <= subcommands[name]._option_string_actions.keys()
    assert not blocks(page, "python") or ("python_on", page.relative_to(ROOT).as_posix()) in calls


def test_the_config_page_has_every_key_and_its_numeric_default():
    page = (ROOT / "docs/config.md").read_text()
    for name, field in (ExperimentConfig.model_fields | Config.model_fields).items():
        assert re.search(rf"`\[?{name}\b", page), name
        if isinstance(field.default, float):
            assert f"| `{name}` | {field.default} |" in page


def test_the_example_messages_are_valid():
    assert DeadLetter.model_validate_json(blocks("docs/events.md", "json")[1]).value.size == 19
    assert Policy.model_validate_json(blocks("docs/policies.md", "json")[0]).version == 42


def run_python(program, folder):
    return output_of([sys.executable, "-c", program], folder)


@pytest.mark.slow
def test_the_engine_example(tmp_path):
    (tmp_path / "bandit.toml").write_text("[experiments.home-banner]")
    assert run_python(python_on("docs/commands.md"), tmp_path) == "1 a\n"


def test_the_selector_example(deploy, tmp_path):
    site = deploy(experiments={"home-banner": {"arms": ["a", "b"]}}).create_inputs()
    (tmp_path / "bandit.toml").write_text(site.file.read_text())
    site.start()
    run_python(python_on("docs/serving.md"), tmp_path)
    eventually(lambda: [each["accepted"] for each in site.status()["events"].values()] == [3, 1])


@pytest.mark.parametrize("command", [each for each in SIMULATIONS if each != "bandit-worker simulate"])
@pytest.mark.slow
def test_a_simulation(command, tmp_path):
    for name, text in zip(("checkout.toml", "banner.toml"), blocks("docs/simulate.md", "toml"), strict=True):
        (tmp_path / name).write_text(text)
    assert output_of(typed(command, "--runs", 1), tmp_path)


def test_the_guide_ends_on_the_best_arm_and_on_a_better_one_that_comes_a_day_later(
    deploy, tmp_path, monkeypatch
):
    guide = tomllib.loads(blocks("docs/getting-started.md", "toml")[0])
    del guide["kafka"]["bootstrap_servers"]
    guide["kafka"] = {key: f"{topic}-{tmp_path.name[-20:]}" for key, topic in guide["kafka"].items()}
    site = deploy(**guide).create_inputs()
    del site.table["publish_interval"]
    (tmp_path / "bandit.toml").write_text(to_toml(site.table))
    site.start(command=typed("bandit-worker run bandit.toml"), options={"cwd": tmp_path}).wait_until_ready()
    monkeypatch.chdir(tmp_path)
    program, app = python_on("docs/getting-started.md"), {}
    exec(program, app)
    (decide,) = (compile(line, "guide", "exec") for line in program.splitlines() if ".select(" in line)
    rates, rng = {"autumn": 0.25, "winter": 0.1, "spring": 0.05, "summer": 0.45}, random.Random(0)

    def visit(start_s, visitors):
        """Half an hour of traffic, logged as the guide says. Returns each banner's share."""
        sends, shares = [], Counter()
        for number in range(visitors):
            exec(decide, app)
            shown, ms = app["shown"], int(1000 * (start_s + 1800 * number / visitors))
            logged = shown.model_dump(include={"propensity", "policy_version", "eligible"})
            event = {"request_id": shown.impression_id, "ts": ms}
            sends.append(Send(0, "impressions", event | logged | {"banner": {"id": shown.arm}}, number))
            if rng.random() < rates[shown.arm]:
                sends.append(Send(0, "clicks", event | {"ts": ms + 4000}, number))
            shares[shown.arm] += 1 / visitors
        total = sum(each["read"] for each in site.status()["events"].values()) + len(sends)
        site.produce(sends)
        eventually(lambda: sum(each["accepted"] for each in site.status()["events"].values()) == total)
        version = site.status()["policies"][0]["version"]
        eventually(
            lambda: (
                (policy := app["selector"].policy("home-banner")) is not None and policy.version >= version
            )
        )
        return shares

    with app["selector"]:
        start_s = time.time() - 30 * 3600
        # One visitor at first: whichever banner that was shown is the only one that the worker knows.
        first_day = [visit(start_s + 1800 * step, count) for step, count in enumerate([1, 30, *[500] * 5])]
        assert first_day[-1]["autumn"] > 0.85
        app["banners"].append("summer")
        second_day = [visit(start_s + 86_400 + 1800 * step, 500) for step in range(4)]
        assert second_day[-1]["summer"] > 0.85
    status = output_of(typed("bandit-worker status bandit.toml"), tmp_path)
    assert re.search(r"status\nsummer +(9\d|100)\.\d% .* serving\n", status), status


def test_the_guide_then_a_recording_and_a_deployment_from_it(deploy, program, tmp_path):
    def run(arguments):
        return output_of(arguments, tmp_path)

    def start(arguments):
        return site.start(command=arguments, options={"cwd": tmp_path}).wait_until_ready()

    def await_counts(*expected):
        eventually(lambda: tuple(each["accepted"] for each in site.status()["events"].values()) == expected)

    run(typed("python3 -m venv .venv && . .venv/bin/activate"))
    guide = tomllib.loads(blocks("docs/getting-started.md", "toml")[0])
    del guide["kafka"]["bootstrap_servers"]
    site = deploy(**guide).create_inputs()
    lines = blocks("docs/getting-started.md", "text")[0].splitlines()
    view, click = (json.loads(line.split(maxsplit=1)[1]) | {"ts": int(time.time() * 1000)} for line in lines)
    site.produce([Send(0, "impressions", view, 0), Send(0, "clicks", click, 0)])
    ours = {f"BANDIT_KAFKA__{key.upper()}": str(value) for key, value in site.table["kafka"].items()}
    init = typed("bandit-worker init page-views page-clicks --experiment home-banner")
    assert output_of(init, tmp_path, **ours).endswith("Ready to run.\n")
    written = tomllib.loads((tmp_path / "bandit.toml").read_text())
    assert written == guide | {"kafka": site.table["kafka"]}
    assert run(typed("bandit-worker check bandit.toml")).endswith("Ready to run.\n")
    worker = start(typed("bandit-worker run bandit.toml"))
    await_counts(1, 1)
    assert re.search(r"autumn +100.0% +1 +1 ", run(typed("bandit-worker status bandit.toml")))
    assert run_python(python_on("docs/getting-started.md"), tmp_path).split()[0] in (
        "autumn",
        "winter",
        "spring",
    )
    worker.stop()
    (tmp_path / "rules.yml").symlink_to(ROOT / "deploy/prometheus/rules.yml")
    (tmp_path / "prometheus.yml").write_text(blocks("docs/getting-started.md", "yaml")[0])
    run([program("promtool"), "check", "config", "prometheus.yml"])

    run(typed("bandit-worker record bandit.toml last-week --since 7d"))
    run_python(python_on("docs/recordings.md"), tmp_path)
    site.rewrite(kafka={"group": f"{site.kafka.group}-new"})
    for name in ("changed.toml", "new.toml"):
        (tmp_path / name).write_text(to_toml(site.table))
    run(typed("bandit-worker replay changed.toml last-week --rows joined.parquet"))
    assert pl.read_parquet(tmp_path / "joined.parquet").select("arm", "reward").rows() == [("autumn", 1)]
    run(typed("bandit-worker replay new.toml last-week --deploy"))
    site.produce([Send(0, "impressions", view | {"request_id": "r-18"}, 0)])
    start(typed("bandit-worker run new.toml"))
    await_counts(2, 1)
