"""What the experiments of each template have learned together. It changes only at ticks.

An experiment meets a change when it is next fitted for a reason of its own, so none is refitted for it.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from heapq import nsmallest
from typing import NamedTuple
from zlib import crc32

import numpy as np

from bandit_worker.bandits.models import adaptive
from bandit_worker.bandits.models.adaptive.siblings import usual_of
from bandit_worker.bandits.models.observations import Findings, Observations, Usual
from bandit_worker.messages.policy import TemplateSummary
from bandit_worker.pipeline.formats.snapshot import TemplateState
from bandit_worker.pipeline.learn import history, lifetimes
from bandit_worker.pipeline.learn.clocks import EventClocks
from bandit_worker.pipeline.learn.experiment import Experiment
from bandit_worker.pipeline.learn.experiments import LiveExperiments
from bandit_worker.pipeline.learn.lifetimes import STAGES_PER_OCTAVE, Lifetimes

_LEAST_FINDINGS, _MOST_FINDINGS = 5, 128
_MOST_FINDINGS_PER_TICK = 16  # each takes a fit


class Lesson(NamedTuple):
    """Of a template, for one of its experiments."""

    usual: Usual
    remaining: float
    summary: TemplateSummary


class _Learned(NamedTuple):
    usual: Usual
    lifetimes: Lifetimes
    summary: TemplateSummary


class Siblings:
    """Works on the `states` in place."""

    def __init__(
        self, states: dict[str, TemplateState], experiments: LiveExperiments, clocks: EventClocks
    ) -> None:
        self._states, self._experiments, self._clocks = states, experiments, clocks
        self._usual: dict[str, Usual | None] = {}
        self._learned: dict[str, _Learned] = {}
        # Looking at an experiment again changes nothing, so a snapshot need not say which were waiting.
        experiments.touched.update(name for state in states.values() for name in state.lives)

    def lesson(self, name: str, experiment: Experiment) -> Lesson | None:
        template = self._template_of(name, experiment) if self._states else None
        state = self._states.get(template or "")
        if not (template and state and state.subject == _subject(experiment)):
            return None
        if template not in self._usual:
            is_enough = len(state.findings) >= _LEAST_FINDINGS
            stacked = map(np.array, zip(*state.findings.values(), strict=True))
            self._usual[template] = usual_of(Findings(*stacked)) if is_enough else None
        if not (usual := self._usual[template]):
            return None
        if template not in self._learned:
            self._learned[template] = _summarised(template, state, usual)
        learned = self._learned[template]
        return Lesson(usual, learned.lifetimes.remaining(_impressions(experiment)), learned.summary)

    def update(self, observe: Callable[[str], Observations | None]) -> None:
        experiments, states = self._experiments, self._states
        for template in states.keys() - experiments.templates:
            self._forget(template)
        due = list(filter(self._follow, sorted(experiments.touched))) if experiments.templates else []
        experiments.touched.clear()
        reached, ended = self._clocks.reached, list[str]()
        for template, state in states.items():
            for name in sorted(name for name, life in state.lives.items() if life.ends_at <= reached):
                lifetimes.end(state.life_table, state.lives[name])
                self._learned.pop(template, None)
                ended.append(name)
        # Those that have ended know the most.
        names = list(dict.fromkeys([*_sample(ended), *_sample(due)]))[:_MOST_FINDINGS_PER_TICK]
        for name, finding in [(name, _finding(name, observe)) for name in names]:
            if finding and (own := experiments.template_of(name)):
                self._keep(own, name, finding)

    def _template_of(self, name: str, experiment: Experiment | None) -> str | None:
        if experiment is None or experiment.settings is None or experiment.settings.policy != "adaptive":
            return None
        return self._experiments.template_of(name)

    def _follow(self, name: str) -> bool:
        """Bring its life up to date. Returns whether its traffic has doubled."""
        experiment = self._experiments.get(name)
        template = self._template_of(name, experiment)
        stage = lifetimes.stage_of(_impressions(experiment)) if template and experiment is not None else -1
        if template in self._states and self._states[template].subject != _subject(self._experiments[name]):
            self._forget(template)
        for other, state in self._states.items():
            life = state.lives.get(name)
            if life and (stage < 0 or other != template or stage < life.stage - STAGES_PER_OCTAVE):
                del state.lives[name]
                if experiment is None or experiment.is_archived:  # else it was reset, or has another table
                    lifetimes.end(state.life_table, life)
                    self._learned.pop(other, None)
        if stage < 0 or template is None or experiment is None:
            return False
        if template not in self._states:
            self._states[template] = TemplateState(_subject(experiment), lifetimes.empty_life_table())
        state = self._states[template]
        life = state.lives.get(name)
        if life and stage <= life.stage:
            return False
        last = min(int(experiment.state.arms["last_seen"].max()), self._clocks.now)
        started = experiment.state.started
        state.lives[name] = lifetimes.advanced(state.life_table, life, stage, started, last)
        self._learned.pop(template, None)
        return not life or stage // STAGES_PER_OCTAVE > life.stage // STAGES_PER_OCTAVE

    def _keep(self, template: str, name: str, finding: Findings) -> None:
        findings = self._states[template].findings
        findings.pop(name, None)
        findings[name] = finding.moments, finding.variations, finding.models
        if len(findings) > _MOST_FINDINGS:
            del findings[next(iter(findings))]
        self._usual.pop(template, None)
        self._learned.pop(template, None)

    def _forget(self, template: str) -> None:
        for index in (self._states, self._usual, self._learned):
            index.pop(template, None)


def _finding(name: str, observe: Callable[[str], Observations | None]) -> Findings | None:
    """From its own history alone, so that what is usual cannot feed on itself."""
    with suppress(Exception):  # a model that fails is reported when its own policy is made
        if seen := observe(name):
            return adaptive.finding_of(replace(seen, usual=None))
    return None


def _summarised(template: str, state: TemplateState, usual: Usual) -> _Learned:
    lives = Lifetimes(state.life_table)
    summary = TemplateSummary(
        name=template,
        experiments=len(state.findings),
        mean=usual.mean,
        arm_deviation=usual.arm_deviation,
        lifetime_impressions=lives.median,
    )
    return _Learned(usual, lives, summary)


def _subject(experiment: Experiment) -> tuple[str, str, str]:
    assert experiment.settings
    return experiment.settings.subject


def _impressions(experiment: Experiment) -> float:
    return float(history.impressions_by_epoch(experiment.state.history).sum())


def _sample(names: Iterable[str]) -> list[str]:
    """By hash, since the first names in order may be alike."""
    return nsmallest(_MOST_FINDINGS_PER_TICK, names, key=lambda name: crc32(name.encode()))
