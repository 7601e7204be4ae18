"""Which experiments the learner holds: those of the config, and those that its templates have started."""

from collections.abc import Iterator, Mapping
from heapq import nlargest, nsmallest

from pydantic import ValidationError

from bandit_worker.config.changes import Change
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.config.templates import ARCHIVE_AFTER, is_template, table_of
from bandit_worker.core.limits import MAX_EXPERIMENTS, MAX_REPLACED_EXPERIMENTS
from bandit_worker.core.units import NEVER, micros
from bandit_worker.messages.problems import describe_problems
from bandit_worker.pipeline.formats.gradual import GradualSnapshot
from bandit_worker.pipeline.formats.snapshot import ExperimentState
from bandit_worker.pipeline.join.attribution import EARLY
from bandit_worker.pipeline.learn.arm_totals import total_events
from bandit_worker.pipeline.learn.clocks import EventClocks
from bandit_worker.pipeline.learn.experiment import Experiment

MIN_IMPRESSIONS_TO_STAY = 20
"""A template's experiment that has had this many is never pushed out by others."""


class LiveExperiments(Mapping[str, Experiment]):
    def __init__(self, states: Mapping[str, ExperimentState], clocks: EventClocks) -> None:
        self._by_name, self._clocks = {name: Experiment(each) for name, each in states.items()}, clocks
        self._tables: dict[str, str] = {}
        self.templates: list[str] = []
        self._parsed: dict[str, ExperimentConfig | str] = {}
        self._named = 0
        self._silent_at: dict[str, int] = {}
        self._at_rest_from: dict[str, tuple[int, int]] = {}
        self._unproven: dict[str, int] = {}  # their impressions
        self.arms = sum(map(len, self._by_name.values()))
        """Of all experiments."""
        self.saving: GradualSnapshot | None = None
        self.guarded: set[str] = set()
        self.failures: dict[str, str] = {}
        """Why an experiment has no new policy."""
        self.fresh_starts: list[tuple[str, Change]] = []
        """Those whose model a change started afresh, since the caller last emptied this."""
        self.recounted: list[str] = []
        """Those whose units must be tallied anew, since the caller last emptied this."""
        self.touched: set[str] = set()
        """Those whose traffic or table may differ, since the caller last emptied this."""
        self.unlisted: list[str] = []
        """Those that have left the config, since the caller last emptied this."""
        self.evicted: list[str] = []
        """Those that had to make room, since the caller last emptied this."""

    def __getitem__(self, name: str) -> Experiment:
        """The only way to an experiment that may be changed."""
        if self.saving:
            self.saving.preserve(name)
        return self._by_name[name]

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __iter__(self) -> Iterator[str]:
        """The config's own in its order, and then the others by name."""
        named = [name for name in self._tables if name in self._by_name]
        return iter([*named, *sorted(self._by_name.keys() - named)])

    def __len__(self) -> int:
        return len(self._by_name)

    def configure(self, tables: dict[str, str]) -> list[str]:
        """Takes each table as JSON. Returns the experiments whose settings changed."""
        before = {name: (self._table(name), self._stored(name)) for name in self._by_name}
        self._tables, self.templates = tables, list(filter(is_template, tables))
        self._parsed, self._named = {}, len(tables) - len(self.templates)
        names = dict.fromkeys([*self._by_name, *(name for name in tables if not is_template(name))])
        changed = [
            name
            for name in names
            if (self._table(name), self._stored(name)) != before.get(name, (None, None))
        ]
        for name in changed:
            self._configure(name)
        for name in self._by_name:
            self.note_traffic(name)
        return changed

    def settings_of(self, name: str) -> ExperimentConfig | None:
        """By the config alone, whether or not it has started."""
        settings = self._parse(stored) if (stored := self._stored(name)) else None
        return settings if isinstance(settings, ExperimentConfig) else None

    def is_uncapped(self, name: str) -> bool:
        return (settings := self.settings_of(name)) is not None and settings.cap == "none"

    def start(self, impressions: Mapping[str, int]) -> int:
        """Start these, as far as there is room. Returns how many events the evicted ones had.

        When it is full, those with the fewest impressions stay out. Among equals the newest get in, so
        that a real experiment can start during a flood of invented names.
        """
        room, lost = max(MAX_EXPERIMENTS + self._named - len(self), 0), 0
        newcomers = nlargest(room + MAX_REPLACED_EXPERIMENTS, sorted(impressions), impressions.__getitem__)
        weakest = nsmallest(len(newcomers) - room, self._unproven, self._unproven.__getitem__)
        for old, new in zip(weakest, newcomers[room:], strict=False):
            if self._unproven[old] > impressions[new]:
                break
            lost, room = lost + self._evict(old), room + 1
        for name in newcomers[:room]:
            self._configure(name)
        return lost

    def renew(self, name: str) -> Experiment:
        """Start it with nothing, whether or not there is room."""
        if name in self:
            self.remove(name)
        self._configure(name)
        return self[name]

    def template_of(self, name: str) -> str | None:
        return None if name in self._tables else table_of(name, self.templates)

    def note_traffic(self, name: str) -> None:
        self.touched.add(name)
        self._silent_at.pop(name, None)
        self._unproven.pop(name, None)
        self._at_rest_from[name] = self[name].at_rest_from()
        if name in self._tables:
            return
        state, settings, last = self[name].state, self[name].settings, self[name].last_seen
        if (
            impressions := int(state.arms["impressions"].sum())
        ) < MIN_IMPRESSIONS_TO_STAY and not state.steering:
            self._unproven[name] = impressions
        if (settings or state.template) and (last > NEVER or not state.steering):  # as in a rebuild
            silence = (settings and settings.archive_after) or ARCHIVE_AFTER
            self._silent_at[name] = min(last, self._clocks.now) + micros(silence)

    def depending_on_clocks(self, click_clock: int, now: int) -> list[str]:
        """Those whose policy can change when the clocks move on from these times, without new evidence."""
        times = self._at_rest_from.items()
        return [name for name, (closes, warm) in times if closes > click_clock or warm > now]

    def take_silent(self) -> dict[str, Experiment]:
        """Remove those that have had no impression for their `archive_after`, and can get no more clicks."""
        reached = self._clocks.reached
        silent = [name for name, time in self._silent_at.items() if time <= reached]
        return {name: self.remove(name) for name in silent if not self._has_open_windows(self[name])}

    def free_arms(self, arms: int, busy: str) -> int:
        """Evict removed experiments, the longest silent first, and then unproven ones, for that many arms.

        Returns how many events the unproven ones had.
        """
        if arms <= 0:
            return 0
        removed = [
            name for name, each in self._by_name.items() if not each.settings and not self._stored(name)
        ]
        removed.sort(key=lambda name: self[name].last_seen)
        most, lost = self.arms - arms, 0
        for name in dict.fromkeys([*removed, *sorted(self._unproven, key=self._unproven.__getitem__)]):
            if self.arms <= most:
                break
            if name != busy:
                is_wanted = self[name].settings is not None
                lost += is_wanted * self._evict(name)
        return lost

    def remove(self, name: str) -> Experiment:
        self.touched.add(name)
        for index in (self._silent_at, self._at_rest_from, self._unproven, self.failures):
            index.pop(name, None)
        self.guarded.discard(name)
        self.arms -= len(self[name])
        return self._by_name.pop(name)

    def _evict(self, name: str) -> int:
        self.evicted.append(name)
        return total_events(self.remove(name).state.arms)

    def _has_open_windows(self, experiment: Experiment) -> bool:
        if experiment.settings is None:
            return False
        closes = min(experiment.last_seen, self._clocks.now) + micros(experiment.settings.attribution_window)
        return any(self._clocks.closed(metric) <= closes + EARLY for metric in experiment.settings.rewards)

    def _table(self, name: str) -> str | None:
        return name if name in self._tables else table_of(name, self.templates)

    def _stored(self, name: str) -> str | None:
        return self._tables.get(self._table(name) or "")

    def _configure(self, name: str) -> None:
        if name not in self:
            self._by_name[name] = Experiment()
        experiment, stored = self[name], self._stored(name)
        if table := self._table(name):
            experiment.state.template = table if is_template(table) else None
        elif experiment.settings:
            self.unlisted.append(name)
        self.failures.pop(name, None)
        self.guarded.discard(name)
        settings = self._parse(stored) if stored else None
        if isinstance(settings, str):
            self.failures[name] = (
                f"The settings of {name!r} are from a newer release ({settings}), so its last policy stays "
                "while its counts go on. Upgrade every worker."
            )
            settings = None
        elif settings and any(each.is_guardrail for each in settings.watch.values()):
            self.guarded.add(name)
        self.arms -= len(experiment)
        before, afresh = experiment.settings, experiment.configure(settings, self._clocks.now)
        self.fresh_starts += ((name, change) for change in afresh)
        if afresh or (before and settings and _tallied(before) != _tallied(settings)):
            self.recounted.append(name)
        self.arms += len(experiment)

    def _parse(self, stored: str) -> ExperimentConfig | str:
        """Or what is wrong with them. A template's experiments share one object."""
        if stored not in self._parsed:
            try:
                self._parsed[stored] = ExperimentConfig.model_validate_json(stored)
            except ValidationError as error:
                self._parsed[stored] = describe_problems(error)
        return self._parsed[stored]


def _tallied(settings: ExperimentConfig) -> object:
    return settings.rewards, settings.cap == "none"
