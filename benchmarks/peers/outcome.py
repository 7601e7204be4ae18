"""What every peer prints. The standard library only, since a peer may run in an environment of its own."""

import json
from collections.abc import Iterable
from resource import RUSAGE_SELF, getrusage


def print_outcome(
    events: int, seconds: float, impressions: int, clicks: int, memory_of: Iterable[int] = (RUSAGE_SELF,)
) -> None:
    peak_mib = sum(getrusage(who).ru_maxrss for who in memory_of) // 1024
    counts = {"impressions": impressions, "clicks": clicks}
    print(json.dumps({"events_per_second": events / seconds, "peak_mib": peak_mib, **counts}))
