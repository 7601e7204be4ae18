"""From sampled records to the settings that read them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import ValidationError

from bandit_worker.config.paths import ITEM
from bandit_worker.core.feature_values import FEATURE_HOLDERS
from bandit_worker.messages.events import EVENT_MODELS, Stream
from bandit_worker.worker.checkup import vocabulary
from bandit_worker.worker.checkup.finding import format_names, format_share
from bandit_worker.worker.checkup.leaves import spelled
from bandit_worker.worker.drafting.draft import Answer, Doubt, Draft, Hints, Setting, UndecidedError
from bandit_worker.worker.drafting.fields import FieldTable, SeenRecord, is_in_item
from bandit_worker.worker.drafting.ids import IdMatch, IdSearch
from bandit_worker.worker.drafting.kinds import KindPair, kind_pairs
from bandit_worker.worker.drafting.roles import (
    arm_scores,
    as_number,
    is_name,
    is_position,
    named_paths,
    names_at,
)
from bandit_worker.worker.drafting.times import EventClock

DEFAULT_EXPERIMENT = "main"
_MOST_ANSWERS, _MOST_EXPERIMENTS, _MOST_METRICS = 5, 100, 100
_UNIT_WINDOW = "7d"  # a sample is seldom long enough to show how late users buy
_CLOSE_KINDS, _CLOSE_IDS, _CLOSE_ARMS, _SURE_ARM = 0.5, 0.9, 0.2, 0.6
_LEAST_DISTINCT, _SURE_DISTINCT, _SURE_JOIN = 0.05, 0.8, 0.5


class _Trial(NamedTuple):
    """How one choice of the kinds joins."""

    kinds: KindPair
    search: IdSearch
    matches: list[IdMatch]
    arms: dict[str, float]

    @property
    def score(self) -> float:
        return self.kinds.score + 2 * self.matches[0].score + max(self.arms.values(), default=-1) / 2


def infer(impressions: Sequence[SeenRecord], clicks: Sequence[SeenRecord], hints: Hints) -> Draft:
    """For a shared topic, give the same records twice. Raises `UndecidedError`."""
    shown = FieldTable(impressions)
    trials = _trials(shown, shown if clicks is impressions else FieldTable(clicks), hints)
    best, match = trials[0], trials[0].matches[0]
    table, clicked = match.shown, best.search.clicked
    draft = Draft([], [], [hints.experiment or DEFAULT_EXPERIMENT])
    _add_tests(draft, trials)
    if table.each:
        draft.impression.append(
            Setting("each", table.each, f"Each element is one impression, and is {ITEM} below.")
        )
    _add_ids(draft, best.matches, hints)
    draft.impression.append(arm := _arm(table, best.arms, hints))
    for settings, timing in zip((draft.impression, draft.click), best.search.timings, strict=True):
        settings += _time(timing)
    _add_impression_details(draft, table, str(arm.value))
    if match.is_unit:
        clicked = _add_unit_settings(draft, names_at(table, str(arm.value)), clicked)
    _add_amount(draft, clicked, [path for _, path in match.pairs])
    draft.impression += _unread("impressions", table, draft.impression)
    draft.click += _unread("clicks", clicked, draft.click)
    return draft


def _trials(shown: FieldTable, clicked: FieldTable, hints: Hints) -> list[_Trial]:
    """Those that join, the best first."""
    if not (pairs := kind_pairs(shown, clicked, (hints.impressions_where, hints.clicks_where))):
        raise UndecidedError(
            "Nothing tells the impressions from the clicks. Give a test for each, as in "
            "--impressions-where \"type == 'view'\" --clicks-where \"type == 'click'\". The records have "
            f"{format_names(shown.paths)}."
        )
    if not pairs[0].impressions.records:
        raise UndecidedError("No sampled record passes --impressions-where. Correct it.")
    trials = list[_Trial]()
    for pair in pairs:
        if trials and trials[0].matches[0].score > _SURE_JOIN and pair.score < trials[0].kinds.score - 1:
            break  # a trial is slow, and these could hardly catch up
        search = IdSearch(FieldTable(pair.impressions.records), FieldTable(pair.clicks.records), hints)
        if matches := [
            each for each in search.matches() if hints.id or each.is_unit or each.distinct >= _LEAST_DISTINCT
        ]:
            arms = arm_scores(matches[0], search.clicked, search.timings[0].paths)
            trials.append(_Trial(pair, search, matches, arms))
    if trials:
        return sorted(trials, key=lambda each: -each.score)
    ours, theirs = (format_names(FieldTable(each.records).paths) for each in pairs[0][1:])
    if unseen := [each for each in (hints.each, *hints.id, hints.arm) if each and not shown.present(each)]:
        raise UndecidedError(f"No sampled impression has {unseen[0]}. Correct that option. They have {ours}.")
    cause = (
        f"No id is in both the impressions and the clicks. The clicks have {theirs}"
        if theirs
        else "There are no clicks to sample"
    )
    raise UndecidedError(
        f"{cause}. The impressions have {ours}. Give the id's path with --id, and with --id-in-clicks if "
        "it is another there."
    )


def _doubt(question: str, answers: list[Answer], is_doubted: bool = False) -> Doubt | None:
    return Doubt(question, answers[:_MOST_ANSWERS]) if is_doubted or len(answers) > 1 else None


def _add_tests(draft: Draft, trials: list[_Trial]) -> None:
    # Two tests that choose the same records are one answer.
    close = {
        tuple(frozenset(map(id, kind.records)) for kind in trial.kinds[1:]): trial.kinds
        for trial in reversed(trials)
        if trial.score > trials[0].score - _CLOSE_KINDS
    }
    pairs = [each.kinds for each in trials if any(each.kinds is other for other in close.values())]
    answers = [
        Answer(
            f"impressions where {view.test or 'any'}, and clicks where {click.test or 'any'}",
            {"impressions_where": view.test or "", "clicks_where": click.test or ""},
        )
        for _, view, click in pairs
    ]
    doubt = _doubt("Which records are the impressions and the clicks?", answers)
    for settings, kind in zip((draft.impression, draft.click), pairs[0][1:], strict=True):
        if kind.test:
            settings.append(Setting("where", kind.test, "The other records are skipped.", doubt))
            doubt = None


def _add_ids(draft: Draft, matches: list[IdMatch], hints: Hints) -> None:
    best, rivals = matches[0], list[IdMatch]()
    for match in matches:
        if match.score >= _CLOSE_IDS * best.score and not any(map(match.agrees_with, rivals)):
            rivals.append(match)
    answers = []
    for match in rivals:
        ours, theirs = zip(*match.pairs, strict=True)
        label = f"{' + '.join(ours)}, which in the clicks is {' + '.join(theirs)}"
        answers.append(Answer(label, {"each": match.shown.each or "", "id": ours, "id_in_clicks": theirs}))
    key, comment = (
        ("unit_id", "It repeats, so it is taken for a user's.") if best.is_unit else ("impression_id", "")
    )
    if is_repeated := best.distinct < _SURE_DISTINCT and not best.is_unit:
        comment = f"{1 - best.distinct:.0%} of the impressions lack it or repeat it, and would not count."
    doubt = None if hints.id else _doubt("Which id joins a click to its impression?", answers, is_repeated)
    values = [list(each) if len(each) > 1 else each[0] for each in zip(*best.pairs, strict=True)]
    draft.impression.append(Setting(key, values[0], comment, doubt))
    share = format_share(round(1000 * best.share), 1000)
    draft.click.append(Setting(key, values[1], f"It joins {share} of the newest clicks."))


def _arm(table: FieldTable, scores: dict[str, float], hints: Hints) -> Setting:
    if not (path := hints.arm or next(iter(scores), None)):
        raise UndecidedError(
            f"No field looks like the arm. Give its path with --arm. The impressions have "
            f"{format_names(table.paths)}."
        )
    doubt = None
    if not hints.arm:
        # A list's first element stands for the list, which loses the others.
        is_weak = scores[path] < _SURE_ARM or any(path.startswith(f"{each}[0]") for each in table.lists)
        close = [each for each in scores if is_weak or scores[each] > scores[path] - _CLOSE_ARMS - 1e-9]
        answers = [
            Answer(f"{each} ({format_names(names_at(table, each)[:4])})", {"arm": each}) for each in close
        ]
        doubt = _doubt("Which field says what was shown?", answers, is_weak)
    return Setting("arm", path, f"What was shown: {format_names(names_at(table, path))}", doubt)


def _time(timing: EventClock) -> Iterator[Setting]:
    if timing.field:
        yield Setting("timestamp", timing.field.path)
        if formats := list(filter(None, timing.field.formats)):
            answers = [Answer(each, {"time_format": each}) for each in formats]
            doubt = _doubt(f"How is {timing.field.path} written?", answers)
            yield Setting("time_format", formats[0], doubt=doubt)
    else:
        yield Setting("timestamp", "", "No field looks like the event's time, so the Kafka record's is used.")


def _add_impression_details(draft: Draft, table: FieldTable, arm: str) -> None:
    for path in named_paths(
        table, vocabulary.EXPERIMENT, lambda each: is_name(each) and type(each) is not bool, [arm]
    ):
        names = names_at(table, path)
        if len(names) <= _MOST_EXPERIMENTS and len(table.present(path)) >= 0.9 * len(table):
            draft.impression.append(Setting("experiment", path))
            draft.experiments = sorted(names)
            break
    # A position of the whole record is not that of each element.
    whole = [each for each in table.paths if table.each and not is_in_item(each)]
    for path in named_paths(table, vocabulary.POSITION, is_position, [arm, *whole])[:1]:
        draft.impression.append(Setting("position", path))
        if 0 in map(as_number, table.present(path)):
            draft.impression.append(Setting("first_position", 0, "The positions count from 0."))
    for path in named_paths(table, vocabulary.PROPENSITY, lambda each: 0 < as_number(each) <= 1, whole)[:1]:
        # A model's estimate of a click has such names too.
        if not vocabulary.mention(path, vocabulary.CLICK_KIND):
            draft.impression.append(
                Setting("propensity", path, "The probability that the arm had of being shown.")
            )


def _add_unit_settings(draft: Draft, arms: list[str], clicked: FieldTable) -> FieldTable:
    """Returns the clicks of the goal."""
    draft.experiment += [
        Setting(
            "attribution", "unit", "A unit's first exposure fixes its arm, and is credited with its rewards."
        ),
        Setting(
            "attribution_window", _UNIT_WINDOW, "GUESS: how long after that exposure a reward still counts."
        ),
    ]
    named = {each.casefold(): each for each in arms}
    controls = [named[each] for each in vocabulary.CONTROL_ARMS if each in named]
    if controls and len(draft.experiments) == 1:
        draft.experiment.append(Setting("control", controls[0], "The other arms are compared with it."))
    metrics = names_at(clicked, "metric")
    are_texts = all(isinstance(each, str) for each in clicked.column("metric"))
    if not (0 < len(metrics) <= _MOST_METRICS and are_texts):
        return clicked
    goal = max(metrics, key=lambda each: vocabulary.mention(each, vocabulary.GOAL))
    others = format_names([each for each in metrics if each != goal])
    draft.click.append(Setting("metric", "metric"))
    draft.experiment.append(
        Setting("goal", goal, others and f"GUESS. To measure another too, `watch` it: {others}")
    )
    return clicked.where(f"metric == {spelled(goal)}")


def _add_amount(draft: Draft, table: FieldTable, taken: list[str]) -> None:
    paths, covered = list[str](), set[int]()

    def is_amount(value: object) -> bool:
        """Kafka Connect writes a decimal as base64."""
        return math.isfinite(as_number(value)) or bool(table.change_row and isinstance(value, str))

    for path in named_paths(table, vocabulary.AMOUNT, is_amount, taken):
        # A further one is a fall-back, for the rewards that lack the first.
        if rows := {at for at, each in enumerate(table.column(path)) if each is not None} - covered:
            paths, covered = [*paths, path], covered | rows
    if paths and len(covered) >= 0.9 * len(table):
        text = " || ".join(f"({each})" if " | " in each and len(paths) > 1 else each for each in paths[:4])
        draft.click.append(Setting("reward", text))
        if not set(map(as_number, table.present(text))) <= {0, 1}:
            comment = "Learns from the amounts. Leave it out to count the impressions that earn anything."
            draft.experiment.append(Setting("reward", "gaussian", comment))
    ids = [f"{table.change_row}.id"] if f"{table.change_row}.id" in table.paths else []
    named = named_paths(table, vocabulary.REWARD_ID, is_name)
    ids += [each for each in named if vocabulary.words(each)[-1] == "id"]
    for path in (each for each in ids if each not in taken):
        if table.change_row or len(set(table.texts(path))) >= _SURE_DISTINCT * len(table):
            draft.click.append(
                Setting("click_id", path, "A reward that comes again with this id counts once.")
            )
            break


def _unread(stream: Stream, table: FieldTable, settings: list[Setting]) -> Iterator[Setting]:
    """A field that is not mapped is read by its own name, where these events may have something else."""
    model, mapped = EVENT_MODELS[stream], {*FEATURE_HOLDERS, *(each.key for each in settings)}
    for field in (each for each in model.model_fields if each not in mapped):
        values = [found for each in table.records[:1000] if (found := each.root.get(field)) is not None]
        is_other = field in ("experiment", "click_id") or (field == "position" and table.each is not None)
        is_other |= field == "metric" and "click" not in values
        try:
            for value in values:
                model.model_validate({"impression_id": 1, "arm": 1, field: value})
        except ValidationError:
            is_other = True
        if values and is_other:
            yield Setting(
                field, "", f"The events' own {field} seems to mean something else, so it is not read."
            )
