"""Which arms an experiment tracks, and which of them may be served."""

from collections.abc import Collection

import numpy as np

from bandit_worker.columns.kernel import Bools, Ints, Table
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.limits import MAX_ARMS, MAX_UNLISTED_ARMS
from bandit_worker.units import DAY, NEVER, micros

PROBATION = 20
"""Impressions before a discovered arm is served, so that a typo never wins traffic."""
LISTED_AFTER_RETIRING = 30 * DAY


def among(names: list[str], chosen: Collection[str]) -> Bools:
    return np.fromiter(map(set(chosen).__contains__, names), np.bool_, len(names))


def named_arms(settings: ExperimentConfig) -> tuple[str, ...]:
    """The arms that the config wants served, whether or not they have been seen."""
    return settings.arms or tuple(settings.pinned)


def _absences(arms: Table, now: int) -> Ints:
    """Measured on the experiment's own traffic, so that a pause of the whole experiment retires nothing."""
    return np.asarray(min(now, arms["last_seen"].max(initial=NEVER)) - arms["last_seen"])


def served_arms(names: list[str], arms: Table, settings: ExperimentConfig, now: int) -> Bools:
    allowed, named = ~among(names, settings.disabled), among(names, named_arms(settings))
    if settings.arms:
        return allowed & named
    present = allowed & (arms["impressions"] > 0) & (_absences(arms, now) <= micros(settings.retire_after))
    proven = present & (arms["impressions"] >= PROBATION)
    return np.asarray((proven if proven.any() else present) | (allowed & named))


def listed_arms(names: list[str], arms: Table, settings: ExperimentConfig, now: int) -> Bools:
    """Which arms are still shown in the policy."""
    recent = _absences(arms, now) <= micros(settings.retire_after) + LISTED_AFTER_RETIRING
    return np.asarray(recent & (arms["last_seen"] > NEVER) | among(names, named_arms(settings)))


def room_for_arms(settings: ExperimentConfig | None) -> int:
    return len(settings.arms) + MAX_UNLISTED_ARMS if settings and settings.arms else MAX_ARMS


def survivors(names: list[str], impressions: Table, settings: ExperimentConfig | None, room: int) -> Bools:
    """Which arms to keep when there are too many. Only unnamed ones make way, the least shown first."""
    protected = among(names, named_arms(settings) if settings else ())
    # Among equals the newest stay, so that a real arm can still get in during a flood of invented ones.
    order = np.lexsort((np.arange(len(names)), impressions, protected))
    keep = protected.copy()
    keep[order[max(len(names) - room, 0) :]] = True
    return keep
