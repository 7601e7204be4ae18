"""The attribution rules, applied to a shard's memory."""

import numpy as np
from numba.extending import register_jitable

from bandit_worker.columns.hashing import scramble
from bandit_worker.columns.kernel import Bools, Ints, Row, Table, inlined, kernel
from bandit_worker.columns.memory import prefetch
from bandit_worker.core.outcomes import ACCEPTED, DUPLICATE, INVALID, LATE, ORPHAN, SKIPPED, WAITING
from bandit_worker.core.units import MINUTE, SECOND
from bandit_worker.pipeline.formats.checkpoint import REFERENCE_BITS
from bandit_worker.pipeline.formats.evidence import NO_DELAY, bucket_level, delay_bin, size_class
from bandit_worker.pipeline.formats.shuffle import BERNOULLI, KIND_BITS, METRIC_BITS
from bandit_worker.pipeline.join.entries import (
    BLANK,
    CLICKED,
    DEDUP,
    LOOK_AHEAD,
    UNSAVED,
    Slots,
    find,
    find_or_add,
    home_slot,
    index_mask,
)

EARLY = 2 * MINUTE
"""How long before its impression a click may be, since two producers' clocks differ."""

DEDUP_ENTRIES_PER_CLICK, CELLS_PER_CLICK = 4, 2
# The keys of the dedup entries that sum an impression's rewards, and that tell a watched metric's success.
_TOTAL, _SUCCESS = 0x5EED, 0x5EEE
_UNWANTED = -1
_ROUNDING = 1e-12


@kernel
def watermark_seconds(watermark: int) -> int:
    """An entry is live while its `expiry_s` is at least this. One that was never filled has 0."""
    return max(watermark // SECOND, 1)


@inlined
def expiry_seconds(time: int, window: int) -> int:
    return (time + window + EARLY) // SECOND


@inlined
def start_cell(cell: Row, placement: Row, time: int) -> None:
    level = bucket_level(placement["window"])
    cell["arm"], cell["position"] = placement["arm"], placement["position"]
    cell["reward_code"] = placement["reward_code"]
    cell["flags"], cell["level"], cell["bucket"] = placement["flags"], level, time >> level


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
    placement_numbers: Ints,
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
        # A repeat keeps its id alive, so that a run of them counts once however long it is.
        entry["expiry_s"] = max(entry["expiry_s"], expiry_seconds(row["time"], row["window"]))
        if is_repeat:
            outcomes[index] = DUPLICATE
            entry["tagged"] |= UNSAVED
            continue
        outcomes[index] = ACCEPTED
        entry["time"], entry["tagged"] = row["time"], placement_numbers[index] | UNSAVED
        cell = cells[accepted]
        start_cell(cell, row, row["time"])
        cell["policy_version"] = row["policy_version"]
        cell["first"], cell["last"], cell["impressions"], cell["crossovers"] = row["time"], row["time"], 1, 0
        places[accepted] = at
        accepted += 1
    return used


@inlined
def _dedup_entry(
    entries: Table,
    slots: Slots,
    mask: int,
    used: int,
    live_from: int,
    impression: Row,
    window: int,
    key: int,
) -> tuple[int, int, bool]:
    """The impression's dedup entry for `key`, the number of entries used, and whether it is new."""
    id_low = scramble(impression["id_low"] + scramble(key))
    at, used = find_or_add(entries, slots, mask, used, id_low, impression["id_high"])
    entry = entries[at]
    if entry["expiry_s"] >= live_from and entry["time"] != BLANK:
        return at, used, False
    entry["expiry_s"] = max(entry["expiry_s"], expiry_seconds(impression["time"], window))
    entry["time"], entry["tagged"] = 0, DEDUP | UNSAVED | impression["id_low"] & REFERENCE_BITS
    return at, used, True


@register_jitable  # type: ignore[untyped-decorator]
def is_in_window(delay: Ints, window: Ints) -> Bools:
    """In a kernel it takes single numbers."""
    is_inside: Bools = (delay >= -EARLY) & (delay <= window)
    return is_inside


@inlined
def _reward_code(placement: Row, metric: int, watched: Table) -> int:
    if metric == placement["reward_code"] & METRIC_BITS:
        return int(placement["reward_code"])
    for each in watched:
        if each["watch"] == placement["watch"] and each["reward_code"] & METRIC_BITS == metric:
            return int(each["reward_code"])
    return _UNWANTED


@inlined
def _eligibility(impression: Row, placement: Row, click: Row, code: int) -> int:
    if code == _UNWANTED:
        return SKIPPED
    if click["refused_by"] >> (code & KIND_BITS) & 1:
        return INVALID
    return ACCEPTED if is_in_window(click["time"] - impression["time"], placement["window"]) else ORPHAN


@inlined
def _fill_cell(
    cell: Row, placement: Row, code: int, time: int, delay: int, is_new: bool, before: float, change: float
) -> None:
    start_cell(cell, placement, time)
    cell["reward_code"], cell["is_watched"] = code, code != placement["reward_code"]
    cell["delay_bin"], cell["clicks"], cell["corrections"] = delay, is_new, not is_new
    before *= change != 0  # a reward of nothing moves its impression to no other class
    cell["size_before"], cell["size"] = size_class(before), size_class(before + change)
    cell["reward"], cell["square"] = change, change * (2 * before + change)
    cell["before"], cell["square_before"] = before, before * before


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
    placements: Table,
    watched: Table,
    cell_rows: Ints,
    is_version_1: bool,
) -> tuple[int, int]:
    """Decide the rows whose outcome is WAITING. Those with no impression stay so.

    Each row gets its impression's place or -1, and each cell its row. Returns `used` and the cells' count.
    Of the copies of a `click_id` the first is ACCEPTED, and the latest gives the amount.
    """
    mask, live_from, filled = index_mask(entries), watermark_seconds(watermark), 0
    for index in range(len(rows)):
        prefetch(slots, home_slot(slots, rows[min(index + LOOK_AHEAD, len(rows) - 1)]["id_low"]))
        click, places[index] = rows[index], -1
        at, _ = find(entries, slots, mask, click["id_low"], click["id_high"])
        if outcomes[index] != WAITING or at < 0 or entries[at]["expiry_s"] < live_from:
            continue
        impression, amount, click_id, places[index] = entries[at], click["reward"], click["click_id"], at
        placement = placements[impression["tagged"] & REFERENCE_BITS]
        code, window = _reward_code(placement, click["metric"], watched), placement["window"]
        outcomes[index] = _eligibility(impression, placement, click, code)
        if outcomes[index] != ACCEPTED:
            continue
        is_bernoulli, flagged, salt = code & KIND_BITS == BERNOULLI, impression, 0
        if code != placement["reward_code"]:  # each watched metric has dedup entries of its own
            salt = scramble(code + 1)
            if is_bernoulli:
                at, used, _ = _dedup_entry(
                    entries, slots, mask, used, live_from, impression, window, _SUCCESS + salt
                )
                flagged = entries[at]
        is_success, was_clicked = is_bernoulli and amount > 0, flagged["tagged"] & CLICKED != 0
        amount, replaced, is_new = 1.0 if is_success else amount, 0.0, True
        outcomes[index] = DUPLICATE
        if is_version_1 and is_success and was_clicked:
            continue

        # 1. Whether the click is new, and if not, what amount it replaces.
        if click_id or not is_success:
            identity = click_id or scramble(click["time"]) ^ int(np.float64(amount).view(np.int64))
            at, used, is_new = _dedup_entry(
                entries, slots, mask, used, live_from, impression, window, identity + salt
            )
            seen = entries[at]  # its time is the first that would correct it, or 0 if none can
            if not is_new and (is_version_1 or not 0 < seen["time"] <= click["time"]):
                continue
            if click_id:
                seen["time"], replaced = click["time"] + 1, 1.0 * (seen["tagged"] & CLICKED != 0)
                seen["tagged"] = seen["tagged"] & ~CLICKED | CLICKED * is_success | UNSAVED
            if click_id and not is_bernoulli:
                at, used, _ = _dedup_entry(
                    entries, slots, mask, used, live_from, impression, window, ~click_id + salt
                )
                replaced, entries[at]["amount"] = entries[at]["amount"], amount
                entries[at]["tagged"] |= UNSAVED
            if not is_new and amount == replaced:
                continue

        # 2. The impression's whole reward. A bernoulli one counts further successes, since one may be undone.
        before = replaced
        if not is_bernoulli or (was_clicked and amount != replaced):
            at, used, _ = _dedup_entry(
                entries, slots, mask, used, live_from, impression, window, _TOTAL + salt
            )
            total = entries[at]
            total["tagged"] |= UNSAVED
            if not is_bernoulli:
                before = total["amount"]
                if abs(before - replaced) < _ROUNDING * abs(replaced):
                    replaced = before
                total["amount"] = before - replaced + amount
            elif is_success or total["amount"]:
                total["amount"] += amount - replaced
                continue
        if is_bernoulli and amount != replaced:
            flagged["tagged"] = flagged["tagged"] ^ CLICKED | UNSAVED

        # 3. Two steps and not their difference, so that a huge amount leaves no rounding error behind.
        outcomes[index] = ACCEPTED if is_new else DUPLICATE
        delay = NO_DELAY if replaced else delay_bin(click["time"] - impression["time"])
        if replaced:
            _fill_cell(cells[filled], placement, code, impression["time"], delay, False, before, -replaced)
            cell_rows[filled], filled = index, filled + 1
        if is_new or amount:
            _fill_cell(
                cells[filled], placement, code, impression["time"], delay, is_new, before - replaced, amount
            )
            cell_rows[filled], filled = index, filled + 1
    return used, filled
