"""Decides locally from the newest policy."""

import os
import random
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from datetime import UTC, datetime
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic_core import PydanticSerializationError, to_json

from bandit_worker.client.policies import KnownPolicies, template_error
from bandit_worker.config import Config
from bandit_worker.config.experiment import ExperimentConfig
from bandit_worker.core.errors import NoPolicyError, SelectionError
from bandit_worker.core.limits import MAX_CATALOGUE, MAX_ID_LENGTH, MAX_POSITION, MAX_SLATE_PAIRS
from bandit_worker.decision.chooser import Chooser, uniform_distribution
from bandit_worker.decision.distribution import ActionDistribution, Slate
from bandit_worker.decision.sketch import write_sketches
from bandit_worker.decision.stickiness import Assignment, standing_before_policy, standing_under
from bandit_worker.decision.units import uniform_draws, unit_digest, unit_hash
from bandit_worker.messages.events import ID_PART_SEPARATOR, Click, Impression, as_name, as_text
from bandit_worker.messages.policy import Policy

if TYPE_CHECKING:
    from bandit_worker.client.assignments.keeper import Assignments
    from bandit_worker.client.connection import KafkaConnection


class _Default(Enum):
    NOT_GIVEN = "not given"


Context = Mapping[str, Any]
Eligible = Collection[str | int | bool] | Mapping[Any, Context | None]
"""The arms, or a mapping from each to its features."""
Identifier = str | int | Sequence[str | int]
"""A composite one is a list of its parts."""
Keep = str | int | bool | None | _Default

_NOT_GIVEN = _Default.NOT_GIVEN
_FIRST_POLICY_WAIT_S = 3.0
_MOST_LISTED_BYTES = 1200  # of `eligible` as JSON, which is about the size of a full sketch
_NO_FIELDS: dict[str, Any] = dict.fromkeys(Impression.model_fields)
_PICKLED = Impression.model_construct(**_NO_FIELDS).__getstate__()


class Selector:
    """Safe across threads and forks. No decision waits for the network, unless Redis keeps its unit's arm."""

    def __init__(
        self,
        policies: Iterable[Policy] = (),
        seed: int | None = None,
        assignments: MutableMapping[str, str] | None = None,
    ) -> None:
        """A `seed` makes the choices repeatable, for tests. `assignments` keeps units on their arms."""
        self._policies = KnownPolicies()
        # Not the `random` module's shared state, which an application may seed and a fork would copy.
        self._entropy = os.urandom if seed is None else random.Random(seed).randbytes
        self.connection: KafkaConnection | None = None
        """The connection to Kafka, for its health."""
        self.assignments: Assignments | None = None
        """What keeps units on their arms, for its health and counts."""
        if assignments is not None:
            from bandit_worker.client.assignments import keeper

            if not hasattr(assignments, "setdefault"):
                raise SelectionError("`assignments` is a mapping, such as a dict. A URL goes in the config.")
            self.assignments = keeper.Assignments(assignments)
        for policy in policies:
            self.update(policy)

    @classmethod
    def connect(
        cls,
        config: Config | str | os.PathLike[str],
        wait_s: float = _FIRST_POLICY_WAIT_S,
        assignments: MutableMapping[str, str] | None = None,
    ) -> Self:
        """Follow the policies topic in the background. Waits up to `wait_s` to have read it once.

        It does not fail if Kafka is down: configured arms are served evenly until a policy arrives.
        If it could not write events in the shape that the config reads, it logs why, and `send` raises.
        `assignments` takes the place of the config's `[assignments]`.
        """
        from bandit_worker.client.connection import KafkaConnection  # a selector without Kafka starts sooner

        selector = cls(assignments=assignments)
        config = config if isinstance(config, Config) else Config.load(config)
        if config.assignments and assignments is None:
            from bandit_worker.client.assignments import keeper

            selector.assignments = keeper.Assignments.open(config.assignments)
        selector._policies = KnownPolicies(config)
        selector.connection = KafkaConnection(config, selector._policies)
        selector.connection.await_first_read(wait_s)
        return selector

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def update(self, policy: Policy) -> None:
        """Use this policy, unless a higher version is in use."""
        self._policies.adopt(Chooser(policy))

    def policy(self, experiment: str) -> Policy | None:
        chooser = self._chooser(experiment)
        return chooser.policy if chooser else None

    def policy_version(self, experiment: str) -> int | None:
        """Costs nothing, whereas a large policy is built when it is first asked for."""
        chooser = self._chooser(experiment)
        return chooser.head.version if chooser else None

    def experiments(self) -> list[str]:
        """Those that the config or the worker's names, and that have not ended. A template's are left out."""
        return self._policies.named_experiments()

    def is_by_unit(self, experiment: str) -> bool:
        """Whether `select` needs a `unit`. Raises `NoPolicyError` as that does."""
        basis = self._basis(experiment)
        return (basis.head if isinstance(basis, Chooser) else basis).attribution == "unit"

    def select(
        self,
        experiment: str,
        context: Context | None = None,
        eligible: Eligible | None = None,
        unit: Identifier | None = None,
        keep: Keep = _NOT_GIVEN,
        assign: bool = True,
    ) -> Impression:
        """Choose one arm, and return the impression to send.

        `eligible` lists the arms that may be shown, or maps each to its features.
        With a `unit`, such as a user id, the same policy and request always give the same arm, and with
        assignments every policy does. An application that remembers arms itself passes the unit's as `keep`,
        or None if it has none yet. With `assign=False`, assignments are read and not made.
        """
        return self._decide(experiment, None, context, eligible, unit, keep, assign)[0]

    def select_slate(
        self,
        experiment: str,
        length: int,
        context: Context | None = None,
        eligible: Eligible | None = None,
        unit: Identifier | None = None,
    ) -> list[Impression]:
        """Choose `length` different arms: one impression for each position. Assignments keep no slates."""
        return self._decide(experiment, length, context, eligible, unit, _NOT_GIVEN, False)

    def send(self, events: Impression | Click | Iterable[Impression | Click], seen: bool = True) -> bool:
        """Queue events for Kafka, without waiting. False if the queue is full, and they were dropped.

        With `seen=False`, impressions are logged as served, and count only once they are given to `seen`.
        """
        listed = [events] if isinstance(events, Impression | Click) else list(events)
        return self._connected().send(listed if seen else list(map(_as_unseen, listed)))

    def seen(self, impressions: Impression | Iterable[Impression]) -> bool:
        """Send impressions that have just come into view, timed now. One that is sent twice counts once."""
        listed = [impressions] if isinstance(impressions, Impression) else impressions
        return self.send(map(self._connected().as_seen, listed))

    def reward(
        self,
        impression_id: Identifier | Impression | None = None,
        reward: float | None = None,
        click_id: str | int | None = None,
        metric: str | None = None,
        unit: Identifier | None = None,
    ) -> bool:
        """Send a click on an earlier impression, by a unit, or both, timed now. An amount needs its `reward`.

        A composite id that the selector did not make is given as a list of its parts. An impression in place
        of its id is marked as `seen` too, so that the click counts even if an earlier mark was lost.
        """
        connection, marks = self._connected(), []
        if isinstance(impression_id, Impression):
            marks, impression_id = [connection.as_seen(impression_id)], impression_id.impression_id
        elif isinstance(impression_id, list | tuple):
            try:
                impression_id = ID_PART_SEPARATOR.join(map(as_text, impression_id))
            except ValueError as error:
                raise SelectionError(f"impression_id: each part {error}") from None
        rewards, text = connection.rewards, _unit_text(unit)
        click = rewards.click(impression_id, text, reward=reward, click_id=click_id, metric=metric)
        return self.send([*marks, click] if marks else click)

    def close(self, timeout_s: float = 10) -> None:
        """Deliver what is queued, and stop following. It also happens when the program exits."""
        if self.connection:
            self.connection.close(timeout_s)
        if self.assignments:
            self.assignments.close()

    def _connected(self) -> "KafkaConnection":
        if self.connection is None:
            raise SelectionError("Only a selector from Selector.connect can send events.")
        return self.connection

    def _chooser(self, experiment: str) -> Chooser | None:
        if self.connection:
            self.connection.ensure_started()
        return self._policies.get(experiment)

    def _basis(self, experiment: str) -> Chooser | ExperimentConfig:
        """What to decide by."""
        if (chooser := self._chooser(experiment)) is None:
            return self._policies.start_of(experiment)
        if chooser.head.template_name == experiment:
            raise template_error(experiment)
        if chooser.head.state == "archived":
            raise NoPolicyError(
                f"{experiment!r} is archived: an operator ended it, or it left the worker's config. "
                "Show your default instead."
            )
        return chooser

    def _decide(
        self,
        experiment: str,
        length: int | None,
        context: Context | None,
        eligible: Eligible | None,
        unit: Identifier | None,
        keep: Keep,
        assign: bool,
    ) -> list[Impression]:
        allowed = None if eligible is None else _named(eligible)
        basis = self._basis(experiment)
        context = _plain(context) if context else None
        unit = None if unit is None else _unit_text(unit)
        rules = basis.head if isinstance(basis, Chooser) else basis
        assignments = self.assignments if rules.sticky and unit and length is None else None
        can_keep = assignments is not None or keep is not _NOT_GIVEN
        if rules.attribution == "unit":
            _check_unit_request(experiment, unit, length, is_safe=can_keep or not rules.sticky)
            unit_id = unit
        else:
            unit_id = unit and unit_digest(unit)

        if can_keep:
            outcome = self._stick(experiment, basis, context, allowed, unit, keep, assignments, assign)
        else:
            outcome = self._draw(experiment, basis, context, allowed, unit, length)
        fields = _NO_FIELDS.copy()
        fields["unit_id"], fields["timestamp"], fields["experiment"] = unit_id, datetime.now(UTC), experiment
        fields["holdout"], fields["context"] = outcome.is_holdout, context
        if isinstance(outcome, Slate):
            fields["policy_version"] = (
                rules.version if isinstance(rules, Policy) and rules.experiment == experiment else None
            )
            impressions = []
            for index, arm in enumerate(outcome.arms):
                fields["position"], fields["propensity"] = length and index + 1, outcome.propensities[index]
                impressions.append(_impression(fields.copy(), arm))
        else:
            fields["kept"] = True
            impressions = [_impression(fields, outcome.arm)]
        if allowed is not None:
            self._describe(impressions, allowed, outcome)
        if self.connection and self.connection.identify:
            return list(map(self.connection.identify, impressions))
        return impressions

    def _describe(
        self, impressions: list[Impression], allowed: Collection[str], outcome: Assignment | Slate
    ) -> None:
        """Fill in what the new impressions say of the eligible arms."""
        if isinstance(outcome, Slate):
            if _is_short(outcome.among):
                for each in impressions:
                    vars(each)["eligible"] = outcome.among
            else:
                sketches = write_sketches(outcome.among, outcome.arms, self._entropy)
                for each, sketch in zip(impressions, sketches, strict=True):
                    vars(each)["eligible_sketch"] = sketch
        if type(allowed) is dict:
            for each in impressions:
                if features := allowed[each.arm]:
                    vars(each)["arm_features"] = _plain(features, each.arm)

    def _draw(
        self,
        experiment: str,
        basis: Chooser | ExperimentConfig,
        context: Context | None,
        allowed: Collection[str] | None,
        unit: str | None,
        length: int | None,
        former_arm: str | None = None,
    ) -> Slate:
        if not isinstance(basis, Chooser):
            distribution = _before_first_policy(experiment, basis, allowed)
        elif allowed or not basis.awaits_arms:
            distribution = basis.distribution(context, allowed)
        else:
            raise _no_arms_error(experiment)
        if length is not None and not 1 <= length <= min(len(distribution.arms), MAX_POSITION):
            count = len(distribution.arms)
            raise SelectionError(
                f"A slate of {length} cannot be filled from the {count} arms that may be served."
            )
        if length and length * len(distribution.arms) > MAX_SLATE_PAIRS:
            raise SelectionError(
                f"A slate of {length} may be chosen from at most {MAX_SLATE_PAIRS // length:,} arms. Offer a "
                "shortlist."
            )
        u, v = uniform_draws(unit_hash(experiment, unit, former_arm) if unit else self._entropy(16))
        return distribution.draw(length or 1, u, v)

    def _stick(
        self,
        experiment: str,
        basis: Chooser | ExperimentConfig,
        context: Context | None,
        allowed: Collection[str] | None,
        unit: str | None,
        keep: Keep,
        assignments: "Assignments | None",
        assign: bool,
    ) -> Assignment | Slate:
        chooser = basis if isinstance(basis, Chooser) else None
        draw = partial(self._draw, experiment, basis, context, allowed, unit, None)
        if chooser and chooser.head.state == "shipped":  # assignments stay, for if the shipment is undone
            return draw()
        if isinstance(basis, Chooser):
            standing_of = partial(standing_under, basis, allowed)
        else:
            standing_of = partial(standing_before_policy, basis, allowed)
        arm = None if keep is None or keep is _NOT_GIVEN else _name(keep) or None
        if arm and standing_of(Assignment(arm)) == "kept":
            # The unit's hash decided its holdout mark then, and gives it again.
            holdout = chooser.head.holdout if chooser else 0
            return Assignment(arm, uniform_draws(unit_hash(experiment, unit))[0] < holdout if unit else None)
        if assignments and unit:
            version = chooser.head.version if chooser else 0
            return assignments.settle(experiment, unit, version, standing_of, draw, assign)
        return draw(arm)


def _as_unseen(event: Impression | Click) -> Impression | Click:
    return event.model_copy(update={"seen": False}) if isinstance(event, Impression) else event


def _before_first_policy(
    experiment: str, settings: ExperimentConfig, eligible: Collection[str] | None
) -> ActionDistribution:
    if not settings.arms and not eligible:
        raise _no_arms_error(experiment)
    allowed = set(settings.arms or () if eligible is None else eligible) - set(settings.disabled)
    if not (arms := [arm for arm in settings.arms or sorted(allowed) if arm in allowed]):
        raise SelectionError(f"None of the eligible arms may be served in {experiment!r}.")
    return uniform_distribution(arms)


def _no_arms_error(experiment: str) -> NoPolicyError:
    return NoPolicyError(
        f"{experiment!r} has no policy yet. List its arms in the config, or pass `eligible`."
    )


def _check_unit_request(experiment: str, unit: str | None, length: int | None, is_safe: bool) -> None:
    if length is not None:
        problem = ", so each unit has one arm, and no slate. Use `select`, with an arm for each whole slate."
    elif not unit:
        problem = ". Give the `unit`, such as the user's id."
    elif len(unit) > MAX_ID_LENGTH:
        problem = f", whose id may have at most {MAX_ID_LENGTH:,} characters. Give a shorter `unit`."
    elif not is_safe:
        problem = (
            ", and nothing keeps a unit on its first arm. Add [assignments] to the config, give the selector "
            "`assignments`, or pass the unit's arm as `keep` (None if it has none yet). If units may change "
            "arms, set sticky = false."
        )
    else:
        return
    raise SelectionError(f"{experiment!r} attributes by unit{problem}")


def _impression(fields: dict[str, Any], arm: str) -> Impression:
    """As unpickling makes one. Validation would cost a Python call for each feature and eligible arm."""
    fields["impression_id"], fields["arm"] = os.urandom(16).hex(), arm
    impression, state = object.__new__(Impression), _PICKLED.copy()
    state["__dict__"] = fields
    impression.__setstate__(state)
    return impression


def _unit_text(unit: object) -> str | None:
    """An empty id is none, as it is to the worker."""
    if isinstance(unit, (list, tuple)):
        return (
            ID_PART_SEPARATOR.join(map(str, unit)) if unit and None not in unit and "" not in unit else None
        )
    return None if unit is None else f"{unit}" or None


def _name(arm: object) -> str:
    return as_name(bool(arm)) if isinstance(arm, bool | np.bool_) else str(arm)


def _named(eligible: Eligible) -> list[str] | dict[str, Any]:
    """The arms as text. Their features are neither copied nor checked, since few of them will be shown."""
    named: list[str] | dict[str, Any]
    if isinstance(eligible, str):
        raise SelectionError("`eligible` is a list of arms, not one string.")
    if type(eligible) is dict and _TEXT.issuperset(map(type, eligible)):
        named = eligible
    elif type(eligible) is not list and isinstance(eligible, Mapping):
        named = {_name(arm): features for arm, features in eligible.items()}
    else:
        named = [arm if type(arm) is str else _name(arm) for arm in eligible]
    if len(named) > MAX_CATALOGUE:
        raise SelectionError(f"`eligible` may have at most {MAX_CATALOGUE:,} arms. Offer a shortlist.")
    return named


def _is_short(arms: list[str]) -> bool:
    try:
        return 4 * len(arms) < _MOST_LISTED_BYTES and len(to_json(arms)) <= _MOST_LISTED_BYTES
    except PydanticSerializationError:  # half a surrogate pair, which still has a key
        return False


_TEXT = frozenset({str})
_SCALARS = frozenset({str, int, float, bool, type(None)})


def _plain(features: Context, arm: str | None = None) -> dict[str, Any]:
    """A copy that the worker will accept, of the context or of an arm's features."""
    try:
        plain = dict(features)
    except (TypeError, ValueError):
        raise SelectionError(f"{_owner(arm)} must be a mapping from features to their values.") from None
    if not _SCALARS.issuperset(map(type, plain.values())):
        for name, value in plain.items():
            plain[name] = value = value.item() if isinstance(value, np.generic) else value
            if not isinstance(value, str | int | float | None):
                raise SelectionError(f"{_owner(arm)}.{name} must be a number, string or boolean.")
    return plain


def _owner(arm: str | None) -> str:
    return "context" if arm is None else f"eligible[{arm!r}]"
