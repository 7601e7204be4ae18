"""A peer: librdkafka, msgspec and a dict, feeding a regression for each of 80 arms, or one for a catalogue.

python contextual_loop.py SERVERS IMPRESSIONS_TOPIC CLICKS_TOPIC EVENTS MODEL [mabwiser|vw]

MODEL is `linear` or `logistic`, on 20 numbers, or `catalogue`.
An impression is learned from once, when its window closes or the input ends. The library defaults to the
fastest that has the model. MABWiser has no logistic one, so there `logistic` means its LinTS.
"""

import gc
import re
import struct
import subprocess
import sys
import time
from collections import deque
from resource import RUSAGE_CHILDREN, RUSAGE_SELF

import msgspec
import numpy as np
from confluent_kafka import Consumer
from consumer import from_the_start
from msgspec.structs import astuple
from outcome import print_outcome

WINDOW_MS, BATCH_ROWS = 600_000, 20_000
ARMS = {f"arm-{number}": number for number in range(80)}
FEATURES = [f"f{number}" for number in range(20)]
FASTEST = {"linear": "mabwiser", "logistic": "vw", "catalogue": "vw"}
pack_row = struct.Struct(f"{1 + len(FEATURES)}d").pack


class Clicked(msgspec.Struct, gc=False):
    impression_id: str
    timestamp: int


class Mabwiser:
    """Takes whole batches as arrays, which costs one matrix inversion for each arm and batch."""

    fields = (("context", msgspec.defstruct("Context", [(name, float) for name in FEATURES], gc=False)),)

    def __init__(self, model: str) -> None:
        from mabwiser.mab import MAB, LearningPolicy

        policy = LearningPolicy.LinUCB() if model == "linear" else LearningPolicy.LinTS()
        self._bandit, self._learned = MAB(list(ARMS.values()), policy), 0

    @staticmethod
    def row(shown) -> bytes:
        return pack_row(ARMS[shown.arm], *astuple(shown.context))

    def learn(self, rows: list[bytes], is_clicked: list[bool]) -> None:
        table = np.frombuffer(b"".join(rows)).reshape(len(rows), -1)
        self._bandit.partial_fit(table[:, 0].astype(np.int8), np.array(is_clicked, float), table[:, 1:])
        self._learned += len(rows)

    def finish(self) -> int:
        return self._learned


class VowpalWabbit:
    """Pipes text to the native driver, and so makes no Python call for each example.

    An arm is a namespace, so an example touches only that arm's weights. `--cb` would score all 80.
    """

    fields = (("context", msgspec.Raw),)  # without its punctuation, the JSON is already Vowpal Wabbit's text
    options = ()
    _SPACES = bytes.maketrans(b",{}", b"   ")

    def __init__(self, model: str) -> None:
        loss, self._labels = (
            ("squared", (b"0 ", b"1 ")) if model == "linear" else ("logistic", (b"-1 ", b"1 "))
        )
        command = [sys.executable, "-m", "vowpalwabbit", "--data", "/dev/stdin", "--loss_function", loss]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._driver = subprocess.Popen([*command, *self.options], **pipes, pipesize=1 << 20)
        if not any(line.startswith(b"loss") for line in self._driver.stdout):  # the last of its greeting
            sys.exit("Vowpal Wabbit did not start.")

    @staticmethod
    def row(shown) -> bytes:
        return b"|%b bias%b\n" % (shown.arm.encode(), shown.context)

    def learn(self, rows: list[bytes], is_clicked: list[bool]) -> None:
        text = b"".join([self._labels[click] + row for row, click in zip(rows, is_clicked, strict=True)])
        self._driver.stdin.write(text.translate(self._SPACES, b'"'))

    def finish(self) -> int:
        return int(re.search(rb"number of examples = (\d+)", self._driver.communicate()[0])[1])


class VowpalWabbitCatalogue(VowpalWabbit):
    """Crosses the visitor's features with the product's and its name. It learns only from the one shown."""

    fields = (*VowpalWabbit.fields, ("arm_features", msgspec.Raw))
    options = ("-q", "ua", "-b", "22")

    @staticmethod
    def row(shown) -> bytes:
        return b"|u %b|a %b%b\n" % (shown.context, shown.arm.encode(), shown.arm_features)


def join(
    consumer: Consumer, impressions_topic: str, events: int, learner: Mabwiser | VowpalWabbit
) -> tuple[int, int]:
    fields = [("impression_id", str), ("arm", str), ("timestamp", int), *learner.fields]
    as_shown = msgspec.json.Decoder(msgspec.defstruct("Shown", fields, gc=False)).decode
    as_clicked, as_row = msgspec.json.Decoder(Clicked).decode, learner.row
    row_of, by_age, clicked, rows, is_clicked = {}, deque(), set(), [], []
    clicks_read_to = {each.partition: 0 for each in consumer.assignment() if each.topic != impressions_topic}
    newest = clicks = 0
    while events > 0:
        batch = consumer.consume(min(events, 10_000), 0.05)
        events -= len(batch)
        for record in batch:
            if record.topic() != impressions_topic:
                click = as_clicked(record.value())
                clicked.add(click.impression_id)
                clicks_read_to[record.partition()] = click.timestamp
                continue
            shown = as_shown(record.value())
            if (key := shown.impression_id) not in row_of:
                row_of[key], newest = as_row(shown), shown.timestamp
                by_age.append((newest, key))
        cutoff = min(newest, *clicks_read_to.values()) - WINDOW_MS if events else float("inf")
        while by_age and by_age[0][0] < cutoff:
            key = by_age.popleft()[1]
            rows.append(row_of.pop(key))
            is_clicked.append(has_click := key in clicked)
            if has_click:
                clicked.remove(key)
                clicks += 1
            if len(rows) == BATCH_ROWS or not (events or by_age):
                learner.learn(rows, is_clicked)
                rows, is_clicked = [], []
    return learner.finish(), clicks


def main(
    servers: str, impressions_topic: str, clicks_topic: str, events: str, model: str, library: str = ""
) -> None:
    vw = VowpalWabbitCatalogue if model == "catalogue" else VowpalWabbit
    learner = {"mabwiser": Mabwiser, "vw": vw}[library or FASTEST[model]](model)
    gc.disable()
    consumer = from_the_start(servers, impressions_topic, clicks_topic)
    started_s = time.perf_counter()
    impressions, clicks = join(consumer, impressions_topic, int(events), learner)
    seconds = time.perf_counter() - started_s
    print_outcome(int(events), seconds, impressions, clicks, memory_of=[RUSAGE_SELF, RUSAGE_CHILDREN])
    consumer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
