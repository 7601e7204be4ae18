"""The whole config, and loading it from a file and the environment."""

import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ByteSize, Field, SecretStr, StringConstraints, ValidationError, model_validator

from bandit_worker.config.assignments import AssignmentsConfig
from bandit_worker.config.durations import Duration
from bandit_worker.config.environment import with_environment
from bandit_worker.config.experiment import SUBJECT_KEYS, ExperimentConfig
from bandit_worker.config.fields import FieldsConfig, SourceConfig
from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.config.mapping import EventMapping, is_one_of
from bandit_worker.config.paths import parse_path
from bandit_worker.config.registry import RegistryConfig
from bandit_worker.config.schema_file import SchemaFile
from bandit_worker.config.section import Section, suggestion
from bandit_worker.config.templates import is_template, table_of
from bandit_worker.core.errors import ConfigError
from bandit_worker.core.feature_values import ARM_FEATURE
from bandit_worker.core.limits import MAX_NAME_LENGTH, MAX_SERVE_PROCESSES
from bandit_worker.messages.events import CLICK_METRIC, STREAMS
from bandit_worker.messages.problems import describe_problems

ExperimentName = Annotated[str, StringConstraints(min_length=1, max_length=MAX_NAME_LENGTH)]
SourceName = Annotated[str, StringConstraints(pattern=r"^[a-zA-Z0-9_-]{1,100}$")]  # it names a file
_RECORDING_NAMES = (*STREAMS, "events", "policies", "recording", "schemas")
_SHARED_BY_VARIANTS = {*SUBJECT_KEYS, "attribution_window", "watch"}
_CATCHING_UP = timedelta(minutes=5)


class MetricsConfig(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 9464
    """0 picks a free port."""


class ServeConfig(Section):
    host: str = "127.0.0.1"
    """Any address but loopback needs a token."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    token: Annotated[SecretStr, Field(min_length=1)] | None = None
    """What clients send as `Authorization: Bearer`, or as `X-API-Key`."""
    token_file: Path | None = None
    processes: Annotated[int, Field(ge=1, le=MAX_SERVE_PROCESSES)] = 1
    """Each uses one core."""
    idle_timeout: Duration = timedelta(seconds=10)
    """A connection is dropped this long after it opened, or after its last request began."""

    @model_validator(mode="after")
    def _check_timeout(self) -> Self:
        if self.idle_timeout < timedelta(seconds=1):
            raise ValueError("idle_timeout must be at least 1s")
        return self


class Config(Section):
    """The settings of a worker. Read one with `Config.load`."""

    publish_interval: Duration = timedelta(seconds=1)
    """The mini-batch: learn and publish this often, if anything changed."""
    max_outage: Duration = timedelta(hours=1)
    """How long a producer, partition or topic may fall silent and still have its backlog counted."""
    allowed_lateness: Duration = Field(default_factory=lambda known: known["max_outage"] + _CATCHING_UP)
    """How far one producer may trail the others in a partition. Left out, `max_outage` and 5 minutes."""
    max_memory: Annotated[ByteSize, Field(gt=0)] | None = None
    """The most that a worker may use, such as "2GiB". Left out, 80% of what its container or machine has."""
    default_experiment: ExperimentName | None = None
    """The experiment of impressions that name none."""
    kafka: KafkaConfig = KafkaConfig()
    registry: RegistryConfig | None = None
    assignments: AssignmentsConfig | None = None
    metrics: MetricsConfig = MetricsConfig()
    serve: ServeConfig = ServeConfig()
    fields: FieldsConfig = FieldsConfig()
    sources: dict[SourceName, SourceConfig] = Field(default_factory=dict)
    experiments: dict[ExperimentName, ExperimentConfig] = Field(default_factory=dict)
    variants: dict[ExperimentName, ExperimentConfig] = Field(default_factory=dict)
    """Candidates for `evaluate`. Each names the settings in which it differs from the experiment."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a TOML file, and let `BANDIT_*` environment variables override it."""
        try:
            table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise ConfigError(f"{path} is not valid TOML: {error}.") from None
        sections = cls.model_fields.keys() - {"experiments", "variants"}
        table, variables = with_environment(table, os.environ, sections)
        return cls.from_table(table, origin=", ".join([str(path), *variables]), folder=Path(path).parent)

    @classmethod
    def from_table(cls, table: Mapping[str, Any], origin: str = "config", folder: Path = Path()) -> Self:
        """Build a config from what a TOML parser would return. Schema files are under `folder`."""
        try:
            return cls.model_validate(table, context={"folder": folder})
        except ValidationError as error:
            raise ConfigError(f"{origin}: {describe_problems(error)}") from None

    @property
    def untagged_experiment(self) -> str | None:
        """Where impressions without an `experiment` go, if anywhere."""
        only = next(iter(self.experiments))
        is_only = len(self.experiments) == 1 and not is_template(only)
        return self.default_experiment or (only if is_only else None)

    def settings_of(self, experiment: str) -> ExperimentConfig | None:
        """From its own table, or from a template."""
        return self.experiments.get(table_of(experiment, self.experiments) or "")

    def settings_for(self, experiment: str) -> ExperimentConfig:
        """Of one that is known to have some."""
        settings = self.settings_of(experiment)
        assert settings is not None
        return settings

    @property
    def feature_names(self) -> list[str]:
        """If there are any, only these are read from a context."""
        return sorted({name for each in self.experiments.values() for name in each.used_features})

    @property
    def model_features(self) -> list[str]:
        """With the arms' own, under their prefix."""
        return sorted({name for each in self.experiments.values() for name in each.model_features})

    @property
    def declared_features(self) -> list[str]:
        """Also those that only `evaluate` uses."""
        tables = (*self.experiments.values(), *self.variants.values())
        return sorted({name for each in tables for name in each.declared_features})

    @property
    def number_features(self) -> set[str]:
        """Those that no experiment takes for a category."""
        kinds = [each for settings in self.experiments.values() for each in settings.model_features.items()]
        return set(self.model_features) - {name for name, kind in kinds if kind != "number"}

    @property
    def mappings(self) -> dict[str, EventMapping]:
        """Of "impressions", "clicks" and each source."""
        found = {
            "impressions": EventMapping.of(self.fields.impression, self.kafka.impressions_topic),
            "clicks": EventMapping.of(self.fields.click, self.kafka.clicks_topic),
        }
        return found | {
            name: EventMapping.of(each.fields, each.topic, each.metric) for name, each in self.sources.items()
        }

    @property
    def source_topics(self) -> tuple[str, ...]:
        """Those that only sources read."""
        return tuple(sorted({each.topic for each in self.sources.values()} - set(self.kafka.input_topics)))

    @property
    def consumed_topics(self) -> tuple[str, ...]:
        return (*self.kafka.input_topics, *self.source_topics)

    @property
    def tells_streams_apart(self) -> bool:
        """Whether impressions and clicks can be read from one topic or file."""
        return bool(self.fields.kind or self.fields.impression.where or self.fields.click.where)

    def mappings_on(self, topic: str) -> tuple[str, ...]:
        return tuple(name for name, each in self.mappings.items() if each.topic == topic)

    def mappings_together(self, names: Collection[str]) -> list[EventMapping]:
        """For the same records. Only if those hold both streams is the test of `[fields.kind]` needed."""
        found = self.mappings
        if (kind := self.fields.kind) and set(STREAMS) <= set(names):
            for name, kinds in (("impressions", kind.impression), ("clicks", kind.click)):
                tests = filter(None, [is_one_of(kind, kinds), found[name].where])
                where = parse_path(" && ".join(f"({each.expression})" for each in tests))
                found[name] = replace(found[name], where=where)
        return [found[name] for name in names]

    def readers(self, given: Collection[str]) -> dict[str, tuple[str, ...]]:
        """The mappings that read each of some files or tables, which are named after mappings.

        A mapping with none of its own reads the first that is of its topic.
        """
        topics = {name: each.topic for name, each in self.mappings.items()}
        readers = {name: [name] for name in topics if name in given}
        for name in (name for name in topics if name not in given):
            # On a shared topic the clicks are the likelier to hold a reward.
            hosts = [each for each in readers if topics[each] == topics[name]]
            for host in ["clicks"] if "clicks" in hosts else hosts[:1]:
                readers[host].append(name)
        return {name: tuple(each) for name, each in readers.items()}

    @property
    def reward_metrics(self) -> set[str]:
        """Those that some experiment aims at or watches."""
        return {metric for each in self.experiments.values() for metric in each.rewards}

    def metrics_from(self, name: str) -> set[str]:
        """Those of `reward_metrics` that the mapping can give."""
        mapping = self.mappings[name]
        if mapping.stream != "clicks":
            return set()
        return self.reward_metrics if mapping.paths["metric"] else self.reward_metrics & {mapping.metric}

    def schema_file_on(self, topic: str) -> SchemaFile | None:
        """Unframed records cannot be told apart before they are read, so a topic has one."""
        files = {
            each.schema_file for each in self.mappings.values() if each.topic == topic and each.schema_file
        }
        if len(files) > 1:
            raise ValueError(
                f"{topic} has two schema files, and its records do not say which is theirs; give it one (in "
                "Avro a union, in Protobuf a message with a oneof), or use a [registry]"
            )
        return next(iter(files), None)

    def choose_experiment(self, name: str | None) -> str:
        """The one that is named, or else the only or default one."""
        names, name = list(self.experiments), name or self.untagged_experiment
        if name is None and (template := next(filter(is_template, names), None)):
            raise ConfigError(
                f"Choose one experiment with --experiment, such as {template.replace('*', '81')!r}."
            )
        if name is None:
            raise ConfigError(
                f"The config has several experiments. Choose with --experiment; {suggestion('', names)}"
            )
        if not self.settings_of(name):
            raise ConfigError(f"The config has no experiment {name!r}; {suggestion(name, names)}")
        return name

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.experiments:
            raise ValueError("there is no experiment; add a table such as [experiments.home-banner]")
        if self.default_experiment and not self.settings_of(self.default_experiment):
            hint = suggestion(self.default_experiment, list(self.experiments))
            raise ValueError(f"default_experiment {self.default_experiment!r} has no table; {hint}")
        if is_template(self.default_experiment or ""):
            raise ValueError("default_experiment is a template; give the name of one experiment")
        for name, settings in self.experiments.items():
            if settings.archive_after and not is_template(name):
                raise ValueError(
                    f'{name!r} sets archive_after, which is for a template, such as "article-*"; '
                    "end this one by removing its table"
                )
        for name, variant in self.variants.items():
            if fixed := variant.model_fields_set & _SHARED_BY_VARIANTS:
                raise ValueError(
                    f"the variant {name!r} sets {min(fixed)}, but all candidates are judged on the same "
                    "rewards; set it in the experiment"
                )
        if self.publish_interval < timedelta(milliseconds=10):
            raise ValueError("publish_interval must be at least 10ms")
        if self.kafka.shares_one_topic and not self.tells_streams_apart:
            raise ValueError(
                "impressions and clicks share a topic; tell them apart with `where` in [fields.impression] "
                "and [fields.click], as in where = \"event == 'view'\""
            )
        if self.fields.kind and not self.kafka.shares_one_topic:
            raise ValueError("[fields.kind] is for one shared topic; give both input topics the same name")
        for mapping in self.mappings.values():
            self.schema_file_on(mapping.topic)
        return self

    @model_validator(mode="after")
    def _check_assignments(self) -> Self:
        for name, each in self.experiments.items():
            least = max(2 * each.attribution_window, timedelta(minutes=1))
            if self.assignments and self.assignments.expire_after < least:
                raise ValueError(
                    f"assignments.expire_after must be at least a minute, and twice the attribution_window "
                    f"of {name!r}, or units would change arms while they are measured"
                )
        return self

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        names = dict.fromkeys(_RECORDING_NAMES, "a part of every recording")
        for name, source in self.sources.items():
            if clash := names.get(name.lower()):  # some file systems ignore case
                raise ValueError(f"[sources.{name}] has the name of {clash}; choose another")
            names[name.lower()] = f"[sources.{name}], but for its case"
            if source.topic in self.source_topics and source.topic in self.kafka.all_topics:
                raise ValueError(
                    f"[sources.{name}] reads {source.topic}, which the worker writes; name a topic of rewards"
                )
            fields = source.fields
            is_same = fields == self.fields.click and source.metric in (None, CLICK_METRIC)
            if source.topic == self.kafka.clicks_topic and is_same and not self.fields.kind:
                raise ValueError(
                    f"[sources.{name}] would read every click twice; give it a metric or fields of its own"
                )
            is_narrowed = fields.where or fields.each or fields.locations
            if source.topic == self.kafka.impressions_topic and not is_narrowed:
                raise ValueError(
                    f"[sources.{name}] would take every impression for a reward; say which records are "
                    "rewards, as in fields = { where = \"event == 'order'\" }"
                )
        return self

    @model_validator(mode="after")
    def _check_features(self) -> Self:
        declared = self.declared_features
        if strays := sorted(self.fields.impression.features.keys() - declared):
            hint = suggestion(strays[0], declared) if declared else "add it to an experiment's features"
            raise ValueError(
                f"[fields.impression] gives a path to the feature {strays[0]!r}, which no experiment "
                f"declares; {hint}"
            )
        features = self.mappings["impressions"].feature_paths(declared)
        if lost := [name for name in self.model_features if name not in features]:
            holder = "`arm_features`" if lost[0].startswith(ARM_FEATURE) else "the context"
            raise ValueError(
                f"features are read from {holder}; give its path in [fields.impression], or give "
                f"{lost[0]!r} a path of its own in `features` there"
            )
        return self
