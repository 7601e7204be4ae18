"""What the hand loop parses each shape of record into."""

from datetime import datetime

import msgspec


class Shown(msgspec.Struct, gc=False):
    experiment: str  # in the order of the events, which is the fastest to parse
    impression_id: str
    arm: str
    timestamp: int
    propensity: float
    policy_version: int


class Clicked(msgspec.Struct, gc=False):
    impression_id: str
    timestamp: int


class IsoShown(Shown):
    timestamp: datetime


class IsoClicked(Clicked):
    timestamp: datetime


class Request(msgspec.Struct, gc=False):
    id: str
    time: int


class Test(msgspec.Struct, gc=False):
    name: str
    variant: str
    chance: float
    version: int


class NestedShown(msgspec.Struct, gc=False):
    request: Request
    test: Test


class NestedClicked(msgspec.Struct, gc=False):
    request: Request


class Param(msgspec.Struct, gc=False):
    key: str
    value: str


class WithParams(msgspec.Struct, gc=False):
    timestamp: int
    params: list[Param]
    client_time: int | None = None


class Context(msgspec.Struct, gc=False):
    bot: bool = False


class Tracked(msgspec.Struct, gc=False):
    event: str
    impression_id: str
    arm: str
    timestamp: int
    context: Context | None = None


class Item(msgspec.Struct, gc=False):
    id: str
    slot: int


class Ranking(msgspec.Struct, gc=False):
    request: str
    timestamp: int
    items: list[Item]


class SlotClicked(msgspec.Struct, gc=False):
    request: str
    slot: int
    timestamp: int


STRUCTS = {  # for each job, an impression's and a click's
    "plain": (Shown, Clicked),
    "experiments": (Shown, Clicked),
    "iso": (IsoShown, IsoClicked),
    "nested": (NestedShown, NestedClicked),
    "key-value list": (WithParams, Clicked),
    "shared topic": (Tracked, Clicked),
    "rankings": (Ranking, SlotClicked),
}
