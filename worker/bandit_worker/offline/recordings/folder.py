"""Opens a recording, whoever made it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError
from bandit_worker.core.schemas import FindSchemas
from bandit_worker.messages.events import STREAMS
from bandit_worker.offline.progress import OnProgress, ignore_progress
from bandit_worker.offline.recordings.metadata import SHARED, Metadata
from bandit_worker.offline.recordings.readers.columns import Columns
from bandit_worker.offline.recordings.readers.files import find_file, kind_of
from bandit_worker.offline.recordings.readers.lines import read_json_events
from bandit_worker.offline.recordings.readers.parts import read_parts
from bandit_worker.offline.recordings.readers.tables import read_csv, read_parquet
from bandit_worker.offline.recordings.schemas import schemas_of
from bandit_worker.pipeline.formats.inputs import (
    CLICKS_TOPIC,
    IMPRESSIONS_TOPIC,
    InputTopic,
    input_id_of,
    named_topic_id,
    topic_id_of,
)
from bandit_worker.pipeline.ingest.records import Records

_TOPIC_IDS = {SHARED: IMPRESSIONS_TOPIC, "impressions": IMPRESSIONS_TOPIC, "clicks": CLICKS_TOPIC}


class RecordedInput(NamedTuple):
    """One partition or file."""

    input_id: int
    mappings: tuple[str, ...]
    """The names of those that read it."""
    read: Callable[[], Iterator[Records]]
    """A file can be read again."""
    offsets: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Recording:
    metadata: Metadata
    inputs: list[RecordedInput]
    find_schemas: FindSchemas

    @property
    def is_partitioned(self) -> bool:
        """Whether it has the topics' own order. Files may be in any."""
        return bool(self.metadata.topics)

    @classmethod
    def of_partitions(
        cls,
        config: Config,
        metadata: Metadata,
        read: Callable[[str, int], Iterator[Records]],
        find_schemas: FindSchemas,
    ) -> "Recording":
        # A source is found by its topic's name, or else by its own.
        by_topic = {topic.name: role for role, topic in metadata.inputs.items() if role not in _TOPIC_IDS}
        roles = {name: by_topic.get(source.topic, name) for name, source in config.sources.items()}
        readers = _readers(config, metadata.inputs, roles)
        if missing := _unread(config, readers):
            raise BanditError(
                f"The recording lacks the topic of [sources.{missing}]. Record with this config, or "
                "take the source out of it."
            )
        inputs = [
            RecordedInput(
                input_id_of(_TOPIC_IDS.get(role, named_topic_id(metadata.topics[role].name)), number),
                mappings,
                partial(read, role, number),
                span,
            )
            for role, mappings in readers.items()
            for number, span in enumerate(metadata.topics[role].offsets)
        ]
        return cls(metadata, inputs, find_schemas)

    def topics(self, config: Config) -> tuple[InputTopic, ...]:
        mappings = {topic_id_of(each.input_id): each.mappings for each in self.inputs}
        partitions = Counter(topic_id_of(each.input_id) for each in self.inputs)
        return tuple(InputTopic.of(config, at, mappings[at], count) for at, count in partitions.items())


def _readers(config: Config, held: Collection[str], roles: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """The mappings that read each file or subfolder. `roles` has those that are not named after theirs."""
    roles = {name: roles.get(name, name) for name in config.mappings}
    roles |= dict.fromkeys(STREAMS if SHARED in held else (), SHARED)
    readers = dict[str, tuple[str, ...]]()
    for name, mappings in config.readers([name for name, role in roles.items() if role in held]).items():
        readers[roles[name]] = readers.get(roles[name], ()) + mappings
    return readers


def _unread(config: Config, readers: Mapping[str, tuple[str, ...]]) -> str | None:
    return next((name for name in config.mappings if name not in chain(*readers.values())), None)


def open_recording(config: Config, folder: Path, on_progress: OnProgress = ignore_progress) -> Recording:
    if not folder.is_dir():
        raise BanditError(
            f"{folder} is not a folder. A recording is a folder with impressions.jsonl and clicks.jsonl, "
            "or the same in CSV or Parquet."
        )
    metadata = Metadata.read(folder)
    if not metadata.finished:
        raise BanditError(f"Recording into {folder} was interrupted. Run `record` again to finish it.")
    if metadata.topics:
        if SHARED in metadata.topics and not config.tells_streams_apart:
            raise BanditError(
                f"{folder} is of one shared topic. Use a config that tells impressions from clicks, with "
                "`where` or [fields.kind]."
            )

        def read(role: str, number: int) -> Iterator[Records]:
            topic = metadata.topics[role]
            return read_parts(folder / role, topic.name, number, *topic.offsets[number])

        return Recording.of_partitions(config, metadata, read, schemas_of(config, folder))
    names = [SHARED] if config.tells_streams_apart and find_file(folder, SHARED) else STREAMS
    paths = {name: path for name in (*names, *config.sources) if (path := find_file(folder, name))}
    readers = _readers(config, paths, {})
    if missing := next((name for name in names if name not in paths), None) or _unread(config, readers):
        raise BanditError(
            f"{folder} has no {missing}.jsonl, .csv or .parquet. It may be empty, but it must be there."
        )
    inputs = [
        RecordedInput(
            input_id_of(_TOPIC_IDS.get(name, named_topic_id(name))),
            mappings,
            partial(_read_file, paths[name], config, mappings, on_progress),
        )
        for name, mappings in readers.items()
    ]
    return Recording(metadata, inputs, schemas_of(config, folder))


def _read_file(
    path: Path, config: Config, mappings: tuple[str, ...], on_progress: OnProgress
) -> Iterator[Records]:
    if kind_of(path) == "lines":
        return read_json_events(path, on_progress)
    read = read_csv if kind_of(path) == "csv" else read_parquet
    return read(path, Columns(config, mappings), on_progress)
