"""Brings operators' actions to the learner, through the evidence topic."""

from contextlib import suppress

from pydantic import ValidationError

from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.config.section import suggestion
from bandit_worker.core.errors import ControlError
from bandit_worker.log.ports import Clock, Log, Partition, Store, Writer
from bandit_worker.log.published import Published
from bandit_worker.messages.action import Action
from bandit_worker.messages.policy import Policy
from bandit_worker.pipeline.formats.evidence import EVIDENCE, Control, Inherit
from bandit_worker.pipeline.formats.fragments import as_records
from bandit_worker.worker.lineage import verify_lineage

_LOOK_EVERY_S = 0.05


def inherit_actions(kafka: KafkaConfig, log: Log) -> None:
    """A new group takes up those in the policies, before it reads any input that they may exclude."""
    evidence, policies = Partition(kafka.evidence_topic, 0), []
    if log.store.ends([evidence])[evidence]:
        return
    for each in Published(log.store, kafka.policies_topic).highest.values():
        with suppress(ValidationError):  # anyone may have written to the topic
            if b'"actions":[{' in each.value and (policy := Policy.model_validate_json(each.value)).actions:
                done = [action.action for action in policy.actions if not action.refused]
                if not each.is_archived or done[-1:] == ["archive"]:  # else it only left the config
                    policies.append(policy.model_dump_json())
    if policies:
        _send(kafka, log.writer, Inherit(policies))


class RemoteControl:
    """Steers one experiment of a running group."""

    def __init__(self, kafka: KafkaConfig, store: Store, experiment: str) -> None:
        if not verify_lineage(kafka, store):
            raise ControlError(
                f"No worker has run in group {kafka.group} yet. Start one, or check the config."
            )
        self._kafka, self._experiment = kafka, experiment
        self._published = Published(store, kafka.policies_topic)

    def policy(self) -> Policy:
        """Raises `ControlError` if the group has published none."""
        published, name = self._published.highest, self._experiment
        if (found := published.get(name.encode())) is None:
            known = [key.decode(errors="replace") for key in published]
            raise ControlError(f"{name!r} has no policy; {suggestion(name, known) if known else 'none has'}")
        if found.group not in (None, self._kafka.group):
            raise ControlError(
                f"Group {found.group} publishes {name!r}. Give the config that names that group."
            )
        return Policy.model_validate_json(found.value)

    def send(self, action: Action, writer: Writer, clock: Clock, wait_s: float) -> Action | None:
        """Returns it with its outcome, or None if no policy lists it in time. It is stored either way."""
        _send(self._kafka, writer, Control(self._experiment, action.model_dump_json()))
        deadline_s = clock.seconds() + wait_s
        while clock.seconds() < deadline_s:
            clock.sleep(_LOOK_EVERY_S)
            if self._experiment.encode() in self._published.refresh():
                for each in self.policy().actions:
                    if each.id == action.id:
                        return each
        return None


def _send(kafka: KafkaConfig, writer: Writer, record: Control | Inherit) -> None:
    writer.send_together({Partition(kafka.evidence_topic, 0): as_records(EVIDENCE.encode(record))})
    writer.flush()
