"""Converts the decision logs of Vowpal Wabbit and Azure Personalizer into a recording."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from bandit_worker.config.experiment import Reward
from bandit_worker.core.errors import BanditError
from bandit_worker.core.feature_values import as_category
from bandit_worker.core.limits import MAX_ARMS, MAX_ID_LENGTH, MAX_NAME_LENGTH, MAX_REWARD
from bandit_worker.messages.timestamps import parse_timestamp
from bandit_worker.offline.progress import OnProgress, ignore_progress
from bandit_worker.offline.recordings.details import SAMPLE_WEIGHT
from bandit_worker.offline.recordings.importers import importing
from bandit_worker.offline.recordings.readers.lines import read_lines
from bandit_worker.pipeline.ingest.records import Records

_UNDATED_START, _UNDATED_STEP = datetime(2000, 1, 1, tzinfo=UTC), timedelta(seconds=1)
_MOST_FEATURES, _MOST_REASONS = 1000, 20
_SCALARS = frozenset({str, int, float, bool})
_Cost = Annotated[float, msgspec.Meta(ge=-MAX_REWARD, le=MAX_REWARD)]


class _LogLine(msgspec.Struct):
    event_id: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_LENGTH)] = msgspec.field(
        name="EventId"
    )
    actions: Annotated[list[int], msgspec.Meta(min_length=1)] = msgspec.field(name="a")
    probabilities: list[Annotated[float, msgspec.Meta(ge=0, le=1.0001)]] = msgspec.field(name="p")
    context: dict[str, msgspec.Raw] = msgspec.field(name="c")
    cost: _Cost = msgspec.field(name="_label_cost")
    observed_cost: _Cost | None = msgspec.field(name="_original_label_cost", default=None)
    chosen: int | None = msgspec.field(name="_labelIndex", default=None)
    timestamp: str | None = msgspec.field(name="Timestamp", default=None)
    skip: bool = msgspec.field(name="_skipLearn", default=False)
    pdrop: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0

    @property
    def choice(self) -> int:
        """The model's, counted from 0."""
        return self.actions[0] - 1 if self.chosen is None else self.chosen


class _ImpressionLine(msgspec.Struct, omit_defaults=True, gc=False):
    impression_id: str
    timestamp: datetime
    arm: str
    propensity: float
    eligible: list[str]
    context: dict[str, Any]
    arm_features: dict[str, Any] | None = None
    sample_weight: float | None = msgspec.field(name=SAMPLE_WEIGHT, default=None)


class _Actions(NamedTuple):
    names: list[str]
    features: list[dict[str, Any]]
    distinct_names: list[str]


class _ClickLine(msgspec.Struct, gc=False):
    impression_id: str
    timestamp: datetime
    reward: float


_decode = msgspec.json.Decoder(_LogLine, strict=False).decode
_as_any, _as_items = msgspec.json.Decoder().decode, msgspec.json.Decoder(list[msgspec.Raw]).decode
_as_lines = msgspec.json.Encoder().encode_lines


def _flatten(value: Any, name: str, features: dict[str, Any]) -> dict[str, Any]:
    """Namespaces become dotted names. Keys that start with an underscore are not features."""
    if type(value) is dict:
        prefix = name and name + "."
        for key, inner in value.items():
            if key[:1] != "_" or key == "_text":
                if type(inner) in _SCALARS:
                    features[prefix + key] = inner
                else:
                    _flatten(inner, prefix + key, features)
    elif type(value) is list:
        for index, inner in enumerate(value):
            _flatten(inner, name if type(inner) is dict else f"{name}.{index}", features)
    elif value is not None:
        features[name] = value
    return features


@lru_cache(maxsize=MAX_ARMS)
def _arm(text: bytes) -> tuple[str, dict[str, Any]]:
    """An action's name and features."""
    features = _flatten(action := _as_any(text), "", {})
    tag = action.get("_tag") if isinstance(action, dict) else None
    name = as_category(tag) or ",".join(
        sorted(f"{key}={as_category(each)}" for key, each in features.items())
    )
    if len(name) > MAX_NAME_LENGTH:
        name = f"{name[:40]}#{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return name, features


@lru_cache(maxsize=256)
def _arms(text: bytes) -> _Actions:
    """Logs offer the same actions again and again."""
    actions = [_arm(bytes(each)) for each in (_as_items(text) if text.startswith(b"[") else ())]
    names = [name or str(number) for number, (name, _) in enumerate(actions, 1)]
    return _Actions(names, [features for _, features in actions], sorted(set(names)))


def _parse(line: bytes) -> tuple[_LogLine, _Actions, dict[str, Any]]:
    """With its arms and features. Raises a ValueError that says why it is not a decision that was shown."""
    try:
        decision = _decode(line)
        arms = _arms(bytes(decision.context.pop("_multi", b"")))
        features = _flatten({key: _as_any(each) for key, each in decision.context.items()}, "", {})
    except msgspec.ValidationError as error:
        if b'"RewardValue"' in line:
            raise ValueError("a reward with no decision") from None
        raise ValueError("a multi-slot decision" if b'"_outcomes"' in line else str(error)) from None
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise ValueError("not JSON") from None
    if decision.skip:
        raise ValueError("never shown (_skipLearn)")
    return decision, arms, features


class _ModeDetector:
    """Detects apprentice mode, where action 1 was shown whatever the model chose. No field names the mode.

    There the label is an imitation cost: whether the model chose action 1 too. A line whose observed cost
    equals that label fits both modes, and takes the mode of the lines before it.
    """

    def __init__(self) -> None:
        self.is_apprentice: bool | None = None
        self._imitation_costs = {False: 0.0}

    def update(self, decision: _LogLine) -> None:
        chose_first = decision.choice == 0
        if decision.observed_cost is None:
            self.is_apprentice = False
        elif decision.cost != decision.observed_cost:
            self.is_apprentice, self._imitation_costs[chose_first] = True, decision.cost
        elif decision.cost != self._imitation_costs.get(chose_first, decision.cost):
            self.is_apprentice = False


def _first_mode(chunks: Iterable[Records]) -> _ModeDetector:
    """The mode of the first line that fits only one. Most lines of a click log fit both."""
    mode = _ModeDetector()
    for line in chain.from_iterable(records.values for records in chunks):
        with suppress(ValueError):
            mode.update(_parse(line)[0])
        if mode.is_apprentice is not None:
            break
    return mode


class _Converter:
    def __init__(self, mode: _ModeDetector) -> None:
        self._mode, self._apprentice_lines = mode, 0
        self.arms: set[str] = set()
        self.rewards_are_clicks = True
        self._ids: set[str] = set()
        self._time = _UNDATED_START
        self._skipped, self._examples = Counter[str](), dict[str, int]()

    def convert(self, records: Records) -> tuple[list[_ImpressionLine], list[_ClickLine]]:
        impressions, clicks = [], []
        for number, line in zip(records.offsets.tolist(), records.values, strict=True):
            try:
                shown, reward = self._convert(line)
            except ValueError as error:
                is_named = str(error) in self._skipped or len(self._skipped) < _MOST_REASONS
                self._skipped[reason := str(error) if is_named else "other faults"] += 1
                self._examples.setdefault(reason, number)
                continue
            impressions.append(shown)
            if reward:  # the log does not say when it came
                clicks.append(_ClickLine(shown.impression_id, shown.timestamp, reward))
                self.rewards_are_clicks &= reward == 1
        return impressions, clicks

    def notes(self) -> list[str]:
        notes = [
            f"Left out {count:,}, such as line {self._examples[why]}: {why}."
            for why, count in self._skipped.most_common()
        ]
        if self._apprentice_lines:
            notes.append(
                f"{self._apprentice_lines:,} decisions are in apprentice mode: action 1 was always shown, "
                "so its propensity is 1. They say what that choice earned, and cannot judge a policy that "
                "chooses otherwise."
            )
        return notes

    def _convert(self, line: bytes) -> tuple[_ImpressionLine, float]:
        decision, (names, of_arms, eligible), features = _parse(line)
        numbers, probabilities, chosen = decision.actions, decision.probabilities, decision.choice
        are_offered = min(numbers) >= 1 and max(numbers) <= len(names) and 0 <= chosen < len(names)
        if len(numbers) != len(probabilities) or not are_offered:
            raise ValueError("a, p, _labelIndex and c._multi do not agree")
        self._mode.update(decision)
        if self._mode.is_apprentice:
            numbers, probabilities, chosen = [1], [1.0], 0
        # From p, since _label_probability may already include pdrop. Equal actions are one arm.
        arm, propensity = names[chosen], 0.0
        for at, number in enumerate(numbers):
            if names[number - 1] == arm:
                propensity += probabilities[at]
        if not propensity:
            raise ValueError("the chosen action has no probability")
        if decision.event_id in self._ids:
            raise ValueError("a repeat of an earlier EventId")
        self._time = parse_timestamp(decision.timestamp) if decision.timestamp else self._time + _UNDATED_STEP
        self._ids.add(decision.event_id)
        self._apprentice_lines += bool(self._mode.is_apprentice)
        self.arms.update(eligible)
        weight = 1 / (1 - decision.pdrop) if decision.pdrop else None
        shown = _ImpressionLine(
            decision.event_id,
            self._time,
            arm,
            min(propensity, 1.0),
            eligible,
            features,
            of_arms[chosen] or None,
            weight,
        )
        return shown, -(decision.cost if decision.observed_cost is None else decision.observed_cost)


class _FeatureSchema:
    """Which features there are, and the categories of those that are ever text."""

    def __init__(self) -> None:
        self._values: dict[str, set[Any]] = {}
        self._texts: set[str] = set()

    def add(self, contexts: list[dict[str, Any]]) -> None:
        values = list(chain.from_iterable(map(dict.values, contexts)))
        # With the type, since True equals 1.
        for name, value, kind in dict.fromkeys(zip(chain(*contexts), values, map(type, values), strict=True)):
            if name in self._values or len(self._values) < _MOST_FEATURES:
                if len(seen := self._values.setdefault(name, set())) <= importing.MOST_CATEGORIES:
                    seen.add(as_category(value))
                if kind is str or kind is bool:
                    self._texts.add(name)

    def features(self) -> dict[str, set[str] | None]:
        return {
            name: seen - {""} if name in self._texts else None for name, seen in sorted(self._values.items())
        }


def import_dsjson(file: Path, folder: Path, on_progress: OnProgress = ignore_progress) -> importing.Imported:
    schema, arm_schema, impressions, clicks = _FeatureSchema(), _FeatureSchema(), 0, 0
    with (
        importing.new_recording(folder, "DSJSON") as draft,
        (draft / "impressions.jsonl").open("wb") as impressions_file,
        (draft / "clicks.jsonl").open("wb") as clicks_file,
    ):
        converter = _Converter(_first_mode(read_lines(file)))
        for shown, clicked in map(converter.convert, read_lines(file, on_progress)):
            schema.add([each.context for each in shown])
            arm_schema.add([each.arm_features for each in shown if each.arm_features])
            impressions_file.write(_as_lines(shown))
            clicks_file.write(_as_lines(clicked))
            impressions, clicks = impressions + len(shown), clicks + len(clicked)
        notes = converter.notes()
        if not impressions:
            raise BanditError(" ".join([f"{file} has no decision in DSJSON.", *notes[:3]]))
        reward: Reward = "bernoulli" if converter.rewards_are_clicks else "gaussian"
        of_arms = {name: categories is None for name, categories in arm_schema.features().items()}
        arms = sorted(converter.arms)
        notes += importing.write_config(draft, "dsjson", arms, schema.features(), of_arms, reward)
    return importing.Imported(impressions, clicks, notes)
