"""How the records of a topic become events, with every default filled in."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from bandit_worker.config.fields import ClickFields, ImpressionFields, KindConfig
from bandit_worker.config.paths import HEADERS, KEY, Keys, Path, literal, parse_path, quoted
from bandit_worker.config.schema_file import SchemaFile
from bandit_worker.core.feature_values import FEATURE_HOLDERS, holder_of
from bandit_worker.messages.events import CLICK_METRIC, EVENT_MODELS, STREAMS, Stream


def fields_table(mapping: str) -> str:
    return f"[fields.{mapping.removesuffix('s')}]" if mapping in STREAMS else f"[sources.{mapping}.fields]"


@dataclass(frozen=True)
class EventMapping:
    stream: Stream
    topic: str
    paths: dict[str, tuple[Path, ...]]
    """For each field of the stream's events: no path, one, or the parts of a composite id."""
    own_features: dict[str, Path]
    where: Path | None
    each: Path | None
    maps_reward: bool
    """Whether the config says where the amount is."""
    first_position: int
    time_format: str | None
    schema_file: SchemaFile | None
    metric: str = CLICK_METRIC
    """Of the clicks that name none."""

    @property
    def reward_path(self) -> str:
        return "".join(map(str, self.paths["reward"])) or "reward"

    @classmethod
    def of(cls, table: ClickFields, topic: str, metric: str | None = None) -> Self:
        """With a `metric`, the events' own is read only if the table gives its path."""
        mapped = {field: tuple(map(parse_path, texts)) for field, texts in table.locations.items()}
        impression = table if isinstance(table, ImpressionFields) else ImpressionFields()
        own_features = {name: parse_path(text) for name, text in impression.features.items()}
        # With `arm = "experiment.arm"`, the events' own "experiment" is not ours.
        taken = _entered(path for paths in mapped.values() for path in paths)
        taken |= _entered(own_features.values()) - {*FEATURE_HOLDERS}
        taken |= {"metric"} if metric else set()
        # Nor is "unit_id", with `arm = "unit_id"`.
        read = [*own_features.values(), *(path for paths in mapped.values() for path in paths)]
        taken |= {"unit_id", "kept", "seen"} & {chain[0] for path in read for chain in path.chains()}
        paths = {
            field: mapped.get(
                field, () if field in taken and not info.is_required() else (parse_path(field),)
            )
            for field, info in EVENT_MODELS[table.stream].model_fields.items()
        }
        where, each = (parse_path(text) if text else None for text in (table.where, table.each))
        settings = (
            bool(mapped.get("reward")),
            impression.first_position,
            table.time_format,
            table.loaded_schema,
        )
        return cls(table.stream, topic, paths, own_features, where, each, *settings, metric or CLICK_METRIC)

    @cached_property
    def reads_key_or_headers(self) -> bool:
        groups = (*self.paths.values(), self.own_features.values(), filter(None, [self.where, self.each]))
        return any(
            chain[0] in (KEY, HEADERS) for paths in groups for path in paths for chain in path.chains()
        )

    def feature_paths(self, names: Collection[str]) -> dict[str, Path]:
        """Where each is read from. One with no path of its own is left out if its holder has none."""
        paths = {
            feature: _inside(path, name)
            for feature, (holder, name) in zip(names, map(holder_of, names), strict=True)
            for path in self.paths.get(holder, ())
        } | self.own_features
        return {name: paths[name] for name in names if name in paths}


def is_one_of(kind: KindConfig, names: tuple[str, ...]) -> Path:
    """A test of a record's kind, in which 7 and "7" are alike."""
    numbers = [int(name) for name in names if re.fullmatch(r"0|-?[1-9][0-9]*", name)]
    return parse_path(f"contains({literal([*names, *numbers])}, {parse_path(kind.path).expression})")


def path_setting(feature: str, keys: Keys) -> str:
    """The line of TOML that gives a feature this path."""
    name, place = (json.dumps(each, ensure_ascii=False) for each in (feature, Path.of_keys(keys).text[:200]))
    return f"features = {{ {feature if re.fullmatch('[A-Za-z0-9_-]+', feature) else name} = {place} }}"


def _entered(paths: Iterable[Path]) -> set[str]:
    """The record's keys that these paths lead through."""
    return {chain[0] for path in paths for chain in path.chains() if len(chain) > 1}


def _inside(context: Path, name: str) -> Path:
    """A name with dots is one key, or else one inside another."""
    if context.keys and "." not in name:
        return Path.of_keys((*context.keys, name))
    spellings = dict.fromkeys([quoted(name), ".".join(map(quoted, name.split(".")))])
    return parse_path(f"not_null({', '.join(f'({context.expression}).{each}' for each in spellings)})")
