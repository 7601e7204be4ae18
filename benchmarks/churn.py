"""What a worker holds while experiments come and go."""

import json
import re
from urllib.request import urlopen

from bandit_worker.log.ports import Partition
from benchmarks.rig import Group, Rig
from benchmarks.workload import START_MS

TEMPLATE = '[experiments."article-*"]\narchive_after = "4h"\n'
_WAVES, _WAVES_PER_LINE, _HOUR_MS = 100, 10, 3_600_000
_IMPRESSIONS, _ARMS, _CLICKS = 30, 5, 2


def wave(number: int, experiments: int) -> tuple[list[dict], list[dict]]:
    """The impressions and clicks of one hour, all of experiments that have no others."""
    count = experiments * _IMPRESSIONS
    shown = [
        {
            "impression_id": f"{number}-{n}",
            "experiment": f"article-{number}-{n % experiments}",
            "arm": f"headline {n // experiments % _ARMS}",
            "timestamp": START_MS + number * _HOUR_MS + n * _HOUR_MS // count,
        }
        for n in range(count)
    ]
    clicked = shown[-experiments * _CLICKS :]
    return shown, [{key: each[key] for key in ("impression_id", "timestamp")} for each in clicked]


def churn(rig: Rig) -> None:
    """100,000 experiments come and go, 1,000 in each hour of event time. It takes up to 20 minutes."""
    experiments, producer, counts = max(int(1000 * rig.scale), 1), rig.producer(), [0, 0]
    with rig.topics(partitions=1) as topics, rig.group(topics, TEMPLATE) as group:
        group.start()
        print("  started   RSS MiB  snapshot KiB    series  policy keys")
        for number in range(_WAVES):
            for at, (topic, events) in enumerate(
                zip(topics.values(), wave(number, experiments), strict=True)
            ):
                for event in events:
                    producer.produce(topic, json.dumps(event))
                counts[at] += len(events)
            producer.flush()
            group.wait_for_counts(*counts, 0)
            if (number + 1) % _WAVES_PER_LINE == 0:
                print(
                    f"{(number + 1) * experiments:9,} {group.mib()[0]:9,.0f}",
                    f"{_snapshot_bytes(rig, group) >> 10:13,}",
                    f"{_series(group):9,} {len(group.policies()):12,}",
                    flush=True,
                )


def _snapshot_bytes(rig: Rig, group: Group) -> int:
    return sum(len(each.value) for each in rig.store.read(Partition(group.kafka.snapshots_topic, 0), 0))


def _series(group: Group) -> int:
    with urlopen(re.search(r"metrics are at (\S+/metrics)", group.log.read_text())[1]) as page:
        return sum(not line.startswith(b"#") for line in page)
