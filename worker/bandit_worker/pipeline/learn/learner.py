"""The learner: a pure function of the evidence log."""

from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from pydantic import ValidationError

from bandit_worker.columns.kernel import concatenate
from bandit_worker.config import Config
from bandit_worker.config.templates import is_template
from bandit_worker.core.limits import MAX_ARMS_IN_ALL
from bandit_worker.core.outcomes import CLICKS, IMPRESSIONS, OUTCOMES
from bandit_worker.core.units import NEVER
from bandit_worker.messages.action import Action
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.status import (
    ClickCounts,
    EventCounts,
    ImpressionCounts,
    Status,
    Tally,
    Trouble,
    with_results,
)
from bandit_worker.pipeline.formats.categories import Spellings
from bandit_worker.pipeline.formats.evidence import (
    PAIRED_OUTCOME,
    Configure,
    Control,
    Evidence,
    Inherit,
    LearnerInput,
    Tick,
)
from bandit_worker.pipeline.formats.gradual import GradualSnapshot
from bandit_worker.pipeline.formats.snapshot import SHARD, Snapshot
from bandit_worker.pipeline.learn.arm_totals import counted_events
from bandit_worker.pipeline.learn.cells import Cells, cells_by_experiment
from bandit_worker.pipeline.learn.clocks import EventClocks
from bandit_worker.pipeline.learn.control import Controller
from bandit_worker.pipeline.learn.discounting import Discounter
from bandit_worker.pipeline.learn.endings import Endings
from bandit_worker.pipeline.learn.experiment import Experiment
from bandit_worker.pipeline.learn.experiments import LiveExperiments
from bandit_worker.pipeline.learn.fitting import Fitter
from bandit_worker.pipeline.learn.pairs import count_pairs
from bandit_worker.pipeline.learn.siblings import Siblings

_INBOX_BYTES, _MESSAGE_BYTES = 16 << 20, 2048
_SPARE_ARM_NAMES = 10_000
_COPIES_OF_SAMPLES = 4  # that learning makes


def configure_record(config: Config, revision: int) -> Configure:
    settings = {
        name: each.model_dump_json(exclude_defaults=True) for name, each in config.experiments.items()
    }
    return Configure(revision, settings)


def _empty_snapshot(shards: int) -> Snapshot:
    counts = np.zeros((2, len(OUTCOMES)), np.int64)
    table = np.array([(0, NEVER, NEVER, NEVER, NEVER, 0)] * shards, SHARD)
    return Snapshot(0, 0, Configure(NEVER, {}), table, counts, 0, NEVER, NEVER, {})


class Outdated(NamedTuple):
    """Experiments whose policy may differ or be gone, the most urgent first. The sets may overlap."""

    changed: set[str]
    """By their settings or by an operator, or they have ended."""
    clicked: dict[str, None]
    """In the order in which their clicks came."""
    aged: set[str]
    """They have only had impressions, or grown older."""


class Learner:
    """Feed it the evidence partition's messages in order."""

    def __init__(self, shards: int, snapshot: Snapshot | None = None) -> None:
        self._state = snapshot or _empty_snapshot(shards)
        self._clocks = EventClocks(self._state)
        self.experiments = LiveExperiments(self._state.experiments, self._clocks)
        self._siblings = Siblings(self._state.templates, self.experiments, self._clocks)
        self.fitter = Fitter(self.experiments, self._clocks, self._siblings)
        self.endings = Endings(self._last_policy)
        self._discounter = Discounter(self._state.discounts, self.experiments.is_uncapped)
        self._state.experiments, self._state.discounts = {}, None
        self.published: Callable[[str], Policy | None] = lambda _: None
        """Gives an experiment's policy as readers have it."""
        self.steered: list[tuple[str, Action]] = []
        """Each action that was carried out or refused, since the caller last emptied this."""
        self._inbox: list[Evidence] = []
        self._inbox_bytes = 0
        self._arm_names: dict[int, tuple[str, str]] = {}
        self._most_arm_names = 0
        self.changed, self.clicked, self.aged = set[str](), dict[str, None](), set[str]()
        """See `Outdated`."""
        self.has_news = False
        """Whether anything but ticks has arrived since the last tick."""
        self._is_shard_complete: dict[int, bool] = {}
        self.stops: list[str] = []
        """A sentence for each arm that a guardrail stopped, since the caller last emptied this."""
        self._failures = self.experiments.failures
        self.observer: Callable[[str, Cells], None] | None = None
        """Is shown each experiment's evidence as it is learned."""
        self._unfitted = set[str]()
        self._index_arms()
        self._apply_settings()
        self.changed.update(filter(is_template, self.configured.experiments))
        self.aged, self.changed = self.changed, set()  # their policies are published already, or nearly so

    @property
    def is_input_complete(self) -> bool:
        """Whether no shard's last evidence came from the middle of a backlog."""
        return all(self._is_shard_complete.values())

    @property
    def version(self) -> int:
        """Of the last record applied."""
        return self._state.version_base + self._state.offset

    @property
    def configured(self) -> Configure:
        return self._state.configured

    def allow_policies_of(self, config: Config) -> None:
        if self.fitter.allow_policies_of(config) and self._failures:
            self.changed.update(self._failures)
            self.has_news = True

    def apply(self, record: LearnerInput) -> None:
        state = self._state
        state.offset += 1
        if isinstance(record, Tick):
            self._learn_inbox()
            self._refit()
            self._enforce_guardrails()
            for name, experiment in self.experiments.take_silent().items():
                self.changed.add(name)
                if experiment.settings and not experiment.is_archived:  # else it had ended already
                    self._end(name, experiment)
            self._siblings.update(self.fitter.observations)
            state.version_base = max(state.version_base, record.least_version - state.offset)
            self.has_news = False
        elif isinstance(record, Configure):
            if record.revision >= state.configured.revision:
                self._learn_inbox()
                for table, _ in state.configured.experiments.items() ^ record.experiments.items():
                    if is_template(table):
                        self.changed.add(table)
                        self._failures.pop(table, None)
                        self.has_news = True
                state.configured = record
                self._apply_settings()
        elif isinstance(record, Control):
            self._control(record.experiment, record.action)
        elif isinstance(record, Inherit) and not state.has_inherited:
            self._inherit(record.policies)
        # Any other evidence is a repeat, or follows a lost write, after which its shard starts again.
        elif isinstance(record, Evidence) and record.offset == state.shards[record.shard]["next_offset"]:
            self._receive(record)

    def take_outdated(self) -> Outdated:
        """Since the last call."""
        outdated = Outdated(self.changed, self.clicked, self.aged)
        self.changed, self.clicked, self.aged = set(), {}, set()
        return outdated

    def policy(self, name: str, published_at: datetime) -> Policy | None:
        if is_template(name):
            return self.fitter.starting_policy(name, self.version, published_at)
        found = self.fitter.publication(name, self.version, published_at)
        return found[0] if found else None

    def take_archived(self, published_at: datetime, only: str | None = None) -> list[Policy]:
        """The last policies of those that have ended since the last call. Store them before a snapshot."""
        return list(self.endings.take(only, published_at, self._clocks.now))

    def _end(self, name: str, ended: Experiment | Policy) -> None:
        self._state.archived_experiments += 1
        self.endings.add(name, ended)

    def _last_policy(self, experiment: Experiment, name: str, published_at: datetime) -> Policy | None:
        found = self.fitter.with_actions(experiment, name, self.version, published_at)
        return found[0] if found else None

    def tally(self) -> Tally:
        state = self._state
        impressions, clicks = (
            dict(zip(OUTCOMES, counts, strict=True), read=sum(counts))
            for counts in state.counts[[IMPRESSIONS, CLICKS]].tolist()
        )
        return Tally(
            version=self.version,
            events=EventCounts(impressions=ImpressionCounts(**impressions), clicks=ClickCounts(**clicks)),
            lost_offsets=int(state.shards["lost_offsets"].max()),  # every shard sees every gap
            untracked_events=state.untracked_events,
            archived_experiments=state.archived_experiments,
            troubles=[
                Trouble(kind="model-failed", subject=name, text=text) for name, text in self._failures.items()
            ],
        )

    def status(self, policy_of: Callable[[str], Policy | None], archived: Iterable[Policy] = ()) -> Status:
        policies = [self.fitter.in_isolation(name, partial(policy_of, name)) for name in self.experiments]
        live = [each for each in policies if each and each.state != "archived"]
        return Status.of(with_results(live, archived), self.tally())

    def snapshot(self) -> Snapshot:
        """Shares memory with the learner: encode it before applying more."""
        self._learn_inbox()
        experiments = {name: each.state for name, each in self.experiments.items()}
        return replace(self._state, experiments=experiments, discounts=self._discounter.state())

    def gradual_snapshot(self) -> GradualSnapshot:
        """It may be taken while more is applied. The one before it must not be used any more."""
        self.experiments.saving = None
        self.experiments.saving = GradualSnapshot(self.snapshot())
        return self.experiments.saving

    def hand_over(self, shards: int) -> Snapshot:
        """A snapshot from which a new learner, with an empty log and that many shards, goes on from here."""
        state = self.snapshot()
        table = np.array([(0, state.click_clock, state.max_event_time, NEVER, NEVER, 0)] * shards, SHARD)
        clocks = self._clocks.for_new_shards(shards)
        return replace(state, offset=0, version_base=0, shards=table, metric_clocks=clocks)

    def _receive(self, evidence: Evidence) -> None:
        shard = self._state.shards[evidence.shard]
        shard["next_offset"] += 1
        self._clocks.note(evidence)
        shard["lost_offsets"] += evidence.lost_offsets
        self._is_shard_complete[evidence.shard] = evidence.is_input_complete
        self._state.counts += evidence.counts
        self._inbox.append(evidence := self._discounter.apply(evidence, self._state.offset))
        self._inbox_bytes += evidence.impressions.nbytes + evidence.clicks.nbytes + _MESSAGE_BYTES
        self._inbox_bytes += len(evidence.names.encoded) + evidence.paired.nbytes
        self._inbox_bytes += sum(map(len, evidence.categories.values()))
        self._inbox_bytes += _COPIES_OF_SAMPLES * (
            evidence.samples.rows.nbytes + evidence.samples.values.nbytes
        )
        self.has_news = True
        if self._inbox_bytes > _INBOX_BYTES:
            self._learn_inbox()

    def _controller(self, name: str, time: datetime) -> Controller:
        def fit(experiment: Experiment, now: int) -> Policy | None:
            assessment = self.fitter.assess(name, experiment, now)
            return assessment.policy(name, self.version, time) if assessment else None

        self.changed.add(name)
        self._unfitted.add(name)
        self.has_news = True
        return Controller(self.experiments, name, fit, self._clocks.now)

    def _control(self, name: str, stored: str) -> None:
        self._learn_inbox()
        try:
            action = Action.model_validate_json(stored)
        except ValidationError:  # from a newer release; its sender finds that it is not listed
            return
        if (experiment := self.experiments.get(name)) is None or not experiment.settings:
            return
        published = self.published(name)
        # A model that fails is when an operator most needs to act.
        found = self.fitter.in_isolation(
            name, partial(self.fitter.with_actions, experiment, name, self.version, action.time)
        )
        if own := found[0] if found else published:
            controller = self._controller(name, action.time)
            self.steered.append((name, controller.carry_out(action, own, published)))
            if controller.archived:
                self._end(name, controller.archived)

    def _inherit(self, policies: list[str]) -> None:
        self._learn_inbox()
        self._state.has_inherited = True
        for policy in map(Policy.model_validate_json, policies):
            if policy.experiment not in self.experiments:
                self.experiments.renew(policy.experiment)
            self._controller(policy.experiment, policy.published_at).inherit(policy)

    def _refit(self) -> None:
        """Only at ticks, which are in the log, so that every worker has the same models."""
        for name in sorted(self._unfitted):
            if (experiment := self.experiments.get(name)) and experiment.awaits_refit:
                refit = partial(experiment.refit, self._clocks.of, not self.is_input_complete)
                if self.fitter.in_isolation(name, refit):
                    self.clicked[name] = None
                if name not in self._failures:  # or it waits for new evidence
                    continue
            self._unfitted.remove(name)

    def _enforce_guardrails(self) -> None:
        """Only at ticks, which are in the log, so that every worker stops the same arms."""
        guarded = self.experiments.guarded
        for name in sorted(guarded & self.changed | guarded & self.clicked.keys() | guarded & self.aged):
            stops = self.experiments[name].enforce_guardrails(self._clocks.of, self._state.max_event_time)
            if stops:
                self.changed.add(name)
            self.stops += (
                f"{name}: A guardrail stopped {arm!r}. {each.reason}" for arm, each in stops.items()
            )

    def _apply_settings(self) -> None:
        if changed := self.experiments.configure(self._state.configured.experiments):
            self.changed.update(changed)
            self.has_news = True
        self._unfitted.update(changed)
        for name in changed:
            if self.experiments[name].settings:
                self.endings.withdraw(name, self.experiments[name])
        for name in self.experiments.unlisted:
            if not self.experiments[name].is_archived:
                self._end(name, self.experiments[name])
        self.experiments.unlisted.clear()
        self._discounter.forget(self.experiments.recounted)
        self.experiments.recounted.clear()

    def _learn_inbox(self) -> None:
        """Move the inbox into the experiments. Evidence waits there because one large step is cheaper."""
        if not self._inbox:
            return
        state, inbox, self._inbox, self._inbox_bytes = self._state, self._inbox, [], 0
        if paired := [each.paired for each in inbox if len(each.paired)]:
            state.pairs = count_pairs(state.pairs, concatenate(paired, PAIRED_OUTCOME), state.counts[CLICKS])
        earliest = self._clocks.advance()
        by_name, experiments = dict(cells_by_experiment(inbox, self._arm_names)), self.experiments
        new = {
            name: counted_events(cells.impressions, cells.clicks[:0])
            for name, cells in by_name.items()
            if name is not None and name not in experiments and (cells.impressions["impressions"] > 0).any()
        }
        state.untracked_events += experiments.start(new) if new else 0
        spellings = {key: text for each in reversed(inbox) for key, text in each.categories.items()}
        for name, cells in by_name.items():
            if name is not None and name in experiments:
                self._learn(name, cells, spellings)
            elif name is None or len(cells.impressions):  # else its clicks come after it was archived
                state.untracked_events += counted_events(cells.impressions, cells.clicks)
        self.changed.update(experiments.evicted)
        experiments.evicted.clear()
        if earliest:
            self.aged.update(experiments.depending_on_clocks(*earliest))
        if len(self._arm_names) > 2 * max(MAX_ARMS_IN_ALL, self._indexed_arms):
            self._index_arms()
        elif len(self._arm_names) > self._most_arm_names:
            self._arm_names = {key: each for key, each in self._arm_names.items() if each[0] in experiments}
            self._most_arm_names = 2 * len(self._arm_names) + _SPARE_ARM_NAMES

    def _learn(self, name: str, cells: Cells, spellings: Spellings) -> None:
        state, experiments, experiment = self._state, self.experiments, self.experiments[name]
        if experiment.is_archived and (steering := experiment.state.steering):
            steering.last_seen = int(cells.impressions["last"].max(initial=steering.last_seen))
            experiments.note_traffic(name)
            return
        if self.observer:
            self.observer(name, cells)
        if (
            not experiment.state.catalogue
            and (over := experiments.arms + len(cells.names) - MAX_ARMS_IN_ALL) > 0
        ):
            state.untracked_events += experiments.free_arms(
                over - len(set(cells.names) & set(experiment.state.names)), name
            )
        spare_arms, arms_before = max(MAX_ARMS_IN_ALL - experiments.arms, 0), len(experiment)
        untracked, samples = experiment.add(cells, self._clocks, spare_arms)
        if len(samples.rows):
            given = cells._replace(samples=samples), spellings, state.max_event_time, self._clocks.of
            self.fitter.in_isolation(name, partial(experiment.learn_contexts, *given))
            if experiment.state.effects:
                self._unfitted.add(name)
        state.untracked_events += untracked
        experiments.arms += len(experiment) - arms_before
        experiments.note_traffic(name)
        if len(cells.clicks):
            self.clicked[name] = None
        else:
            self.aged.add(name)

    def _index_arms(self) -> None:
        self._arm_names = {
            key: (name, arm)
            for name, experiment in self.experiments.items()
            for key, arm in experiment.named_keys()
        }
        self._indexed_arms = len(self._arm_names)
