"""Remembers what the schema registry said, and spares it a flood of invented ids."""

from collections.abc import Callable, Sequence
from threading import Lock

from bandit_worker.config.registry import RegistryConfig
from bandit_worker.core import limits
from bandit_worker.core.schemas import Answers, FindSchemas, Schema, SchemaId, no_registry
from bandit_worker.log.ports import Clock

UNKNOWN_FOR_S = 5  # short, since a registry's replica may only be behind
_REFILL_S = limits.MAX_UNKNOWN_IDS / limits.MAX_UNKNOWN_IDS_PER_S
_ALWAYS_ASKED = 4  # unknown ids of one chunk, however many came before
_NOT_ASKED = "the record's schema ({}) was not looked up, since it came in a flood of unknown ids"


class SchemaCache:
    """A schema never changes under its id, so it is kept for as long as there is room."""

    def __init__(self, fetch: Callable[[SchemaId], Schema | str], clock: Clock) -> None:
        self._fetch, self._clock, self._asking = fetch, clock, Lock()
        self._schemas, self._size = dict[SchemaId, Schema](), 0
        self._unknown = dict[SchemaId, tuple[str, float]]()
        self._full_s = -float("inf")
        """When the token bucket of unknown ids will be full again."""

    @classmethod
    def of(cls, config: RegistryConfig, clock: Clock) -> "SchemaCache":
        # Only here, since most workers have no registry.
        from bandit_worker.log.registry import RegistryClient

        return cls(RegistryClient(config).fetch, clock)

    def known(self, ids: Sequence[SchemaId]) -> Answers | None:
        """Never waits, even while another thread is asking. None if any would have to be asked for."""
        answers = {each: found for each in ids if (found := self._cached(each))}
        return answers if len(answers) == len(ids) else None

    def find(self, ids: Sequence[SchemaId]) -> Answers:
        answers, misses = dict[SchemaId, Schema | str](), 0
        for each in ids:
            with self._asking:
                if not (found := self._cached(each)):
                    wait_s = self._full_s - self._clock.seconds() - _REFILL_S
                    if wait_s > 0 and misses >= _ALWAYS_ASKED:
                        found = _NOT_ASKED.format(each)
                    else:
                        if wait_s > 0:
                            self._clock.sleep(wait_s)
                        self._keep(each, found := self._fetch(each))
                        misses += isinstance(found, str)
                answers[each] = found
        return answers

    def _cached(self, schema_id: SchemaId) -> Schema | str | None:
        if schema := self._schemas.get(schema_id):
            return schema
        reason, until_s = self._unknown.get(schema_id, ("", 0))
        return reason if reason and self._clock.seconds() < until_s else None

    def _keep(self, schema_id: SchemaId, found: Schema | str) -> None:
        now_s = self._clock.seconds()
        if isinstance(found, str):
            self._full_s = max(self._full_s, now_s) + 1 / limits.MAX_UNKNOWN_IDS_PER_S
            self._unknown[schema_id] = (found, now_s + UNKNOWN_FOR_S)
            if len(self._unknown) > limits.MAX_UNKNOWN_IDS:
                del self._unknown[next(iter(self._unknown))]
            return
        self._schemas[schema_id], self._size = found, self._size + found.size
        while len(self._schemas) > limits.MAX_CACHED_SCHEMAS or self._size > limits.MAX_CACHED_SCHEMA_BYTES:
            self._size -= self._schemas.pop(next(iter(self._schemas))).size


def open_registry(config: RegistryConfig | None) -> FindSchemas:
    """For a `Decoder` whose caller can wait for the registry."""
    return SchemaCache.of(config, Clock()).find if config else no_registry
