"""Compares candidates with the policy that wrote a log."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.units import to_datetime
from bandit_worker.messages.policy import Policy
from bandit_worker.offline.evaluation.candidates import Candidate, FixedTable, PolicySettings, arms_of
from bandit_worker.offline.evaluation.estimators import Estimator, Terms
from bandit_worker.offline.evaluation.evaluation_pass import EvaluationPass, Predictions
from bandit_worker.offline.evaluation.intervals import ENOUGH_CLICKS
from bandit_worker.offline.evaluation.learning_candidate import LearningCandidate
from bandit_worker.offline.evaluation.options import Options
from bandit_worker.offline.evaluation.propensities import PolicyPropensities, table_propensities
from bandit_worker.offline.evaluation.results import (
    CandidateResult,
    Evaluation,
    MetricEffect,
    ValueEstimate,
    Verdict,
)
from bandit_worker.offline.evaluation.reward_model import RewardModel
from bandit_worker.offline.progress import OnProgress

_TOLERATED_UNTRIED, _LARGE_SHARE, _SMALL_SAMPLE = 0.005, 0.1, 100
_ROUNDING, _FEW_ARMS = 1e-9, 200


class Evaluator:
    def __init__(
        self, model: RewardModel, settings: ExperimentConfig, options: Options, on_progress: OnProgress
    ) -> None:
        self._log, self._is_binary, self._settings = model.log, model.is_binary, settings
        self._options, self._on_progress = options, on_progress
        self._predictions = Predictions(model, partial(on_progress, "Predicting rewards"))

    def compare(
        self, experiment: str, candidates: dict[str, Candidate], truths: dict[str, float], notes: list[str]
    ) -> Evaluation:
        log, predictions = self._log, self._predictions
        results = [self._evaluate(name, each, truths.get(name)) for name, each in candidates.items()]
        ones, clicks = np.broadcast_to(1.0, len(log)), int(np.count_nonzero(log.reward))
        # It needs no reward model.
        as_logged = Terms(log.sample_weight, log.reward, ones, ones, ones, ones, log.units)
        if clicks < ENOUGH_CLICKS:
            few = f"The log has only {clicks} rows with a reward: too few to rank policies that are close."
            notes = [few, *notes]
        ends = (np.arange(1, predictions.periods + 1) * len(log) - 1) // predictions.periods
        return Evaluation(
            experiment=experiment,
            attribution=self._settings.attribution,
            rows=len(log),
            clicks=clicks,
            logged=Estimator(as_logged, self._is_binary, self._options).estimates(is_covered=False)["logged"],
            candidates=results,
            verdict=_conclusion(results),
            warnings=notes,
            reward_model=predictions.model.fit,
            times=[
                f"{to_datetime(int(log.time[end])):%F %T}" if log.is_dated else f"row {end + 1:,}"
                for end in ends
            ],
            logged_course=predictions.totals.time_series(),
        )

    def _run(self, name: str, candidate: Candidate) -> tuple[EvaluationPass, int]:
        log, options = self._log, self._options
        is_frozen = isinstance(candidate, PolicySettings) and candidate.is_frozen
        start = int(options.train_share * len(log)) if is_frozen else 0
        advance = partial(self._on_progress, f"Evaluating {name}")
        run = EvaluationPass(self._predictions, start, options.seed, advance)
        if isinstance(candidate, FixedTable):
            run.fixed(partial(table_propensities, log, candidate.table(log)))
        elif isinstance(candidate, Policy):
            run.fixed(PolicyPropensities(log, candidate).at)
        else:
            learner = LearningCandidate(log, candidate.settings_for(log))
            if start:
                learner.learn(np.arange(start), start)
            if candidate.keeps_learning:
                run.learning(learner, options.batch_size)
            else:
                run.fixed(learner.propensities())
            return run, learner.learned_from
        return run, 0

    def _evaluate(self, name: str, candidate: Candidate, truth: float | None) -> CandidateResult:
        log = self._log
        run, learned_from = self._run(name, candidate)
        terms, traffic = run.terms(), run.totals.traffic.sum(axis=0)
        is_untried = (traffic > 0) & (np.bincount(log.arm[-len(terms.reward) :], minlength=len(traffic)) == 0)
        # Many of a catalogue's arms go unshown by chance. The mean weight tells if they had no chance.
        is_named = np.isin(log.arms, arms_of(candidate) if len(log.arms) <= _FEW_ARMS else [])
        is_untried &= is_named | ~log.offers.is_offered
        untried_share = float(traffic[is_untried].sum() / (traffic.sum() or 1))
        estimator = Estimator(terms, self._is_binary, self._options)
        estimates = estimator.estimates(is_covered := untried_share <= _TOLERATED_UNTRIED)
        logged = estimates.pop("logged")
        difference = _without_rounding(estimates.pop("difference"), logged)
        low, high = difference.interval or (0, 0)
        result = CandidateResult(
            name=name,
            rows=len(terms.reward),
            estimates={key: _with_error(each, truth) for key, each in estimates.items()},
            logged=logged,
            difference=difference,
            verdict="better" if low > 0 else "worse" if high < 0 else "cannot tell",
            watched={metric: self._effect(metric, terms, is_covered) for metric in log.watched},
            effective_sample_size=estimator.effective_sample_size,
            largest_weight=float(terms.weight.max()),
            mean_weight=estimator.mean_weight,
            untried_arms=[log.arms[arm] for arm in np.flatnonzero(is_untried)],
            learned_from=learned_from,
            truth=truth,
            warnings=[],
            course=run.totals.time_series(),
        )
        result.warnings.extend(self._data_warnings(result, estimator, untried_share))
        result.warnings.extend(self._training_warnings(result, candidate))
        return result

    def _effect(self, metric: str, terms: Terms, is_covered: bool) -> MetricEffect:
        """By the same weights as the goal. SNIPW needs no reward model."""
        earned, declared = self._log.watched[metric][-len(terms.reward) :], self._settings.watch.get(metric)
        is_binary = bool(np.isin(earned, (0, 1)).all()) and (not declared or declared.reward == "bernoulli")
        estimates = Estimator(replace(terms, reward=earned), is_binary, self._options).estimates(is_covered)
        difference = _without_rounding(estimates["difference"], estimates["logged"])
        low, high = difference.interval or (0, 0)
        return MetricEffect(
            snipw=estimates["snipw"],
            logged=estimates["logged"],
            difference=difference,
            verdict="higher" if low > 0 else "lower" if high < 0 else "cannot tell",
        )

    def _data_warnings(self, result: CandidateResult, estimator: Estimator, untried: float) -> Iterator[str]:
        if arms := result.untried_arms:
            names = ", ".join(arms[:5]) + (f" and {len(arms) - 5:,} more" if len(arms) > 5 else "")
            yield f"{untried:.1%} of its traffic goes to arms that the log never tried: {names}."
        if not estimator.weights_average_one:
            yield (
                f"Its weights average {result.mean_weight:.3g} and not 1: the log lacks some of its choices, "
                "or the propensities are wrong. No interval is valid. Log with a higher exploration_floor."
            )
        elif (share := result.largest_weight / (result.mean_weight * result.rows)) > _LARGE_SHARE:
            yield f"One row holds {min(share, 1):.0%} of its weight. Do not trust the point estimates."
        elif result.effective_sample_size < _SMALL_SAMPLE:
            yield f"It rests on only {result.effective_sample_size:.0f} effective rows."
        if not estimator.has_enough_clicks("ipw"):
            if self._options.force_bootstrap:
                yield "The bootstrap was forced with too few clicks, so its intervals are too narrow."
            elif not self._is_binary:
                yield f"It has no intervals: amounts need {ENOUGH_CLICKS} effective rewards for one."

    def _training_warnings(self, result: CandidateResult, candidate: Candidate) -> Iterator[str]:
        if isinstance(candidate, PolicySettings) and candidate.keeps_learning:
            if result.learned_from < len(self._log) / 2:
                yield f"It learned from only {result.learned_from:,} matched rows. Live, it learns faster."
        elif isinstance(candidate, Policy) and any(arm.impressions for arm in candidate.arms):
            yield "If this saved policy learned from these same rows, its estimates are too high."


def _with_error(estimate: ValueEstimate, truth: float | None) -> ValueEstimate:
    if not truth or estimate.value is None:
        return estimate
    return estimate.model_copy(update={"relative_error": abs(estimate.value - truth) / abs(truth)})


def _without_rounding(difference: ValueEstimate, logged: ValueEstimate) -> ValueEstimate:
    """The logged policy itself differs from the log only by rounding."""
    if difference.interval and max(map(abs, difference.interval)) <= _ROUNDING * abs(logged.value or 1):
        return difference.model_copy(update={"value": 0.0, "interval": (0.0, 0.0)})
    return difference


def _conclusion(results: list[CandidateResult]) -> str:
    def named(verdict: Verdict) -> list[str]:
        return [each.name for each in results if each.verdict == verdict]

    sentences = []
    if better := named("better"):
        sentences.append(f"Better than the logged policy: {', '.join(better)}.")
    if worse := named("worse"):
        sentences.append(f"Worse than the logged policy: {', '.join(worse)}.")
    if unknown := named("cannot tell"):
        subject = unknown[0] if len(unknown) == 1 else "any other candidate" if sentences else "any candidate"
        sentences.append(f"This log cannot tell whether {subject} is better or worse than the logged policy.")
    for each in results:
        changes = [
            f"{effect.verdict} {name}"
            for name, effect in each.watched.items()
            if effect.verdict != "cannot tell"
        ]
        if changes:
            sentences.append(f"With {each.name}, expect {' and '.join(changes)}.")
    return " ".join(sentences)
