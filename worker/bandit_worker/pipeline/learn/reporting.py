"""From an experiment's history to the report that goes with its policy, and to any jump in it."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np

from bandit_worker.bandits.diagnostics.jumps import PLAUSIBLE_RISE, steepest_rise
from bandit_worker.bandits.diagnostics.regret import Regrets
from bandit_worker.columns.kernel import Floats, Ints, Table
from bandit_worker.config.experiment import REWARD_RANGES, ExperimentConfig
from bandit_worker.core.units import MINUTE, NEVER, SECOND
from bandit_worker.messages.policy import Jump
from bandit_worker.messages.report import DelayHistogram, Report, Timeline
from bandit_worker.pipeline.formats.evidence import DELAY_EDGES
from bandit_worker.pipeline.formats.snapshot import IMPRESSION_SUMS, REWARD_SUMS, SQUARE_SUMS, ExperimentState
from bandit_worker.pipeline.learn.delay import DelayDistribution
from bandit_worker.pipeline.learn.lifecycle import OTHERS

_ARMS_IN_TIMELINE = 8
_NO_TIMELINE = Timeline(times_s=[], shares={}, regret=[], even_split_regret=[])
_JUMP_SPAN = 60 * MINUTE
_RECENT_SPAN, _RECENT_IMPRESSIONS = MINUTE, 1000
_DELAY_MIDDLES, _DELAY_EDGES_S = DELAY_EDGES / 2**0.25, (DELAY_EDGES / SECOND).round(3).tolist()


def recent_parts(shown: Floats, last: Ints, now: int) -> Floats:
    """How much of each epoch is recent: the last minute, or the last thousand impressions if that is more."""
    newest = min(now, last.max(initial=NEVER)) if now > NEVER else NEVER
    wanted = max(shown[last > newest - _RECENT_SPAN].sum(), _RECENT_IMPRESSIONS)
    newer = shown.sum() - shown.cumsum()
    return np.asarray(((wanted - newer) / np.maximum(shown, 1)).clip(0, 1))


def jump_of(
    names: list[str], examined: Floats, delays: DelayDistribution, settings: ExperimentConfig
) -> Jump | None:
    """`examined` is [epoch, arm] impressions, as if at the first position."""
    sums, exposure = delays.history.sums, delays.shown * delays.shares
    # By the traffic, since a few epochs may be misdated. Where that is thin, a jump takes longer to show.
    earliest = len(exposure) - 1 - int(exposure[::-1].cumsum().searchsorted(_RECENT_IMPRESSIONS))
    if earliest > 0:
        earliest = int(delays.last.searchsorted(delays.last[earliest] - _JUMP_SPAN))
    rewards, squares = (sums[:, :, kind] * delays.due[:, None] for kind in (REWARD_SUMS, SQUARE_SUMS))
    # A contextual policy raises an arm's rate by learning whom to show it to.
    plausible = PLAUSIBLE_RISE * (2 if settings.is_contextual else 1)
    if (
        not (rise := steepest_rise(examined, delays.shares, rewards, squares, earliest, plausible))
        or names[rise.arm] == OTHERS
    ):
        return None
    most = REWARD_RANGES[settings.reward][1]  # which a later position's factor may take it past
    since = datetime.fromtimestamp(delays.first[rise.epoch] // SECOND, UTC)
    return Jump(arm=names[rise.arm], since=since, before=min(rise.before, most), after=min(rise.after, most))


class ReportDraft(NamedTuple):
    """As lists, a timeline is several times larger than as arrays, and most reports are never stored."""

    summary: Report
    """With an empty timeline."""
    timeline: Callable[[], Timeline]

    def whole(self) -> Report:
        return self.summary.model_copy(update={"timeline": self.timeline()})


def report_of(
    state: ExperimentState, regrets: Regrets, delays: DelayDistribution, recent: Floats, version: int
) -> ReportDraft:
    shown, first, last = delays.shown, delays.first, delays.last
    recent = recent / max(float(recent @ shown), 1)
    # An epoch's impressions are taken to be evenly spread.
    still_open = ((last - (delays.clock - delays.window)) / np.maximum(last - first, 1)).clip(0, 1)
    summary = Report(
        version=version,
        regret_per_impression=max(recent @ regrets.of_traffic, 0),
        even_split_regret_per_impression=recent @ regrets.of_even_split,
        even_split_regret=regrets.of_even_split.sum(),
        pending_impressions=round(float(still_open @ shown)),
        timeline=_NO_TIMELINE,
        delays=_delays(state.history.arrivals, delays.window),
    )
    by_arm = state.history.sums[:, :, IMPRESSION_SUMS] / np.maximum(shown, 1)[:, None]
    return ReportDraft(summary, partial(_timeline, state.names.copy(), by_arm, regrets, shown, first, last))


def _timeline(
    names: list[str], by_arm: Floats, regrets: Regrets, shown: Floats, first: Ints, last: Ints
) -> Timeline:
    steps = shown.nonzero()[0]
    shares = by_arm[steps]
    # Steps are narrower near the present, so this favours the arms that lead now.
    leading = (-shares.sum(axis=0)).argsort(kind="stable")[: _ARMS_IN_TIMELINE + 1].tolist()
    leading = [arm for arm in leading if names[arm] != OTHERS][:_ARMS_IN_TIMELINE]
    return Timeline(
        times_s=(np.concatenate([first[steps[:1]], last[steps]]) / SECOND).round(3).tolist(),
        shares=dict(zip([names[arm] for arm in leading], shares.T[leading].round(4).tolist(), strict=True)),
        regret=np.maximum(regrets.of_traffic.cumsum()[steps], 0).tolist(),
        even_split_regret=regrets.of_even_split.cumsum()[steps].tolist(),
    )


def _delays(arrivals: Table, window: int) -> DelayHistogram:
    """One bucket for each doubling, up to the first that holds the whole window."""
    clicks = np.bincount(arrivals["bin"], arrivals["clicks"], len(DELAY_EDGES))
    octaves = slice(0, int(DELAY_EDGES.searchsorted(window)) + 2, 2)
    return DelayHistogram(
        edges_s=_DELAY_EDGES_S[octaves],
        clicks_up_to=clicks.cumsum()[octaves].tolist(),
        clicks=clicks.sum(),
        sum_s=clicks @ _DELAY_MIDDLES / SECOND,
    )
