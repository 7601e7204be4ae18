"""Keeps each experiment's report, and decides which are stored next."""

from collections import defaultdict
from functools import partial
from itertools import islice

from pydantic import ValidationError

from bandit_worker.bandits.diagnostics.sample_ratio import SampleRatioTest
from bandit_worker.log.published import Published
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.report import Report
from bandit_worker.pipeline.formats.manifest import report_key
from bandit_worker.pipeline.formats.shuffle import NO_VERSION
from bandit_worker.pipeline.learn.cells import Cells
from bandit_worker.pipeline.learn.reporting import ReportDraft

# Only the status page reads them back, so with many experiments they take turns.
_REPORTS_PER_PUBLICATION = 20


class Reporter:
    def __init__(self, policies: Published) -> None:
        self._tests = defaultdict[str, SampleRatioTest](partial(SampleRatioTest, NO_VERSION))
        self._unstored: dict[str, ReportDraft] = {}
        self._inherited = {key: each.value for key, each in policies.highest.items()}
        """What readers have been serving since before this worker took over."""

    @property
    def has_more(self) -> bool:
        return bool(self._unstored)

    def observe(self, experiment: str, cells: Cells) -> None:
        self._test(experiment).observe(cells.names, cells.impression_arms, cells.impressions)

    def complete(self, policy: Policy, draft: ReportDraft) -> Report:
        """Call for each policy that is published. Returns its report, with any mismatch and no timeline."""
        test = self._test(policy.experiment)
        if policy.model:  # its weights are only an average over past contexts
            del self._tests[policy.experiment]
        else:
            test.add_policy(policy)
            draft = draft._replace(summary=draft.summary.model_copy(update={"mismatch": test.mismatch()}))
        self._unstored[policy.experiment] = draft
        return draft.summary

    def forget(self, experiment: str) -> None:
        self._tests.pop(experiment, None)
        self._unstored.pop(experiment, None)
        self._inherited.pop(experiment.encode(), None)

    def take_due(self) -> dict[bytes, Report]:
        due = list(islice(self._unstored, _REPORTS_PER_PUBLICATION))
        return {report_key(name): self._unstored.pop(name).whole() for name in due}

    def _test(self, experiment: str) -> SampleRatioTest:
        test = self._tests[experiment]
        if inherited := self._inherited.pop(experiment.encode(), None):
            try:
                policy = Policy.model_validate_json(inherited)
            except ValidationError:  # anyone may have written to the topic
                return test
            if policy.arms and policy.published_at.tzinfo:
                test.add_policy(policy)
        return test
