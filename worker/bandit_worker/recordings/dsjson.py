"""Converts the decision logs of Vowpal Wabbit and Azure Personalizer into a recording."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import msgspec

from bandit_worker.contextual.values import as_category
from bandit_worker.errors import BanditError
from bandit_worker.limits import MAX_ID_LENGTH, MAX_NAME_LENGTH, MAX_REWARD
from bandit_worker.messages.timestamps import parse_timestamp
from bandit_worker.progress import OnProgress, unwatched
from bandit_worker.recordings.details import SAMPLE_WEIGHT
from bandit_worker.recordings.importing import MOST_CATEGORIES, Imported, new_recording, write_config
from bandit_worker.recordings.lines import read_lines

_UNDATED_START, _UNDATED_STEP = datetime(2000, 1, 1, tzinfo=UTC), timedelta(seconds=1)
_MOST_FEATURES, _MOST_REASONS = 1000, 20
_Cost = Annotated[float, msgspec.Meta(ge=-MAX_REWARD, le=MAX_REWARD)]


class _Decision(msgspec.Struct):
    event_id: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_LENGTH)] = msgspec.field(
        name="EventId"
    )
    actions: Annotated[list[int], msgspec.Meta(min_length=1)] = msgspec.field(name="a")
    chances: list[Annotated[float, msgspec.Meta(ge=0, le=1.0001)]] = msgspec.field(name="p")
    context: dict[str, Any] = msgspec.field(name="c")
    cost: _Cost = msgspec.field(name="_label_cost")
    observed_cost: _Cost | None = msgspec.field(name="_original_label_cost", default=None)
    chosen: int | None = msgspec.field(name="_labelIndex", default=None)
    timestamp: str | None = msgspec.field(name="Timestamp", default=None)
    skip: bool = msgspec.field(name="_skipLearn", default=False)
    pdrop: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0


_decode, _encode = msgspec.json.Decoder(_Decision, strict=False).decode, msgspec.json.Encoder().encode


def _features(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Namespaces become dotted names. Keys that start with an underscore are not features."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if not key.startswith("_") or key == "_text":
                yield from _features(inner, f"{name}.{key}" if name else key)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _features(inner, name if isinstance(inner, dict) else f"{name}.{index}")
    elif value is not None:
        yield name, value


def _arm_name(action: Any, number: int) -> str:
    tag = action.get("_tag") if isinstance(action, dict) else None
    name = as_category(tag) or ",".join(
        sorted(f"{key}={as_category(each)}" for key, each in _features(action))
    )
    if len(name) > MAX_NAME_LENGTH:
        return f"{name[:40]}#{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return name or str(number)


def _parse(line: bytes) -> _Decision:
    """Raises a ValueError that says why the line is not a decision that was shown."""
    try:
        decision = _decode(line)
    except msgspec.ValidationError as error:
        if b'"RewardValue"' in line:
            raise ValueError("a reward with no decision") from None
        raise ValueError("a multi-slot decision" if b'"_outcomes"' in line else str(error)) from None
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise ValueError("not JSON") from None
    if decision.skip:
        raise ValueError("never shown (_skipLearn)")
    return decision


class _Converter:
    def __init__(self) -> None:
        self.arms: set[str] = set()
        self.values: dict[str, set[Any]] = {}
        self.texts: set[str] = set()
        self.rewards_are_clicks = True
        self._ids: set[str] = set()
        self._time = _UNDATED_START

    def convert(self, decision: _Decision) -> tuple[dict[str, Any], float]:
        actions = decision.context.get("_multi")
        names = [
            _arm_name(each, at) for at, each in enumerate(actions if isinstance(actions, list) else (), 1)
        ]
        numbers, chosen = (
            decision.actions,
            decision.actions[0] - 1 if decision.chosen is None else decision.chosen,
        )
        if len(numbers) != len(decision.chances) or not all(
            0 < each <= len(names) for each in (*numbers, chosen + 1)
        ):
            raise ValueError("a, p, _labelIndex and c._multi do not agree")
        # From p, since _label_probability may already include pdrop. Equal actions are one arm.
        chance = sum(
            p for a, p in zip(numbers, decision.chances, strict=True) if names[a - 1] == names[chosen]
        )
        if not chance:
            raise ValueError("the chosen action has no probability")
        if decision.event_id in self._ids:
            raise ValueError("a repeat of an earlier EventId")
        self._time = parse_timestamp(decision.timestamp) if decision.timestamp else self._time + _UNDATED_STEP
        self._ids.add(decision.event_id)
        self.arms.update(names)
        reward = -(decision.cost if decision.observed_cost is None else decision.observed_cost)
        self.rewards_are_clicks &= reward in (0, 1)
        impression = {
            "impression_id": decision.event_id,
            "timestamp": self._time,
            "arm": names[chosen],
            "propensity": min(chance, 1.0),
            "eligible": sorted(set(names)),
            "context": self._context(decision),
        }
        return impression | ({SAMPLE_WEIGHT: 1 / (1 - decision.pdrop)} if decision.pdrop else {}), reward

    def _context(self, decision: _Decision) -> dict[str, Any]:
        context = dict(_features(decision.context))
        for name, value in context.items():
            if name in self.values or len(self.values) < _MOST_FEATURES:
                if len(seen := self.values.setdefault(name, set())) <= MOST_CATEGORIES:
                    seen.add(as_category(value))
                if isinstance(value, str | bool):
                    self.texts.add(name)
        return context


def import_dsjson(file: Path, folder: Path, on_progress: OnProgress = unwatched) -> Imported:
    converter, counts, skipped, examples = _Converter(), [0, 0], Counter[str](), dict[str, int]()
    with (
        new_recording(folder, "DSJSON") as draft,
        (draft / "impressions.jsonl").open("wb") as impressions,
        (draft / "clicks.jsonl").open("wb") as clicks,
    ):
        for records in read_lines(file, on_progress):
            for number, line in zip(records.offsets.tolist(), records.values, strict=True):
                try:
                    shown, reward = converter.convert(_parse(line))
                except ValueError as error:
                    reason = (
                        str(error)
                        if str(error) in skipped or len(skipped) < _MOST_REASONS
                        else "other faults"
                    )
                    skipped[reason] += 1
                    examples.setdefault(reason, number)
                    continue
                impressions.write(_encode(shown) + b"\n")
                counts[0] += 1
                if reward:  # the log does not say when it came
                    click = {key: shown[key] for key in ("impression_id", "timestamp")} | {"reward": reward}
                    clicks.write(_encode(click) + b"\n")
                    counts[1] += 1
        notes = [
            f"Left out {count:,}, such as line {examples[why]}: {why}."
            for why, count in skipped.most_common()
        ]
        if not counts[0]:
            raise BanditError(" ".join([f"{file} has no decision in DSJSON.", *notes[:3]]))
        features = {
            name: seen - {""} if name in converter.texts else None
            for name, seen in sorted(converter.values.items())
        }
        arms = sorted(converter.arms)
        notes += write_config(
            draft, "dsjson", arms, features, "bernoulli" if converter.rewards_are_clicks else "gaussian"
        )
    return Imported(counts[0], counts[1], notes)
