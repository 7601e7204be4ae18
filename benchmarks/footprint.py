"""What workers take: CPU as more are added, and memory."""

import time

from benchmarks.live import Traffic
from benchmarks.rig import CORES, Rig, spread
from benchmarks.workload import Workload

_SCALING = Workload(per_second=300_000, mean_delay_ms=1000, partitions=8)
_PENDING = Workload(10_000_000, per_second=20_000, batches="lz4")
_SETTLE_S, _IDLE_S = 3, 20


def scaling(rig: Rig) -> None:
    """The same live traffic through one worker and through four."""
    traffic, nanoseconds = Traffic(rig.sized(_SCALING)), {1: [], 4: []}
    workload = traffic.workload
    for workers in [*nanoseconds] * rig.rounds:
        with rig.topics(workload.partitions) as topics, rig.group(topics, workload.config()) as group:
            group.start(workers, CORES)
            time.sleep(_SETTLE_S * rig.scale)
            before = group.cpu_seconds()
            list(traffic.send(group.kafka))
            group.wait_for_counts(*workload.counts)
            used = [after - each for after, each in zip(group.cpu_seconds(), before, strict=True)]
            nanoseconds[workers].append(sum(used) / workload.events * 1e9)
            shares, sizes = (each / sum(used) for each in used), group.mib()
            group.check_totals(workload)
    for workers, costs in nanoseconds.items():
        print(f"{workers} worker(s): {spread(costs, ',.0f')} ns of CPU for each event")
    growth = [four / one - 1 for one, four in zip(*nanoseconds.values(), strict=True)]
    print(f"growth from one to four: {spread(growth, '+.0%')}")
    print("the last four:", ", ".join(map("{:.0%} of the CPU and {:.0f} MiB".format, shares, sizes)))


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
