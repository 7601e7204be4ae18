"""Refits the model of `contextual`, and makes a policy of the fit."""

from collections.abc import Callable

import numpy as np

from bandit_worker.bandits.policies.contextual import (
    MOST_CONTEXTS,
    EffectsPolicy,
)
from bandit_worker.columns.kernel import Floats, Ints, Table
from bandit_worker.columns.numbering import places_among
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.units import NEVER
from bandit_worker.messages.model import ContextModel
from bandit_worker.pipeline.formats.evidence import bucket_level
from bandit_worker.pipeline.formats.snapshot import (
    EffectsFit,
    EffectsState,
    Progress,
    position_class,
)
from bandit_worker.pipeline.learn.delay import DelayDistribution
from bandit_worker.pipeline.learn.effects import (
    intake,
    publishing,
    regret,
    schedule,
)
from bandit_worker.pipeline.learn.effects.refit import Refit
from bandit_worker.pipeline.learn.effects.terms import Basis
from bandit_worker.pipeline.learn.effects.training import Training

_MOST_CHANGES, _MOST_SEARCHES = 32, 3


def refit(
    state: EffectsState,
    settings: ExperimentConfig,
    delays: DelayDistribution,
    listed: Table,
    caps: Callable[[Ints], Floats],
    is_backlog: bool = False,
) -> EffectsFit:
    """`listed` are the policy's arms, under their `arm_key`. In a backlog, it looks for no new terms."""
    intake.settle(state, settings)
    training, last, now = (
        Training(state, settings, delays, caps),
        state.fit,
        schedule.progress(state, delays.clock),
    )
    basis, positions = (
        Basis(training.vocabulary, training.contexts),
        position_class(training.rows["position"]),
    )
    fit = Refit(basis, training.groups(), training.outcomes, positions, last.start if last else None)
    fit.fit()

    searched, is_whole = last.searched if last else Progress(0, 0, NEVER), bool(last and last.is_whole)
    is_search = not is_whole or schedule.is_search_due(now, searched)
    if not is_backlog:
        if not schedule.is_small(state) and _follow_change(state, fit, delays):
            fit.fit()
            is_search = True
        is_far = not is_whole or schedule.growth(now, searched) > 1
        for _ in range(_MOST_SEARCHES if is_far else int(is_search)):
            has_changed = bool(settings.features and len(training.rows)) and fit.revise_terms()
            fit.fit()
            if not has_changed and fit.has_settled:
                break

    model = publishing.model_of(fit, training)
    if last and not is_search:
        gaps, variances = last.gaps, last.gap_variances
    else:
        gaps, variances = regret.estimate(model, training, listed, fit.examination)
    places = np.unique(places_among(training.known.rows["arm"], listed["key"]))
    return EffectsFit(
        model=model.model_dump_json(),
        unit=training.unit,
        start=fit.warm_start(),
        arms=training.known.take(places[places >= 0]),
        recent=training.recent_contexts(MOST_CONTEXTS),
        effects=fit.effects(),
        gaps=gaps,
        gap_variances=variances,
        fitted=now,
        searched=now if is_search else searched,
        last_time=int(training.rows["time"].max(initial=0)),
        is_whole=not is_backlog,
    )


def policy_of(fit: EffectsFit, settings: ExperimentConfig) -> EffectsPolicy:
    values = np.vstack([fit.arms.values, np.full(len(settings.arm_features), np.nan)])
    model, known = ContextModel.model_validate_json(fit.model), fit.arms.rows["arm"]
    return EffectsPolicy(
        settings, model, fit.recent, fit.unit, fit.effects, lambda keys: values[places_among(known, keys)]
    )


def _follow_change(state: EffectsState, fit: Refit, delays: DelayDistribution) -> bool:
    times = state.sample.rows["time"]
    since = int(times.searchsorted(max((time for time, _ in state.changes), default=NEVER)))
    # Delays are known only to within a bucket, and clicks that are still to come must not pass for a change.
    until = int(times.searchsorted(delays.clock - (2 << bucket_level(delays.window))))
    if (change := fit.find_change(since, until)) is None or (time := int(times[change.row])) <= times[0]:
        return False
    state.changes = sorted([*state.changes, (time, change.kept)])[-_MOST_CHANGES:]
    fit.reweigh(np.where(times < time, change.kept, 1))
    return True
