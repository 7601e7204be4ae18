"""Records in; rows and dead letters out."""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from bandit_worker.columns.kernel import Ints
from bandit_worker.config import Config
from bandit_worker.config.fields import KindConfig
from bandit_worker.config.mapping import EventMapping, is_one_of
from bandit_worker.config.paths import parse_path
from bandit_worker.core.errors import InvalidRecordError
from bandit_worker.core.schemas import FindSchemas, no_registry
from bandit_worker.messages.events import STREAMS
from bandit_worker.pipeline.formats.inputs import topic_id_of, topic_ids
from bandit_worker.pipeline.formats.shuffle import INVALID_ROW
from bandit_worker.pipeline.ingest.codecs.dispatch import Dispatcher, Payloads
from bandit_worker.pipeline.ingest.document import Selection
from bandit_worker.pipeline.ingest.event_decoder import Chunk, Decoded, EventDecoder, Observer, rejected
from bandit_worker.pipeline.ingest.experiments import Experiments
from bandit_worker.pipeline.ingest.operators import TRUE
from bandit_worker.pipeline.ingest.queries import Place, Queries
from bandit_worker.pipeline.ingest.records import Records, Rows
from bandit_worker.pipeline.ingest.validate import ParsedRecord, search


class _RecordDecoder:
    """Reads each record once for some mappings. One in which none of them finds an event is skipped."""

    def __init__(
        self,
        config: Config,
        mappings: Sequence[EventMapping],
        experiments: Experiments,
        is_live: bool,
        find_schemas: FindSchemas,
        observer: Observer | None,
        kind: KindConfig | None = None,
    ) -> None:
        self._stream, self._selection, self._kind = mappings[0].stream, Selection(), kind
        self._decoders = [
            EventDecoder(config, each, self._selection, experiments, is_live, observer) for each in mappings
        ]
        if kind:
            self._is_listed = is_one_of(kind, kind.impression + kind.click + kind.ignore)
            self._listed(Queries.planning(self._selection), np.arange(0))
        self.dispatcher = Dispatcher(self._selection, find_schemas, config.schema_file_on(mappings[0].topic))

    def decode(self, input_id: int, records: Records, now: int) -> Decoded:
        payloads = self.dispatcher.open(records)  # first, since it may raise and be tried again
        queries = Queries(self._selection, payloads.read(), records)
        # One record's events are next to each other, and a chunk of parsed records would be large.
        parsed = lru_cache(maxsize=1)(lambda index: ParsedRecord(records, index, payloads.parse))
        chunk = Chunk(input_id, queries, parsed, now, np.zeros(len(records), np.bool_))
        pieces = [each.decode(chunk) for each in self._decoders]
        if not chunk.is_claimed.all():
            reasons = self._unlisted_kinds(chunk, self._kind) if self._kind else {}
            chunk.is_claimed[list(reasons)] = True
            pieces += [rejected(self._stream, input_id, records, reasons, np.zeros(len(reasons), np.int64))]
            pieces += [(self._skipped(input_id, records.offsets[~chunk.is_claimed]), [])]
        if len(pieces) == 1:
            return pieces[0]
        letters = [each for _, some in pieces for each in some]
        return Rows.of_same_records([rows for rows, _ in pieces]), letters

    def _skipped(self, input_id: int, offsets: Ints) -> Rows:
        rows = np.empty(len(offsets), INVALID_ROW)
        rows["id_high"] = rows["offset"] = offsets  # spreads them over the shards
        rows["input_id"], rows["stream"], rows["is_skipped"] = input_id, STREAMS.index(self._stream), True
        return Rows(invalid=rows)

    def _listed(self, queries: Queries, indexes: Ints) -> Ints:
        return queries.truth(self._is_listed.tree, Place((), indexes))

    def _unlisted_kinds(self, chunk: Chunk, kind: KindConfig) -> dict[int, str]:
        others, reasons = np.flatnonzero(~chunk.is_claimed), {}
        for index in others[self._listed(chunk.queries, others) != TRUE].tolist():
            try:
                if not search(self._is_listed, root := chunk.parsed(index).root):
                    found = search(parse_path(kind.path), root)
                    reasons[index] = (
                        f"{kind.path} is {found!r:.80}; list it as impression, click or ignore in "
                        "[fields.kind]"
                    )
            except InvalidRecordError as error:
                reasons[index] = str(error)
        return reasons


class Decoder:
    """Decodes every input as the config maps it."""

    def __init__(
        self,
        config: Config,
        is_live: bool = False,
        find_schemas: FindSchemas = no_registry,
        observer: Observer | None = None,
    ) -> None:
        """A live config may change, so a recent impression of an experiment that it lacks is only early.

        Decoding raises what `find_schemas` does, before it has had any effect.
        """
        experiments = Experiments(config)
        self.context_width, self._is_live = experiments.context_width, is_live
        self._mappings = {topic_id: config.mappings_on(name) for name, topic_id in topic_ids(config).items()}

        @cache
        def for_mappings(*names: str) -> _RecordDecoder:
            kind = config.fields.kind if set(STREAMS) <= set(names) else None
            return _RecordDecoder(
                config, config.mappings_together(names), experiments, is_live, find_schemas, observer, kind
            )

        self._for_mappings = for_mappings

    def decode(self, names: str | tuple[str, ...], input_id: int, records: Records, now: int) -> Decoded:
        """For one mapping or several: "impressions", "clicks" or a source's name. `now` is the wall clock."""
        decoder = self._for_mappings(names) if isinstance(names, str) else self._for_mappings(*names)
        rows, letters = decoder.decode(input_id, records, now)
        rows.hide_units(can_read_again=self._is_live)
        return rows, letters

    def payloads(self, name: str, records: Records) -> Payloads:
        """To parse single records as that mapping would, whatever their format."""
        return self._for_mappings(name).dispatcher.open(records)

    def decode_topic(self, input_id: int, records: Records, now: int) -> Decoded:
        """For every mapping of the input's topic."""
        return self.decode(self._mappings[topic_id_of(input_id)], input_id, records, now)
