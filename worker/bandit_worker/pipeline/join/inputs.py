"""What a shard knows of each input partition, and the clocks that follow from it."""

from collections import defaultdict

import msgspec
import numpy as np

from bandit_worker.columns.kernel import Bools, Table, concatenate
from bandit_worker.core.units import FOREVER, NEVER, SECOND
from bandit_worker.pipeline.formats.checkpoint import INPUT, ShardPosition
from bandit_worker.pipeline.formats.inputs import PARTITION_BITS, InputTopic, all_inputs, topic_id_of
from bandit_worker.pipeline.formats.shuffle import Shuffle, metric_key


class Inputs:
    """An input's row stays for good, so a source that is removed and added again counts nothing twice."""

    def __init__(self, start: ShardPosition) -> None:
        self.table = table = start.inputs.copy()
        self.last_clicks = {metric: dict(times) for metric, times in start.last_clicks.items()}
        self._topics: tuple[InputTopic, ...] = ()
        self._is_listed: Bools = np.zeros(len(table), np.bool_)
        self._reward_topics: list[tuple[int, Bools, dict[str, int]]] = []

    def announce(self, topics: tuple[InputTopic, ...], parts: Table) -> None:
        """A partition holds the watermark back from the moment that anyone knows of it.

        A worker may be given a new one before its broker lists it.
        """
        known, read = set(self.table["input_id"].tolist()), parts["input_id"].tolist()
        if topics == self._topics and known.issuperset(read):
            return
        new = {*all_inputs(topics), *read} - known
        unread = np.array([(each, NEVER, -1, NEVER, NEVER, False) for each in new], INPUT)
        self._topics, self.table = topics, np.sort(concatenate([self.table, unread], INPUT), order="input_id")
        topic_ids = self.table["input_id"] >> PARTITION_BITS
        self._is_listed = np.isin(topic_ids, [each.id for each in topics])
        self._reward_topics = [
            (each.id, topic_ids == each.id, {name: metric_key(name) for name in each.metrics})
            for each in topics
            if each.metrics
        ]

    def unseen(self, message: Shuffle) -> Shuffle:
        """The message without the rows that were applied before."""
        ids, next_offsets = self.table["input_id"], self.table["next_offset"]
        if (message.parts["start"] >= next_offsets[ids.searchsorted(message.parts["input_id"])]).all():
            return message
        shown, clicked, invalid = (
            rows["offset"] >= next_offsets[ids.searchsorted(rows["input_id"])]
            for rows in (message.impressions, message.clicks, message.invalid)
        )
        firsts = dict(zip(ids.tolist(), next_offsets.tolist(), strict=True))
        return msgspec.structs.replace(
            message,
            impressions=message.impressions[shown],
            contexts=message.contexts[shown],
            clicks=message.clicks[clicked],
            invalid=message.invalid[invalid],
            early=[each for each in message.early if each.origin[1] >= firsts[each.origin[0]]],
            held_letters=[each for each in message.held_letters if each.offset >= firsts[each.input_id]],
        )

    def advance(self, parts: Table, last_clicks: Table) -> int:
        """Note a round, and return how many offsets it leaps over."""
        lost, places = 0, self.table["input_id"].searchsorted(parts["input_id"]).tolist()
        current = set[int]()  # the inputs for which this is no repeat of an old round
        for at, (input_id, start, end, watermark, *reported) in zip(places, parts.tolist(), strict=True):
            _, listed_at, next_offset, known, *latest = self.table[at].tolist()
            if 0 <= next_offset < start:
                lost += start - next_offset
            if end >= next_offset:
                latest = reported
                current.add(input_id)
            self.table[at] = (input_id, listed_at, max(next_offset, end), max(known, watermark), *latest)
        self.table["listed_at"][self._is_listed] = self.confirmed
        for input_id, metric, time, bound in last_clicks.tolist():
            if input_id in current:
                times = self.last_clicks.setdefault(metric, {})
                times[input_id] = max(min(times.get(input_id, NEVER), bound), time)
        return lost

    @property
    def is_input_complete(self) -> bool:
        return bool(self.table["is_complete"][self._is_listed].all())

    def watermark(self, lateness: int, outage: int) -> int:
        """In a rolling restart only some workers list a source. It is gone once none has for an `outage`."""
        slowest = int(self.table["watermark"][self.table["listed_at"] >= self.confirmed - outage].min())
        return (slowest - lateness) // SECOND * SECOND

    @property
    def confirmed(self) -> int:
        """The furthest that any partition has surely come."""
        return int(self.table["watermark"].max())

    @property
    def reached_time(self) -> int:
        """Up to which everything has surely been read."""
        behind = self.table["watermark"][self._is_listed & (self.table["is_complete"] == 0)]
        return int(behind.min(initial=self.confirmed))

    def max_event_time(self) -> int:
        """The present, by the last rows read. After a run of misdated ones it falls back."""
        return max(int(self.table["max_event_time"][self._is_listed].max()), self.confirmed)

    def click_clocks(self, lateness: int, outage: int) -> tuple[int, dict[str, int]]:
        """The time up to which clicks have arrived: of all metrics, and of each if there are several.

        A metric's stops while any topic that has had it is in an outage, since silence is not misses.
        """
        present, floor = self.max_event_time(), max(self.confirmed - outage, NEVER)
        ceiling = present + lateness if present > NEVER else FOREVER  # a partition's first rows are unchecked
        by_topic = defaultdict[str, list[int]](list)
        for topic_id, is_in_topic, metrics in self._reward_topics:
            inputs = self.table[is_in_topic]
            behind = inputs["watermark"][inputs["is_complete"] == 0].tolist()
            for name, metric in metrics.items():
                times = self.last_clicks.get(metric, {}).items()
                last = max((time for at, time in times if topic_id_of(at) == topic_id), default=NEVER)
                by_topic[name] += behind or ([max(min(last, ceiling), floor)] if last > NEVER else [])
        clocks = {name: min(times, default=floor) for name, times in by_topic.items()}
        return min(clocks.values(), default=floor), clocks if len(clocks) > 1 else {}
