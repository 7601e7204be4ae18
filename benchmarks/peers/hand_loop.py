"""The peer: librdkafka, msgspec and a dict. It survives no restart, has no posterior and publishes nothing.

python hand_loop.py SERVERS IMPRESSIONS_TOPIC CLICKS_TOPIC RECORDS [JOB]

The jobs are in structs.py. Each is written out inside the loop, since a call for each record would slow it.
"""

import gc
import sys
import time
from collections import defaultdict, deque
from datetime import UTC, datetime, timedelta

import msgspec
from confluent_kafka import Consumer, Producer
from consumer import from_the_start
from outcome import print_outcome
from structs import STRUCTS

WINDOW_MS = 600_000


def join(
    consumer: Consumer, reject, impressions_topic: str, events: int, job: str, decoders
) -> tuple[int, int]:
    as_shown, as_clicked = decoders or (msgspec.json.Decoder(each).decode for each in STRUCTS[job])
    is_flat, has_params, is_shared = job in ("plain", "iso"), job == "key-value list", job == "shared topic"
    is_nested, has_items = job == "nested", job == "rankings"
    newest, window = (
        (datetime.now(UTC), timedelta(milliseconds=WINDOW_MS)) if job == "iso" else (0, WINDOW_MS)
    )
    arm_of, by_age, unmatched = {}, deque(), set()
    impressions, clicks = defaultdict(int), defaultdict(int)
    while events > 0:
        batch = consumer.consume(10_000, 0.05)
        events -= len(batch)
        for record in batch:
            if record.topic() != impressions_topic:
                clicked = as_clicked(record.value())
                if is_nested:
                    key = clicked.request.id
                elif has_items:
                    key = (clicked.request, clicked.slot)
                else:
                    key = clicked.impression_id.encode() if has_params else clicked.impression_id
                if (arm := arm_of.get(key)) is None:
                    unmatched.add(key)
                else:
                    clicks[arm] += 1
                continue
            try:
                shown = as_shown(record.value())
            except msgspec.DecodeError as error:
                reject(record, error)
                continue
            if is_flat:
                key, arm, newest = shown.impression_id, shown.arm, shown.timestamp
            elif has_params:
                for each in shown.params:
                    if each.key == "experiment":
                        experiment = each.value
                    elif each.key == "variant":
                        arm = each.value
                if not experiment:
                    continue
                key, newest = record.key(), shown.client_time or shown.timestamp
            elif is_nested:
                key, arm, newest = shown.request.id, shown.test.variant, shown.request.time
            elif is_shared:
                is_view = shown.event == "view" and not (shown.context and shown.context.bot)
                if not (is_view and ("ce_type", b"track") in record.headers()):
                    continue
                key, arm, newest = shown.impression_id, shown.arm, shown.timestamp
            elif has_items:  # the join again, since an inner loop would slow every other job
                request, newest = shown.request, shown.timestamp
                for each in shown.items:
                    if (key := (request, each.slot)) not in arm_of:
                        arm_of[key] = arm = each.id
                        by_age.append((newest, key))
                        impressions[arm] += 1
                        if key in unmatched:
                            unmatched.discard(key)
                            clicks[arm] += 1
                continue
            else:
                key, arm, newest = shown.impression_id, (shown.experiment, shown.arm), shown.timestamp
            if key not in arm_of:
                arm_of[key] = arm
                by_age.append((newest, key))
                impressions[arm] += 1
                if key in unmatched:
                    unmatched.discard(key)
                    clicks[arm] += 1
        cutoff = newest - window
        while by_age and by_age[0][0] < cutoff:
            del arm_of[by_age.popleft()[1]]
    return sum(impressions.values()), sum(clicks.values())


def main(
    servers: str, impressions_topic: str, clicks_topic: str, events: str, job: str = "plain", decoders=None
) -> None:
    gc.disable()
    producer = Producer({"bootstrap.servers": servers, "log_level": 3})

    def reject(record, error) -> None:
        letter = {"offset": record.offset(), "reason": str(error), "value": record.value()}
        producer.produce("hand-loop-dead-letters", msgspec.json.encode(letter))

    consumer = from_the_start(servers, impressions_topic, clicks_topic)
    started_s = time.perf_counter()
    impressions, clicks = join(consumer, reject, impressions_topic, int(events), job, decoders)
    producer.flush()
    print_outcome(int(events), time.perf_counter() - started_s, impressions, clicks)
    consumer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
