"""Which arms an experiment tracks, and which of them may be served."""

from collections.abc import Collection
from typing import get_args

import numpy as np

from bandit_worker.columns.kernel import Bools, Floats, Ints, Table
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.limits import MAX_ARMS, MAX_UNLISTED_ARMS
from bandit_worker.core.units import DAY, FOREVER, NEVER, micros
from bandit_worker.messages.policy import ArmStatus
from bandit_worker.pipeline.formats.snapshot import ARM
from bandit_worker.pipeline.learn.epochs import extents

MIN_IMPRESSIONS_TO_SERVE = 20
"""For a discovered arm, so that a typo never wins traffic."""
LISTED_AFTER_RETIRING = 30 * DAY
STATUSES: tuple[ArmStatus, ...] = get_args(ArmStatus)
SERVING, NEW, DISABLED, UNLISTED, RETIRED, STOPPED = range(6)
UNSEEN_ARM = np.array([(0, 0, 0, FOREVER, NEVER, NEVER, 0, 0, 0.0, 0.0)], ARM)
OTHERS = ""
"""The column of a catalogue's arms that are not listed. No arm has this name."""
OTHERS_KEY = -1


def among(names: list[str], chosen: Collection[str]) -> Bools:
    if not chosen:
        return np.zeros(len(names), np.bool_)
    return np.fromiter(map(set(chosen).__contains__, names), np.bool_, len(names))


def named_arms(settings: ExperimentConfig) -> tuple[str, ...]:
    """The arms that the config wants served, whether or not they have been seen."""
    return settings.arms or tuple(dict.fromkeys(filter(None, (*settings.pinned, settings.control))))


def known_arms(settings: ExperimentConfig) -> tuple[str, ...]:
    """Those that the policy always lists. A selector would explore a disabled arm that it was not told of."""
    return settings.arms or tuple(dict.fromkeys((*named_arms(settings), *settings.disabled)))


def were_live(arms: Table, times: Ints) -> Bools:
    """[time, arm]"""
    return np.asarray((arms["first_seen"] <= times[:, None]) & (times[:, None] <= arms["served_until"]))


def while_offered(arms: Table, settings: ExperimentConfig) -> Table:
    """The application may have stopped offering a discovered arm long before it retires."""
    arms = arms.copy()
    if not settings.arms:
        arms["served_until"] = np.minimum(arms["served_until"], arms["last_seen"])
    return arms


def absences(arms: Table, epochs: Table, now: int, settings: ExperimentConfig) -> Floats:
    """How long the experiment has had traffic without each arm. Too short to matter may be 0.

    A pause of the whole experiment counts for little, or the first impressions after it would retire
    every other arm.
    """
    last_seen = arms["last_seen"]
    if not len(epochs) or now - last_seen.min(where=last_seen > NEVER, initial=now) <= micros(
        settings.retire_after
    ):
        return np.zeros(len(arms))
    times = np.minimum(np.column_stack(extents(epochs)).ravel(), now)
    steps = np.diff(times, prepend=times[0])
    steps[::2] = np.minimum(steps[::2], micros(settings.retire_after) // 2)
    return np.asarray(steps.sum() - np.interp(arms["last_seen"], times, steps.cumsum()))


def statuses(
    names: list[str], arms: Table, absent: Floats, settings: ExperimentConfig, stopped: Collection[str]
) -> Ints:
    """Each arm's place in `STATUSES`."""
    is_disabled, is_named = among(names, settings.disabled), among(names, named_arms(settings))
    if settings.arms:
        found = np.where(is_named, SERVING, UNLISTED)
    else:
        is_retired = absent > micros(settings.retire_after)
        is_present = ~is_disabled & ~is_retired & (arms["impressions"] > 0) & (arms["key"] != OTHERS_KEY)
        is_proven = is_present & (arms["impressions"] >= MIN_IMPRESSIONS_TO_SERVE)
        # An arm that is served stays so. Otherwise the first to be proven would lock the others out.
        is_served = (
            is_proven | is_present & (arms["served_until"] == FOREVER) if is_proven.any() else is_present
        )
        found = np.where(is_served | is_named, SERVING, np.where(is_retired, RETIRED, NEW))
    found[arms["key"] == OTHERS_KEY] = UNLISTED
    if stopped:
        found[among(names, stopped) & (found != UNLISTED)] = STOPPED
    return np.where(is_disabled, DISABLED, found)


def new_arm_share(arms: int, settings: ExperimentConfig, stopped: Collection[str]) -> float | None:
    """An experiment that is full could learn nothing of one more arm, so that gets only the floor."""
    if settings.arms:
        return None
    pinned = sum(
        weight for name, weight in settings.pinned.items() if name not in (*settings.disabled, *stopped)
    )
    return max(1 - pinned, 0.0) if arms < settings.most_arms else 0.0


def listed_arms(
    names: list[str], arms: Table, absent: Floats, settings: ExperimentConfig, stopped: Collection[str]
) -> Bools:
    """Which arms are still shown in the policy. A stopped one would otherwise be explored as a new one."""
    recent = absent <= micros(settings.retire_after) + LISTED_AFTER_RETIRING
    is_named = among(names, (*known_arms(settings), *stopped)) | (arms["key"] == OTHERS_KEY)
    return np.asarray(recent & (arms["last_seen"] > NEVER) | is_named)


def room_for_arms(settings: ExperimentConfig | None) -> int:
    if settings is None:
        return MAX_ARMS
    most = settings.most_arms
    return len(settings.arms) + min(MAX_UNLISTED_ARMS, most) if settings.arms else most


def retained_arms(
    names: list[str],
    impressions: Table,
    settings: ExperimentConfig | None,
    room: int,
    stopped: Collection[str],
) -> Bools:
    """Which arms to keep when there are too many. Only unnamed ones are evicted, the least shown first."""
    protected = among(names, (*(known_arms(settings) if settings else ()), *stopped))
    # Among equals the newest stay, so that a real arm can still get in during a flood of invented ones.
    order = np.lexsort((np.arange(len(names)), impressions, protected))
    keep = protected.copy()
    keep[order[max(len(names) - room, 0) :]] = True
    return keep
