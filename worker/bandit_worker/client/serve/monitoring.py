"""The probes and the Prometheus series of `serve`. Any process answers for all of them."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

from bandit_worker.client.serve.decisions import Decisions
from bandit_worker.client.serve.endpoints import Endpoint

_NO_ANSWER = "One of the processes does not answer, or they are stopping."


@dataclass(frozen=True)
class _Series:
    kind: type[CounterMetricFamily] | type[GaugeMetricFamily]
    text: str
    combine: Callable[[Iterable[float]], float]
    """Makes one value of those of the processes."""
    label: str | None = None


_SERIES = {
    "decisions_total": _Series(CounterMetricFamily, "Decisions made.", sum, "experiment"),
    "policy_version": _Series(GaugeMetricFamily, "The oldest policy in use.", min, "experiment"),
    "kafka_up": _Series(GaugeMetricFamily, "1 while the policies topic is being read.", min),
    "queued_events": _Series(GaugeMetricFamily, "Events on their way to Kafka.", sum),
    "dropped_events_total": _Series(
        CounterMetricFamily, "Events that found the queue full, or were too large for their topic.", sum
    ),
    "delivery_failing": _Series(GaugeMetricFamily, "1 while a topic does not take events.", max, "topic"),
    "assignments_total": _Series(
        CounterMetricFamily,
        "Look-ups of a unit's arm. One that failed was decided without the store.",
        sum,
        "outcome",
    ),
    "assignments_up": _Series(GaugeMetricFamily, "1 while the assignment store answers.", min),
}


@dataclass(frozen=True)
class ProcessReport:
    values: Mapping[str, Mapping[str, float]]
    """For each series, the value for each label, or for "" if it has none."""
    why_not_ready: list[str]


def report_on(decisions: Decisions) -> ProcessReport:
    selector, why_not_ready = decisions.selector, []
    versions = {name: selector.policy_version(name) for name in selector.experiments()}
    values: dict[str, Mapping[str, float]] = {
        "decisions_total": Counter(decisions.counts),
        "policy_version": {name: version for name, version in versions.items() if version is not None},
    }
    if connection := selector.connection:
        failures = connection.failures
        values["kafka_up"] = {"": connection.is_current}
        values["queued_events"] = {"": connection.queued_events}
        values["dropped_events_total"] = {"": connection.dropped_events}
        values["delivery_failing"] = {topic: each is not None for topic, each in failures.items()}
        why_not_ready = [each.text for each in failures.values() if each and each.is_refusal]
    if not (connection and connection.has_read):
        why_not_ready = ["The policies topic has not been read yet."]
    if assignments := selector.assignments:
        values["assignments_total"] = dict(assignments.counts)
        values["assignments_up"] = {"": assignments.is_up}
    return ProcessReport(values, why_not_ready)


class _CombinedReports(Collector):
    def __init__(self, reports: list[ProcessReport]) -> None:
        self._reports = reports

    def collect(self) -> Iterator[Metric]:
        for name, series in _SERIES.items():
            if not (parts := [each.values[name] for each in self._reports if name in each.values]):
                continue
            family = series.kind(
                f"bandit_serve_{name}", series.text, labels=[series.label] if series.label else []
            )
            for label in dict.fromkeys(label for part in parts for label in part):
                family.add_metric([label], series.combine(part[label] for part in parts if label in part))
            yield family


def monitoring_endpoints(gather: Callable[[], Awaitable[list[ProcessReport] | None]]) -> list[Endpoint]:
    """`gather` gives the report of every process, or None if one is missing."""

    async def reports() -> list[ProcessReport]:
        if (gathered := await gather()) is None:  # a partial sum would look like a reset of the counters
            raise HTTPException(503, _NO_ANSWER)
        return gathered

    async def healthz() -> Response:
        """Whether it answers."""
        return PlainTextResponse("ok\n")

    async def readyz() -> Response:
        """Ready once the policies topic has been read. It stays so without Kafka, on the last policy."""
        if causes := dict.fromkeys(cause for each in await reports() for cause in each.why_not_ready):
            raise HTTPException(503, " ".join(causes))
        return PlainTextResponse("ok\n")

    async def scrape() -> Response:
        """Prometheus series."""
        return Response(generate_latest(_CombinedReports(await reports())), media_type=CONTENT_TYPE_LATEST)

    not_ready = (
        "The policies topic has not been read yet, an input topic is missing or forbidden while Kafka is up, "
        "or one of the processes does not answer."
    )
    return [
        Endpoint("/healthz", healthz, is_public=True),
        Endpoint("/readyz", readyz, errors={503: not_ready}, is_public=True),
        Endpoint("/metrics", scrape, errors={503: _NO_ANSWER}),
    ]
