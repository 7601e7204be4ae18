"""Completes the join's dead letters. A record with a unit is read again, since our topics may not hold it."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError
from bandit_worker.log.ports import Log, Partition
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.pipeline.formats.inputs import input_id_of, topic_id_of, topic_ids
from bandit_worker.pipeline.join.refusals import DueLetter

_GONE = "the input topics no longer hold it"


def send_letters(config: Config, log: Log, due: list[DueLetter]) -> None:
    lacking = defaultdict[int, list[DueLetter]](list)
    batches = [[each.letter() for each in due if each.record.value is not None]]
    for each in due:
        if each.record.value is None:
            lacking[each.record.input_id].append(each)
    for some in (batches, *(_read_again(config, log, *each) for each in lacking.items())):
        for letters in some:
            encoded = [each.model_dump_json().encode() for each in letters]
            log.writer.send_letters(config.kafka.dead_letters_topic, encoded)


def _read_again(config: Config, log: Log, input_id: int, due: list[DueLetter]) -> Iterator[list[DeadLetter]]:
    """A few at a time. Whatever is wrong with the input, every letter is written and the join goes on."""
    topic_id = topic_id_of(input_id)
    topic = next((name for name, each in topic_ids(config).items() if each == topic_id), None)
    if topic is None:  # a source that has been removed, or a file that was replayed
        yield [each.letter(_GONE) for each in due]
        return
    partition, why = Partition(topic, input_id - input_id_of(topic_id)), _GONE
    mappings = (config.mappings[name] for name in config.mappings_on(topic))
    path = " or ".join(dict.fromkeys(each.reward_path for each in mappings if each.stream == "clicks"))
    unread = {each.offset: each for each in due}
    for each in unread.values():
        each.record.topic, each.record.partition, each.record.reward_path = *partition, path or "reward"
    try:
        offsets = np.array(sorted(unread))
        offsets = offsets[offsets >= log.store.starts([partition])[partition]]
        for records in log.member.read_again(partition, offsets):
            letters = []
            for index, offset in enumerate(records.offsets.tolist()):
                record = (each := unread.pop(offset)).record
                record.value, record.key = records.values[index], records.key_at(index)
                record.headers = records.headers_at(index)
                letters.append(each.letter())
                record.drop_bytes()
            yield letters
    except BanditError as error:
        why = f"it could not be read again: {error}"
    yield [each.letter(why) for each in unread.values()]
