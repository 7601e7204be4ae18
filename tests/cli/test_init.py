"""`init` on a real broker."""

import os
import pty
import subprocess
import tomllib
from contextlib import suppress

import pytest

from bandit_worker import Config, evaluate
from bandit_worker.cli.arguments import make_parser
from bandit_worker.cli.init import run_init
from bandit_worker.core.errors import BanditError
from bandit_worker.offline.recordings.play import play
from bandit_worker.offline.recordings.record import Bounds, record
from tests.support.deployment import COMMAND
from tests.support.recordings import joined_rows
from tests.support.registries import StandIn, avro, avro_schema, prefix
from tests.support.shop import CHECKOUT, recording, shoppers
from tests.support.traffic import Send
from tests.worker.drafting.producers import visits


def init(*arguments):
    given = vars(make_parser().parse_args(["init", *map(str, arguments)]))
    del given["verbose"], given["function"]
    return run_init(**given)


def arguments(site, file):
    kafka = site.kafka
    return [
        kafka.impressions_topic,
        kafka.clicks_topic,
        "--bootstrap-servers",
        kafka.bootstrap_servers,
        "--output",
        file,
    ]


def traffic(view):
    for v in visits():
        yield Send(
            0, "impressions", view({"request": v.id, "x": v.arm, "y": v.country, "ts": v.at}), v.number
        )
        if v.clicked_at:
            yield Send(0, "clicks", {"ref": v.id, "ts": v.clicked_at}, v.number)


def test_it_reads_avro_marks_its_guess_and_keeps_the_password_out(deploy, tmp_path, monkeypatch, capsys):
    site, file = deploy().create_inputs(), tmp_path / "new.toml"
    schema = avro_schema(request="string", x="string", y="string", ts="long")
    with pytest.raises(BanditError, match="has no records"):
        init(*arguments(site, file))
    site.produce(traffic(lambda event: prefix(7) + avro(schema, event)))
    with pytest.raises(BanditError, match=r"No sampled record .* with --registry"):
        init(*arguments(site, file))
    assert not file.exists()

    monkeypatch.setenv("BANDIT_REGISTRY__USERNAME", "reader")
    monkeypatch.setenv("BANDIT_REGISTRY__PASSWORD", "hunter2")
    file.write_text("mine")
    with StandIn() as registry:
        registry.add("/schemas/ids/7", schema)
        with pytest.raises(BanditError, match="--force"):
            init(*arguments(site, file), "--registry", registry.url)
        assert file.read_text() == "mine"
        status = init(*arguments(site, file), "--registry", registry.url, "--force")
    text, shown = file.read_text(), capsys.readouterr().out
    assert (status, "hunter2" in text + shown, "GUESS. Which field" in text) == (0, False, True), shown
    table = tomllib.loads(text)
    assert table["registry"] == {"url": registry.url, "username": "reader"}
    assert table["fields"]["impression"] == {"impression_id": "request", "arm": "x", "timestamp": "ts"}
    assert table["experiments"] == {"main": {"attribution_window": "1m"}}
    assert "100.0% of" in shown


def test_in_a_terminal_it_asks(deploy, tmp_path):
    site, file = deploy().create_inputs(), tmp_path / "new.toml"
    site.produce(traffic(dict))
    ours, theirs = pty.openpty()
    command = [*COMMAND, "init", *arguments(site, file)]
    with (
        subprocess.Popen(command, stdin=theirs, stdout=theirs) as process,
        os.fdopen(ours, "r+b", 0) as terminal,
    ):
        os.close(theirs)
        terminal.write(b"7\n2\n")
        with suppress(OSError):  # which is how Linux says that the other end has closed
            while shown := terminal.read(4096):
                print(shown.decode(errors="replace"), end="")
    assert (process.returncode, 'arm = "y"' in file.read_text(), "GUESS" in file.read_text()) == (
        0,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--arm", "a[?"], "--arm: .* not a valid path"),
        (["--time-format", "%H"], "--time-format: must have a year"),
        (["--id", "a", "--id", "b", "--id-in-clicks", "a"], "as often as --id"),
        (["--registry", "https://me:hunter2@localhost"], "^(?!.*hunter2).*sign-in"),
        (["--output", "no/such/folder.toml"], "Cannot save"),
    ],
)
def test_a_bad_option_is_refused_before_connecting(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BanditError, match=message):
        init("views", "--bootstrap-servers", "127.0.0.1:1", *options)


def test_a_checkout_test_is_played_drafted_recorded_and_evaluated(deploy, tmp_path, capsys):
    site, file = deploy(experiments={"checkout": CHECKOUT}), tmp_path / "new.toml"
    impressions, clicks = shoppers(1500)
    play(site.config, recording(tmp_path, impressions, clicks))
    assert init(*arguments(site, file), "--no-input") == 0
    text = capsys.readouterr().out
    print(text)
    assert all(each in text for each in ("0 saw more than one arm", "there is no [assignments]"))
    drafted = Config.load(file).experiments["main"]
    assert (drafted.attribution, drafted.goal, drafted.control) == ("unit", "purchase", "old")

    record(site.config, tmp_path / "copy", Bounds())
    original, copy = (
        joined_rows(site.config, folder).drop("window_open").sort("timestamp", "unit_id")
        for folder in (tmp_path, tmp_path / "copy")
    )
    assert copy.equals(original)
    (result,) = evaluate(tmp_path / "copy", ["arm:new"], config=site.config).candidates
    assert (result.verdict, list(result.watched)) == ("better", ["refund"])
