"""What workers take: CPU as more are added, and memory."""

import time

from benchmarks.live import Traffic
from benchmarks.rig import CORES, Rig, spread
from benchmarks.workload import Workload

_BACKLOG = Workload(batches="lz4")
_LIVE = Workload(1_500_000, per_second=300_000, mean_delay_ms=1000)
_PENDING = Workload(10_000_000, per_second=20_000, batches="lz4")
_SETTLE_S, _IDLE_S = 3, 20


def scaling(rig: Rig) -> None:
    """The same events through one worker and through four: as a backlog, and live."""
    for name, workload in (("a backlog", _BACKLOG), (f"{_LIVE.per_second:,} a second", _LIVE)):
        traffic = Traffic(rig.sized(workload)) if workload is _LIVE else None
        workload = rig.sized(workload)
        runs = [
            [_share_out(rig, workload, workers, traffic) for workers in (1, 4)] for _ in range(rig.rounds)
        ]
        one, four = ([sum(pair[side][0]) / workload.events * 1e9 for pair in runs] for side in (0, 1))
        growth = [many / few - 1 for few, many in zip(one, four, strict=True)]
        print(
            f"{name}: ns of CPU for each event {spread(one, ',.0f')} and {spread(four, ',.0f')}, "
            f"{spread(growth, '+.0%')}"
        )
        seconds, sizes = runs[-1][1]
        shares = [each / sum(seconds) for each in seconds]
        print(f"  each of four: {spread(shares, '.0%')} of the CPU, {spread(sizes, '.0f')} MiB", flush=True)


def _share_out(
    rig: Rig, workload: Workload, workers: int, traffic: Traffic | None
) -> tuple[list[float], list[float]]:
    """Each worker's CPU seconds from the first event on, and its memory at the end."""
    with rig.topics(workload.partitions) as topics, rig.group(topics, workload.config()) as group:
        group.start(workers, CORES)
        group.wait_for_counts(0, 0, 0)
        if traffic:
            before = group.cpu_seconds()
            list(traffic.send(group.kafka))
        else:  # in a transaction, so that workers who have their partitions get it all at once
            producer = rig.producer(
                workload.batches, {"transactional.id": group.kafka.group, "transaction.timeout.ms": 600_000}
            )
            producer.init_transactions()
            producer.begin_transaction()
            rig.load(workload, topics, producer)
            before = group.cpu_seconds()
            producer.commit_transaction()
        group.wait_for_counts(*workload.counts)
        used = [after - each for after, each in zip(group.cpu_seconds(), before, strict=True)]
        group.check_totals(workload)
        return used, group.mib()


def memory(rig: Rig) -> None:
    """An idle worker, and one with ten million pending impressions."""
    workload = rig.sized(_PENDING)
    with rig.topics() as topics, rig.group(topics, workload.config()) as group:
        group.start()
        time.sleep(_SETTLE_S)
        (before,) = group.cpu_seconds()
        time.sleep(idle_s := max(_IDLE_S * rig.scale, 1))
        (idle_mib,), (after,) = group.mib(), group.cpu_seconds()
        print(f"idle: {idle_mib:.0f} MiB and {(after - before) / idle_s:.1%} of a core")
        rig.load(workload, topics)
        group.wait_for_counts(*workload.counts)
        time.sleep(_SETTLE_S * rig.scale)
        for name, (mib,) in (("now", group.mib()), ("at the peak", group.mib("VmHWM"))):
            each = (mib - idle_mib) * 2**20 / workload.impressions
            print(
                f"{workload.impressions:,} pending, {name}: {mib:.0f} MiB, {each:.1f} bytes each above idle"
            )
        group.check_totals(workload)
