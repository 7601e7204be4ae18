"""Groups evidence by experiment."""

from collections.abc import Iterator
from itertools import pairwise, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Ints, Table, concatenate, take_rows
from bandit_worker.columns.numbering import Numbering
from bandit_worker.pipeline.formats.evidence import CLICK_CELL, IMPRESSION_CELL, Evidence, Samples


class Cells(NamedTuple):
    """Evidence for one experiment. The cells' arms index `keys` and `names`."""

    keys: Ints
    names: list[str]
    impressions: Table
    impression_arms: Ints
    clicks: Table
    click_arms: Ints
    samples: Samples


def cells_by_experiment(
    inbox: list[Evidence], arm_names: dict[int, tuple[str, str]]
) -> Iterator[tuple[str | None, Cells]]:
    """In the order of their first clicks, and then the rest.

    Adds any new names to `arm_names`. Arms that nobody has a name for come under None.
    """
    impressions = concatenate([each.impressions for each in inbox], IMPRESSION_CELL)
    clicks = concatenate([each.clicks for each in inbox], CLICK_CELL)
    samples = Samples.merge([each.samples for each in inbox])
    numbering = Numbering()
    numbers = [numbering.number(table["arm"]) for table in (clicks, impressions, samples.rows)]
    keys = numbering.keys
    names: list[Any] = list(map(arm_names.get, keys.tolist()))
    if not all(names):
        for evidence in inbox:
            if not all(map(arm_names.__contains__, evidence.names.keys.tolist())):
                arm_names |= evidence.names.decode()
        names = list(map(arm_names.get, keys.tolist(), repeat((None, ""))))
    # With no Python step for each arm, of which a catalogue has many.
    experiments, arms = (list(map(itemgetter(part), names)) for part in (0, 1))
    members = {experiment: number for number, experiment in enumerate(dict.fromkeys(experiments))}
    group = np.fromiter(map(members.__getitem__, experiments), np.int64, len(keys))
    grouped = np.lexsort((keys, group))  # so that the order of new arms does not depend on the events'
    sizes = np.bincount(group, minlength=len(members))
    place = np.empty(len(keys), np.int64)
    place[grouped] = np.arange(len(keys)) - (sizes.cumsum() - sizes).repeat(sizes)

    def parts(arms: Ints) -> Iterator[tuple[Ints | slice, Ints]]:
        """For each experiment its rows, and their arms' places among its own."""
        if len(members) == 1:
            yield slice(None), place[arms]
            return
        groups = group[arms].astype(np.min_scalar_type(len(members)))  # numpy sorts small integers by radix
        order = np.argsort(groups, kind="stable")
        places, ends = place[arms[order]], np.bincount(groups, minlength=len(members)).cumsum().tolist()
        for start, end in pairwise([0, *ends]):
            yield order[start:end], places[start:end]

    spans = pairwise([0, *sizes.cumsum().tolist()])
    for experiment, (start, end), clicked, shown, sampled in zip(
        members, spans, *map(parts, numbers), strict=True
    ):
        indexes = grouped[start:end]
        if len((own := samples).rows):
            own = samples.take(sampled[0])
            own.rows = own.rows.copy()
            own.rows["arm"] = sampled[1]
        tables = (take_rows(impressions, shown[0]), shown[1], take_rows(clicks, clicked[0]), clicked[1])
        yield experiment, Cells(keys[indexes], list(map(arms.__getitem__, indexes.tolist())), *tables, own)
