"""A worker on the in-memory log, with a template whose experiments come and go."""

import json

from bandit_worker import Config
from bandit_worker.log.ports import Partition
from bandit_worker.log.published import Published
from bandit_worker.messages.action import Action
from bandit_worker.worker.control import RemoteControl
from tests.support.memory_log import MemoryClient
from tests.support.schedules import World
from tests.support.traffic import Send

TEMPLATE = {"archive_after": "1h", "attribution_window": "1m", "policy": "thompson"}
TABLES = {"article-*": TEMPLATE, "x": {"arms": ["a", "b"], "policy": "random"}}


class Newsroom(World):
    def __init__(self, seed=0, tables=TABLES):
        super().__init__(seed, Config.from_table({"experiments": tables}), shards=1)
        self.cluster.sizes |= {"impressions": 1, "clicks": 1}
        self.reader, self.ids = MemoryClient(self.cluster, "reader"), 0
        self.home = Partition(self.config.kafka.policies_topic, 0)

    def show(self, *names, times=2, arms="ab"):
        """Each impression is clicked."""
        for name in names:
            for _ in range(times):
                self.ids += 1
                event = {"impression_id": f"i{self.ids}", "timestamp": self.clock.wall() // 1000}
                shown = event | {"experiment": name, "arm": arms[self.ids % len(arms)]}
                self.produce([Send(0, "impressions", shown, 0), Send(0, "clicks", event, 0)])

    def wait(self, hours):
        self.seconds += hours * 3600
        self.show("x", times=300)

    def change(self, tables):
        self.config = Config.from_table({"experiments": tables})
        for process in self.processes:
            process.worker.configure(self.config, self.clock.wall())
        self.idle(8)

    def run(self):
        self.drain()
        self.idle(8)

    def act(self, name, action):
        asked = Action.of(action, "ana")
        RemoteControl(self.config.kafka, self.reader, name).send(asked, self.reader, self.clock, wait_s=0)
        self.idle(8)

    def topic(self):
        found = Published(self.reader, self.home.topic).highest
        return {key.decode(): json.loads(each.value) for key, each in found.items()}

    def states(self):
        return {name: each["state"] for name, each in self.topic().items()}

    def results(self):
        policies = self.status(archived=True)["policies"]
        return sorted(
            (each["experiment"], sum(arm["clicks"] for arm in each["arms"]))
            for each in policies
            if each["state"] == "archived"
        )
