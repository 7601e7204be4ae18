"""From an experiment's history to the policy that is published."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cached_property, partial

import numpy as np
from msgspec.structs import replace
from pydantic import TypeAdapter

from bandit_worker.bandits.diagnostics.gain import estimate_gain
from bandit_worker.bandits.diagnostics.lift import estimate_lift
from bandit_worker.bandits.diagnostics.regret import Regrets, estimated_regrets
from bandit_worker.bandits.diagnostics.stopping import verdict_of
from bandit_worker.bandits.models.observations import Observations
from bandit_worker.bandits.models.position_bias import fit_examination
from bandit_worker.bandits.models.skew import score_intervals
from bandit_worker.bandits.policies.allocation import Allocation, allocate
from bandit_worker.bandits.policies.contextual import MOST_CONTEXTS, ContextualPolicy, RegressionPolicy
from bandit_worker.bandits.policies.protocol import BasePolicy, CandidateArms
from bandit_worker.columns.kernel import Floats
from bandit_worker.config.experiment import REWARD_RANGES
from bandit_worker.core.units import NEVER, SECOND
from bandit_worker.messages.policy import ArmPolicy, Comparison, Gain, Guardrail, Lift, Policy
from bandit_worker.pipeline.formats.snapshot import IMPRESSION_SUMS, REWARD_SUMS, SQUARE_SUMS
from bandit_worker.pipeline.learn import comparisons, lifecycle
from bandit_worker.pipeline.learn.catalogue import other_arms
from bandit_worker.pipeline.learn.context_model import ContextLearner
from bandit_worker.pipeline.learn.delay import DelayDistribution
from bandit_worker.pipeline.learn.effects.learner import policy_of
from bandit_worker.pipeline.learn.effects.regret import regrets_of
from bandit_worker.pipeline.learn.experiment import Experiment
from bandit_worker.pipeline.learn.history import by_position, is_never_negative
from bandit_worker.pipeline.learn.reporting import ReportDraft, jump_of, recent_parts, report_of
from bandit_worker.pipeline.learn.reservoir import Reservoir
from bandit_worker.pipeline.learn.samples import feature_uses
from bandit_worker.pipeline.learn.siblings import Lesson

_ARMS = TypeAdapter(list[ArmPolicy])
_INTERVAL = np.array([[0.025], [0.975]])


class Assessment:
    """One experiment at one moment. It must have an arm to serve."""

    def __init__(
        self,
        experiment: Experiment,
        policy: BasePolicy | None,
        now: int,
        clocks: comparisons.Clocks,
        lesson: Lesson | None = None,
    ) -> None:
        """A contextual experiment is given no `policy`."""
        settings = experiment.settings
        assert settings is not None
        self._experiment, self._settings, self._now, self._clocks = experiment, settings, now, clocks
        self._capped, self._lesson = experiment.capped(), lesson
        self._history = history = self._capped.history
        self._delays = delays = DelayDistribution(history, settings, clocks(settings.goal))
        self._shown = by_position(history, IMPRESSION_SUMS)
        self._recent = recent_parts(delays.shown, delays.last, now)
        self._context_regrets: Callable[[], Regrets] | None = None
        self._effects = list[list[str]]()
        state, positions = experiment.state, self._shown.shape[2]
        if context := state.context:
            fit = ContextLearner(context, settings, delays, now).fit()
            recent = context.reservoir.values[-MOST_CONTEXTS:]
            policy = RegressionPolicy(settings, fit.features, fit.posterior, recent)
            offered = lifecycle.while_offered(state.arms, settings)
            self._examination = fit.examination[:positions]
            model = fit.encoder, fit.posterior, settings.is_logistic, fit.examination
            self._context_regrets = partial(Reservoir(context).regrets, *model, offered, delays.shown)
        elif state.effects:
            # On a copy, since the state must not depend on when policies were published.
            found = state.effects.fit or experiment.fit_effects(replace(state.effects), self._capped, delays)
            policy, self._effects = policy_of(found, settings), found.effects
            self._examination = found.start.examination[:positions] / found.start.examination[0]
            self._context_regrets = partial(regrets_of, found, delays.shown)
        else:
            self._examination = self._fit_examination()
        assert policy is not None
        self._policy, self.observations = policy, self._observations(settings.half_life)

    @cached_property
    def _candidates(self) -> CandidateArms:
        seen = self.observations
        return CandidateArms(seen, self._policy.fit(seen), seen.served.nonzero()[0])

    def policy(self, name: str, version: int, published_at: datetime) -> Policy:
        state, is_warming_up = self._experiment.state, self._experiment.is_warming_up(self._now)
        allocation = allocate(self._policy, self._candidates, is_warming_up)
        regret, order = max(self._regrets.of_traffic.sum(), 0), self._settings.arm_order(state.names)
        order = [at for at in order if state.names[at] != lifecycle.OTHERS]
        contextual = self._policy if isinstance(self._policy, ContextualPolicy) else None
        p_best, segments = (
            contextual.outlook(self._candidates) if contextual else (self._candidates.best.p_best, [])
        )
        return Policy(
            experiment=name,
            version=version,
            published_at=published_at,
            policy=self._settings.policy,
            arms=self._arms(allocation, p_best, order),
            template_name=state.template,
            started_at=self._experiment.started_at,
            rewards=self._settings.rewards,
            attribution=self._settings.attribution,
            sticky=self._settings.sticky,
            goal=self._settings.goal,
            control=self._settings.control_arm,
            comparisons=self._comparisons(order),
            guardrails={
                metric: Guardrail(min_lift=each.min_lift, max_lift=each.max_lift)
                for metric, each in self._settings.watch.items()
                if each.is_guardrail
            },
            crossovers=int(state.arms["crossovers"].sum()),
            has_data=bool(self._candidates.observations.squares[:, self._candidates.columns].any()),
            estimated_regret=regret,
            regret_interval=self._regret_interval(regret),
            gain=self._gain(),
            verdict=None if contextual else verdict_of(self._candidates, is_warming_up),
            jump=jump_of(state.names, self._shown @ self._examination, self._delays, self._settings),
            holdout=self._settings.holdout,
            lift=self._lift() if self._history.holdout.any() else None,
            uniform_share=allocation.uniform_share,
            new_arm_share=lifecycle.new_arm_share(len(state.names), self._settings, state.stops),
            visibility=self._examination.tolist() if len(self._examination) > 1 else [],
            model=contextual.model if contextual else None,
            segments=segments,
            effects=self._effects,
            other_arms=other_arms(state),
            features=feature_uses(state.samples, self._settings) if state.samples else [],
            template=self._lesson.summary if self._lesson else None,
            discarded_events=state.discarded,
        )

    def report(self, version: int) -> ReportDraft:
        return report_of(self._experiment.state, self._regrets, self._delays, self._recent, version)

    def _fit_examination(self) -> Floats:
        history, positions = self._history, self._shown.shape[2]
        if positions == 1 or (rewards := history.sums[:, :, REWARD_SUMS].sum()) <= 0:
            return np.ones(positions)
        squares = history.sums[:, :, SQUARE_SUMS].sum()
        clicks = np.tensordot(self._delays.due, by_position(history, REWARD_SUMS), 1).clip(0)
        return fit_examination(np.tensordot(self._delays.shares, self._shown, 1), clicks * rewards / squares)

    @cached_property
    def _regrets(self) -> Regrets:
        if self._context_regrets:
            return self._context_regrets()
        arms = lifecycle.while_offered(self._experiment.state.arms, self._settings)
        observations, past = self._candidates.observations, self._candidates.fit
        first, last = self._delays.first, self._delays.last
        if self._settings.half_life:  # a policy may forget the past, but its regret may not
            past = self._policy.fit(observations := self._observations(half_life=None))
        return estimated_regrets(observations, past, self._shown, self._examination, first, last, arms)

    def _regret_interval(self, regret: float) -> tuple[float, float]:
        low, high = self._delays.widen_one(regret, *self._regrets.interval or (regret, regret))
        return max(low, 0), high

    def _comparisons(self, order: list[int]) -> list[Comparison]:
        experiment = self._experiment
        found = {name: experiment.lifts(name, self._clocks(name)) for name in experiment.state.metrics}
        by_metric = {name: lifts for name, lifts in found.items() if lifts is not None}
        return comparisons.published(experiment.state, self._settings, order, by_metric)

    def _gain(self) -> Gain | None:
        regrets, delays = self._regrets, self._delays
        if not regrets.gain_variance or not (exposure := float(delays.shares @ delays.shown)):
            return None
        gain, low, high = estimate_gain(regrets)
        # With the rewards that are still expected, as in the gain.
        total = (
            float((delays.due @ self._history.sums[:, :, REWARD_SUMS]).sum() * delays.shown.sum()) / exposure
        )
        is_relative = total > max(high, 0)
        return Gain(
            reward=gain,
            interval=delays.widen_one(gain, low, high),
            relative=gain / (total - gain) if is_relative else None,
            relative_interval=(low / (total - low), high / (total - high)) if is_relative else None,
        )

    def _lift(self) -> Lift | None:
        history, delays = self._history, self._delays
        groups = np.array([history.sums.sum(axis=1) + history.dropped - history.holdout, history.holdout])
        shown, reward, squares = groups.transpose(2, 0, 1)
        if not (lift := estimate_lift(shown * delays.shares, reward * delays.due, squares * delays.due)):
            return None
        policy_mean, holdout_mean, margin = lift
        difference = policy_mean - holdout_mean
        return Lift(
            policy_mean=policy_mean,
            holdout_mean=holdout_mean,
            difference=difference,
            interval=delays.widen_one(difference, difference - margin, difference + margin),
            holdout_impressions=int(shown[1].sum()),
        )

    def _observations(self, half_life: timedelta | None) -> Observations:
        settings, state, delays = self._settings, self._experiment.state, self._delays
        latest = self._now if self._now > NEVER else delays.last.max(initial=0)
        ages = np.maximum(latest - (delays.first + delays.last) / 2, 0) / SECOND
        discounts = 0.5 ** (ages / half_life.total_seconds()) if half_life else np.ones(len(ages))
        observed = discounts * delays.due
        priors = np.zeros((len(state.names), 2))
        for column, name in enumerate(state.names if settings.priors else ()):
            if prior := settings.priors.get(name):
                priors[column] = prior.mean, prior.impressions
        sums, examined = self._history.sums, self._shown @ self._examination
        return Observations(
            settings=settings,
            arms=state.names,
            served=self._experiment.served,
            ages=ages,
            impressions=examined * discounts[:, None],
            exposure=examined * (discounts * delays.shares)[:, None],
            reward=sums[:, :, REWARD_SUMS] * observed[:, None],
            squares=sums[:, :, SQUARE_SUMS] * observed[:, None],
            clicks=float(discounts @ delays.clicks),
            prior_means=priors[:, 0],
            prior_impressions=priors[:, 1],
            usual=self._lesson.usual if self._lesson else None,
            remaining=self._lesson.remaining if self._lesson else None,
        )

    def _arms(self, allocation: Allocation, p_best_of_served: Floats, order: list[int]) -> list[ArmPolicy]:
        state, candidates = self._experiment.state, self._candidates
        posterior = candidates.fit.posterior
        weights, p_best = np.zeros((2, len(posterior)))
        weights[candidates.columns] = allocation.weights
        scores = np.full(len(posterior), None)
        scores[candidates.columns] = allocation.scores
        p_best[candidates.columns] = p_best_of_served
        means = posterior.mean()
        intervals = posterior.quantile(_INTERVAL)
        if self._settings.reward == "gaussian" and is_never_negative(state.history):
            intervals = score_intervals(means, intervals)
        intervals = self._delays.widen(means, intervals)
        recent = self._recent @ state.history.sums[:, :, IMPRESSION_SUMS]
        columns = {
            "arm": state.names,
            "weight": weights.tolist(),
            "status": list(map(lifecycle.STATUSES.__getitem__, self._experiment.statuses.tolist())),
            **{
                total: state.arms[total].tolist()
                for total in ("impressions", "clicks", "reward", "crossovers", "discounted_impressions")
            },
            "discounted_reward": (self._capped.discounted + state.arms["discounted_reward"]).tolist(),
            "mean": means.tolist(),
            "interval": intervals.clip(*REWARD_RANGES[self._settings.reward]).T.tolist(),
            "p_best": p_best.tolist(),
            "traffic_share": (recent / max(recent.sum(), 1)).tolist(),
            "score": scores.tolist(),
            "posterior": posterior.describe(),
        }
        if state.stops:
            columns["reason"] = [
                state.stops[name].reason if status == "stopped" else None
                for name, status in zip(state.names, columns["status"], strict=True)
            ]
        if watched := {name: state.metrics[name].totals.tolist() for name in self._settings.watch}:
            columns["metrics"] = [
                {
                    name: {"clicks": round(each[at][0]), "reward": each[at][1]}
                    for name, each in watched.items()
                }
                for at in range(len(state.names))
            ]
        arms = _ARMS.validate_python(
            [dict(zip(columns, arm, strict=True)) for arm in zip(*columns.values(), strict=True)]
        )
        return [arms[at] for at in order]
