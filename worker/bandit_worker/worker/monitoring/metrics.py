"""Every Prometheus series. They are worked out on the scrape's thread, from what the loop left behind."""

import collections
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import accumulate
from operator import attrgetter, itemgetter
from typing import TypeVar

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from bandit_worker.core.limits import MAX_EXPERIMENTS
from bandit_worker.core.units import NEVER, SECOND, from_datetime
from bandit_worker.messages.policy import ArmPolicy, Comparison, Policy
from bandit_worker.messages.report import Report
from bandit_worker.messages.status import Tally
from bandit_worker.worker.health import DURATION_EDGES_S, Health, LastPublished
from bandit_worker.worker.monitoring import selection
from bandit_worker.worker.monitoring.counters import HighWaterMarks
from bandit_worker.worker.monitoring.readings import has_context, totals

_SAMPLES_BETWEEN_PAUSES, _PAUSE_S = 100, 0.0005
_DROPPED = ("duplicate", "late", "orphan", "invalid")
_Kind = type[Gauge] | type[Counter]
_Source = TypeVar("_Source")
_FOR_EACH_ARM: tuple[tuple[_Kind, str, str, Callable[[ArmPolicy], float]], ...] = (
    (Gauge, "traffic_share", "The arm's share of recent impressions.", lambda arm: arm.traffic_share),
    (Gauge, "policy_weight", "The share that the published policy asks for.", lambda arm: arm.weight),
    (Counter, "impressions_total", "Impressions accepted, or units.", lambda arm: arm.impressions),
    (Counter, "clicks_total", "Clicks accepted.", lambda arm: arm.clicks),
    (Gauge, "reward", "The reward accepted so far. A correction can lower it.", lambda arm: arm.reward),
    (
        Gauge,
        "posterior_mean",
        "The mean reward of an impression, where the arm was shown.",
        lambda arm: arm.mean,
    ),
    (Gauge, "posterior_lower", "The lower end of the mean's 95% interval.", lambda arm: arm.interval[0]),
    (Gauge, "posterior_upper", "The upper end of the mean's 95% interval.", lambda arm: arm.interval[1]),
)
_FOR_EACH_COMPARISON: tuple[tuple[str, str, Callable[[Comparison], float]], ...] = (
    ("lift", "The arm against the control: 0.1 is 10% more.", lambda each: each.lift),
    ("lift_lower", "The lower end of the lift's interval.", lambda each: each.interval[0]),
    ("lift_upper", "The upper end of the lift's interval.", lambda each: each.interval[1]),
    ("lift_significant", "1 while the lift's interval leaves out 0.", lambda each: each.significant),
)


class _Unhurried(list[Sample]):
    """After each call into Kafka or NumPy, the loop waits 5 ms for a thread that never lets go of the GIL."""

    def __iter__(self) -> Iterator[Sample]:
        for number, sample in enumerate(super().__iter__(), 1):
            yield sample
            if number % _SAMPLES_BETWEEN_PAUSES == 0:
                time.sleep(_PAUSE_S)


class WorkerCollector(Collector):
    """Only the worker that runs the learner has the counts, so a sum over workers doubles nothing."""

    def __init__(self, health: Health) -> None:
        self._health, self._marks = health, HighWaterMarks()
        self._build = {"version": version("bandit-worker"), "python": platform.python_version()}

    def collect(self) -> Iterator[Metric]:
        for family in self._families():
            if family.type in ("counter", "histogram"):
                self._marks.hold(family)
            family.samples = _Unhurried(family.samples)
            yield family

    def _families(self) -> Iterator[Metric]:
        health, last_published = self._health, self._health.last_published
        build = [(list(self._build.values()), 1)]
        yield _family(Gauge, "build_info", "Always 1.", list(self._build), build)
        yield from _process_series(health)
        if health.is_stuck:
            return
        yield from _load_series(health)
        if last_published:
            idle_s = health.clock.seconds() - last_published.published_s
            yield Gauge("bandit_learner_idle_seconds", "Time since the learner last published.", idle_s)
            yield from _event_series(last_published.tally)
            exported, now = selection.exported_experiments(last_published.policies), health.clock.wall()
            reports = {name: each for name, each in last_published.reports.items() if name in exported}
            policies = list(exported.values())
            yield from _lifecycle_series(last_published, policies, now)
            yield from _experiment_series(exported, reports, now)
            yield from _unused_series(exported)
            yield from _unit_series(policies)
            yield from _arm_series(policies)
            yield from _comparison_series(policies)


def _family(
    kind: _Kind, name: str, meaning: str, labels: list[str], samples: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    family = kind(f"bandit_{name}", meaning, labels=labels)
    for values, value in samples:
        family.add_metric(values, value)
    return family


def _by(label: str, kind: _Kind, name: str, meaning: str, values: Mapping[str, float]) -> Metric:
    return _family(kind, name, meaning, [label], (([key], value) for key, value in values.items()))


def _buckets(edges: Iterable[float], counts: Iterable[int]) -> list[tuple[str, float]]:
    return list(zip([*map(str, edges), "+Inf"], counts, strict=True))


def _process_series(health: Health) -> Iterator[Metric]:
    yield Gauge("bandit_ready", "1 while /readyz answers 200.", health.why_not_ready() is None)
    refusal = "1 while the config file is bad, and an older one stays in force."
    yield Gauge("bandit_config_refused", refusal, health.is_config_refused)
    troubles = (((each.kind, each.subject), 1) for each in health.troubles)
    yield _family(Gauge, "trouble", "1 for each thing that is going wrong.", ["kind", "subject"], troubles)
    yield _by("topic", Counter, "consumed_records_total", "Offsets read by this process.", health.consumed)
    batches = health.batches
    yield Histogram(
        "bandit_batch_duration_seconds",
        "The time taken by each turn of the loop that had records to work on.",
        _buckets(DURATION_EDGES_S, accumulate(batches.counts)),
        batches.sum_s,
    )


def _load_series(health: Health) -> Iterator[Metric]:
    load = health.load
    yield _by("topic", Gauge, "consumer_lag_records", "Offsets that this worker has yet to read.", load.lag)
    yield Gauge("bandit_join_held_events", "Entries in the memory of this worker's join.", load.held_events)
    if load.watermark > NEVER:
        delay_s = (health.clock.wall() - load.watermark) / SECOND
        yield Gauge("bandit_watermark_delay_seconds", "The age at which an event is late.", delay_s)


def _event_series(tally: Tally) -> Iterator[Metric]:
    streams, clicks = dict(tally.events), tally.events.clicks
    for outcome, meaning in (
        ("read", "Records counted."),
        ("accepted", "Records accepted."),
        ("skipped", "Records that are not ours, and clicks of another metric than the goal."),
    ):
        counted = {stream: getattr(counts, outcome) for stream, counts in streams.items()}
        yield _by("stream", Counter, f"{outcome}_events_total", meaning, counted)
    dropped = (
        ([stream, reason], count)
        for stream, counts in streams.items()
        for reason, count in counts
        if reason in _DROPPED
    )
    yield _family(Counter, "dropped_events_total", "Records not accepted.", ["stream", "reason"], dropped)
    yield Gauge("bandit_waiting_clicks", "Clicks whose impression has not been read yet.", clicks.waiting)
    early = "Impressions whose experiment is not in the config yet."
    yield Gauge("bandit_waiting_impressions", early, tally.events.impressions.waiting)
    if settled := clicks.accepted + clicks.orphan + clicks.late:
        meaning = "Accepted clicks over accepted, orphan and late ones, since the beginning."
        yield Gauge("bandit_click_join_ratio", meaning, clicks.accepted / settled)
    lost = "Input offsets deleted or skipped before they were read."
    yield Counter("bandit_lost_offsets_total", lost, tally.lost_offsets)
    untracked = "Accepted events in no arm's totals, for too many arms."
    yield Counter("bandit_untracked_events_total", untracked, tally.untracked_events)


def _lifecycle_series(last_published: LastPublished, exported: list[Policy], now: int) -> Iterator[Metric]:
    live = collections.Counter(each.template_name or "" for each in last_published.policies.values())
    yield _by("template", Gauge, "live_experiments", "Experiments that have a policy.", live)
    ended = last_published.tally.archived_experiments
    yield Counter("bandit_archived_experiments_total", "Experiments that have ended.", ended)
    meaning = "The experiments that templates have started, as a share of the most."
    yield Gauge("bandit_experiment_room_used_ratio", meaning, (live.total() - live[""]) / MAX_EXPERIMENTS)
    meaning = "Experiments that have no series, for lack of room."
    yield Gauge("bandit_omitted_experiments", meaning, live.total() - len(exported))
    states = (((each.experiment, each.state), 1) for each in exported)
    yield _family(Gauge, "policy_state", "1 for each policy's state.", ["experiment", "state"], states)
    ages = {
        policy.experiment: (now - from_datetime(action.time)) / SECOND
        for policy in exported
        for action in policy.actions
        if policy.state == "frozen" and action.action in ("freeze", "rollback") and not action.refused
    }
    yield _by("experiment", Gauge, "frozen_seconds", "Time since the last freeze or rollback.", ages)


def _gauge(of: Mapping[str, _Source], name: str, meaning: str, read: Callable[[_Source], float]) -> Metric:
    return _by("experiment", Gauge, name, meaning, {key: read(each) for key, each in of.items()})


def _ends(name: str, whose: str, intervals: Mapping[str, tuple[float, float]]) -> Iterator[Metric]:
    for at, end in enumerate(("lower", "upper")):
        yield _gauge(intervals, f"{name}_{end}", f"The {end} end of {whose} interval.", itemgetter(at))


def _experiment_series(policies: dict[str, Policy], reports: dict[str, Report], now: int) -> Iterator[Metric]:
    meaning = "Reward lost so far against the best live arm, by the posterior."
    yield _gauge(policies, "estimated_regret", meaning, lambda each: each.estimated_regret)
    intervals = {name: each.regret_interval for name, each in policies.items() if each.regret_interval}
    yield from _ends("estimated_regret", "the estimated regret's 90%", intervals)
    for field, meaning in (
        ("discounted_reward", "Reward over the cap, or of discounted impressions"),
        ("discounted_impressions", "Of outlying units, or of units back on a kept arm"),
    ):
        sums = {name: sum(getattr(arm, field) for arm in each.arms) for name, each in policies.items()}
        sums = {name: total for name, total in sums.items() if total}
        yield _by("experiment", Gauge, field, f"{meaning}: counted, but not learned from.", sums)
    gains = {name: each.gain for name, each in policies.items() if each.gain}
    meaning = "Reward earned so far over an even split, by the posterior."
    yield _gauge(gains, "gain", meaning, lambda each: each.reward)
    yield from _ends("gain", "the gain's 95%", {name: each.interval for name, each in gains.items()})
    for field, meaning in (
        ("even_split_regret", "The estimated regret of splitting the same traffic evenly."),
        ("regret_per_impression", "The estimated regret of a recent impression."),
        ("even_split_regret_per_impression", "The same, had traffic been split evenly."),
    ):
        yield _gauge(reports, field, meaning, attrgetter(field))
    decided = {name: each.verdict.decided for name, each in policies.items() if each.verdict}
    meaning = "1 while choosing the leader is expected to lose no more than tolerated_loss."
    yield _by("experiment", Gauge, "decided", meaning, decided)
    yield _gauge(policies, "policy_version", "The version last published.", lambda each: each.version)
    ages = {name: (now - from_datetime(each.published_at)) / SECOND for name, each in policies.items()}
    meaning = "Time since the policy was published. It grows while nothing changes."
    yield _by("experiment", Gauge, "policy_age_seconds", meaning, ages)
    meaning = "Impressions whose attribution window is still open."
    yield _gauge(reports, "pending_impressions", meaning, lambda each: each.pending_impressions)
    excesses = {name: each.mismatch.excess for name, each in reports.items() if each.mismatch}
    meaning = "How far the worst arm's traffic is from the served policies, 0 to 1."
    yield _by("experiment", Gauge, "traffic_mismatch_ratio", meaning, excesses)
    histogram = Histogram("bandit_click_delay_seconds", "From impression to click.", labels=["experiment"])
    for name, report in reports.items():
        delays = report.delays
        buckets = _buckets(delays.edges_s, [*delays.clicks_up_to, delays.clicks])
        histogram.add_metric([name], buckets, delays.sum_s)
    yield histogram


def _unused_series(policies: Mapping[str, Policy]) -> Iterator[Metric]:
    discarded = {
        name: policy.discarded_events for name, policy in policies.items() if policy.discarded_events
    }
    meaning = "Accepted events not learned from, since they were read under other settings."
    yield _by("experiment", Counter, "discarded_events_total", meaning, discarded)
    jumps = (((name, each.jump.arm), 1) for name, each in policies.items() if each.jump)
    yield _family(
        Gauge, "rate_jump", "1 for an arm whose rate has risen implausibly.", ["experiment", "arm"], jumps
    )
    labels = ["experiment", "feature"]
    uses = [((name, each.name), each) for name, policy in policies.items() for each in policy.features]
    counts = (
        ((*key, reason), getattr(each, reason)) for key, each in uses for reason in ("absent", "unknown")
    )
    meaning = "Impressions whose feature was absent, or of a category that is not listed."
    yield _family(Counter, "unusable_features_total", meaning, [*labels, "reason"], counts)
    shares = ((key, each.unusable_share) for key, each in uses)
    yield _family(
        Gauge, "unusable_feature_ratio", "The same, as a share of recent impressions.", labels, shares
    )


def _unit_series(policies: list[Policy]) -> Iterator[Metric]:
    by_unit = [policy for policy in policies if policy.attribution == "unit"]
    yield Gauge("bandit_unit_experiments", "Experiments that attribute by unit.", len(by_unit))
    meaning = "Exposures of a unit to another arm than its first."
    yield _by(
        "experiment", Counter, "crossovers_total", meaning, {p.experiment: p.crossovers for p in by_unit}
    )
    ratios = {each.experiment: ratio for each in by_unit if (ratio := each.crossover_ratio) is not None}
    yield _by("experiment", Gauge, "crossover_ratio", "Crossovers for each unit of the served arms.", ratios)


def _arm_series(policies: list[Policy]) -> Iterator[Metric]:
    most, labels = selection.arms_for_each(policies), ["experiment", "arm"]
    chosen = {policy.experiment: selection.exported_arms(policy, most) for policy in policies}
    omitted = {policy.experiment: totals(policy).arms - len(chosen[policy.experiment]) for policy in policies}
    yield _by("experiment", Gauge, "omitted_arms", "Arms that have no series, for lack of room.", omitted)
    for kind, name, meaning, value_of in _FOR_EACH_ARM:
        samples = (
            ((experiment, arm.arm), value_of(arm)) for experiment, arms in chosen.items() for arm in arms
        )
        yield _family(kind, name, meaning, labels, samples)
    p_best = (
        ((policy.experiment, arm.arm), arm.p_best)
        for policy in policies
        if not has_context(policy)
        for arm in chosen[policy.experiment]
    )
    yield _family(Gauge, "p_best", "The posterior probability of being the best arm.", labels, p_best)
    catalogues = {policy.experiment: totals(policy) for policy in policies if policy.other_arms}
    for kind, name in ((Counter, "impressions_total"), (Counter, "clicks_total"), (Gauge, "reward")):
        sums = {key: getattr(each, name.removesuffix("_total")) for key, each in catalogues.items()}
        yield _by("experiment", kind, f"catalogue_{name}", "Of all arms, where not all are listed.", sums)
    stopped = (
        ((policy.experiment, arm.arm), 1)
        for policy in policies
        for arm in policy.stopped_arms[: max(most, 1)]
    )
    yield _family(Gauge, "arm_stopped", "1 for each arm that a guardrail has stopped.", labels, stopped)


def _comparison_series(policies: list[Policy]) -> Iterator[Metric]:
    chosen, labels = selection.compared_arms(policies), ["experiment", "metric", "arm"]
    compared, omitted = [], {}
    for policy in policies:
        name, arms = policy.experiment, {arm.arm for arm in chosen.get(policy.experiment, ())}
        own = [((name, each.metric, each.arm), each) for each in policy.comparisons if each.arm in arms]
        compared += own
        if left_out := len(policy.comparisons) - len(own):
            omitted[name] = left_out
    yield _by("experiment", Gauge, "omitted_comparisons", "Comparisons that have no series.", omitted)
    for name, meaning, value_of in _FOR_EACH_COMPARISON:
        yield _family(Gauge, name, meaning, labels, ((key, value_of(each)) for key, each in compared))
    watched = [
        ((name, metric, arm.arm), each)
        for name, arms in chosen.items()
        for arm in arms
        for metric, each in arm.metrics.items()
    ]
    clicks = ((key, each.clicks) for key, each in watched)
    rewards = ((key, each.reward) for key, each in watched)
    yield _family(Counter, "watched_clicks_total", "Clicks of a watched metric accepted.", labels, clicks)
    yield _family(Gauge, "watched_reward", "The reward of a watched metric so far.", labels, rewards)
