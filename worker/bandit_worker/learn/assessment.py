"""From an experiment's history to the policy that is published."""

from datetime import datetime

import numpy as np

from bandit_worker.columns.kernel import Floats
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.formats.snapshot import IMPRESSION_SUMS, REWARD_SUMS, SQUARE_SUMS
from bandit_worker.join.attribution import EARLY
from bandit_worker.learn.delay import arrived_shares
from bandit_worker.learn.experiment import Experiment
from bandit_worker.learn.history import extents, traffic_shares
from bandit_worker.learn.regret import estimated_regret
from bandit_worker.messages.policy import Policy
from bandit_worker.models.observations import Observations
from bandit_worker.policies import rule_named
from bandit_worker.policies.contest import Contest
from bandit_worker.units import NEVER, SECOND, micros


class Assessment:
    """One experiment at one moment. It must have an arm to serve."""

    def __init__(
        self, experiment: Experiment, settings: ExperimentConfig, now: int, click_clock: int
    ) -> None:
        self._state, self._settings, self._now = experiment.state, settings, now
        history = experiment.state.history
        self._first, self._last = first, last = extents(history.epochs)
        arrived = arrived_shares(
            history.delays, first, last, click_clock, micros(settings.attribution_window)
        )
        # In a backlog some partitions' clicks run ahead of the clock. They wait for their exposure.
        heard = (first <= click_clock + EARLY)[:, None]
        latest = now if now > NEVER else last.max(initial=0)
        seen = Observations(
            settings=settings,
            arms=experiment.state.names,
            served=experiment.served,
            ages=np.maximum(latest - (first + last) / 2, 0) / SECOND,
            impressions=history.sums[:, :, IMPRESSION_SUMS],
            exposure=history.sums[:, :, IMPRESSION_SUMS] * arrived[:, None],
            reward=history.sums[:, :, REWARD_SUMS] * heard,
            squares=history.sums[:, :, SQUARE_SUMS] * heard,
            clicks=int(experiment.state.arms["clicks"].sum()),
        )
        self._rule = rule_named(settings.policy)
        self._contest = Contest(seen, self._rule.fit(seen), np.flatnonzero(seen.served))

    def weights(self) -> Floats:
        contest, floor = self._contest, self._settings.exploration_floor
        weights = np.zeros(len(self._state.names))
        weights[contest.arms] = (1 - floor) * self._rule.shares(contest) + floor / len(contest.arms)
        return weights

    def policy(self, name: str, version: int, published_at: datetime) -> Policy:
        state, contest = self._state, self._contest
        posterior = contest.fit.posterior
        distinct, which = posterior.distinct()
        p_best = np.zeros(len(posterior))
        p_best[contest.arms] = contest.race.p_best
        columns = {
            "arm": state.names,
            "weight": self.weights().tolist(),
            **{total: state.arms[total].tolist() for total in ("impressions", "clicks", "reward")},
            "mean": posterior.mean().tolist(),
            "interval": np.column_stack([distinct.quantile(0.025), distinct.quantile(0.975)])[which].tolist(),
            "p_best": p_best.tolist(),
            "traffic_share": traffic_shares(state.history, self._now).tolist(),
            "posterior": posterior.describe(),
        }
        shown = state.history.sums[:, :, IMPRESSION_SUMS]
        return Policy.model_validate(
            {
                "experiment": name,
                "version": version,
                "published_at": published_at,
                "policy": self._settings.policy,
                "arms": [dict(zip(columns, arm, strict=True)) for arm in self._in_order(columns)],
                "estimated_regret": estimated_regret(
                    shown, contest.fit.past_means, self._first, self._last, state.arms
                ),
            }
        )

    def _in_order(self, columns: dict[str, list]) -> list[tuple]:  # type: ignore[type-arg]
        """The arms as the config lists them, and the others by name: never in their order of arrival."""
        places = {name: place for place, name in enumerate(self._settings.arms or ())}
        return sorted(
            zip(*columns.values(), strict=True), key=lambda arm: (places.get(arm[0], len(places)), arm[0])
        )
