"""Dead letters in a form that any topic takes."""

import msgspec

from bandit_worker.log.ports import KeyedValues, Offer
from bandit_worker.messages.dead_letter import DeadLetter, Payload


class _Origin(msgspec.Struct):
    topic: str
    partition: int
    offset: int


_ORIGIN = msgspec.json.Decoder(_Origin)


def offer_of(letter: bytes) -> Offer:
    """A compacted topic needs a key. With the origin as the key, it keeps one letter for each record."""
    origin = _ORIGIN.decode(letter)
    key = f"{origin.topic}/{origin.partition}/{origin.offset}".encode()
    return Offer(key, [(key, letter)], None, _shortened)


def _shortened(offer: Offer, halvings: int) -> KeyedValues:
    letter = DeadLetter.model_validate_json(offer.records[0][1] or b"")
    length = max(len(each.data) for each in (letter.key, letter.value) if each)
    if not length >> (halvings - 1):
        return []
    kept = length >> halvings & ~3  # base64 comes in fours

    def cut(payload: Payload | None) -> Payload | None:
        return payload and payload.model_copy(update={"data": payload.data[:kept]})

    shorter = letter.model_copy(update={"key": cut(letter.key), "value": cut(letter.value)})
    return [(offer.key, shorter.model_dump_json().encode())]
