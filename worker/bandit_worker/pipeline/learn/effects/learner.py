"""Takes samples in at little cost, and refits the model when enough has changed to repay that."""

from collections.abc import Callable
from copy import copy
from functools import cached_property

import numpy as np
from msgspec.structs import replace
from scipy import special

from bandit_worker.bandits.diagnostics.context_regret import regrets_by_epoch
from bandit_worker.bandits.diagnostics.regret import Regrets
from bandit_worker.bandits.models.effects.fitting import Outcomes
from bandit_worker.bandits.policies.contextual import EFFECTS_EXPLORATION, EFFECTS_OPTIMISM, EffectsPolicy
from bandit_worker.columns.kernel import Floats, Ints, Table
from bandit_worker.columns.numbering import places_among
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.units import MINUTE, NEVER, SECOND, micros
from bandit_worker.decision.effects import Effects
from bandit_worker.decision.encoding import Encoder
from bandit_worker.messages.model import ContextModel
from bandit_worker.pipeline.formats.categories import Spellings
from bandit_worker.pipeline.formats.evidence import Samples, bucket_level
from bandit_worker.pipeline.formats.snapshot import (
    KNOWN_ARM,
    POSITION_CLASSES,
    TOTAL,
    EffectsFit,
    EffectsState,
    position_class,
)
from bandit_worker.pipeline.learn.delay import DelayDistribution
from bandit_worker.pipeline.learn.effects import own_terms, publishing, regret, sampling, totals
from bandit_worker.pipeline.learn.effects.groups import Groups
from bandit_worker.pipeline.learn.effects.refit import Refit
from bandit_worker.pipeline.learn.effects.terms import Basis
from bandit_worker.pipeline.learn.effects.vocabulary import Vocabulary, describe
from bandit_worker.pipeline.learn.epochs import widened
from bandit_worker.pipeline.learn.samples import capped_rewards

# A sample this small is fitted afresh for each policy, which then does not depend on how it was batched.
_SMALL_ROWS, _SMALL_VALUES = 6000, 12_000
# A refit is due when the impressions have grown by this share, or this long has passed with any.
_GROWTH, _LONGEST_WAIT = 0.02, 15 * SECOND
_SEARCH_GROWTH, _SEARCH_WAIT = 0.1, 10 * MINUTE
_BACKLOG_GROWTH, _BACKLOG_IMPRESSIONS = 7.0, 5_000_000
_CONTEXT_CATEGORIES, _ARM_CATEGORIES = 128, 2000
_RECENT_ROWS, _MOST_CHANGES, _MOST_SPELLINGS = 1024, 32, 10_000
_OWN_MEMORY_REWARDS, _OWN_MEMORY_SHARE = 500, 1 / 3


def new_state(settings: ExperimentConfig) -> EffectsState:
    no_arms = Samples(np.empty(0, KNOWN_ARM), np.empty((0, len(settings.arm_features))))
    sample = sampling.no_rows(len(settings.model_features))
    return EffectsState(settings.model_key, sample, np.empty(0, TOTAL), no_arms, np.full(2, np.inf))


def add(
    state: EffectsState,
    settings: ExperimentConfig,
    samples: Samples,
    keys: Ints,
    caps: Callable[[Ints], Floats],
    spellings: Spellings,
    now: int,
) -> None:
    """The samples' arms index `keys`. `now` is a time that the traffic has surely passed."""
    rows, features = samples.rows, len(settings.model_features)
    examination = state.fit.start.examination if state.fit else np.ones(POSITION_CLASSES)
    level = bucket_level(micros(settings.attribution_window))
    state.new_totals.append(
        totals.totals_of(rows, keys, capped_rewards(rows, caps(keys)), level, examination)
    )
    state.new_arms.append(
        arms := totals.described_arms(samples, keys, np.s_[len(settings.features) : features])
    )
    state.new_rows.append(
        new := sampling.labelled(samples, keys, totals.impressions_of(state.arms.rows, keys), state.cutoffs)
    )
    if spellings:
        state.spellings = {
            key: spellings[key] for key in _categories_in(settings, new, arms) if key in spellings
        } | state.spellings
    state.impressions += int(np.count_nonzero(rows["is_click"] == 0))
    state.now, state.has_news = max(state.now, now), True
    if (
        2 * sum(len(each.rows) for each in state.new_rows) > sampling.room_for(features)
        or sum(map(len, state.new_totals)) > totals.MOST_TOTALS
        or len(state.new_rows) > 100
    ):
        settle(state, settings)


def settle(state: EffectsState, settings: ExperimentConfig) -> None:
    """Merge what is new into the sample and the totals. Arrays are replaced, so a shallow copy is safe."""
    if not state.new_rows:
        return
    totals.settle(state)
    sample, state.new_rows = sampling.latest_rows(state), []
    room = sampling.room_for(sample.values.shape[1])
    state.sample, cutoffs = sampling.thinned(sample, _priorities(state, settings, sample.rows), room)
    # Once rows have been dropped, a cutoff that is not needed for now still says how they were weighed.
    state.cutoffs = np.where(np.isinf(cutoffs), 1.2 * state.cutoffs, cutoffs)
    if len(state.spellings) > _MOST_SPELLINGS:
        used = _categories_in(settings, state.sample, state.arms)
        state.spellings = {key: state.spellings[key] for key in used if key in state.spellings}


def forget(state: EffectsState, settings: ExperimentConfig, since: int, until: int) -> None:
    settle(state, settings)
    times, table = state.sample.rows["time"], state.totals
    state.sample = state.sample.where((times < since) | (times >= until))
    state.totals = table[(table["last"] < since) | (table["first"] >= until)]
    state.changes = [each for each in state.changes if each[0] < since]
    totals.settle(state)
    state.impressions, state.fit, state.has_news = int(state.totals["impressions"].sum()), None, True


def is_refit_due(state: EffectsState, is_backlog: bool) -> bool:
    features = state.sample.values.shape[1]
    if not state.has_news or state.impressions <= min(_SMALL_ROWS, _SMALL_VALUES // max(features, 1)):
        return False
    if state.fit is None:
        return True
    new = state.impressions - state.fit.impressions
    if is_backlog:
        return new >= min(_BACKLOG_GROWTH * state.fit.impressions, _BACKLOG_IMPRESSIONS)
    return new >= _GROWTH * state.fit.impressions or state.now >= state.fit.time + _LONGEST_WAIT


def _categories_in(settings: ExperimentConfig, sample: Samples, arms: Samples) -> list[int]:
    tables = ((sample, settings.model_features), (arms, settings.arm_features))
    columns = [
        each.values[:, [kind == "category" for kind in kinds.values()]].ravel() for each, kinds in tables
    ]
    values = np.unique(np.concatenate(columns))
    found: list[int] = values[values >= 0].astype(np.int64).tolist()
    return found


def _discounts(state: EffectsState, settings: ExperimentConfig, times: Ints) -> Floats:
    discounts = np.ones(len(times))
    for time, kept in state.changes:
        discounts[times < time] *= kept
    if settings.half_life:
        discounts *= 0.5 ** ((state.now - times).clip(0) / micros(settings.half_life))
    return discounts.clip(1e-12)


def _priorities(state: EffectsState, settings: ExperimentConfig, rows: Table) -> Floats:
    found = sampling.priorities(
        sampling.newer_impressions(rows), totals.impressions_of(state.arms.rows, rows["arm"])
    )
    # Old rows teach little, but some must stay for the regret.
    return np.asarray(found * _discounts(state, settings, rows["time"]).clip(0.05))


def policy_of(fit: EffectsFit, settings: ExperimentConfig) -> EffectsPolicy:
    model = ContextModel.model_validate_json(fit.model)

    def arm_values(keys: Ints) -> Floats:
        places, values = (
            places_among(fit.arms.rows["arm"], keys),
            np.full((len(keys), len(model.arm_features)), np.nan),
        )
        values[places >= 0] = fit.arms.values[places[places >= 0]]
        return values

    return EffectsPolicy(settings, model, fit.recent, fit.unit, arm_values)


def regrets_of(fit: EffectsFit, shown: Floats) -> Regrets:
    """`shown` is [epoch] impressions. Those since the last estimate are taken to be like its last rows."""
    gaps, total = fit.gaps[1:], float(shown.sum())
    if not gaps.size:
        return Regrets(np.zeros(len(shown)), np.zeros(len(shown)), (0.0, 0.0))
    more = round(gaps.shape[1] * min(fit.impressions / max(fit.searched_impressions, 1) - 1, 10))
    last = gaps[:, -(gaps.shape[1] // 10 + 1) :].mean(axis=1, keepdims=True)
    gaps = np.hstack([gaps, last.repeat(max(more, 0), axis=1)])
    return regrets_by_epoch(gaps * total / gaps.shape[1], fit.gap_variances * total**2, shown)


class EffectsLearner:
    """Fits a state as it stands."""

    def __init__(
        self,
        state: EffectsState,
        settings: ExperimentConfig,
        delays: DelayDistribution,
        listed: Table,
        caps: Callable[[Ints], Floats],
    ) -> None:
        """`listed` are the policy's arms, under their `arm_key`."""
        self._state, self._settings, self._delays, self._listed, self._caps = (
            state,
            settings,
            delays,
            listed,
            caps,
        )
        self._is_logistic, self._split = settings.is_logistic, len(settings.features)

    def current(self) -> EffectsFit:
        if self._state.fit:
            return self._state.fit
        passing = copy(self)  # the state must not depend on when policies were published
        passing._state = replace(self._state)
        return passing.refit(is_backlog=False)

    def refit(self, is_backlog: bool) -> EffectsFit:
        state, settings, last = self._state, self._settings, self._state.fit
        settle(state, settings)
        rows, arm_vocabulary = state.sample.rows, self._arm_vocabulary
        basis = Basis(self._vocabulary, self._contexts)
        epochs = widened(
            rows["time"] >> self._level << self._level, np.full(len(rows), self._level), state.now
        )[0]
        groups = Groups(arm_vocabulary, self._arm_values, rows["arm"], epochs)
        outcomes = self._outcomes(*self._rewards)
        start, positions = last.start if last else None, position_class(rows["position"])
        refit = Refit(basis, groups, self._split, outcomes, positions, start)
        refit.fit()

        grown = state.impressions / max(last.searched_impressions, 1) - 1 if last else np.inf
        is_search = not last or grown >= _SEARCH_GROWTH or state.now >= last.searched_time + _SEARCH_WAIT
        if last and not is_backlog and self._follow_change(refit):
            refit.fit()
            is_search = True
        for _ in range(0 if is_backlog and last else 3 if grown > 1 else int(is_search)):
            if self._split and len(rows):
                refit.revise_terms()
            refit.fit()
        is_search &= not (is_backlog and last)

        model = self._model(refit, basis, outcomes)
        gaps, variances = (
            self._regret(refit, model) if is_search or not last else (last.gaps, last.gap_variances)
        )
        searched = (
            (state.impressions, state.now)
            if is_search or not last
            else (last.searched_impressions, last.searched_time)
        )
        discounts = _discounts(state, settings, rows["time"])
        recent = sampling.evenly(
            rows,
            _RECENT_ROWS,
            discounts * sampling.priorities(sampling.newer_impressions(rows), discounts * 0),
        )
        state.has_news = is_backlog
        places = np.unique(places_among(self._known.rows["arm"], self._listed["key"]))
        state.fit = EffectsFit(
            model.model_dump_json(),
            self._scale[1],
            refit.warm_start(),
            self._known.take(places[places >= 0]),
            self._contexts[recent],
            refit.effects(),
            gaps,
            variances,
            *(state.impressions, state.now, *searched),
        )
        return state.fit

    @property
    def _level(self) -> int:
        return bucket_level(self._delays.window)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        values = self._state.sample.values[:, : self._split]
        return describe(self._settings.features, values, self._state.spellings, _CONTEXT_CATEGORIES)

    @cached_property
    def _arm_vocabulary(self) -> Vocabulary:
        values = self._state.sample.values[:, self._split :]
        return describe(self._settings.arm_features, values, self._state.spellings, _ARM_CATEGORIES)

    @cached_property
    def _contexts(self) -> Floats:
        return self._vocabulary.indexed(self._state.sample.values[:, : self._split])

    @cached_property
    def _arm_values(self) -> Floats:
        return self._arm_vocabulary.indexed(self._state.sample.values[:, self._split :])

    @cached_property
    def _known(self) -> Samples:
        return Samples(self._state.arms.rows, self._arm_vocabulary.indexed(self._state.arms.values))

    @cached_property
    def _rewards(self) -> tuple[Floats, Floats, Floats]:
        """Each row's capped reward, its weight, and the share of its reward that is due."""
        state, settings, rows = self._state, self._settings, self._state.sample.rows
        times, shares = rows["time"].copy(), np.ones(len(rows))
        young = times[(first := times.searchsorted(self._delays.clock - self._delays.window)) :]
        shares[first:] = self._delays.between(young, young)
        weights = sampling.likelihood_weights(rows, _priorities(state, settings, rows), state.cutoffs)
        caps = self._caps(rows["arm"])
        # A click that a backlog or a slow clock brought before its impression has any exposure must wait.
        weights *= _discounts(state, settings, times) * (shares > 0)
        return rows["reward"].clip(-caps, caps), weights, shares

    @cached_property
    def _scale(self) -> tuple[float, float, float]:
        """The usual score, the reward that one unit of score is, and the variance of a reward in that unit."""
        rewards, weights, shares = self._rewards
        exposure, total = float(weights @ shares), float(weights @ rewards)
        if self._is_logistic:
            return float(special.logit((total + 0.5) / (max(exposure, total) + 1))), 1.0, 1.0
        mean, square = total / max(exposure, 1), float(weights @ rewards**2) / max(exposure, 1)
        deviation = np.sqrt(max(square - mean**2, square / (1 + exposure))) or 1.0
        unit = float(np.clip(abs(mean), deviation / 10, deviation))
        return mean / unit, unit, float(deviation / unit) ** 2

    def _outcomes(self, rewards: Floats, weights: Floats, shares: Floats) -> Outcomes:
        level, unit, noise = self._scale
        rewards = rewards.clip(0, 1) if self._is_logistic else rewards / unit
        return Outcomes(rewards, weights / noise, shares, np.full(len(rewards), level), self._is_logistic)

    def _follow_change(self, refit: Refit) -> bool:
        state, times = self._state, self._state.sample.rows["time"]
        since = int(times.searchsorted(max((time for time, _ in state.changes), default=NEVER)))
        if (change := refit.find_change(since)) is None or (time := int(times[change.row])) <= times[0]:
            return False
        state.changes = sorted([*state.changes, (time, change.kept)])[-_MOST_CHANGES:]
        refit.reweigh(np.where(times < time, change.kept, 1))
        return True

    def _model(self, refit: Refit, basis: Basis, outcomes: Outcomes) -> ContextModel:
        groups, (features, terms) = refit.groups, basis.in_use(refit.terms)
        levels = refit.intercepts(refit.posterior.coefficients)[groups.starts[-2] :][groups.epoch_of]
        level = self._scale[0] + levels[-max(len(levels) // 4, 1) :].sum() / max(len(levels) // 4, 1)

        def with_terms(own: own_terms.OwnTerms) -> ContextModel:
            return ContextModel(
                link="logit" if self._is_logistic else "identity",
                rule="thompson",
                exploration=EFFECTS_EXPLORATION,
                optimism=EFFECTS_OPTIMISM,
                intercept=True,
                features=features,
                arms=[],
                terms=[[entry for entry in term if entry] for term in terms.tolist()],
                arm_features=self._arm_vocabulary.features,
                effects=publishing.published_effects(refit, own, level),
            )

        own = publishing.sampled_own_terms(refit)
        if np.isinf(self._state.cutoffs).all() or not len(self._state.totals):
            return with_terms(own)
        scores = refit.posterior.scores + outcomes.offsets - levels - own.means[groups.own_rows]
        guessing = with_terms(own._replace(means=0 * own.means))
        return with_terms(self._exact_own_terms(refit, own, scores, guessing))

    def _exact_own_terms(
        self, refit: Refit, sampled: own_terms.OwnTerms, scores: Floats, model: ContextModel
    ) -> own_terms.OwnTerms:
        """The rows' `scores`, and the `model`, are without own intercepts."""
        state, settings, known, table = self._state, self._settings, self._known, self._state.totals
        rows, keys, effects = state.sample.rows, known.rows["arm"].copy(), Effects(model)
        mean_terms = refit.design.vectors.mean(axis=0, keepdims=True)
        guesses = effects.moments_of_terms(mean_terms, effects.of_keys(keys, known.values))[0][0]
        places, counts = (
            places_among(known.rows["arm"], rows["arm"]),
            _discounts(state, settings, rows["time"]) / rows["chance"],
        )
        is_known = places >= 0
        usual, errors = own_terms.usual_scores(
            places[is_known], scores[is_known], counts[is_known], guesses, self._is_logistic
        )

        arms, impressions = places_among(known.rows["arm"], table["arm"]), table["impressions"].clip(0)
        # A product goes out of fashion by itself, so its own past fades with its own traffic.
        ends = impressions.cumsum()
        newer = ends[np.append(np.flatnonzero(np.diff(arms)), -1)][arms] - ends
        rate = np.average(self._rewards[0] != 0, weights=1 / rows["chance"]) + 1e-9
        half_lives = np.maximum(_OWN_MEMORY_REWARDS / rate, _OWN_MEMORY_SHARE * known.rows["impressions"])
        shares = self._delays.between(table["first"].copy(), table["last"].copy()) * (
            table["examined"] / impressions.clip(1)
        ).clip(0, 1)
        weights = (
            impressions
            * (shares > 0)
            * _discounts(state, settings, table["last"])
            * 0.5 ** (newer / half_lives[arms])
        )
        outcomes = self._outcomes(table["reward"] / impressions.clip(1), weights, shares)._replace(
            offsets=usual[arms]
        )

        first = places_among(known.rows["arm"], sampled.keys)
        means = np.zeros(len(keys) + 1)
        means[first] = sampled.means
        epochs = np.unique(table["start"], return_inverse=True)[1]
        swing = float(refit.variances[refit.groups.epoch_kind, 0])
        exact = own_terms.fit_own_terms(
            keys, arms, epochs, outcomes, errors, sampled._replace(means=means[:-1]), swing
        )
        rest = np.setdiff1d(np.arange(len(keys)), first)
        columns = (
            np.concatenate([np.where(first >= 0, each[first], own), each[rest]])
            for each, own in zip(exact[:3], sampled[:3], strict=True)
        )
        return own_terms.OwnTerms(*columns, exact.prior_variance)

    def _regret(self, refit: Refit, model: ContextModel) -> tuple[Floats, Floats]:
        """[time, the traffic's or an even split's, row] for one impression, and the variances of the means."""
        state, rows = self._state, self._state.sample.rows
        if not len(rows) or not len(self._known.rows):
            return np.empty((3, 0)), np.zeros(2)
        chosen = regret.rows_for(rows, len(self._listed))
        entries = Encoder(model.features, intercept=True).vectors(self._contexts[chosen])
        weights = refit.examination[position_class(rows["position"][chosen])] * self._scale[1]
        arms = Samples(rows, self._arm_values)
        gaps, variances = regret.regret_gaps(
            Effects(model), arms, chosen, entries, self._known, self._listed, weights, self._is_logistic
        )
        times = rows["time"][chosen].astype(np.float64)
        if state.changes and state.fit and (past := state.fit.gaps).size:  # this model does not hold for them
            before = np.flatnonzero(times < state.changes[-1][0])
            old = np.count_nonzero(past[0] < state.changes[-1][0])
            gaps[:, before] = past[1:, np.arange(len(before)) * old // max(len(before), 1)]
        unsampled = max(1 - len(chosen) / max(state.impressions, 1), 0) + (~np.isnan(rows["offered"])).mean()
        variances += min(unsampled, 1) * len(chosen) * np.var([gaps[0], gaps[1] - gaps[0]], axis=1)
        return np.vstack([times, gaps]), variances / len(chosen) ** 2
