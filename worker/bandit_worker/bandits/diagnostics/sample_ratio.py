"""Tests for a sample ratio mismatch: traffic that differs from the weights that were published.

An impression that names its policy version is held to exactly that version's weights, so it does not
matter how fast they move. One that names none is held to the range of the weights published just before it.
An arm fails if |observed - expected| > 5 √max(observed, expected), which is five Poisson deviations.
"""

import numpy as np
from numpy.typing import NDArray

from bandit_worker.columns.kernel import Floats, Ints, Table, kernel
from bandit_worker.core.units import FOREVER, MINUTE, NEVER, from_datetime
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.report import Mismatch

_READER_DELAY = 10 * MINUTE  # how old a policy may be when it is served without its version
_HALF_LIFE, _LEAST_IMPRESSIONS = 2 * MINUTE, 2000
_MOST_VERSIONS, _MOST_WEIGHTS = 1024, 250_000
_KEPT_FOR, _OLDER_VERSIONS = 2 * _READER_DELAY, 16
_DEVIATIONS = 5  # wide, since it is asked of every arm at every publication


class SampleRatioTest:
    """One experiment. It lives in memory only, so after a hand-over it starts again."""

    def __init__(self, no_version: int) -> None:
        """A cell has `no_version` if its impressions named none."""
        self._no_version = no_version
        self._columns: dict[str, int] = {}
        self._versions, self._published = np.empty(0, np.int64), np.empty(0, np.int64)
        self._weights = np.empty((0, 0), np.float32)  # [version, arm]
        self._counts = np.empty((3, 0))  # observed, least expected and most expected, for each arm
        self._now = NEVER

    def add_policy(self, policy: Policy) -> None:
        """Give them in order of version."""
        if (names := [arm.arm for arm in policy.arms]) != list(self._columns):
            old = [self._columns.get(name, -1) for name in names]  # -1 takes the padding
            self._weights = np.pad(self._weights, ((0, 0), (0, 1))).take(old, axis=1)
            self._counts = np.pad(self._counts, ((0, 0), (0, 1))).take(old, axis=1)
            self._columns = {name: column for column, name in enumerate(names)}
        published = from_datetime(policy.published_at)
        most = min(_MOST_VERSIONS, _MOST_WEIGHTS // len(names))
        recent = len(self._published) - int(self._published.searchsorted(published - _KEPT_FOR))
        kept = slice(-min(most, recent + _OLDER_VERSIONS), None)
        weights = np.array([[arm.weight for arm in policy.arms]], np.float32)
        self._weights = np.concatenate([self._weights[kept], weights])
        self._versions = np.concatenate([self._versions[kept], (policy.version,)])
        self._published = np.concatenate([self._published[kept], (published,)])

    def observe(self, names: list[str], arms: Ints, cells: Table) -> None:
        """Cells of impressions, whose `arms` index `names`. Weights say nothing of later positions."""
        if len(self._versions):
            columns = np.array([self._columns.get(name, -1) for name in names], np.int64)
            policies = (self._no_version, self._versions, self._published, self._weights)
            work = (np.zeros(len(self._versions)), np.zeros(len(self._columns)))
            self._now = _observe(cells, arms, columns, *policies, *work, self._now, self._counts)

    def mismatch(self) -> Mismatch | None:
        observed, least, most = self._counts
        if not (total := observed.sum()):
            return None
        expected = observed.clip(least, most)
        larger = np.maximum(np.maximum(observed, expected), 1)
        excess = (np.abs(observed - expected) - _DEVIATIONS * np.sqrt(larger)) / larger
        worst = int(excess.argmax())
        return Mismatch(
            arm=list(self._columns)[worst],
            observed_share=observed[worst] / total,
            expected_share=expected[worst] / total,
            excess=max(excess[worst], 0),
        )


@kernel
def _observe(
    cells: Table,
    arms: Ints,
    columns: Ints,
    no_version: int,
    versions: Ints,
    published: Ints,
    weights: NDArray[np.float32],
    by_version: Floats,
    observed: Floats,
    now: int,
    counts: Floats,
) -> int:
    """Adds to `counts`, and returns the time that they have reached."""
    unnamed, first, latest = 0, FOREVER, NEVER
    for index, cell in enumerate(cells):
        row = min(np.searchsorted(versions, cell["policy_version"]), len(versions) - 1)
        is_unnamed = cell["policy_version"] == no_version and cell["first"] >= published[0]
        if cell["position"] > 1 or not (is_unnamed or versions[row] == cell["policy_version"]):
            continue
        latest = max(latest, cell["last"])
        if columns[arms[index]] >= 0:
            observed[columns[arms[index]]] += cell["impressions"]
        if is_unnamed:
            unnamed, first = unnamed + cell["impressions"], min(first, cell["first"])
        else:
            by_version[row] += cell["impressions"]
    # Fade with time, but keep enough impressions to judge an experiment that has few.
    faded = 0.5 ** (max(latest - now, 0) / _HALF_LIFE)
    kept = max(faded, _LEAST_IMPRESSIONS / max(counts[0].sum(), _LEAST_IMPRESSIONS))
    # The oldest policy that a reader could have held.
    held = np.searchsorted(published[1:], first - _READER_DELAY)
    for arm in range(len(observed)):
        named, least, most = 0.0, 1.0, 0.0
        for row in range(len(versions)):
            named += by_version[row] * weights[row, arm]
            if row >= held:
                least, most = min(least, weights[row, arm]), max(most, weights[row, arm])
        counts[0, arm] = kept * counts[0, arm] + observed[arm]
        counts[1, arm] = kept * counts[1, arm] + named + unnamed * least
        counts[2, arm] = kept * counts[2, arm] + named + unnamed * most
    return max(now, latest)
