"""How soon an operator's action reaches a selector."""

import random
import time
from collections import defaultdict
from datetime import UTC, datetime

from bandit_worker import NoPolicyError, Selector
from bandit_worker.log.kafka.writer import KafkaWriter
from bandit_worker.log.ports import Clock
from bandit_worker.messages.action import Action
from bandit_worker.worker.control import RemoteControl
from benchmarks.rig import CORES, Rig, spread

_ACTIONS = ("freeze", "rollback", "ship", "resume", "exclude", "reset", "archive", "resume")


def control(rig: Rig) -> None:
    """From an action's write to the first decision under it, with two workers and default settings."""
    delays_s, rng = defaultdict(list), random.Random(0)
    with rig.topics() as topics, rig.group(topics, '[experiments.x]\narms = ["a", "b"]\n') as group:
        group.start(workers=2, cores=CORES)
        with Selector.connect(group.config) as selector, KafkaWriter(group.kafka) as writer:

            def visit():
                """Returns the id of the last action that the decision was made under."""
                policy = selector.policy("x")
                try:
                    selector.send(shown := selector.select("x"))
                    if rng.random() < 0.1:
                        selector.reward(shown.impression_id)
                except NoPolicyError:
                    pass
                return policy.actions[-1].id if policy and policy.actions else None

            group.wait_until(lambda: visit() or ((found := selector.policy("x")) and found.has_data))
            rig.store.kafka = group.kafka
            remote = RemoteControl(group.kafka, rig.store, "x")
            for name in _ACTIONS * rig.rounds:
                until_s = time.monotonic() + 0.5 + rng.random()  # so as not to keep in step with any timer
                group.wait_until(lambda until_s=until_s: [visit()] and time.monotonic() > until_s)
                now = datetime.now(UTC)
                options = {
                    "rollback": {"to": now},
                    "ship": {"arm": "b"},
                    "exclude": {"since": now.replace(year=2020)},
                }
                action, started_s = Action.of(name, **options.get(name, {})), time.monotonic()
                remote.send(action, writer, Clock(), wait_s=0)
                group.wait_until(lambda action=action: visit() == action.id, every_s=0.005)
                delays_s[name].append(time.monotonic() - started_s)
                if selector.policy("x").actions[-1].refused:
                    raise RuntimeError(selector.policy("x").actions[-1].outcome)
    for name, each in delays_s.items():
        print(f"  {name:9} {spread(each, '.2f')} s")
