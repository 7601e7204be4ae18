"""Leaves outlying units, such as bots, out of what an experiment learns from.

A unit that is found goes with all that it was shown and has earned: from then on, and as far back as the
recent traces reach. So its corrections follow its clicks. Its cells come again with a minus sign, as those of
a withdrawn window do, and flagged so that the totals keep them.

It works on one message of evidence at a time, so nothing depends on when policies are published.
"""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from bandit_worker.columns.hashing import hash_text
from bandit_worker.columns.kernel import Bools, Ints, Table, as_matrix, concatenate
from bandit_worker.core.limits import MAX_DISCOUNTED_UNITS, MAX_POOLS, MAX_TRACE_BYTES
from bandit_worker.core.units import FOREVER, NEVER
from bandit_worker.pipeline.formats.evidence import (
    CLICK_CELL,
    IMPRESSION_CELL,
    Evidence,
    Samples,
    Traces,
    negate_clicks,
    summed_clicks,
    summed_impressions,
)
from bandit_worker.pipeline.formats.shuffle import DISCOUNTED, RESTRICTED, metric_key
from bandit_worker.pipeline.formats.snapshot import OUTLIER, DiscountState
from bandit_worker.pipeline.learn.tallies import EXEMPT, Tallies

_BLOCK_BYTES = 1 << 17  # of traces, up to which those of several messages are kept together


class Discounter:
    """Holds nothing until an event has a unit."""

    def __init__(self, state: DiscountState | None, is_exempt: Callable[[str], bool]) -> None:
        """An experiment that `is_exempt` learns from every unit."""
        self._tallies = Tallies(state.tallies) if state else None
        self._recent = list(state.recent) if state else []
        self._recent_bytes = sum(each.nbytes for each in self._recent)
        self._outliers = state.outliers if state else np.empty(0, OUTLIER)
        self._is_exempt = is_exempt

    def state(self) -> DiscountState | None:
        if self._tallies is None:
            return None
        return DiscountState(self._tallies.state(), self._recent, self._outliers)

    def forget(self, experiments: list[str]) -> None:
        """For those that have no past to withdraw from any more, or other rules. Their outliers stay."""
        if experiments and (tallies := self._tallies):
            keys = [EXEMPT, *map(hash_text, experiments)]
            self._take_recent(lambda rows: np.isin(tallies.experiments(rows["arm"]), keys))
            tallies.forget(keys)

    def apply(self, evidence: Evidence, offset: int) -> Evidence:
        """With the withdrawals added, and without its traces."""
        if self._tallies is None and evidence.traces is None:
            return evidence
        if self._tallies is None or len(self._tallies) > MAX_POOLS:  # arms that are long gone have filled it
            self._tallies, self._recent, self._recent_bytes = Tallies(), [], 0
        tallies, traces = self._tallies, evidence.traces or Traces.merge([])
        if not tallies.experiments(evidence.impressions["arm"]).all():
            names = [experiment for experiment, _ in evidence.names.decode().values()]
            keys = {name: EXEMPT if self._is_exempt(name) else hash_text(name) for name in set(names)}
            tallies.set_experiments(evidence.names.keys, [keys[name] for name in names])

        def is_outliers(rows: Table) -> Bools:
            return self._find(_keys(tallies.experiments(rows["arm"]), rows["unit"]), offset)

        evidence = replace(evidence, traces=None)
        if len(self._outliers):
            withdrawn, traces = traces.split(is_outliers)
            evidence = _without(evidence, withdrawn)
        clocks = [(metric_key(name), clock) for name, clock in evidence.metric_clocks.items()]
        times = (evidence.max_event_time, np.array([*clocks, (0, evidence.click_clock)]))
        if self._add_outliers(*tallies.add(evidence.impressions, evidence.clicks, traces, *times), offset):
            withdrawn, traces = traces.split(is_outliers)
            evidence = _without(evidence, Traces.merge([*self._take_recent(is_outliers), withdrawn]))
        if len((samples := evidence.samples).rows):
            evidence.samples = samples = samples.where(~is_outliers(samples.rows))
            traces.samples = Samples.merge([traces.samples, samples.where(samples.rows["unit"] != 0)])
        self._remember(traces)
        return evidence

    def _find(self, keys: Ints, offset: int) -> Bools:
        outliers = self._outliers
        if not len(outliers):
            return np.zeros(len(keys), np.bool_)
        places = outliers["key"].searchsorted(keys).clip(max=len(outliers) - 1)
        is_found: Bools = outliers["key"][places] == keys
        outliers["seen_at"][places[is_found]] = offset
        return is_found

    def _add_outliers(self, units: Ints, experiments: Ints, offset: int) -> bool:
        """Returns whether any is new. The longest silent make room."""
        if not len(units):
            return False
        keys = np.unique(_keys(experiments, units))
        new = np.empty(len(keys), OUTLIER)
        new["key"], new["seen_at"] = keys, offset
        new = new[~np.isin(keys, self._outliers["key"])]
        if len(new):
            every = concatenate([self._outliers, new], OUTLIER)
            every = every.take(every["seen_at"].argsort(kind="stable")[-MAX_DISCOUNTED_UNITS:])
            self._outliers = every.take(every["key"].argsort())
        return len(new) > 0

    def _take_recent(self, is_wanted: Callable[[Table], Bools]) -> list[Traces]:
        parts = [each.split(is_wanted) for each in self._recent]
        self._recent = [rest for _, rest in parts]
        self._recent_bytes = sum(each.nbytes for each in self._recent)
        return [taken for taken, _ in parts]

    def _remember(self, traces: Traces) -> None:
        recent = self._recent
        if not traces.nbytes:
            return
        if recent and recent[-1].nbytes + traces.nbytes < _BLOCK_BYTES:
            self._recent_bytes -= recent[-1].nbytes
            traces = Traces.merge([recent.pop(), traces])
        recent.append(traces)
        self._recent_bytes += traces.nbytes
        while self._recent_bytes > MAX_TRACE_BYTES:
            self._recent_bytes -= recent.pop(0).nbytes


def _keys(experiments: Ints, units: Ints) -> Ints:
    return np.asarray(experiments + np.abs(units))


def _without(evidence: Evidence, traces: Traces) -> Evidence:
    if not traces.nbytes:
        return evidence
    shown = np.zeros(len(traces.impressions), IMPRESSION_CELL)
    clicks, samples = np.empty(len(traces.clicks), CLICK_CELL), traces.samples
    for cells, rows in ((shown, traces.impressions), (clicks, traces.clicks)):
        columns = as_matrix(rows)[:, :-1]
        as_matrix(cells)[:, : columns.shape[1]] = columns
        cells["flags"] |= DISCOUNTED
    shown["impressions"], shown["policy_version"], shown["first"], shown["last"] = (
        -1,
        RESTRICTED,
        FOREVER,
        NEVER,
    )
    samples = Samples(samples.rows.copy(), samples.values)
    samples.rows["unit"], samples.rows["is_withdrawn"] = 0, samples.rows["is_click"] == 0
    samples.rows["is_click"] = True
    negate_clicks(clicks, samples)
    return replace(
        evidence,
        impressions=concatenate([evidence.impressions, summed_impressions(shown)], IMPRESSION_CELL),
        clicks=concatenate([evidence.clicks, summed_clicks(clicks)], CLICK_CELL),
        samples=Samples.merge([evidence.samples, samples]),
    )
