"""The usual events in shapes that need more than a dotted path."""

from dataclasses import dataclass

import polars as pl

from benchmarks.rig import Rig
from benchmarks.throughput import HAND_LOOP, race
from benchmarks.workload import Workload, fill

_ITEMS = 5


@dataclass(frozen=True)
class KeyValueList(Workload):
    """As Google Analytics has it, with the id in the record's key."""

    def config(self, policy="adaptive"):
        return """[experiments.home-banner]
[fields.impression]
impression_id = "_key"
timestamp = "client_time || timestamp"
experiment = "params[?key=='experiment'].value | [0]"
arm = "params[?key=='variant'].value | [0]"
"""

    def _impression(self):
        pairs = (("experiment", "home-banner"), ("page", "/"), ("variant", "arm-%"))
        params = ",".join(f'{{"key":"{key}","value":"{value}"}}' for key, value in pairs)
        return fill('{"timestamp":%,"params":[' + params + "]}", "time", "arm")


@dataclass(frozen=True)
class SharedTopic(Workload):
    """Every second record on the impressions topic is not ours."""

    headers: tuple = (("ce_type", "track"),)

    def config(self, policy="adaptive"):
        where = "_headers.ce_type == 'track' && event == 'view' && !context.bot"
        return f'[experiments.home-banner]\n[fields.impression]\nwhere = "{where}"\n'

    @property
    def events(self):
        return super().events + self.impressions

    def _impression(self):
        return fill('{"event":"view",%', super()._impression().str.slice(1))

    def records(self):
        for stream, keys, values in super().records():
            if stream == "impressions":
                keys = [key for key in keys for _ in range(2)]
                values = [each for value in values for each in (value, value.replace("view", "page", 1))]
            yield stream, keys, values


@dataclass(frozen=True)
class Rankings(Workload):
    """Five impressions in each record."""

    def config(self, policy="adaptive"):
        return """[experiments.home-banner]
[fields.impression]
each = "items"
impression_id = ["request", "_item.slot"]
arm = "_item.id"
[fields.click]
impression_id = ["request", "slot"]
"""

    @property
    def events(self):
        return super().events - self.impressions + self.impressions // _ITEMS

    def records(self):
        places = {"request": fill("request-%", pl.col("number") // _ITEMS), "slot": pl.col("number") % _ITEMS}
        item = fill('{"id":"arm-%","slot":%}', "arm", "slot").str.join(",")
        lists = self.shown.with_columns(**places).group_by("request", maintain_order=True)
        shown = lists.agg(pl.col("time").first(), items=item)
        for stream, rows, value in (
            (
                "impressions",
                shown,
                fill('{"request":"%","timestamp":%,"items":[%]}', "request", "time", "items"),
            ),
            (
                "clicks",
                self.clicked.with_columns(**places),
                fill('{"request":"%","slot":%,"timestamp":%}', "request", "slot", "time"),
            ),
        ):
            yield stream, rows["request"].to_list(), rows.select(value).to_series().to_list()


SHAPES = {"key-value list": KeyValueList, "shared topic": SharedTopic, "rankings": Rankings}


def paths(rig: Rig) -> None:
    """JMESPath, `where` and `each`, against a hand loop that is written for each shape."""
    for name, shape in rig.chosen(SHAPES).items():
        race(rig, name, shape(1_500_000 if shape is SharedTopic else 3_000_000), HAND_LOOP, name)
