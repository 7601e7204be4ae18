"""`evaluate` with units and watched metrics, where the truth is known."""

import numpy as np
import polars as pl
import pytest

from bandit_worker import BanditError, Config, evaluate
from bandit_worker.cli.evaluate import run_evaluate
from bandit_worker.offline.evaluation.estimators import Estimator, Terms
from bandit_worker.offline.evaluation.options import Options
from tests.support.deployment import to_toml
from tests.support.recordings import joined_rows
from tests.support.shop import CHECKOUT, PURCHASES, REFUNDS, recording, shoppers

TABLE = {"experiments": {"checkout": CHECKOUT}, "variants": {"greedy": {"policy": "epsilon-greedy"}}}
CONFIG = Config.from_table(TABLE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return recording(tmp_path_factory.mktemp("shop"), *shoppers(8000))


def holds(estimate, truth):
    low, high = estimate.interval
    return low <= truth <= high < low + 0.04


@pytest.mark.slow
def test_a_unit_experiment_is_judged_on_its_draws(folder):
    result = evaluate(folder, ["arm:old", "arm:new", "greedy", "frozen:greedy"], config=CONFIG)
    assert (result.rows, result.attribution, "kept on an earlier arm" in result.warnings[0]) == (
        8000,
        "unit",
        True,
    )
    for arm, each in zip(("old", "new"), result.candidates, strict=False):
        assert holds(each.estimates["snipw"], PURCHASES[arm])
        assert holds(each.watched["refund"].snipw, REFUNDS[arm])
        assert holds(each.watched["refund"].difference, REFUNDS[arm] - 0.06)
    assert [(each.verdict, each.watched["refund"].verdict) for each in result.candidates] == [
        ("worse", "lower"),
        *[("better", "higher")] * 3,
    ]


def test_the_rows_give_the_same_even_if_repeats_are_not_marked(folder):
    rows = joined_rows(CONFIG, folder)
    unmarked = rows.drop("kept").with_columns(pl.col("propensity").fill_null(0.5)).reverse()
    first, *others = (
        evaluate(each, ["arm:new"], config=CONFIG).candidates[0] for each in (folder, rows, unmarked)
    )
    for each in others:
        assert each.estimates["snipw"].value == pytest.approx(first.estimates["snipw"].value)
        assert each.watched["refund"].snipw.value == pytest.approx(first.watched["refund"].snipw.value)
    with pytest.raises(BanditError, match="no draw to evaluate"):
        evaluate(rows.filter("kept"), ["random"], config=CONFIG)


@pytest.mark.slow
def test_the_command_and_its_page_show_the_watched_metrics(folder, tmp_path, capsys):
    (config := tmp_path / "bandit.toml").write_text(to_toml(TABLE))
    options = {"json": False, "report": tmp_path / "page.html", "truth": [], "on_policy": []}
    run_evaluate(config=config, recording=folder, policies=["arm:new"], **options)
    text, page = capsys.readouterr().out, (tmp_path / "page.html").read_text()
    print(text)
    assert text.startswith("8,000 units, ")
    assert all("With arm:new, expect higher refund." in each for each in (text, page))
    assert ("watched" in text, "<td>refund</td>" in page) == (True, True)


@pytest.mark.parametrize(("units", "method"), [(1500, "bootstrap"), (150, "gamma")])
@pytest.mark.slow
def test_intervals_allow_for_many_impressions_of_one_unit(units, method):
    """A fifth of the units do all the clicking. Taken as independent, their rows give narrow intervals."""
    rng, held = np.random.default_rng(0), []
    for _ in range(200):
        unit = rng.permutation(np.arange(units).repeat(rng.geometric(0.1, units)))
        arm, ones = rng.integers(2, size=len(unit)), np.ones(len(unit))
        reward = 1.0 * (rng.random(len(unit)) < (rng.random(units) < 0.2)[unit] * (0.4 + 0.4 * arm))
        for known in (unit, None):
            terms = Terms(ones, reward, 2.0 * arm, 2.0 * arm, 0.1 * ones, 0.1 * ones, known)
            found = Estimator(terms, True, Options(resamples=300)).estimates(is_covered=True)
            assert known is None or found["snipw"].method == method
            truths = {"logged": 0.12, "difference": 0.04, "snipw": 0.16, "dr": 0.16}
            held.append(
                [
                    low <= truth <= high
                    for name, truth in truths.items()
                    for low, high in [found[name].interval]
                ]
            )
    by_unit, by_row = np.mean(np.reshape(held, (-1, 2, 4)), axis=0)
    print(by_unit, by_row)
    assert (by_unit.min() >= 0.93, by_row.min() < 0.7) == (True, True)


def test_the_units_of_a_data_frame_widen_its_intervals():
    rng = np.random.default_rng(0)
    log = {
        "arm": rng.integers(2, size=20_000),
        "reward": rng.integers(2, size=1000).repeat(20),
        "propensity": np.full(20_000, 0.5),
    }
    order, units = rng.permutation(20_000), np.arange(1000).repeat(20).astype(str)
    plain, blank, by_unit = (
        np.ptp(evaluate(pl.DataFrame(log | more)[order], ["random"]).logged.interval)
        for more in ({}, {"unit_id": [""] * 20_000}, {"unit_id": units})
    )
    assert (blank, by_unit) == (plain, pytest.approx(20**0.5 * plain, rel=0.15))


def test_an_experiment_of_a_template(folder):
    config = Config.from_table({"experiments": {"check*": CHECKOUT | {"archive_after": "3d"}}})
    rows = joined_rows(CONFIG, folder).head(500)
    result = evaluate(rows, ["frozen:thompson"], config=config, experiment="checkout")
    assert (result.attribution, list(result.candidates[0].watched)) == ("unit", ["refund"])
