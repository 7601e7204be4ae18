"""Each arm's exact totals."""

from bandit_worker.columns.kernel import Ints, Row, Table, inlined, kernel
from bandit_worker.pipeline.formats.evidence import ANY_REWARD
from bandit_worker.pipeline.formats.shuffle import DISCOUNTED, KEPT, PER_UNIT


def total_events(arms: Table) -> int:
    return int(arms["impressions"].sum() + arms["clicks"].sum())


def counted_events(impressions: Table, clicks: Table) -> int:
    counts = ((impressions, "impressions"), (clicks, "clicks"))
    return sum(int(cells[name].sum(where=cells["flags"] & DISCOUNTED == 0)) for cells, name in counts)


@inlined
def _was_dropped(cell: Row, arm: Row) -> bool:
    """Whether the arm's past has been dropped since this cell's time, so there is nothing to take back."""
    return bool(cell["bucket"] + 1 << cell["level"] <= arm["first_seen"])


@inlined
def _has_come_back(cell: Row) -> bool:
    return bool(cell["flags"] & KEPT and cell["reward_code"] & PER_UNIT and cell["reward_code"] != ANY_REWARD)


@kernel
def set_keys(arms: Table, columns: Ints, keys: Ints) -> bool:
    """Returns whether all are tracked."""
    tracked = 0
    for index, column in enumerate(columns):
        if column >= 0:
            arms[column]["key"], tracked = keys[index], tracked + 1
    return tracked == len(columns)


@kernel
def add_totals(arms: Table, impressions: Table, shown: Ints, clicks: Table, clicked: Ints) -> None:
    for index, cell in enumerate(impressions):
        arm = arms[shown[index]]
        if cell["flags"] & DISCOUNTED:
            cell["impressions"] *= not _was_dropped(cell, arm)
            arm["discounted_impressions"] -= cell["impressions"]
            continue
        arm["impressions"] += cell["impressions"]
        arm["discounted_impressions"] += cell["impressions"] * _has_come_back(cell)
        arm["crossovers"] += cell["crossovers"]
        arm["first_seen"] = min(arm["first_seen"], cell["first"])
        arm["last_seen"] = max(arm["last_seen"], cell["last"])
    for index, click in enumerate(clicks):
        arm = arms[clicked[index]]
        if click["flags"] & DISCOUNTED:
            if _was_dropped(click, arm):
                click["clicks"] = click["corrections"] = click["size"] = click["size_before"] = 0
                click["reward"] = click["square"] = 0.0
            arm["discounted_reward"] -= click["reward"]
            continue
        arm["clicks"] += click["clicks"]
        arm["reward"] += click["reward"]
        arm["discounted_reward"] += click["reward"] * _has_come_back(click)
