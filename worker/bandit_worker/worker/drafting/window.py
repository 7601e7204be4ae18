"""Fits the attribution window to the delays in a sample."""

import numpy as np

from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.units import micros
from bandit_worker.pipeline.ingest.records import Rows
from bandit_worker.worker.checkup.delays import ENOUGH_CLICKS, WINDOW_MARGIN
from bandit_worker.worker.checkup.finding import format_span, setting_for
from bandit_worker.worker.checkup.join import JoinedSample
from bandit_worker.worker.drafting.draft import Setting

_MEANING = "How long after an impression a click still counts."
_DEFAULT = micros(ExperimentConfig().attribution_window)


def fit_window(rows: Rows, joined: JoinedSample | None) -> Setting:
    """A sample that is small or short hides the slow clicks, so it may only lengthen the default."""
    if not joined or not (matches := joined.by_impression).found.any():
        comment = f"{_MEANING} GUESS: no sampled click joins, so this is the default."
        return Setting("attribution_window", setting_for(_DEFAULT), comment)
    delays = matches.delays[matches.found].clip(0)
    most, span = np.quantile(delays, 0.99), np.ptp(np.quantile(rows.impressions["time"], [0.01, 0.99]))
    comment = f"{_MEANING} 99% of {len(delays):,} came within {format_span(most)}."
    if len(delays) >= ENOUGH_CLICKS and span >= 3 * most:
        return Setting("attribution_window", setting_for(WINDOW_MARGIN * most), comment)
    comment += (
        f" GUESS: the sample spans only {format_span(span)}, or has few clicks. `check` will know more later."
    )
    return Setting("attribution_window", setting_for(max(2 * most, _DEFAULT)), comment)
