"""Where each input stands, and the round that will tell the shards."""

from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from bandit_worker.columns.kernel import Ints, Table
from bandit_worker.config import Config
from bandit_worker.core.units import FOREVER, NEVER, micros
from bandit_worker.pipeline.formats.inputs import InputTopic
from bandit_worker.pipeline.formats.shuffle import LAST_CLICK, PART, Rule, Rules, Shuffle, metric_key
from bandit_worker.pipeline.ingest.records import Rows
from bandit_worker.pipeline.ingest.round import Round
from bandit_worker.pipeline.ingest.watermark import NO_TIMES, PartitionWatermark


@dataclass
class Cursor:
    """Where one input stands, counting the rows that are still in the outbox."""

    offset: int = 0
    watermark: PartitionWatermark = field(default_factory=PartitionWatermark)
    is_complete: bool = False
    unconfirmed: Ints = field(default_factory=lambda: NO_TIMES)
    """Not stored, since without them a jump only waits for more rows."""

    def part(self, input_id: int, start: int) -> tuple[int, ...]:
        watermark = self.watermark
        return (
            input_id,
            start,
            self.offset,
            watermark.time,
            watermark.max_event_time,
            self.is_complete,
        )


def _rules(config: Config) -> Rules:
    return {name: Rule.of(each) for name, each in config.experiments.items()}


class Outbox:
    def __init__(self, cursors: dict[int, Cursor], config: Config, shards: int = 1) -> None:
        self.configure(config)
        self._announced: Config | None = None
        self._last_clicks: dict[tuple[int, int], tuple[int, int]] = {}
        self.cursors, self._shards, self.round = cursors, shards, Round(shards)
        self._starts = {input_id: cursor.offset for input_id, cursor in cursors.items()}
        self._highest = max((cursor.watermark.time for cursor in cursors.values()), default=NEVER)

    def __bool__(self) -> bool:
        """Whether the shards have anything to be told."""
        return bool(self._starts) or (bool(self.cursors) and self._announced is not self.config)

    def configure(self, config: Config) -> None:
        self.config, self._metrics = config, np.array(list(map(metric_key, config.reward_metrics)))

    def follow(self, input_ids: list[int]) -> None:
        """From now on these are the inputs. Call it between rounds."""
        self.cursors = {each: self.cursors.get(each) or Cursor() for each in input_ids}
        self._starts = {input_id: cursor.offset for input_id, cursor in self.cursors.items()}

    def add(self, input_id: int, rows: Rows, end: int, now: int = FOREVER) -> None:
        """Take the rows from the input's records before offset `end`. Live ones come with the wall clock."""
        cursor = self.cursors[input_id]
        self._starts.setdefault(input_id, cursor.offset)
        cursor.offset, cursor.is_complete = end, False
        cursor.watermark = cursor.watermark.after(
            rows, micros(self.config.allowed_lateness), self._highest, now
        )
        cursor.unconfirmed = cursor.watermark.unconfirmed(cursor.unconfirmed, rows)
        self._highest = max(self._highest, cursor.watermark.time)
        self.round.add(rows)
        if len(rows.clicks):
            self._note_clicks(input_id, rows.clicks, cursor.watermark.click_bound)

    def _note_clicks(self, input_id: int, clicks: Table, bound: int) -> None:
        metrics, times = clicks["metric"], clicks["time"]
        for metric in (
            metrics[:1] if (metrics == metrics[0]).all() else np.intersect1d(metrics, self._metrics)
        ):
            key, last = (input_id, int(metric)), int(times.max(where=metrics == metric, initial=NEVER))
            if metric in self._metrics:
                self._last_clicks[key] = min(max(last, self._last_clicks.get(key, (NEVER,))[0]), bound), bound

    def note_end(self, input_id: int, least_watermark: int = NEVER) -> None:
        """The input has been read to its end, so it may hold the others back only so far."""
        cursor = self.cursors[input_id]
        if len(cursor.unconfirmed):
            lateness = micros(self.config.allowed_lateness)
            cursor.watermark = cursor.watermark.reconsidered(cursor.unconfirmed, lateness, self._highest)
        watermark = cursor.watermark.at_end(least_watermark)
        if not cursor.is_complete or watermark != cursor.watermark:
            self._starts.setdefault(input_id, cursor.offset)
            cursor.is_complete, cursor.watermark = True, watermark
            self._highest = max(self._highest, watermark.time)

    def keep_up(self, input_id: int, least_watermark: int) -> None:
        """The input may hold the others back only so far, though it has more to read."""
        cursor = self.cursors[input_id]
        if least_watermark > cursor.watermark.time:
            self._starts.setdefault(input_id, cursor.offset)
            cursor.watermark = replace(cursor.watermark, time=least_watermark)

    def highest_watermark(self) -> int:
        return self._highest

    def take_round(self, topics: tuple[InputTopic, ...]) -> list[Shuffle]:
        parts = np.array(
            [self.cursors[input_id].part(input_id, start) for input_id, start in self._starts.items()], PART
        )
        limits = (micros(self.config.allowed_lateness), micros(self.config.max_outage))
        rules = None if self._announced is self.config else _rules(self.config)
        last_clicks = np.array([(*key, *each) for key, each in self._last_clicks.items()], LAST_CLICK)
        messages, self._announced = (
            list(self.round.messages(topics, *limits, parts, last_clicks, rules)),
            self.config,
        )
        self.round, self._starts, self._last_clicks = Round(self._shards), {}, {}
        return messages
