"""Impressions that were read before their experiment was in the config.

One with both ids waits in two shards, as its original and as a copy. The rule then says which one counts.
"""

from typing import NamedTuple

import numpy as np

from bandit_worker.columns.hashing import hash_text
from bandit_worker.columns.kernel import Table
from bandit_worker.config.templates import is_template, table_of
from bandit_worker.core.limits import CONFIG_WAIT, MAX_EARLY_BYTES
from bandit_worker.core.outcomes import IMPRESSIONS, INVALID, WAITING
from bandit_worker.pipeline.formats.checkpoint import Checkpoint
from bandit_worker.pipeline.formats.shuffle import IMPRESSION_ROW, PER_UNIT, EarlyImpression, Rule, Rules
from bandit_worker.pipeline.ingest.extract import NO_ID, NO_UNIT, REASONS, UNKNOWN_EXPERIMENT
from bandit_worker.pipeline.join.changes import Changes
from bandit_worker.pipeline.join.refusals import DueLetter

_BYTES_BESIDES_RECORD = 200
_MOST_NAMES_GIVEN_UP = 1000


class Settled(NamedTuple):
    rows: Table
    """Those whose experiment is now known."""
    names: dict[int, tuple[str, str]]


class EarlyImpressions:
    def __init__(self, stored: Checkpoint) -> None:
        self.held, self.rules = list(stored.early), stored.rules
        self.given_up = dict(stored.given_up)
        """By experiment: the copies that it has stopped waiting for, less the originals that have copies.

        An original is then counted as invalid. If it turns out that the copies count, these are added to that
        count, so that an impression has just one count although two shards give up at different moments.
        """
        self._bytes = sum(map(_size, self.held))
        self._earliest = min((each.get("time") for each in self.held), default=0)

    def settle(
        self, new: list[EarlyImpression], rules: Rules | None, now: int, changes: Changes
    ) -> Settled | None:
        """Takes in a message's, and the rules if it has any. None if no impression's experiment has come."""
        looked_at, known, counts = new, [], changes.counts[IMPRESSIONS]
        if rules is not None:
            self.rules = rules
            for name in list(self.given_up):
                if rule := self._rule(name):
                    counts[INVALID] += self.given_up.pop(name) * _is_by_unit(rule)
        if rules is not None or (self.held and self._earliest + CONFIG_WAIT < now):
            counts[WAITING] -= sum(not each.is_copy for each in self.held)
            looked_at, self.held, self._bytes = self.held + new, [], 0
        for each in looked_at:
            time = each.get("time")
            if rule := self._rule(each.experiment):
                if _is_by_unit(rule) == each.has_id_of_unit:
                    known.append((each, rule))
                elif not (each.is_copy or each.has_copy):
                    _refuse(each, NO_UNIT if _is_by_unit(rule) else NO_ID, changes)
            elif (is_old := time + CONFIG_WAIT < now) or self._bytes + _size(each) > MAX_EARLY_BYTES:
                self._give_up(each)
                if not (each.is_copy and is_old):  # its original may have found room, but is as old
                    _refuse(each, UNKNOWN_EXPERIMENT, changes)
            else:
                self._earliest = min(self._earliest, time) if self.held else time
                self.held.append(each)
                self._bytes += _size(each)
                counts[WAITING] += not each.is_copy
        return _settled(known) if known else None

    def _rule(self, experiment: str) -> Rule | None:
        return None if is_template(experiment) else self.rules.get(table_of(experiment, self.rules) or "")

    def _give_up(self, early: EarlyImpression) -> None:
        if change := early.is_copy - early.has_copy:
            self.given_up[early.experiment] = self.given_up.pop(early.experiment, 0) + change
            if len(self.given_up) > _MOST_NAMES_GIVEN_UP:
                del self.given_up[next(iter(self.given_up))]


def _is_by_unit(rule: Rule) -> bool:
    return bool(rule.reward_code & PER_UNIT)


def _size(early: EarlyImpression) -> int:
    parts = (early.letter.value, early.letter.key, early.letter.headers) if early.letter else ()
    return _BYTES_BESIDES_RECORD + sum(map(len, filter(None, parts)))


def _refuse(early: EarlyImpression, status: int, changes: Changes) -> None:
    changes.counts[IMPRESSIONS, INVALID] += not early.is_copy
    if early.letter:
        changes.dead_letters.append(DueLetter("impressions", REASONS[status], early.letter))


def _settled(known: list[tuple[EarlyImpression, Rule]]) -> Settled:
    rows, names = np.array([tuple(each.row) for each, _ in known], IMPRESSION_ROW), {}
    for row, (each, rule) in zip(rows, known, strict=True):
        row["window"], row["reward_code"], row["watch"] = rule.window, rule.reward_code, rule.watch
        row["unit_experiment"] = hash_text(each.experiment) * _is_by_unit(rule)
        names[each.get("arm")] = (each.experiment, each.arm)
    return Settled(rows, names)
