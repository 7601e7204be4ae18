"""All that the learner knows of one experiment."""

from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import compress

import numpy as np

from bandit_worker.columns.kernel import Bools, Floats, Ints, Table, concatenate, kernel
from bandit_worker.columns.numbering import places_among
from bandit_worker.columns.outliers import late_fence
from bandit_worker.config.changes import Change, classify_settings
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.feature_values import arm_keys
from bandit_worker.core.limits import MAX_LISTED_ARMS
from bandit_worker.core.units import FOREVER, NEVER, micros, to_datetime
from bandit_worker.pipeline.formats.categories import Spellings
from bandit_worker.pipeline.formats.evidence import Samples, is_earned_under
from bandit_worker.pipeline.formats.shuffle import KEPT, reward_code
from bandit_worker.pipeline.formats.snapshot import ARM, EffectsFit, EffectsState, ExperimentState, Stop
from bandit_worker.pipeline.learn import comparisons, context_model, exclusion, guardrails, history, lifecycle
from bandit_worker.pipeline.learn.arm_totals import add_totals, counted_events, set_keys, total_events
from bandit_worker.pipeline.learn.capping import Capped, apply_cap
from bandit_worker.pipeline.learn.catalogue import Catalogue
from bandit_worker.pipeline.learn.cells import Cells
from bandit_worker.pipeline.learn.clocks import EventClocks
from bandit_worker.pipeline.learn.context_model import ContextLearner
from bandit_worker.pipeline.learn.delay import DelayDistribution
from bandit_worker.pipeline.learn.effects import intake, learner, schedule
from bandit_worker.pipeline.learn.epochs import extents, settled_time
from bandit_worker.pipeline.learn.samples import capped_rewards, new_sample_state, usable_samples

_QUANTILES = (np.arange(31) + 0.5) / 31


class Experiment:
    def __init__(self, state: ExperimentState | None = None) -> None:
        self.state = state or ExperimentState([], np.empty(0, ARM), history.empty_history())
        self.settings: ExperimentConfig | None = None
        """None while the config lacks this experiment. Its counts are kept, in case it returns."""
        self.statuses: Ints = np.empty(0, np.int64)
        self._lifts: dict[str, tuple[int, Floats | None]] = {}  # by metric, with its clock at the time
        self._catalogue = Catalogue(self.state.catalogue) if self.state.catalogue else None

    def __len__(self) -> int:
        return len(self.state.names)

    @property
    def served(self) -> Bools:
        return np.asarray(self.state.arms["served_until"] == FOREVER)

    def at_rest_from(self) -> tuple[int, int]:
        """The click clock and the time from which the policy changes only with new evidence."""
        settings, last = self.settings, max(self.state.arms["last_seen"].tolist(), default=NEVER)
        if settings is None or last == NEVER:
            return NEVER, NEVER
        closes = FOREVER if settings.half_life else last + micros(settings.attribution_window)
        return closes, self._start() + micros(settings.warm_up) if settings.warm_up else NEVER

    @property
    def last_seen(self) -> int:
        """The time of its last impression."""
        steering = self.state.steering
        return max([*self.state.arms["last_seen"].tolist(), steering.last_seen if steering else NEVER])

    @property
    def started_at(self) -> datetime | None:
        first = min(self.state.arms["first_seen"].tolist(), default=FOREVER)
        return to_datetime(first) if first < FOREVER else None

    @property
    def is_archived(self) -> bool:
        """By an operator. It then holds only its last policy, so that its events do not start it again."""
        return self.state.steering is not None and self.state.steering.is_archived

    @property
    def _excluded(self) -> list[exclusion.Span]:
        return self.state.steering.excluded if self.state.steering else []

    def exclude(self, span: exclusion.Span, now: int) -> tuple[exclusion.Span, bool]:
        """Returns the span that it took out, and whether its regression starts again."""
        state, settings = self.state, self.settings
        assert settings
        assert state.steering
        span = exclusion.widened(state, settings, span)
        state.steering.excluded = exclusion.with_span(state.steering.excluded, span)
        if is_afresh := exclusion.take_out(state, span):
            self._prepare_model(settings, is_afresh)
            assert state.samples
            state.samples.layouts[settings.features_key] = settings.model_features
        if state.effects:
            intake.forget(state.effects, settings, *span)
        state.stops = {}  # those that the rest bears out are made again at the next tick
        self._lifts.clear()
        self._update_statuses(now)
        return span, is_afresh

    def reset(self, now: int) -> exclusion.Span:
        """Clicks on the impressions so far will teach nothing either. The totals stay."""
        state, settings = self.state, self.settings
        assert settings
        span, _ = self.exclude((0, max(min(self.last_seen, now), 0) + 1), now)
        state.history, state.started = history.empty_history(len(self)), NEVER
        state.context = state.effects = None
        for metric in state.metrics.values():
            metric.strata = None
        self.configure(settings, now)
        return span

    def is_warming_up(self, now: int) -> bool:
        warm_up = micros(self.settings.warm_up) if self.settings else 0
        return warm_up > 0 and now < self._start() + warm_up

    def configure(self, settings: ExperimentConfig | None, now: int) -> list[Change]:
        """Returns the changes that started a model afresh."""
        state, self.settings = self.state, settings
        if settings is None:
            return []
        before = ExperimentConfig.model_validate_json(state.settings) if state.settings else settings
        afresh = [each for each in classify_settings(before, settings) if each.effect == "afresh"]
        if before.subject != settings.subject:
            state.history, state.started = history.empty_history(len(self)), NEVER
        if settings.is_contextual and not afresh:  # the model keeps the order that it began with
            kept = ("features", "arm_features") if settings.discovers else ("features",)
            self.settings = settings.model_copy(update={key: getattr(before, key) for key in kept})
        self._prepare_model(self.settings or settings, bool(afresh))
        if state.samples:
            state.samples.layouts[settings.features_key] = settings.model_features
        self._add_arms(list(lifecycle.known_arms(settings)))
        comparisons.configure(state, before, settings, now)
        state.stops = guardrails.still_holding(state.stops, settings)
        self._lifts.clear()
        self._update_statuses(now)
        return afresh

    def lifts(self, metric: str, clock: int) -> Floats | None:
        """[arm, (lift, low, high)] against the control. None if the arms are not compared."""
        assert self.settings is not None
        if metric not in self._lifts or self._lifts[metric][0] != clock:
            self._lifts[metric] = clock, comparisons.lifts(self.state, self.settings, metric, clock)
        return self._lifts[metric][1]

    def enforce_guardrails(self, clocks: comparisons.Clocks, now: int) -> dict[str, Stop]:
        """Returns the arms that it stops."""
        state, settings, new = self.state, self.settings, dict[str, Stop]()
        if settings is None:
            return new
        for metric, watched in settings.watch.items():
            if watched.is_guardrail and (lifts := self.lifts(metric, clocks(metric))) is not None:
                for column, stop in guardrails.breaches(settings, metric, lifts):
                    if self.statuses[column] in (lifecycle.SERVING, lifecycle.NEW):
                        new.setdefault(state.names[column], stop)
        if new:
            state.stops |= new
            self._update_statuses(now)
        return new

    def capped(self) -> Capped:
        settings, past = self.settings, self.state.history
        return apply_cap(past, settings.cap, settings.is_by_unit) if settings else apply_cap(past, "auto")

    def add(self, cells: Cells, clocks: EventClocks, spare_arms: int) -> tuple[int, Samples]:
        """Returns how many events found no room in the totals, and the samples for `learn_contexts`."""
        now, untracked = clocks.now, 0
        if catalogue := self._catalogue_for(cells):
            columns, shown, clicked = self._list_prominent(catalogue, cells, now)
        else:
            columns, untracked = self._make_room(cells, spare_arms)
            shown, clicked = columns[cells.impression_arms], columns[cells.click_arms]
        arms, impressions, clicks = self.state.arms, cells.impressions, cells.clicks
        if not catalogue and not set_keys(arms, columns, cells.keys):
            untracked += counted_events(impressions[shown < 0], clicks[clicked < 0])
            impressions, shown = impressions[shown >= 0], shown[shown >= 0]
            clicks, clicked = clicks[clicked >= 0], clicked[clicked >= 0]
        watched = clicks[:0], clicked[:0]
        if len(clicks) and (is_watched := clicks["is_watched"] != 0).any():
            watched = clicks[is_watched], clicked[is_watched]
            comparisons.add_watched(self.state, *watched)
            clicks, clicked = clicks[~is_watched], clicked[~is_watched]
        add_totals(arms, impressions, shown, clicks, clicked)
        if self._catalogue:
            self._catalogue.copy_totals(self.state)
        if self.settings:
            if not _all_have_code(impressions, clicks, reward_code(self.settings)):
                is_shown, is_clicked = (
                    is_earned_under(each, self.settings) for each in (impressions, clicks)
                )
                self.state.discarded += counted_events(impressions[~is_shown], clicks[~is_clicked])
                impressions, shown = impressions[is_shown], shown[is_shown]
                clicks, clicked = clicks[is_clicked], clicked[is_clicked]
            if self.settings.is_by_unit:
                # Units that come back were split by an old policy, and differ from new ones.
                is_shown = (impressions["flags"] & KEPT == 0) & (impressions["impressions"] != 0)
                is_clicked = clicks["flags"] & KEPT == 0
                impressions, shown = impressions[is_shown], shown[is_shown]
                clicks, clicked = clicks[is_clicked], clicked[is_clicked]
        if spans := self._excluded:
            impressions, shown = exclusion.cells_outside(impressions, shown, spans)
            clicks, clicked = exclusion.cells_outside(clicks, clicked, spans)
            watched = exclusion.cells_outside(*watched, spans)
        if len(impressions) or len(clicks):
            self.state.history = history.with_cells(
                self.state.history, now, impressions, shown, clicks, clicked
            )
        if self.settings and self.state.metrics:
            comparisons.add(self.state, self.settings, (impressions, shown), (clicks, clicked), watched)
            comparisons.fold(self.state, self.settings, clocks)
        self._lifts.clear()
        is_listed = np.ones(len(self), np.bool_) if self._keeps_statuses(now) else self._update_statuses(now)
        if not len(cells.samples.rows) or self.state.effects:
            return untracked, cells.samples
        places = np.append(np.where(is_listed, is_listed.cumsum() - 1, -1), -1)
        return untracked, cells.samples.renumbered(places[columns])

    def _prepare_model(self, settings: ExperimentConfig, is_afresh: bool) -> None:
        state = self.state
        state.settings = settings.model_dump_json(exclude_defaults=True)
        model = state.context or state.effects
        if not settings.discovers or settings.arms:
            state.catalogue = self._catalogue = None
        if not settings.is_contextual:
            state.context = state.effects = state.samples = None
        elif is_afresh or model is None or model.model_key != settings.model_key:
            state.context = None if settings.discovers else context_model.new_state(settings, len(self))
            state.effects = intake.new_state(settings) if settings.discovers else None
            state.samples = new_sample_state(settings, since=FOREVER)
        elif state.samples is None:
            state.samples = new_sample_state(settings, since=NEVER)

    def learn_contexts(
        self, cells: Cells, spellings: Spellings, now: int, clocks: comparisons.Clocks
    ) -> None:
        """The cells' samples are those that `add` returned."""
        state, settings, samples = self.state, self.settings, cells.samples
        if not (state.samples and settings):
            return
        capped, samples = self.capped(), samples.where(is_earned_under(samples.rows, settings))
        samples = samples.where(exclusion.outside(samples.rows["time"], self._excluded))
        usable = usable_samples(samples, state.samples, settings)
        state.discarded += len(samples.rows) - len(usable.rows)
        if state.context and len(usable.rows):
            usable.rows["reward"] = capped_rewards(usable.rows, capped.caps)
            delays = DelayDistribution(capped.history, settings, clocks(settings.goal))
            ContextLearner(state.context, settings, delays, now).add(usable)
        elif state.effects and len(usable.rows):
            keys = np.array(arm_keys(cells.names), np.int64)
            now = settled_time(
                extents(state.history.epochs)[1], history.impressions_by_epoch(state.history), now
            )
            intake.add(state.effects, settings, usable, keys, self._caps_by_key(capped), spellings, now)

    @property
    def awaits_refit(self) -> bool:
        state, settings = self.state.effects, self.settings
        return bool(
            state and settings and not schedule.is_at_rest(state, micros(settings.attribution_window))
        )

    def refit(self, clocks: comparisons.Clocks, is_backlog: bool) -> bool:
        """For one that `awaits_refit`. Returns whether that was due."""
        state, settings = self.state.effects, self.settings
        assert state
        assert settings
        if not schedule.is_refit_due(state, clock := clocks(settings.goal), is_backlog):
            return False
        capped = self.capped()
        delays = DelayDistribution(capped.history, settings, clock)
        state.fit = self.fit_effects(state, capped, delays, is_backlog)
        return True

    def fit_effects(
        self, state: EffectsState, capped: Capped, delays: DelayDistribution, is_backlog: bool = False
    ) -> EffectsFit:
        assert self.settings
        listed = lifecycle.while_offered(self.state.arms, self.settings)
        is_arm, listed["key"] = listed["key"] != lifecycle.OTHERS_KEY, arm_keys(self.state.names)
        return learner.refit(
            state, self.settings, delays, listed[is_arm], self._caps_by_key(capped), is_backlog
        )

    def named_keys(self) -> Iterator[tuple[int, str]]:
        """Of all arms that clicks may still come for."""
        yield from zip(self.state.arms["key"].tolist(), self.state.names, strict=True)
        if catalogue := self.state.catalogue:
            yield from zip(catalogue.arms["key"].tolist(), catalogue.names, strict=True)

    def _caps_by_key(self, capped: Capped) -> Callable[[Ints], Floats]:
        """An arm that is not listed has the lowest, as one with little traffic would."""
        listed, caps = np.array(arm_keys(self.state.names), np.int64), capped.caps
        return lambda keys: np.append(caps, caps.min(initial=np.inf))[places_among(listed, keys)]

    def _catalogue_for(self, cells: Cells) -> Catalogue | None:
        """It starts when there are more arms than a policy lists."""
        state, settings = self.state, self.settings
        if (
            not self._catalogue
            and settings
            and settings.discovers
            and not settings.arms
            and len({*state.names, *cells.names}) > MAX_LISTED_ARMS
        ):
            self._add_arms([lifecycle.OTHERS])
            state.arms["key"][state.names.index(lifecycle.OTHERS)] = lifecycle.OTHERS_KEY
            self._catalogue = Catalogue.of(state)
            state.catalogue = self._catalogue.state
        return self._catalogue

    def _list_prominent(self, catalogue: Catalogue, cells: Cells, now: int) -> tuple[Ints, Ints, Ints]:
        state = self.state
        named = (*(lifecycle.known_arms(self.settings) if self.settings else ()), *state.stops)
        keep, newcomers, places = catalogue.add(cells, state.names, lifecycle.among(state.names, named), now)
        self._keep_arms(keep)
        self._add_arms(newcomers)
        return catalogue.columns(state.names, cells, places)

    def _start(self) -> int:
        """The first impression's time, unless that is far before the others'. FOREVER if there is none."""
        state = self.state
        if state.started > NEVER:
            return state.started
        shown = history.impressions_by_epoch(state.history)
        if not shown.any():
            return FOREVER
        firsts = extents(state.history.epochs)[0]
        # Latest first, since `late_fence` looks for late outliers.
        typical = -firsts[shown.cumsum().searchsorted(_QUANTILES * shown.sum())]
        return int(firsts[(shown > 0) & (-firsts <= late_fence(typical.tolist()))].min())

    def _make_room(self, cells: Cells, spare_arms: int) -> tuple[Ints, int]:
        """Each named arm's column, or -1 if it is not tracked; and the events of evicted arms."""
        state, known, untracked = self.state, {name: at for at, name in enumerate(self.state.names)}, 0
        if None not in (found := list(map(known.get, cells.names))):
            return np.array(found, np.int64), 0
        is_new = [column is None for column in found]
        newcomers = list(compress(cells.names, is_new))
        room = min(lifecycle.room_for_arms(self.settings), len(self) + spare_arms)
        if len(self) + len(newcomers) > room:
            shown = np.bincount(cells.impression_arms, cells.impressions["impressions"], len(cells.names))
            counts = np.concatenate([state.arms["impressions"], shown[is_new]])
            keep = lifecycle.retained_arms(
                state.names + newcomers, counts, self.settings, max(room, len(self)), state.stops
            )
            untracked = total_events(state.arms[~keep[: len(self)]])
            newcomers = list(compress(newcomers, keep[len(self) :]))
            self._keep_arms(keep[: len(self)])
        self._add_arms(newcomers)
        columns = {name: column for column, name in enumerate(state.names)}
        return np.array([columns.get(name, -1) for name in cells.names], np.int64), untracked

    def _add_arms(self, names: list[str]) -> None:
        state, known = self.state, set(self.state.names) if names else set()
        if new := [name for name in names if name not in known]:
            state.names += new
            state.arms = concatenate([state.arms, lifecycle.UNSEEN_ARM.repeat(len(new))], ARM)
            history.add_arms(state.history, len(new))
            comparisons.add_arms(state, len(new))
            if state.context:
                context_model.add_arms(state.context, len(new))

    def _keep_arms(self, keep: Bools) -> None:
        state = self.state
        if not keep.all():
            if self._catalogue:
                self._catalogue.pool(state, ~keep)
            state.names, state.arms = list(compress(state.names, keep)), state.arms[keep]
            history.keep_arms(state.history, keep)
            comparisons.keep_arms(state, keep)
            self._lifts.clear()
            if state.context:
                context_model.keep_arms(state.context, keep)

    def _keeps_statuses(self, now: int) -> bool:
        """As it usually does when traffic comes: all its arms are served, and have been seen lately."""
        state, settings = self.state, self.settings
        if settings is None or state.started == NEVER or len(self.statuses) != len(self):
            return False
        return _are_all_served(state.arms, now - micros(settings.retire_after))

    def _update_statuses(self, now: int) -> Bools:
        """Work out which arms may be served now, and return which are still listed."""
        state, settings = self.state, self.settings
        if settings is None:
            return np.ones(len(self), np.bool_)
        names, arms, epochs = state.names, state.arms, state.history.epochs
        absent = lifecycle.absences(arms, epochs, now, settings)
        statuses = lifecycle.statuses(names, arms, absent, settings, state.stops)
        _set_served_until(arms, statuses == lifecycle.SERVING, now)
        if absent.any():  # dropping an arm cannot be undone
            settled = settled_time(epochs["start"], history.impressions_by_epoch(state.history), now)
            absent = lifecycle.absences(arms, epochs, settled, settings)
        is_listed = lifecycle.listed_arms(names, arms, absent, settings, state.stops)
        self._keep_arms(is_listed)
        self.statuses = statuses[is_listed]
        if (
            state.started == NEVER
            and history.impressions_by_epoch(state.history).sum() >= lifecycle.MIN_IMPRESSIONS_TO_SERVE
        ):
            state.started = self._start()
        return is_listed


@kernel
def _all_have_code(impressions: Table, clicks: Table, code: int) -> bool:
    others = 0
    for cell in impressions:
        others += cell["reward_code"] != code
    for click in clicks:
        others += click["reward_code"] != code
    return not others


@kernel
def _are_all_served(arms: Table, seen_since: int) -> bool:
    others = 0
    for arm in arms:
        others += arm["served_until"] != FOREVER or arm["impressions"] <= 0 or arm["last_seen"] < seen_since
    return not others


@kernel
def _set_served_until(arms: Table, served: Bools, now: int) -> None:
    for index, arm in enumerate(arms):
        if served[index]:
            arm["served_until"] = FOREVER
        elif arm["served_until"] == FOREVER:
            arm["served_until"] = min(arm["last_seen"], now)
