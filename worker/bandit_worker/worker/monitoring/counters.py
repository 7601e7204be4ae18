"""Keeps counters from falling, since Prometheus takes any fall for a reset and adds the whole value again.

A count falls by a little when an earlier exposure is read late, and its unit moves to another arm.
"""

from threading import Lock

from prometheus_client.core import Metric

_SMALL_FALL = 100


class HighWaterMarks:
    def __init__(self) -> None:
        self._marks: dict[str, dict[tuple[str, ...], float]] = {}
        self._lock = Lock()  # between scrapes; the loop never takes it

    def hold(self, family: Metric) -> None:
        """Raise each sample to the highest value that it has had, unless it has really started again.

        A family's marks outlive a spell without the learner, but a series that has left it is forgotten.
        """
        with self._lock:
            before, marks = self._marks.get(family.name, {}), {}
            for at, sample in enumerate(family.samples):
                key = (sample.name, *sample.labels.values())
                mark = before.get(key, 0)
                if 0 < mark - sample.value <= max(mark / 2, _SMALL_FALL):
                    family.samples[at] = sample._replace(value=mark)
                marks[key] = family.samples[at].value
            self._marks[family.name] = marks
