"""What an experiment's plain history tells its contextual model."""

from bandit_worker.columns.kernel import Floats, Ints
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.formats.snapshot import HistoryState
from bandit_worker.join.attribution import EARLY
from bandit_worker.learn.delay import delay_curve, shares_by_curve
from bandit_worker.learn.history import extents
from bandit_worker.units import micros


class Conditions:
    """The rewards' mean and variance, and their delays."""

    def __init__(self, history: HistoryState, settings: ExperimentConfig, now: int, click_clock: int) -> None:
        self.now, self.click_clock, self._window = now, click_clock, micros(settings.attribution_window)
        first, last = extents(history.epochs)
        self._curve = delay_curve(history.delays, click_clock - last)
        heard, (impressions, reward, squares) = first <= click_clock + EARLY, history.sums.sum(axis=1).T
        exposure, self.clicks = self.arrived(first, last) @ impressions, history.delays[heard].sum()
        if settings.reward == "bernoulli":
            self.mean = (reward[heard].sum() + 0.5) / (max(exposure, reward[heard].sum()) + 1)
            self.variance = self.mean * (1 - self.mean)
        else:
            self.mean, mean_square = (each[heard].sum() / max(exposure, 1) for each in (reward, squares))
            self.variance = max(mean_square - self.mean**2, mean_square / (1 + exposure)) or 1.0

    def arrived(self, first: Ints, last: Ints) -> Floats:
        """The share of clicks that is in, for impressions between these times."""
        return shares_by_curve(self._curve, first, last, self.click_clock, self._window)
