import json
import signal

import pytest

from bandit_worker.cli.main import main

CONFIG = """
[experiments.shop]
arms = ["old", "new", "broken"]
disabled = ["broken"]
reward = "gaussian"
policy = "ucb"

[experiments.checkout]
arms = ["old", "new"]
attribution = "unit"
goal = "purchase"
attribution_window = "1d"
watch = { refund = { max_lift = 0.1 }, wait = { reward = "gaussian" } }

[experiments.feed]
policy = "contextual"
features = { device = ["phone", "desktop"], age = "number" }

[experiments.banner]
arms = ["a", "b"]
priors = { a = { mean = 0.1, impressions = 10 }, b = { mean = 0.3, impressions = 10 } }
"""


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds c.toml. Returns its error, or else its output."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.toml").write_text(CONFIG)

    def run(arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["simulate", "--runs", "1", *arguments.split()])
        return stopped.value.code or capsys.readouterr().out

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.slow
def test_it_answers_in_words_with_a_table_and_a_plot(simulate, tmp_path):
    text = simulate("--rates old=10%,new=20% --traffic 100/m --duration 2h")
    assert "would earn 2,400 clicks from 12,000 visitors.\nAn even split loses 600" in text
    assert all(f"\n{policy} " in text for policy in ("adaptive", "thompson", "random"))
    assert "With adaptive, the test is typically decided after" in text
    assert (tmp_path / "bandit-simulation.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_json_is_one_document_that_repeats_under_a_seed(simulate, tmp_path):
    first, again, other = (
        json.loads(simulate(f"--json --policy adaptive --seed {seed}")) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert first["even_split_regret"] == pytest.approx(336_000 * 0.005)
    assert not list(tmp_path.glob("*.png"))


@pytest.mark.slow
def test_trillions_of_visitors_are_no_more_work(simulate):
    report = json.loads(simulate("--json --traffic 100000/s --duration 365d --policy adaptive"))
    assert report["visitors"] == 100_000 * 86_400 * 365
    assert report["policies"][0]["best_arm_share"] > 0.99


@pytest.mark.slow
def test_the_config_supplies_arms_and_settings(simulate):
    report = json.loads(simulate("c.toml --experiment shop --rates=-2,-1 --deviation 3 --duration 5h --json"))
    assert report["even_split_regret"] == pytest.approx(5000 * 0.5)
    assert [each["policy"] for each in report["policies"]] == ["ucb", "adaptive", "thompson", "random"]
    assert report["policies"][1]["best_arm_share"] > 0.9
    assert "Rates from the priors: a 0.1, b 0.3" in simulate("c.toml --experiment banner --policy random")


@pytest.mark.slow
def test_with_context_there_is_no_verdict_to_report(simulate):
    command = (
        "c.toml --experiment feed --rates 10%,30% --rates age<35:30%,10% --duration 20m --policy thompson"
    )
    text = simulate(command)
    assert "each visitor's best arm would earn 99.9 clicks from 333 visitors" in text
    assert "decided" not in text


@pytest.mark.slow
def test_a_unit_experiment_reports_its_comparisons_and_stops(simulate):
    command = "c.toml --experiment checkout --policy thompson --rates 4%,5% --traffic 3000/h --rates refund:"
    harmful, harmless = (
        json.loads(simulate(f"{command}{each} --json"))["policies"][0] for each in ("1%,2%", "1%,1%")
    )
    assert [
        (each["metric"], round(each["true_lift"], 9), each["significant_runs"])
        for each in harmless["comparisons"]
    ] == [
        ("purchase", 0.25, 1),
        ("refund", 0, 0),
    ]
    assert [each["stops"][0]["stopped_runs"] for each in (harmful, harmless)] == [1, 0]
    assert harmful["stops"][0]["median_stopped_s"] >= harmful["comparisons"][1]["median_significant_s"]
    assert harmful["best_arm_share"] < 0.3 < 0.8 < harmless["best_arm_share"]
    text = simulate(f"{command}1%,2% --duration 1h")
    assert all(each in text for each in ("wait: it never occurs", "Against the control, old", "stopped by a"))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--rates 0.1", "between 2 and 1,000 arms"),
        ("--rates 4,5", "between 0 and 1"),
        ("--rates nan,0.1", "between 0 and 1"),
        ("--rates 0.1,x", "Cannot read --rates"),
        ("--rates a=0.1,0.2", "a name of its own"),
        ("--traffic 100", "as in 500/h"),
        ("--traffic 0/s", "between 1 and"),
        ("--duration 3", "--duration: write a duration"),
        ("--duration 2000d", "at most 1000d"),
        ("--delay 1h", "shorter than the attribution window, 10m"),
        ("--deviation 1", "gaussian"),
        ("--policy tompson", "did you mean 'thompson'"),
        ("--scenario steady --policy lin-ucb", "have no context"),
        ("--rates age<3:1%,2%", "declare it under `features`"),
        ("c.toml --experiment feed --rates devise=phone:1%,2%,3%", "did you mean 'device'"),
        ("c.toml --experiment feed --rates device=phon:1%,2%,3%", "did you mean 'phone'"),
        ("c.toml --experiment feed --rates device<3:1%,2%,3%", "has categories"),
        ("c.toml --experiment feed --rates age=3:1%,2%,3%", "give it a bound"),
        ("c.toml --experiment feed --rates age<3:1%,2%", "each of the 3 arms"),
        ("c.toml --experiment feed --traffic 100/s", "This has 17,280,000. Lower --traffic"),
        ("c.toml --experiment checkout --policy lin-ts --returning 5%", "come once"),
        ("--scenario stedy", "did you mean 'steady'"),
        ("--scenario steady --traffic 1/s", "Leave out --traffic"),
        ("--plot nowhere/a.png", "Cannot save"),
        ("--experiment shop", "Give CONFIG"),
        ("missing.toml", "Cannot read the config"),
        ("c.toml", "--experiment"),
        ("c.toml --experiment shops", "did you mean 'shop'"),
        ("c.toml --experiment shop", "--rates"),
        ("c.toml --experiment shop --rates 1,2", "Give --deviation"),
        ("--returning 50%", 'attribution = "unit"'),
        ("c.toml --experiment checkout --returning 100%", "from 0 to 99%"),
        ("c.toml --experiment checkout --rates refnd:1%,2%", "did you mean 'refund'"),
        ("c.toml --experiment checkout --rates refund:1%", "each of the 2 arms"),
        ("c.toml --experiment checkout --delay refund:1h", "--rates refund:RATES"),
        ("c.toml --experiment checkout --rates wait:3,4", "--deviation wait:NUMBER"),
        ("c.toml --experiment banner --rates 0.1,0.2,0.3", "each of the 2 arms"),
        ("c.toml --experiment banner --rates a=0.1,c=0.2", "lacks the config's arm 'b'"),
    ],
)
def test_bad_input_is_explained(simulate, arguments, complaint):
    error = simulate(arguments)
    assert error.startswith("error: ")
    assert complaint in error
