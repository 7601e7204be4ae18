"""schemas.json, with the registry's schemas that a recording's records were written with."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import Field

from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError
from bandit_worker.core.schemas import Answers, FindSchemas, Schema, SchemaId
from bandit_worker.log.schema_cache import open_registry
from bandit_worker.offline.recordings.metadata import Metadata, RecordingFile
from bandit_worker.offline.recordings.readers.parts import find_parts, read_parts
from bandit_worker.pipeline.ingest.codecs.dispatch import schema_ids
from bandit_worker.pipeline.ingest.records import Records


class RecordedSchemas(RecordingFile):
    """A recording has this file only if it holds all that the registry knew of its records."""

    file_name = "schemas.json"
    schemas: dict[SchemaId, Schema] = Field(default_factory=dict)

    def find(self, ids: Sequence[SchemaId]) -> Answers:
        unknown = "the record's schema ({}) was not found in the registry when it was recorded"
        return {each: self.schemas.get(each) or unknown.format(each) for each in ids}


def schemas_of(config: Config, folder: Path) -> FindSchemas:
    """The recording's own, or else the registry's."""
    has_own = (folder / RecordedSchemas.file_name).exists()
    return RecordedSchemas.read(folder).find if has_own else open_registry(config.registry)


class SchemaRecorder:
    def __init__(self, config: Config, folder: Path, metadata: Metadata) -> None:
        """Catches up with any records that were copied without a registry."""
        self._folder, self._find = folder, open_registry(config.registry)
        self._kept = RecordedSchemas.read(folder)
        self._is_kept = (folder / RecordedSchemas.file_name).exists()
        if config.registry and not self._is_kept:
            for role, topic in metadata.inputs.items():
                for number in range(len(topic.offsets)):
                    if parts := find_parts(folder / role, number):
                        start, end = parts[0][0], parts[-1][1]
                        for records in read_parts(folder / role, topic.name, number, start, end):
                            self._add(records)
            self._kept.write(folder)
            self._is_kept = True

    def passing(self, chunks: Iterable[Records]) -> Iterator[Records]:
        """Each chunk's schemas are on disk before it is."""
        for records in chunks:
            if self._is_kept and self._add(records):
                self._kept.write(self._folder)
            yield records

    def _add(self, records: Records) -> bool:
        new = [each for each in schema_ids(records) if each not in self._kept.schemas]
        if len(answers := self._find(new)) < len(new):
            raise BanditError(
                f"{self._folder} keeps its records' schemas, and needs another. Use a config with [registry]."
            )
        found = {each: schema for each, schema in answers.items() if isinstance(schema, Schema)}
        self._kept.schemas.update(found)
        return bool(found)
