"""Carries out an operator's action on one experiment."""

from collections.abc import Callable
from copy import deepcopy
from datetime import datetime

from bandit_worker.config.section import suggestion
from bandit_worker.core.errors import ControlError
from bandit_worker.core.limits import MAX_EXCLUDED_SPANS, MAX_LISTED_ACTIONS
from bandit_worker.core.units import FOREVER, from_datetime, to_datetime
from bandit_worker.messages.action import Action
from bandit_worker.messages.policy import WITHDRAWN, Policy
from bandit_worker.pipeline.formats.snapshot import Steering
from bandit_worker.pipeline.learn import holding, past_weights
from bandit_worker.pipeline.learn.experiment import Experiment
from bandit_worker.pipeline.learn.experiments import LiveExperiments

Fit = Callable[[Experiment, int], Policy | None]
"""An experiment's policy as of a time, with nothing held."""


def check(action: Action, policy: Policy) -> None:
    """Raises `ControlError` if the action does not suit an experiment with this policy."""
    name, arms = policy.experiment, {arm.arm: arm for arm in policy.arms}
    if policy.template_name == name:
        raise ControlError(f"{name!r} is a template. Name one of its experiments, or change the config.")
    if policy.state == "archived" and action.action != "resume":
        raise ControlError(f"{name!r} is archived. `resume` starts it again, with nothing learned.")
    if action.action == "freeze" and policy.state == "shipped":
        raise ControlError(f"{name!r} is shipped, so its weights are held already.")
    if action.action == "exclude" and len(policy.excluded) >= MAX_EXCLUDED_SPANS:
        raise ControlError(
            f"{name!r} has {MAX_EXCLUDED_SPANS} excluded spans, which is the most. Use `reset`."
        )
    if action.arm is None:
        return
    if action.arm not in arms:
        raise ControlError(f"{name!r} has no arm {action.arm!r}; {suggestion(action.arm, list(arms))}")
    if (status := arms[action.arm].status) in WITHDRAWN:
        raise ControlError(f"{action.arm!r} is {status}. Change the config so that it may be served, first.")
    if policy.visibility:
        raise ControlError(
            f"{name!r} fills slates, which one arm cannot. Give it a weight in `pinned` instead."
        )


class Controller:
    """For one action."""

    def __init__(self, experiments: LiveExperiments, name: str, fit: Fit, now: int) -> None:
        self._experiments, self._name, self._fit, self._now = experiments, name, fit, now
        self._experiment = experiments[name]
        self._steering = self._experiment.state.steering or Steering()
        self.archived: Policy | None = None
        """The results, if the action ended the experiment."""

    def carry_out(self, action: Action, own: Policy, published: Policy | None) -> Action:
        """`own` is its policy now. Returns the action as it is listed, with its outcome."""
        if any(each.id == action.id for each in own.actions):  # a write may be repeated
            return action
        self._experiment.state.steering = self._steering
        try:
            check(action, own)
            done = self._done(action, own, published or own)
        except ControlError as error:
            done = action.model_copy(update={"outcome": str(error), "refused": True})
        self._steering.actions = [*self._steering.actions, done.model_dump_json()][-MAX_LISTED_ACTIONS:]
        self._experiments.note_traffic(self._name)
        if self.archived:
            self.archived = self.archived.model_copy(update={"actions": [*own.actions, done]})
        return done

    def inherit(self, policy: Policy) -> None:
        """Take up the actions that another group's policy lists."""
        self._experiment.state.steering = self._steering
        self._steering.actions = [each.model_dump_json() for each in policy.actions]
        self._steering.excluded = [
            (from_datetime(since), from_datetime(until)) for since, until in policy.excluded
        ]
        for span in list(self._steering.excluded) if self._experiment.settings else ():
            self._experiment.exclude(span, self._now)
        if policy.state == "archived":
            self._archive(policy)
        elif policy.state != "learning":
            self._hold(policy)
        self._experiments.note_traffic(self._name)

    def _done(self, action: Action, own: Policy, published: Policy) -> Action:
        facts: dict[str, datetime] = {}
        if any(each.id == action.id for each in published.actions[-1:]) and published.state == "frozen":
            self._hold(published)  # it is being applied again after a crash
            return published.actions[-1]
        match action.action:
            case "freeze":
                policy = published if own.state == published.state == "learning" else own
                self._hold(holding.frozen(policy))
                outcome = f"The weights of version {policy.version} are held, and counting goes on."
            case "resume":
                outcome = self._resume()
            case "rollback":
                assert action.to
                facts["to"] = self._roll_back(from_datetime(action.to), own)
                outcome = f"The weights of {_spelled(facts['to'])} are held, and counting goes on."
            case "ship":
                self._hold(holding.shipped(own, action.arm or ""))
                outcome = f"{action.arm!r} has all the traffic."
            case "exclude":
                assert action.since
                since, until = from_datetime(action.since), from_datetime(action.until or action.time)
                if not action.until:  # of old events, those that have been read
                    until = max(min(until, self._now + 1), since + 1)
                span, is_afresh = self._experiment.exclude((since, until), self._now)
                facts["since"], facts["until"] = map(to_datetime, span)
                outcome = "The impressions from {} until {} are taken out.".format(
                    *map(_spelled, facts.values())
                )
                outcome += " The regression had summed them with others, so it starts again." * is_afresh
            case "reset":
                facts["until"] = to_datetime(self._experiment.reset(self._now)[1])
                outcome = (
                    f"All that was learned until {_spelled(facts['until'])} is forgotten. The totals stay."
                )
            case "archive":
                self.archived = self._archive(own)
                outcome = "It has ended, and its results are kept."
        if self._steering.held and action.action in ("exclude", "reset"):
            outcome += " The weights are still held, until `resume`."
        return action.model_copy(update={"outcome": outcome, **facts})

    def _hold(self, policy: Policy) -> None:
        self._steering.held = policy.model_copy(update={"actions": []}).model_dump_json()

    def _resume(self) -> str:
        steering = self._steering
        was_held, was_archived = steering.held is not None, steering.is_archived
        if was_archived:  # clicks on its earlier impressions may still come
            self._experiment.exclude((0, max(steering.last_seen, 0) + 1), self._now)
        steering.held, steering.is_archived = None, False
        if was_archived:
            return "It starts again, with nothing learned."
        return "The weights follow the model again." if was_held else "It was learning already."

    def _roll_back(self, time: int, own: Policy) -> datetime:
        found = past_weights.recall(self._experiment.state.past, time, own) or self._refit(time)
        if found is None or not any(arm.weight and arm.status not in WITHDRAWN for arm in found[1].arms):
            raise ControlError(
                f"No weights of {_spelled(to_datetime(time))} or before are known, for arms that may be "
                "served. Give a later time, or use `reset`."
            )
        self._hold(holding.frozen(found[1]))
        return to_datetime(found[0])

    def _refit(self, time: int) -> tuple[int, Policy] | None:
        """Where none was published that early, as after a rebuild: from the impressions until then."""
        earlier = Experiment(deepcopy(self._experiment.state))
        earlier.configure(self._experiment.settings, self._now)
        (since, _), is_afresh = earlier.exclude((time + 1, FOREVER), self._now)
        if is_afresh or not len(earlier.state.history.epochs):
            return None
        policy = self._fit(earlier, since)
        return (min(since, time), policy) if policy else None

    def _archive(self, policy: Policy) -> Policy:
        steering, policy = self._steering, policy.model_copy(update={"state": "archived"})
        steering.is_archived, steering.last_seen = True, self._experiment.last_seen
        self._hold(policy)
        self._experiments.renew(self._name).state.steering = steering
        return policy


def _spelled(moment: datetime) -> str:
    return f"{moment:%Y-%m-%dT%H:%M:%SZ}"
