"""The policies that a selector knows, as experiments come and go.

It takes no lock, which another thread could be holding at a fork. Each step is one operation on a dict.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import msgspec

from bandit_worker.client.crediting import Crediting, crediting_of
from bandit_worker.client.published import read_policy
from bandit_worker.config import Config
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.config.section import suggestion
from bandit_worker.config.templates import is_template, table_of
from bandit_worker.core.errors import NoPolicyError
from bandit_worker.core.limits import MAX_PARSED_POLICIES
from bandit_worker.decision.chooser import Chooser
from bandit_worker.kafka_common.publications import Publication
from bandit_worker.kafka_common.replay_positions import UNREADABLE

logger = logging.getLogger(__name__)

_UNREADABLE = "A policy cannot be read, so the one before it stays. Upgrade, if a newer release wrote it."


class _Rules(msgspec.Struct):
    attribution: str = "impression"
    rewards: dict[str, str] = {}


class KnownPolicies:
    """A published policy is parsed when it is first used, and from then on as each version arrives."""

    def __init__(self, config: Config | None = None) -> None:
        self._tables = config.experiments if config else {}
        self._choosers: dict[str, Chooser] = {}
        self._published: dict[str, Publication] = {}
        self._parsed_on_demand: dict[str, None] = {}  # oldest first
        self._templates: dict[str, bool] = {}  # whether each is archived; replaced whole
        self._configured = self._crediting = crediting_of(self._tables)
        self.on_crediting: Callable[[Mapping[str, Crediting]], None] = lambda _: None
        """Is told of each table's metrics, whenever they change."""

    def get(self, name: str) -> Chooser | None:
        if (chooser := self._choosers.get(name)) is None and name in self._published:
            self._parsed_on_demand[name] = None
            if len(self._parsed_on_demand) > MAX_PARSED_POLICIES:
                with suppress(RuntimeError, KeyError):  # another thread is at it too
                    del self._parsed_on_demand[oldest := next(iter(self._parsed_on_demand))]
                    del self._choosers[oldest]
            return self._parse(name)
        return chooser

    def start_of(self, experiment: str) -> Chooser | ExperimentConfig:
        """What serves one that has no policy: a published template's, or else its table in the config."""
        if is_template(experiment):
            raise template_error(experiment)
        if settings := self._tables.get(experiment):
            return settings
        templates = self._templates
        table = table_of(experiment, [name for name, is_archived in templates.items() if not is_archived])
        if table and (chooser := self.get(table)):
            return chooser
        if table := table_of(experiment, [name for name in self._tables if not templates.get(name)]):
            return self._tables[table]
        if table := table_of(experiment, templates):
            raise NoPolicyError(
                f"{experiment!r} has ended, since the worker's config no longer has {table!r}."
            )
        known = list(self._crediting or self._choosers.copy())
        raise NoPolicyError(
            f"There is no experiment {experiment!r}; "
            f"{suggestion(experiment, known) if known else 'give the selector a policy'}"
        )

    def named_experiments(self) -> list[str]:
        """Those that have a table of their own, here or in the worker's config, and have not ended."""
        published = self._published
        return [
            name
            for name in self._crediting
            if not is_template(name) and not ((found := published.get(name)) and found.is_archived)
        ]

    def adopt(self, chooser: Chooser) -> None:
        """Unless a higher version is in use."""
        name, version = chooser.head.experiment, chooser.head.version
        if (earlier := self._choosers.get(name)) and version >= earlier.head.version:
            chooser.prepare_like(earlier)
        if version >= self._choosers.get(name, chooser).head.version:  # which may have changed meanwhile
            self._choosers[name] = chooser
            if is_template(name):
                self._templates = self._templates | {name: chooser.head.state == "archived"}

    def follow(self, topic: Mapping[bytes, Publication], keys: Iterable[bytes] | None) -> None:
        """Take up those `keys` of the topic. With None it was read afresh, and may lack any that it had."""
        crediting = self._crediting.copy()
        for key in [*topic, *map(str.encode, self._published.copy())] if keys is None else keys:
            name = key.decode(errors="replace")
            found, before = topic.get(key), self._published.get(name)
            if found is None:
                if before and (before.is_archived or before.template not in (None, name)):
                    for each in (self._published, self._choosers, self._parsed_on_demand):
                        each.pop(name, None)
            elif before is None or (found != before and found.version >= before.version):
                self._published[name] = found
                if name in self._choosers or name in self._tables or is_template(name):
                    self._parse(name)
                if rules := _crediting_in(name, found) or self._configured.get(name):
                    crediting[name] = rules
                else:
                    crediting.pop(name, None)
        if crediting != self._crediting:
            self._crediting = crediting
            self.on_crediting(crediting)

    def _parse(self, name: str) -> Chooser | None:
        """Looks again afterwards, since the thread that follows the topic may have moved on meanwhile."""
        while found := self._published.get(name):
            try:
                chooser = read_policy(found.value)
                if chooser.head.experiment != name:
                    raise ValueError
            except ValueError:
                logger.error(_UNREADABLE)
                if self._published.get(name) is found:
                    self._published.pop(name, None)
                return self._choosers.get(name)
            self.adopt(chooser)
            if self._published.get(name) is found:
                return chooser
        self._choosers.pop(name, None)
        return None


def template_error(name: str) -> NoPolicyError:
    return NoPolicyError(f"{name!r} has a *, as only a template does. Give the name of one experiment.")


def _crediting_in(name: str, found: Publication) -> Crediting | None:
    """None for a template's experiment, for one that has ended, and where an older release does not say."""
    if found.template in (None, name) and not found.is_archived:
        with suppress(*UNREADABLE):
            rules = msgspec.json.decode(found.value, type=_Rules)
            return Crediting(rules.attribution == "unit", rules.rewards) if rules.rewards else None
    return None
