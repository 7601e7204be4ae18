"""Reads back what the workers last published."""

from collections.abc import Iterable, Iterator

from pydantic import ValidationError

from bandit_worker.config import Config
from bandit_worker.config.templates import is_template
from bandit_worker.core.errors import BanditError, StateError
from bandit_worker.kafka_common.publications import Publication
from bandit_worker.log.ports import Store
from bandit_worker.log.published import Published, follow_status, read_results
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.problems import describe_problems
from bandit_worker.messages.status import Status, Tally, with_results
from bandit_worker.pipeline.formats.manifest import TALLY_KEY
from bandit_worker.worker.lineage import verify_lineage


def live_policies(config: Config, published: dict[bytes, Publication]) -> dict[str, Publication]:
    """Those of the config's tables, and any more that its group has published."""
    found = {key.decode(errors="replace"): each for key, each in published.copy().items()}
    others = (
        name
        for name, each in found.items()
        if each.group == config.kafka.group or each.template in config.experiments
    )
    names = (name for name in (*config.experiments, *sorted(others)) if not is_template(name))
    return {name: found[name] for name in names if name in found and not found[name].is_archived}


def _parsed(publications: Iterable[Publication]) -> Iterator[Policy]:
    return (Policy.model_validate_json(each.value) for each in publications)


def read_status(config: Config, store: Store, archived: bool = False) -> Status:
    """The config's own experiments, then those of templates by name, and then the `archived` ones."""
    kafka, warnings = config.kafka, []
    try:
        if not verify_lineage(kafka, store):
            warnings.append(
                f"No worker has run in group {kafka.group} yet. Start one with `bandit-worker run`."
            )
    except StateError as error:
        warnings.append(str(error))
    # The counts first, so that the policies include all that they count.
    counted = follow_status(store, kafka.status_topic).highest.get(TALLY_KEY)
    published = Published(store, kafka.policies_topic).highest
    try:
        tally = Tally.model_validate_json(counted.value) if counted else Tally()
        policies = [each for each in _parsed(live_policies(config, published).values()) if each.is_live]
        if archived:  # the policies topic also has some that an earlier group or release ended
            ended = (each for each in published.values() if each.is_archived and each.group == kafka.group)
            results = _parsed([*ended, *read_results(store, kafka.status_topic)])
            policies = with_results(policies, (each for each in results if each.has_results))
    except ValidationError as error:
        raise BanditError(
            f"{kafka.policies_topic} or {kafka.status_topic} holds a message that this release cannot read "
            f"({describe_problems(error)}). Upgrade, if a newer release wrote it."
        ) from None
    return Status.of(policies, tally, warnings)
