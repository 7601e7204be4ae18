"""How much traffic a template's experiments get in their lives, by a life table (Cutler and Ederer, 1958).

Traffic is cut into stages of a quarter octave. A stage's hazard is the share of the experiments that ended in
it, among the latest that ended in it or passed it. So a live one counts for just the stages that it passed.
"""

import math

import numpy as np

from bandit_worker.columns.kernel import Floats
from bandit_worker.core.units import FOREVER, SECOND
from bandit_worker.pipeline.formats.snapshot import Life, LifeTable

LEAST_IMPRESSIONS = 256
"""An experiment with fewer teaches nothing, since it may be a mistyped or invented name."""
STAGES_PER_OCTAVE = 4
_STAGES = 32 * STAGES_PER_OCTAVE
_ENDS = LEAST_IMPRESSIONS * 2 ** ((1 + np.arange(_STAGES)) / STAGES_PER_OCTAVE)
_KEPT = 1 - 1 / 128
# A Pareto tail of index 2. In stages that none has reached, as much traffic is to come as has been.
_PRIOR_HAZARD, _PSEUDO_EXPERIMENTS = 1 - 2 ** (-2 / STAGES_PER_OCTAVE), 2
_LEAST_REMAINING = 0.08
_LEAST_PATIENCE = 60 * SECOND


def empty_life_table() -> LifeTable:
    return LifeTable(np.zeros(_STAGES, np.int64), np.zeros(_STAGES))


def stage_of(impressions: float) -> int:
    """-1 for too few."""
    return min(int(_ENDS.searchsorted(impressions, "right")), _STAGES - 1) - (impressions < LEAST_IMPRESSIONS)


def advanced(table: LifeTable, life: Life | None, stage: int, started: int, now: int) -> Life:
    """The life of an experiment that has just reached a higher stage."""
    first = life.stage if life else 0
    if life and life.ends_at == FOREVER:  # it had only paused
        table.ended[first] -= _KEPT ** (table.left[first] - life.place)
        first += 1
    _leave(table, slice(first, stage))
    # At its average pace, the next stage takes a fifth of this long. A trickle of stragglers is an end too.
    return Life(stage, ends_at=now + max(now - started, _LEAST_PATIENCE))


def end(table: LifeTable, life: Life) -> None:
    if life.ends_at < FOREVER:
        _leave(table, slice(life.stage, life.stage + 1))
        table.ended[life.stage] += 1
        life.ends_at, life.place = FOREVER, int(table.left[life.stage])


def _leave(table: LifeTable, stages: slice) -> None:
    table.left[stages] += 1
    table.ended[stages] *= _KEPT


class Lifetimes:
    """What a life table foretells."""

    def __init__(self, table: LifeTable) -> None:
        at_risk, ended = (1 - _KEPT**table.left) / (1 - _KEPT), table.ended.clip(0)
        hazards = (ended + _PSEUDO_EXPERIMENTS * _PRIOR_HAZARD) / (at_risk + _PSEUDO_EXPERIMENTS)
        reaching = np.append(1, (1 - hazards).cumprod())
        beyond = (reaching[:-1] * hazards * _ENDS)[::-1].cumsum()[::-1] + reaching[-1] * _ENDS[-1]
        self._expected: Floats = beyond / reaching[:-1]
        is_past_median = (1 - ended / np.maximum(at_risk, 1)).cumprod() <= 0.5
        middle = _ENDS[is_past_median.argmax()] / math.sqrt(_ENDS[1] / _ENDS[0])
        self.median = int(float(f"{middle:.2g}")) if is_past_median.any() else None
        """In impressions. None until enough have ended."""

    def remaining(self, impressions: float) -> float:
        """The mean traffic that is still to come, for one that has had so much."""
        expected = float(self._expected[max(stage_of(impressions), 0)])
        return max(expected - impressions, _LEAST_REMAINING * impressions)
