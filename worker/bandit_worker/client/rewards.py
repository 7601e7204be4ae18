"""Makes the click of a reward, and refuses one that the worker would reject or could never credit."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import ValidationError

from bandit_worker.client.crediting import Crediting, crediting_of
from bandit_worker.client.shapes import Shape
from bandit_worker.config import Config
from bandit_worker.config.section import suggestion
from bandit_worker.core.errors import SelectionError
from bandit_worker.decision.units import unit_digest
from bandit_worker.messages.events import CLICK_METRIC, Click
from bandit_worker.messages.problems import describe_problems

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 100


class _Use(NamedTuple):
    """How some experiment takes a metric."""

    is_by_unit: bool
    is_amount: bool


class RewardRules:
    def __init__(self, config: Config) -> None:
        self.follow(crediting_of(config.experiments))
        clicks = Shape(config.mappings["clicks"])
        # The config may work the metric out, or read the record again under another.
        is_shared = any(each.topic == clicks.mapping.topic for each in config.sources.values())
        self._is_metric_ours = not (clicks.derives("metric") or is_shared)
        self._unused: set[str] = set()

    def follow(self, tables: Mapping[str, Crediting]) -> None:
        uses = defaultdict[str, set[_Use]](set)
        for table in tables.values():
            for metric, kind in table.rewards.items():
                uses[metric].add(_Use(table.is_by_unit, kind == "gaussian"))
        self._uses, self._all_uses = dict(uses), set[_Use]().union(*uses.values())

    def click(self, impression_id: object, unit: str | None, **more: object) -> Click:
        """`more` are the `reward`, `click_id` and `metric`."""
        if impression_id is None and unit is None:
            raise SelectionError("A reward needs an `impression_id`, a `unit` or both.")
        try:
            click = Click.model_validate(
                {"impression_id": impression_id, "unit_id": unit, "timestamp": datetime.now(UTC), **more}
            )
        except ValidationError as error:
            raise SelectionError(describe_problems(error)) from None
        uses, changes = self._reached(click), dict[str, object]()
        if click.reward is None and uses and not any(each.is_amount for each in uses):
            changes["reward"] = 1.0
        elif uses:
            self._check_amount(click, uses)
        if unit and not any(each.is_by_unit for each in uses):
            changes["unit_id"] = unit_digest(unit)
        return click.model_copy(update=changes) if changes else click

    def _reached(self, click: Click) -> list[_Use]:
        metric = click.metric or CLICK_METRIC
        if not (uses := self._uses.get(metric) if self._is_metric_ours else self._all_uses):
            problem = f"No experiment aims at or watches {metric!r}; {suggestion(metric, list(self._uses))}"
            if click.metric is None:
                raise SelectionError(f"The reward needs a `metric`. {problem}")
            if metric not in self._unused and len(self._unused) < _MOST_WARNINGS:
                self._unused.add(metric)
                logger.warning("A reward is sent that the worker will skip. %s", problem)
            return []
        if reached := [each for each in uses if (click.unit_id if each.is_by_unit else click.impression_id)]:
            return reached
        needed = "`unit`" if click.impression_id else "`impression_id`"
        raise SelectionError(
            f"This reward would never be credited: every experiment that takes {metric!r} attributes by "
            f"{'unit' if click.impression_id else 'impression'}. Give its {needed}."
        )

    def _check_amount(self, click: Click, uses: list[_Use]) -> None:
        metric = click.metric or CLICK_METRIC
        if click.reward is None:
            # An impression is of one experiment, which may take a 1. A unit is in all of them.
            is_needed = self._is_metric_ours and _Use(is_by_unit=True, is_amount=True) in uses
            if is_needed or all(each.is_amount for each in uses):
                raise SelectionError(f"reward: {metric!r} is summed as an amount. Give it as `reward`.")
        elif click.reward < 0 and not any(each.is_amount for each in uses):
            raise SelectionError(
                f'reward: negative, which only reward = "gaussian" allows, and no experiment takes '
                f"{metric!r} so. Send a refund as a metric of its own."
            )
