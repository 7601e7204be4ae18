"""The life table of a template's experiments."""

import numpy as np
import pytest

from bandit_worker.pipeline.learn.lifetimes import Lifetimes, advanced, empty_life_table, end, stage_of


def live(table, impressions, life=None):
    return advanced(table, life, stage_of(impressions), started=0, now=1)


def table_of(lives):
    table = empty_life_table()
    for impressions in lives:
        end(table, live(table, impressions))
    return table


def test_the_traffic_to_come_runs_down_and_is_as_much_again_beyond_all_lives_seen():
    lives = Lifetimes(table_of([50_000] * 200))
    assert lives.median == pytest.approx(50_000, rel=0.1)
    assert lives.remaining(10_000) == pytest.approx(40_000, rel=0.15)
    assert 0 < lives.remaining(49_000) < 8_000
    for impressions in (80_000, 1e7, 1e10):
        assert lives.remaining(impressions) == pytest.approx(impressions, rel=0.25)
    assert lives.remaining(1e15) > 0


def test_live_experiments_count_only_for_what_they_have_passed():
    rng, table = np.random.default_rng(0), empty_life_table()
    for life, so_far in zip(
        rng.exponential(50_000, 1000) + 256, rng.exponential(50_000, 1000) + 256, strict=True
    ):
        seen = live(table, min(life, so_far))
        if life < so_far:
            end(table, seen)
    # Taking the live ones for ended would halve both.
    assert Lifetimes(table).median == pytest.approx(50_000 * np.log(2), rel=0.25)
    assert Lifetimes(table).remaining(10_000) == pytest.approx(50_000, rel=0.3)


def test_a_pause_is_taken_back():
    table = empty_life_table()
    lives = [live(table, 3000) for _ in range(300)]
    for life in lives:
        end(table, life)
    assert Lifetimes(table).median == pytest.approx(3000, rel=0.1)
    for life in lives:
        live(table, 9000, life)
    assert Lifetimes(table).median is None
    assert table.ended == pytest.approx(0, abs=1e-9)
    assert set(table.left[: stage_of(9000)]) == {300}


def test_it_follows_a_change_but_not_one_huge_experiment():
    assert Lifetimes(table_of([5000] * 1000 + [50_000] * 150)).median == pytest.approx(50_000, rel=0.1)
    assert Lifetimes(table_of([50_000] * 1000 + [5000] * 150)).median == pytest.approx(5000, rel=0.1)
    usual, with_huge = (Lifetimes(table_of([50_000] * 50 + more)) for more in ([], [1e11]))
    assert with_huge.remaining(10_000) == pytest.approx(usual.remaining(10_000), rel=0.25)
