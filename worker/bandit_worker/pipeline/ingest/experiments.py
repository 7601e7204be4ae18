"""What the fast path must know of each experiment."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.hashing import hash_text
from bandit_worker.columns.kernel import concatenate, table_type, take_rows
from bandit_worker.config import Config
from bandit_worker.config.templates import is_template, table_of
from bandit_worker.core.limits import MAX_EXPERIMENTS, MAX_NAME_LENGTH
from bandit_worker.pipeline.formats.evidence import SAMPLE_EXTRAS
from bandit_worker.pipeline.formats.shuffle import Rule
from bandit_worker.pipeline.ingest.features import FeatureTables

_RULE = table_type(
    "key", "window", "reward_code", "watch", "is_compared", "features_key", "first_feature", "features"
)


class Layout(NamedTuple):
    """Of a row of `contexts`."""

    discovered: dict[int, int]
    """The column of each discovered category, and its place among all features."""
    first_extra: int


def _key(table: str) -> int:
    """No event can name a template itself."""
    return hash_text(table + "*" * MAX_NAME_LENGTH if is_template(table) else table)


class Experiments:
    """The config's experiments and those seen of its templates, sorted by the hash of their names."""

    def __init__(self, config: Config) -> None:
        self.names = sorted(config.experiments, key=_key)
        self.settings = [config.experiments[name] for name in self.names]
        self.features, self.rules = FeatureTables(self.settings), np.empty(len(self.names), _RULE)
        self.layouts: dict[int, Layout] = {}
        """Of the experiments that discover, by `features_key`."""
        first_feature = self.context_width = 0
        for index, (name, each) in enumerate(zip(self.names, self.settings, strict=True)):
            rule = Rule.of(each)
            join_rule = (_key(name), rule.window, rule.reward_code, rule.watch, each.is_compared)
            kinds = list(each.model_features.values())
            self.rules[index] = (*join_rule, each.features_key, first_feature, len(kinds))
            if each.discovers:
                discovered = {
                    1 + at: first_feature + at for at, kind in enumerate(kinds) if kind == "category"
                }
                self.layouts[each.features_key] = Layout(discovered, 1 + len(kinds))
            if each.is_contextual:
                width = 1 + len(kinds) + len(SAMPLE_EXTRAS) * each.discovers
                self.context_width = max(self.context_width, width)
            first_feature += len(kinds)
        self._templates = {name: self.rules[at] for at, name in enumerate(self.names) if is_template(name)}
        self._configured, self.untagged_name = self.rules, config.untagged_experiment
        self.add([])

    @property
    def has_templates(self) -> bool:
        return bool(self._templates)

    @property
    def untagged(self) -> int:
        name = self.untagged_name
        return int(self.rules["key"].searchsorted(hash_text(name))) if name else -1

    def add(self, names: Iterable[str]) -> None:
        """Give those that match a template its rule."""
        names = (name for name in (*names, self.untagged_name) if name and not is_template(name))
        tables = ((name, table_of(name, self._templates)) for name in names)
        new = [(hash_text(name), *self._templates[table].tolist()[1:]) for name, table in tables if table]
        rules = concatenate([self.rules, np.array(new, _RULE)], _RULE)
        self.rules = take_rows(rules, np.unique(rules["key"], return_index=True)[1])

    def forget_old(self) -> None:
        """Those that are still live will be added again."""
        if len(self.rules) > len(self._configured) + 2 * MAX_EXPERIMENTS:
            self.rules = self._configured
            self.add([])
