"""What producers call things, and how well a name fits a role: from 0 to 1."""

import re
from collections.abc import Mapping
from functools import lru_cache

Weights = Mapping[str, float]


def _weights(*groups: tuple[float, str]) -> Weights:
    return {word: weight for weight, text in groups for word in text.split()}


ARM = _weights(
    (1, "arm variant variation treatment"),
    (0.8, "banner creative bucket cell alternative headline"),
    (
        0.6,
        "group promotion offer ad item product object article content sku doc document hit action template",
    ),
)
CIRCUMSTANCE = _weights(
    (1, "user visitor anonymous session device browser os platform country city region locale language lang"),
    (1, "library version source type event ip agent token secret password email position rank tenant app"),
)
EXPERIMENT = _weights((1, "experiment"), (0.8, "test exp flag"))
POSITION = _weights((1, "position pos rank ordinal"), (0.7, "slot index"))
PROPENSITY = _weights((1, "propensity pscore"), (0.8, "probability prob"))
AMOUNT = _weights((1, "reward revenue"), (0.8, "amount total"), (0.6, "value"))
REWARD_ID = _weights((1, "click order transaction purchase conversion"))
TIME = _weights((1, "timestamp ts time datetime"), (0.8, "at when t"), (0.6, "date hour created"))
OTHER_TIME = _weights(
    (0.3, "sent received original ingested processed loaded updated"),
    (1.5, "first previous last signup registered birth expires expiry session user published"),
)
IMPRESSION_ID = _weights((1, "impression request ranking query decision auction view exposure"))
PERSON = _weights((1, "user visitor anonymous session device client customer pseudo"))
UNIT = _weights(
    (1, "unit user uid customer member shopper"),
    (0.8, "account visitor anonymous pseudo distinct targeting"),
    (0.6, "device client session"),
)
GOAL = _weights(
    (1, "purchase purchased order conversion converted"), (0.7, "signup checkout"), (0.4, "click")
)
CONTROL_ARMS = ("control", "baseline", "original", "default", "old", "off", "false")
IMPRESSION_KIND = _weights(
    (1, "impression exposure exposed ranking shown served displayed imp experiment"),
    (0.7, "view viewed display show seen query search assigned assignment decision"),
)
OTHER_KIND = _weights((0.5, "page screen cart checkout"))
CLICK_KIND = _weights(
    (1, "click clicked tap tapped select selected interaction reward"),
    (0.7, "conversion converted purchase purchased order completed signup"),
)

_GENERIC = frozenset(
    ["id", "ids", "uuid", "name", "key", "code", "value", "ms", "millis", "micros", "utc", "usd"]
)
_KIND_WORDS = frozenset(["event", "type", "kind", "action", "name", "ce", "x", "message", "record", "detail"])
_ENVELOPES = _KIND_WORDS | {"headers", "header", "payload", "data", "after", "meta", "metadata"}
_PAIR = re.compile(r"\[\?\w+ == (.*)\]\..* \| \[0\]")


@lru_cache(maxsize=1 << 14)
def words(path: str) -> tuple[str, ...]:
    """In a list of names and values, the name stands for the value."""
    return tuple(map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", _PAIR.sub(r".\1", path))))


def _weight(word: str, weights: Weights) -> float:
    return max(weights.get(each, 0) for each in (word, word.removesuffix("s"), word.removesuffix("id")))


def fit(path: str, weights: Weights) -> float:
    """A name is what its last word says: `banner_id` is a banner, and `banner_position` hardly is."""
    found = list(words(path))
    last = found[-1:]
    while found and found[-1] in _GENERIC:
        found.pop()
    whole = [_weight(each, weights) for each in (*last, *found[-1:])]
    return max([0, *whole, *(0.4 * _weight(each, weights) for each in found[-2:-1])])


def mention(text: str, weights: Weights) -> float:
    """By any of its words."""
    return max([0, *(_weight(each, weights) for each in words(text))])


def names_a_kind(path: str) -> bool:
    """As `event_type` does, and `device.type` does not."""
    return bool(found := words(path)) and found[-1] in _KIND_WORDS and _ENVELOPES.issuperset(found)
