"""What a change of config does: nothing to what was learned, a fresh start for a model, or a refusal."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import BaseModel

from bandit_worker.config.experiment import SUBJECT_KEYS, ExperimentConfig, Kind
from bandit_worker.config.root import Config
from bandit_worker.core.errors import ConfigError

Effect = Literal["harmless", "afresh", "refused"]

_PHRASES = {"harmless": "is harmless", "afresh": "starts a model afresh", "refused": "is refused"}


class Change(NamedTuple):
    key: str
    effect: Effect = "harmless"
    reason: str = ""

    def __str__(self) -> str:
        return f"The change to {self.key} {_PHRASES[self.effect]}{self.reason and ': '}{self.reason}."


def classify(old: Config, new: Config) -> Iterator[Change]:
    """Every difference. The order of keys is none."""
    if old.untagged_experiment and not new.untagged_experiment:
        reason = (
            f"impressions that name no experiment go to {old.untagged_experiment!r} now, and would have "
            "nowhere to go. Set default_experiment"
        )
        yield Change("[experiments]", "refused", reason)
    for key in _differing(old, new):
        if key in ("kafka", "metrics"):
            yield Change(f"[{key}]", "refused", "it needs a restart")
        elif key == "sources":
            yield from _classify_sources(old, new)
        elif key != "experiments":
            yield Change(key)
    for name in old.experiments | new.experiments:
        table, before, after = f"experiments.{name}", old.experiments.get(name), new.experiments.get(name)
        if before and after:
            yield from (each._replace(key=f"{table}.{each.key}") for each in classify_settings(before, after))
        else:
            yield Change(
                f"[{table}]", reason="it is added" if after else "it is removed, and its counts are kept"
            )


def _classify_sources(old: Config, new: Config) -> Iterator[Change]:
    topics = set(old.source_topics) ^ set(new.source_topics)
    for name in old.sources | new.sources:
        before, after = old.sources.get(name), new.sources.get(name)
        if topics & {each.topic for each in (before, after) if each}:
            reason = "it changes the topics that are read, so it needs a restart, one worker at a time"
            yield Change(f"[sources.{name}]", "refused", reason)
        elif before != after:
            yield Change(f"[sources.{name}]", reason="it holds for the records that are read from now on")


def classify_settings(old: ExperimentConfig, new: ExperimentConfig) -> Iterator[Change]:
    """The part of `classify` for one experiment. The learner starts afresh by it."""
    stays_contextual = old.is_contextual and new.is_contextual
    restarts_regression = {
        "policy": new.is_contextual and (old.spec.link, old.discovers) != (new.spec.link, new.discovers),
        "features": stays_contextual and _unordered(old.features) != _unordered(new.features),
        "arm_features": stays_contextual
        and _unordered(old.used_arm_features) != _unordered(new.used_arm_features),
        "raw_features": stays_contextual,
    }
    for key in _differing(old, new):
        if key in SUBJECT_KEYS:
            yield Change(
                key, "afresh", f"what was learned of {getattr(old, key)} rewards is dropped; the totals stay"
            )
        elif restarts_regression.get(key):
            yield Change(key, "afresh", "the regression learns from new impressions only; the totals stay")
        else:
            yield Change(key)


def accepted_changes(old: Config, new: Config) -> list[Change]:
    """Raises `ConfigError` if any is refused."""
    changes = list(classify(old, new))
    if refused := [str(each) for each in changes if each.effect == "refused"]:
        raise ConfigError(" ".join(refused))
    return changes


def _differing(old: BaseModel, new: BaseModel) -> list[str]:
    return [key for key, value in old if value != getattr(new, key)]


def _unordered(features: dict[str, Kind]) -> dict[str, object]:
    return {name: kind if isinstance(kind, str) else set(kind) for name, kind in features.items()}
