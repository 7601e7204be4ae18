"""`evaluate` on recordings, and its page in Chromium."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from threadpoolctl import threadpool_limits

from bandit_worker import BanditError, Config, evaluate
from bandit_worker.cli import progress
from bandit_worker.offline.evaluation.report import render_report
from bandit_worker.offline.recordings.arm_table import for_arms, read_arm_features
from tests.support.events import click, engine_with, shown
from tests.support.manual import output_of, python_on, typed
from tests.support.recordings import joined_rows, replay

MANUAL = Path(__file__).parents[3] / "docs/evaluate.md"
CONFIG = Config.from_table({"experiments": {"x": {"policy": "thompson"}}})


def written(folder, seconds):
    impressions = [shown(n, n, "ab"[n % 2], propensity=0.5) for n in range(seconds)]
    (folder / "impressions.jsonl").write_text("\n".join([*map(json.dumps, impressions), "broken"]))
    (folder / "clicks.jsonl").write_text("\n".join(json.dumps(click(n, n)) for n in range(1, seconds, 2)))
    return folder


@pytest.mark.slow
def test_the_worked_example_of_the_docs(shared, tmp_path):
    (tmp_path / "obp").mkdir()
    (tmp_path / "obp/dataset").symlink_to(shared / "data")
    output_of(typed("bandit-worker import obd obp/dataset/obd/random/all/all.csv zozo"), tmp_path)
    assert (tmp_path / "zozo/item_context.csv").exists()
    settings = Config.load(tmp_path / "zozo/bandit.toml").experiments["obd"]
    assert (len(settings.features), list(settings.arm_features.values())) == (
        4,
        ["number", *["category"] * 3],
    )
    command = typed(
        "bandit-worker evaluate zozo/bandit.toml zozo --batch-size 10 --report zozo.html --policy "
        "frozen:lin-ucb --policy lin-ucb --policy frozen:logistic-ucb --policy logistic-ucb --policy random"
    )
    result = json.loads(output_of([*command, "--json", "--truth", "random=0.004"], tmp_path))
    assert (result["logged"]["value"], result["clicks"]) == (0.0038, 38)
    assert {each["verdict"] for each in result["candidates"]} == {"cannot tell"}
    assert result["candidates"][-1]["estimates"]["ipw"]["relative_error"] == pytest.approx(0.05)
    assert result["reward_model"]["loss"] < 1.01 * result["reward_model"]["constant_loss"]
    assert result["verdict"] in MANUAL.read_text()
    assert result["verdict"] in (tmp_path / "zozo.html").read_text()
    command = typed(
        "bandit-worker evaluate zozo/bandit.toml zozo --policy contextual --policy adaptive --policy random"
    )
    assert output_of(command, tmp_path).strip().endswith(result["verdict"])


def test_the_python_example_of_the_docs(tmp_path, monkeypatch, capsys):
    joined_rows(CONFIG, written(tmp_path, 900)).write_parquet(tmp_path / "joined.parquet")
    (tmp_path / "bandit.toml").write_text("[experiments.x]")
    monkeypatch.chdir(tmp_path)
    with threadpool_limits(1):
        exec(python_on("docs/evaluate.md"))
    assert capsys.readouterr().out.startswith("Better than the logged policy: learning. Worse than")


def test_progress_and_invalid_rows_go_to_standard_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_S", 0)
    with progress.ProgressDisplay() as display:
        folder = written(tmp_path, 900)
        hooks = {"on_progress": display.progress, "on_invalid": display.rejections.add}
        evaluate(folder, ["random"], config=CONFIG, **hooks)
    out, err = capsys.readouterr()
    assert not out
    assert re.search(
        r"Evaluating random.*100%.*1 invalid, such as line 901 of impressions.jsonl", err, re.DOTALL
    )


def test_open_windows_are_left_out_unless_the_recording_is_complete(tmp_path):
    result = evaluate(written(tmp_path, 1000), ["random"], config=CONFIG)
    assert result.rows == 400
    assert [each[:24] for each in result.warnings] == ["600 impressions are left", "1 records are invalid an"]
    assert evaluate(joined_rows(CONFIG, tmp_path), ["random"]).candidates == result.candidates
    with pytest.raises(BanditError, match="still open"):
        evaluate(written(tmp_path, 100), config=CONFIG)
    (tmp_path / "recording.json").write_text('{"complete": true}')
    assert evaluate(tmp_path, config=CONFIG).rows == 100


def test_a_file_of_the_arms_features_is_read_as_people_save_it(tmp_path):
    text = "Items\nItem ID;Price;Kind\n007;1.200,5;hat\nb;n/a;shoe\nc;3;hat\n"
    (tmp_path / "item_context.csv").write_text(text)
    assert for_arms(read_arm_features(tmp_path), ["b", "007"]).rows() == [(None, "shoe"), (1200.5, "hat")]
    (tmp_path / "item_context.csv").write_text(text.replace("n/a", "(5)"))
    with pytest.raises(BanditError, match="line 4: price"):
        read_arm_features(tmp_path)


@pytest.mark.parametrize("cell", ["1,200", "$5", "5 €", "12%", "(5)", "5-", "USD 5"])
def test_an_arm_feature_of_oddly_spelled_numbers_is_not_taken_for_categories(tmp_path, cell):
    (tmp_path / "item_context.csv").write_text(f"arm|size|price\na|4XL|{cell}\nb|5XL|{cell}\n", "utf-8")
    with pytest.raises(BanditError, match=r"line 2: price .* plain number"):
        read_arm_features(tmp_path)


def test_a_point_in_a_semicolon_file_is_a_fraction_only_if_its_column_shows_that(tmp_path):
    (tmp_path / "item_context.csv").write_text("arm;stock\na;1.500\nb;0.125\n")
    assert read_arm_features(tmp_path)["stock"].to_list() == [1.5, 0.125]
    (tmp_path / "item_context.csv").write_text("arm;stock\na;1.500\nb;125\n")
    with pytest.raises(BanditError, match=r"line 2: stock .* thousands or a fraction"):
        read_arm_features(tmp_path)


def test_a_saved_policy_is_a_candidate(tmp_path):
    (tmp_path / "saved.json").write_text(replay(CONFIG, written(tmp_path, 1000)).model_dump_json())
    (found,) = evaluate(tmp_path, [str(tmp_path / "saved.json")], config=CONFIG).candidates
    assert (found.verdict, found.estimates["ipw"].value) == ("better", pytest.approx(0.9975))
    assert "learned from these same rows" in found.warnings[-1]


def test_the_page_stands_alone_and_users_text_stays_text(program, tmp_path):
    arm, name = "</svg><img src=x onerror=alert(1)>", "<script>alert(2)</script>"
    log = {"arm": [arm, "b"] * 300, "reward": [1, 0, 0, 0] * 150, "propensity": [0.5] * 600}
    result = evaluate(log, {name: f"arm:{arm}", "even $5 or $6 한": "random"}, experiment="</title><b>&amp;")
    (tmp_path / "report.html").write_text(render_report(result), "utf-8")
    with sync_playwright() as playwright:
        page, noticed = playwright.chromium.launch(executable_path=program("chromium")).new_page(), []
        for event in ("request", "console", "pageerror", "dialog"):
            page.on(event, lambda each: noticed.append(each))
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto((tmp_path / "report.html").as_uri())
        assert [each.url for each in noticed] == [page.url]
        assert page.title().endswith("</title><b>&amp;")
        assert page.locator("script, img, b").count() == 0
        assert page.inner_text(".verdict").startswith(f"Better than the logged policy: {name}.")
        assert arm in page.locator(".legend li").all_inner_texts()
        assert {name, "even $5 or $6 한"} <= set(page.locator("svg text").all_text_contents())
        counts = [page.locator(each).count() for each in ("svg", "svg [id^=ipw-]", "[id*=PolyCollection]")]
        assert counts == [5, 2, 2 + 5]  # two bands of the logged policy, and five layers of traffic
        better, even = (page.locator(f"#ipw-{row} use").bounding_box()["x"] for row in (0, 1))
        assert better > even + 100
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.filterwarnings("error")
def test_a_page_is_drawn_for_one_row_and_a_candidate_that_could_show_nothing():
    log = {"arm": ["a"], "reward": [0], "propensity": [1.0], "eligible": [["a"]]}
    elsewhere = engine_with(arms=["b"]).policy("x")
    assert render_report(evaluate(log, {"\udcff\0": elsewhere})).count("<svg") == 4
