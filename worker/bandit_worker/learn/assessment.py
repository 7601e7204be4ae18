"""From an experiment's history to the policy that is published."""

from datetime import datetime

import numpy as np
from pydantic import TypeAdapter

from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.formats.snapshot import IMPRESSION_SUMS, REWARD_SUMS, SQUARE_SUMS
from bandit_worker.join.attribution import EARLY
from bandit_worker.learn.allocation import allocate
from bandit_worker.learn.delay import arrived_shares
from bandit_worker.learn.experiment import Experiment
from bandit_worker.learn.history import extents, traffic_shares
from bandit_worker.learn.lift import measure_lift
from bandit_worker.learn.regret import estimated_regret
from bandit_worker.messages.policy import ArmPolicy, Policy, Verdict
from bandit_worker.models.observations import Observations
from bandit_worker.policies import rule_named
from bandit_worker.policies.contest import Contest
from bandit_worker.units import NEVER, SECOND, micros

_ARMS = TypeAdapter(list[ArmPolicy])
# Before that, the delay curve and the spread of rewards are too uncertain to trust a small loss.
_CLICKS_FOR_VERDICT = 100


class Assessment:
    """One experiment at one moment. It must have an arm to serve."""

    def __init__(
        self, experiment: Experiment, settings: ExperimentConfig, now: int, click_clock: int
    ) -> None:
        self._experiment, self._settings, self._now, self._click_clock = (
            experiment,
            settings,
            now,
            click_clock,
        )
        history, window = experiment.state.history, micros(settings.attribution_window)
        self._first, self._last = extents(history.epochs)
        self._arrived = arrived_shares(history.delays, self._first, self._last, click_clock, window)
        seen, self._rule = self._observations(), rule_named(settings.policy)
        self._contest = Contest(seen, self._rule.fit(seen), np.flatnonzero(seen.served))

    def policy(self, name: str, version: int, published_at: datetime) -> Policy:
        state, contest = self._experiment.state, self._contest
        shown = state.history.sums[:, :, IMPRESSION_SUMS]
        return Policy(
            experiment=name,
            version=version,
            published_at=published_at,
            policy=self._settings.policy,
            arms=self._arms(),
            estimated_regret=estimated_regret(
                shown, contest.fit.past_means, self._first, self._last, state.arms
            ),
            verdict=self._verdict(),
            holdout=self._settings.holdout,
            lift=measure_lift(state.history, self._arrived) if state.history.holdout.any() else None,
        )

    def _observations(self) -> Observations:
        settings, state = self._settings, self._experiment.state
        latest = self._now if self._now > NEVER else self._last.max(initial=0)
        ages = np.maximum(latest - (self._first + self._last) / 2, 0) / SECOND
        memory = (
            0.5 ** (ages / settings.half_life.total_seconds()) if settings.half_life else np.ones(len(ages))
        )
        # In a backlog some partitions' clicks run ahead of the clock. They wait for their exposure.
        heard = memory * (self._first <= self._click_clock + EARLY)
        priors = np.zeros((len(state.names), 2))
        for column, name in enumerate(state.names if settings.priors else ()):
            if prior := settings.priors.get(name):
                priors[column] = prior.mean, prior.impressions
        sums = state.history.sums
        return Observations(
            settings=settings,
            arms=state.names,
            served=self._experiment.served,
            ages=ages,
            impressions=sums[:, :, IMPRESSION_SUMS] * memory[:, None],
            exposure=sums[:, :, IMPRESSION_SUMS] * (memory * self._arrived)[:, None],
            reward=sums[:, :, REWARD_SUMS] * heard[:, None],
            squares=sums[:, :, SQUARE_SUMS] * heard[:, None],
            clicks=float(heard @ state.history.delays.sum(axis=1)),
            prior_means=priors[:, 0],
            prior_impressions=priors[:, 1],
        )

    def _arms(self) -> list[ArmPolicy]:
        state, contest = self._experiment.state, self._contest
        posterior = contest.fit.posterior
        distinct, which = posterior.distinct()
        weights, p_best = np.zeros((2, len(posterior)))
        weights[contest.arms] = allocate(self._rule, contest, self._experiment.is_warming_up(self._now))
        p_best[contest.arms] = contest.race.p_best
        columns = {
            "arm": state.names,
            "weight": weights.tolist(),
            **{total: state.arms[total].tolist() for total in ("impressions", "clicks", "reward")},
            "mean": posterior.mean().tolist(),
            "interval": np.column_stack([distinct.quantile(0.025), distinct.quantile(0.975)])[which].tolist(),
            "p_best": p_best.tolist(),
            "traffic_share": traffic_shares(state.history, self._now).tolist(),
            "posterior": posterior.describe(),
        }
        arms = _ARMS.validate_python(
            [dict(zip(columns, arm, strict=True)) for arm in zip(*columns.values(), strict=True)]
        )
        # As the config lists them, and the others by name: never in their order of arrival.
        places = {name: place for place, name in enumerate(self._settings.arms or ())}
        return sorted(arms, key=lambda arm: (places.get(arm.arm, len(places)), arm.arm))

    def _verdict(self) -> Verdict:
        contest = self._contest
        _, leader, loss = contest.race
        is_small = loss <= self._settings.tolerated_loss * abs(contest.posterior.mean()[leader])
        has_evidence = len(contest.arms) > 1 and contest.observations.clicks >= _CLICKS_FOR_VERDICT
        return Verdict(
            leader=self._experiment.state.names[contest.arms[leader]],
            expected_loss=loss,
            decided=bool(is_small and has_evidence and not self._experiment.is_warming_up(self._now)),
        )
