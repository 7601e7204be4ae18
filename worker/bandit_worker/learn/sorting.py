"""Sorts evidence by experiment."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from bandit_worker.columns.kernel import Ints, Table, concatenate
from bandit_worker.formats.evidence import CLICK_CELL, IMPRESSION_CELL, Evidence, Samples
from bandit_worker.learn.experiment import Cells


def cells_by_experiment(
    inbox: list[Evidence], arm_names: dict[int, tuple[str, str]]
) -> Iterator[tuple[str | None, Cells]]:
    """Adds any new names to `arm_names`. Arms that nobody has a name for come under None."""
    impressions = concatenate([each.impressions for each in inbox], IMPRESSION_CELL)
    clicks = concatenate([each.clicks for each in inbox], CLICK_CELL)
    samples = Samples.merge([each.samples for each in inbox])
    keys = np.unique(np.concatenate([impressions["arm"], clicks["arm"]]))
    if not all(map(arm_names.__contains__, keys.tolist())):
        for evidence in inbox:
            if not all(map(arm_names.__contains__, evidence.names.keys.tolist())):
                arm_names |= evidence.names.decode()

    members: dict[str | None, list[int]] = defaultdict(list)
    names = [arm_names.get(key, (None, "")) for key in keys.tolist()]
    for index, (experiment, _) in enumerate(names):
        members[experiment].append(index)
    group, place = np.empty((2, len(keys)), np.int64)
    for number, indexes in enumerate(members.values()):
        group[indexes], place[indexes] = number, np.arange(len(indexes))

    def parts(table: Table) -> Iterator[tuple[Ints, Ints]]:
        """For each experiment its rows, and their arms' places among its own."""
        arms = keys.searchsorted(table["arm"])
        order = np.argsort(group[arms], kind="stable")
        for rows in np.split(order, group[arms[order]].searchsorted(np.arange(1, len(members)))):
            yield rows, place[arms[rows]]

    for (experiment, indexes), shown, clicked, sampled in zip(
        members.items(), parts(impressions), parts(clicks), parts(samples.rows), strict=False
    ):
        own = samples.take(sampled[0])
        own.rows["arm"] = sampled[1]
        tables = (impressions.take(shown[0]), shown[1], clicks.take(clicked[0]), clicked[1])
        yield experiment, Cells(keys[indexes], [names[index][1] for index in indexes], *tables, own)
