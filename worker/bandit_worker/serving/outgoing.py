"""Writes events in the shape that the config's `[fields]` reads."""

from typing import Any

from pydantic_core import to_json

from bandit_worker.config import Config
from bandit_worker.config.fields import FieldsConfig, Path
from bandit_worker.errors import SelectionError
from bandit_worker.messages.events import STREAMS, Click, Impression, Stream


class EventWriter:
    def __init__(self, config: Config) -> None:
        self._fields, self._is_plain = config.fields, config.fields == FieldsConfig()
        self._paths = {stream: config.fields.paths(stream) for stream in STREAMS}
        self._topics = dict(
            zip(STREAMS, (config.kafka.impressions_topic, config.kafka.clicks_topic), strict=True)
        )

    def encode(self, event: Impression | Click) -> tuple[str, bytes]:
        """The topic and the record's value."""
        stream: Stream = "impressions" if isinstance(event, Impression) else "clicks"
        if self._is_plain:
            return self._topics[stream], event.model_dump_json(exclude_none=True).encode()
        shaped: dict[str, Any] = {}
        for field, value in event.model_dump(mode="json", exclude_none=True).items():
            paths = self._paths[stream][field]
            if len(paths) > 1:
                raise SelectionError(
                    f"[fields.{stream.removesuffix('s')}] makes {field} of "
                    f"{' and '.join(map('.'.join, paths))}, but a selector's ids have one part. Map it to "
                    'one path; or send the events with your own producer, and ask `serve` with "send": false.'
                )
            for path in paths:
                _put(shaped, path, value)
        if kind := self._fields.kind:
            _put(
                shaped,
                tuple(kind.path.split(".")),
                (kind.impression if stream == "impressions" else kind.click)[0],
            )
        return self._topics[stream], to_json(shaped)


def _put(event: dict[str, Any], path: Path, value: object) -> None:
    for key in path[:-1]:
        event = event.setdefault(key, {})
    event[path[-1]] = value
