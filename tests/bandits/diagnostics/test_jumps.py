"""A sudden rise in one arm's rate is a warning. Chance, a sale and a mild change are not."""

import pytest

from tests.support.events import T0, batch, engine_with

USUAL = {"a": (50, 1000), "b": (10, 500)}


def after(*steps, step_s=600, **settings):
    engine = engine_with(**settings)
    for number, results in enumerate(steps):
        engine.process(*batch(results, at=number * step_s, span=step_s - 1))
    return engine


@pytest.mark.parametrize("reward", ["bernoulli", "poisson", "gaussian"])
def test_a_jump_is_a_warning(reward):
    engine = after(*[USUAL] * 4, USUAL | {"b": (200, 500)}, reward=reward)
    jump = engine.policy("x").jump
    assert (jump.arm, jump.before, jump.after) == (
        "b",
        pytest.approx(0.02, rel=0.1),
        pytest.approx(0.4, rel=0.1),
    )
    assert jump.since.timestamp() == pytest.approx(T0 + 2400, abs=70)
    (warning,) = engine.status().warnings
    assert warning.startswith("In 'x', the mean of 'b' jumped from 0.0")


@pytest.mark.parametrize(
    "last",
    [
        pytest.param({"a": (500, 1000), "b": (100, 500)}, id="a sale"),
        pytest.param(
            {"a": (500, 1000), "b": (0, 3)}, id="a sale that the other arm is too little shown to tell"
        ),
        pytest.param(USUAL | {"a": (110, 1000)}, id="a doubling"),
        pytest.param(USUAL | {"b": (3, 5)}, id="luck"),
        pytest.param(USUAL | {"a": (0, 1000)}, id="the other arm breaks"),
        pytest.param(USUAL | {"c": (200, 500)}, id="a strong newcomer"),
    ],
)
def test_what_is_no_jump(last):
    assert after(*[USUAL] * 4, last).policy("x").jump is None


def test_the_warning_ends_after_an_hour():
    steps = [*[USUAL] * 4, *[USUAL | {"b": (200, 500)}] * 10]
    assert after(*steps[:9]).policy("x").jump
    assert after(*steps).policy("x").jump is None
