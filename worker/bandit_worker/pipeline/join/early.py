"""Impressions that were read before their experiment was in the config."""

from typing import NamedTuple

import numpy as np

from bandit_worker.columns.hashing import hash_text
from bandit_worker.columns.kernel import Table
from bandit_worker.config.templates import table_of
from bandit_worker.core.limits import CONFIG_WAIT, MAX_EARLY_BYTES
from bandit_worker.pipeline.formats.shuffle import IMPRESSION_ROW, PER_UNIT, EarlyImpression, Rule, Rules


class Settled(NamedTuple):
    rows: Table
    """Those whose experiment is now known."""
    names: dict[int, tuple[str, str]]
    dead_letters: list[bytes]


class EarlyImpressions:
    def __init__(self, held: list[EarlyImpression], rules: Rules) -> None:
        self.held, self.rules = list(held), rules
        self._bytes = sum(len(each.letter) for each in held)
        self.waiting = sum(not each.is_copy for each in held)
        self._earliest = min((each.get("time") for each in held), default=0)

    def settle(self, new: list[EarlyImpression], rules: Rules | None, now: int) -> Settled | None:
        """Takes in a message's, and the rules if it has any. None if no impression stops waiting."""
        looked_at = new
        if rules is not None or (self.held and self._earliest + CONFIG_WAIT < now):
            looked_at, self.held, self._bytes, self.waiting = self.held + new, [], 0, 0
            self.rules = self.rules if rules is None else rules
        known, letters = [], []
        for each in looked_at:
            if rule := self._rule_of(each):
                is_by_unit = bool(rule.reward_code & PER_UNIT)
                if is_by_unit == each.has_id_of_unit:
                    known.append((each, rule))
                elif not each.is_copy and not (is_by_unit and each.get("unit")):  # it lacks the id it needs
                    letters.append(each.letter)
            elif each.get("time") + CONFIG_WAIT < now or self._bytes + len(each.letter) > MAX_EARLY_BYTES:
                letters += [] if each.is_copy else [each.letter]
            else:
                self._earliest = min(self._earliest, each.get("time")) if self.held else each.get("time")
                self.held.append(each)
                self.waiting += not each.is_copy
                self._bytes += len(each.letter)
        if not known and not letters:
            return None
        rows = np.array([tuple(each.row) for each, _ in known], IMPRESSION_ROW)
        for row, (each, rule) in zip(rows, known, strict=True):
            row["window"], row["reward_code"], row["watch"] = rule.window, rule.reward_code, rule.watch
            row["unit_experiment"] = hash_text(each.experiment) if each.has_id_of_unit else 0
        names = {
            arm: (each.experiment, each.arm)
            for arm, (each, _) in zip(rows["arm"].tolist(), known, strict=True)
        }
        return Settled(rows, names, letters)

    def _rule_of(self, early: EarlyImpression) -> Rule | None:
        return self.rules.get(table_of(early.experiment, self.rules) or "")
