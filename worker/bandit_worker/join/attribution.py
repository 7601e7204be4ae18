"""The attribution rules, applied to a shard's memory."""

import numpy as np

from bandit_worker.columns.hashing import scramble
from bandit_worker.columns.kernel import Ints, Row, Table, inlined, kernel
from bandit_worker.columns.memory import prefetch
from bandit_worker.formats.evidence import bucket_level, delay_bin
from bandit_worker.formats.outcomes import ACCEPTED, DUPLICATE, INVALID, LATE, ORPHAN, WAITING
from bandit_worker.formats.shuffle import BERNOULLI, GAUSSIAN
from bandit_worker.join.memory import (
    CLICKED,
    HOLDOUT,
    LOOK_AHEAD,
    NOTE,
    REWARD_BITS,
    Slots,
    find,
    find_or_add,
    home_slot,
    index_mask,
)
from bandit_worker.units import MILLISECOND, MINUTE, SECOND

EARLY = 2 * MINUTE
"""How long before its impression a click may be, since two producers' clocks differ."""

NOTES_PER_CLICK = 2
_REWARD_SO_FAR = 0x5EED


@kernel
def watermark_seconds(watermark: int) -> int:
    """An entry is live while its `expiry_s` is at least this. One that was never filled has 0."""
    return max(watermark // SECOND, 1)


@inlined
def _start_cell(cell: Row, impression: Row) -> None:
    level = bucket_level(impression["window_ms"] * MILLISECOND)
    cell["arm"], cell["position"] = impression["arm"], impression["position"]
    cell["holdout"] = impression["flags"] & HOLDOUT != 0
    cell["level"], cell["bucket"] = level, impression["time"] >> level


@kernel
def admit_impressions(
    entries: Table,
    slots: Slots,
    used: int,
    watermark: int,
    rows: Table,
    outcomes: Ints,
    cells: Table,
    places: Ints,
) -> int:
    """Give each row its outcome, and each accepted one a cell and its impression's place. Returns `used`."""
    mask, live_from, accepted = index_mask(entries), watermark_seconds(watermark), 0
    for index in range(len(rows)):
        prefetch(slots, home_slot(slots, rows[min(index + LOOK_AHEAD, len(rows) - 1)]["id_low"]))
        row = rows[index]
        if row["time"] < watermark:
            outcomes[index] = LATE
            continue
        at, used = find_or_add(entries, slots, mask, used, row["id_low"], row["id_high"])
        entry = entries[at]
        is_repeat = entry["expiry_s"] >= live_from
        # A repeat keeps its id alive. Otherwise a replay that starts among a run of repeats would
        # never fall into step with the original.
        entry["expiry_s"] = max(entry["expiry_s"], (row["time"] + row["window"] + EARLY) // SECOND)
        if is_repeat:
            outcomes[index] = DUPLICATE
            continue
        outcomes[index] = ACCEPTED
        entry["arm"], entry["time"], entry["position"] = row["arm"], row["time"], row["position"]
        entry["window_ms"] = row["window"] // MILLISECOND
        entry["flags"] = row["reward_code"] | (HOLDOUT if row["holdout"] else 0)
        cell = cells[accepted]
        _start_cell(cell, entry)
        cell["policy_version"] = row["policy_version"]
        cell["first"], cell["last"], cell["impressions"] = row["time"], row["time"], 1
        places[accepted] = at
        accepted += 1
    return used


@inlined
def _note(
    entries: Table, slots: Slots, mask: int, used: int, live_from: int, impression: Row, subject: int
) -> tuple[int, int, bool]:
    """The impression's note on `subject`, the number of entries used, and whether the note is new."""
    id_low = scramble(impression["id_low"] + scramble(subject))
    at, used = find_or_add(entries, slots, mask, used, id_low, impression["id_high"])
    note = entries[at]
    if note["expiry_s"] >= live_from:
        return at, used, False
    note["expiry_s"] = (impression["time"] + impression["window_ms"] * MILLISECOND + EARLY) // SECOND
    note["arm"], note["time"], note["flags"] = impression["id_low"], 0, NOTE
    return at, used, True


@inlined
def _objection(impression: Row, click: Row) -> int:
    if click["reward"] < 0 and impression["flags"] & REWARD_BITS != GAUSSIAN:
        return INVALID
    if not -EARLY <= click["time"] - impression["time"] <= impression["window_ms"] * MILLISECOND:
        return ORPHAN
    return ACCEPTED


@kernel
def credit_clicks(
    entries: Table,
    slots: Slots,
    used: int,
    watermark: int,
    rows: Table,
    outcomes: Ints,
    cells: Table,
    places: Ints,
) -> int:
    """As `admit_impressions`, for the rows whose outcome is WAITING. Those with no impression stay so."""
    mask, live_from, accepted = index_mask(entries), watermark_seconds(watermark), 0
    for index in range(len(rows)):
        click = rows[index]
        at, _ = find(entries, slots, mask, click["id_low"], click["id_high"])
        if outcomes[index] != WAITING or at < 0 or entries[at]["expiry_s"] < live_from:
            continue
        impression, reward = entries[at], click["reward"]
        outcomes[index] = _objection(impression, click)
        if outcomes[index] != ACCEPTED:
            continue
        is_bernoulli = impression["flags"] & REWARD_BITS == BERNOULLI
        is_success = is_bernoulli and reward > 0
        is_new = not (is_success and impression["flags"] & CLICKED)
        if is_new and (click["click_id"] or not is_success):
            identity = click["click_id"] or scramble(click["time"]) ^ int(np.float64(reward).view(np.int64))
            _, used, is_new = _note(entries, slots, mask, used, live_from, impression, identity)
        if not is_new:
            outcomes[index] = DUPLICATE
            continue
        before = 0.0
        if is_success:
            impression["flags"] |= CLICKED
            reward = 1.0
        elif not is_bernoulli:
            total, used, _ = _note(entries, slots, mask, used, live_from, impression, _REWARD_SO_FAR)
            before = np.int64(entries[total]["time"]).view(np.float64)
            entries[total]["time"] = np.float64(before + reward).view(np.int64)
        cell = cells[accepted]
        _start_cell(cell, impression)
        cell["delay_bin"], cell["clicks"] = delay_bin(click["time"] - impression["time"]), 1
        cell["reward"], cell["square"] = reward, reward * (2 * before + reward)
        places[accepted] = at
        accepted += 1
    return used
