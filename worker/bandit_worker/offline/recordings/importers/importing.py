"""What the importers share: a folder that is written only on success, and its config."""

import json
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from bandit_worker.config.experiment import ExperimentConfig, Reward
from bandit_worker.core.errors import BanditError
from bandit_worker.core.feature_values import ARM_FEATURE
from bandit_worker.core.limits import MAX_ARMS
from bandit_worker.offline.recordings.metadata import Metadata

MOST_CATEGORIES = 50


class Imported(NamedTuple):
    impressions: int
    clicks: int
    notes: Sequence[str] = ()
    """What was left out."""


@contextmanager
def new_recording(folder: Path, source: str) -> Iterator[Path]:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BanditError(f"{folder} exists and is not an empty folder. Choose another.")
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute().parent) as scratch:
        yield Path(scratch)
        Metadata(complete=True, source=source).write(Path(scratch))
        folder.mkdir(exist_ok=True)
        for written in Path(scratch).iterdir():
            written.rename(folder / written.name)


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def write_config(
    folder: Path,
    name: str,
    arms: Sequence[str],
    features: Mapping[str, Collection[str] | None],
    arm_features: Mapping[str, bool],
    reward: Reward = "bernoulli",
) -> list[str]:
    """Returns a note on the features that do not fit a model.

    A feature is its categories, or None for a number. `arm_features` says which of those are numbers.
    """
    lines, declared = [f"[experiments.{name}]", f"reward = {_toml(reward)}"], dict[str, object]()
    lines += [f"arms = {_toml(list(arms))}"] * (len(arms) <= MAX_ARMS)
    for feature, categories in features.items():
        more = declared | {feature: "number" if categories is None else sorted(categories)}
        with suppress(ValueError):
            most_arms = ExperimentConfig.model_validate({"policy": "lin-ucb", "features": more}).most_arms
            if len(arms) <= most_arms and len(categories or ()) <= MOST_CATEGORIES:
                declared = more
    of_arms = dict[str, object]()
    for feature, is_number in arm_features.items():
        more = of_arms | {feature: "number" if is_number else "category"}
        with suppress(ValueError):
            ExperimentConfig.model_validate(
                {"policy": "contextual", "features": declared, "arm_features": more}
            )
            of_arms = more
    for key, kinds in (("features", declared), ("arm_features", of_arms)):
        lines += ["", f"[experiments.{name}.{key}]"] * bool(kinds)
        lines += [f"{_toml(feature)} = {_toml(kind)}" for feature, kind in kinds.items()]
    (folder / "bandit.toml").write_text("\n".join(lines) + "\n", "utf-8")
    left = [feature for feature in features if feature not in declared]
    left += [ARM_FEATURE + feature for feature in arm_features if feature not in of_arms]
    if left:
        return [
            f"{len(left):,} features, such as {left[0]!r}, are too large for a model and are not declared."
        ]
    return []
