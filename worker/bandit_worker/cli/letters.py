"""`letters`: from the dead letters topic to a file, and from that file back into the input topics."""

import sys
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

from pydantic import ValidationError

from bandit_worker.client.topic import LabelledValue, TopicClient
from bandit_worker.config import Config
from bandit_worker.core.errors import BanditError
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.problems import describe_problems

_MOST_IN_BATCH = 2000


def run_letters(config: Path, resend: Path | None) -> None:
    if resend:
        resend_letters(Config.load(config), resend)
    else:
        print_letters(Config.load(config))


def print_letters(config: Config) -> None:
    """One line of JSON for each record of this config's topics, if its letter holds all of it."""
    seen, shortened = set[tuple[str, int, int]](), 0
    with closing(TopicClient(config.kafka, config.kafka.dead_letters_topic)) as topic:
        for record in (each for at in range(len(topic.ends())) for each in topic.read(at, 0)):
            with suppress(ValidationError):  # anyone may have written to the topic
                letter = DeadLetter.model_validate_json(record.value or b"")
                origin = letter.topic, letter.partition, letter.offset
                if letter.topic in config.consumed_topics and origin not in seen:
                    seen.add(origin)
                    if any(each and len(each.to_bytes()) < each.size for each in (letter.key, letter.value)):
                        shortened += 1
                    else:
                        print(letter.model_dump_json(ensure_ascii=True))
    if shortened:
        print(
            f"warning: {shortened:,} letters hold only part of a record, and are left out.", file=sys.stderr
        )


def resend_letters(config: Config, file: Path) -> None:
    """Nothing is sent unless every line is a letter of this config's topics."""
    by_topic = defaultdict[str, list[bytes]](list)
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                topic, value = _record_in(line, f"Line {number} of {file}", config)
                by_topic[topic].append(value)
    for topic, values in by_topic.items():
        with closing(TopicClient(config.kafka, topic)) as client:
            sent = 0
            try:
                while sent < len(values):
                    sent += client.write(values[sent : sent + _MOST_IN_BATCH])
            finally:
                print(f"Sent {sent:,} of {len(values):,} records to {topic}.")
    if not by_topic:
        print(f"{file} has no letters.")


def _record_in(line: bytes, place: str, config: Config) -> tuple[str, LabelledValue]:
    try:
        letter = DeadLetter.model_validate_json(line)
        value = LabelledValue(letter.value.to_bytes())
        value.key = letter.key.to_bytes() if letter.key else None
        value.headers = [(each.name, each.value.to_bytes() if each.value else b"") for each in letter.headers]
    except ValueError as error:
        problem = describe_problems(error) if isinstance(error, ValidationError) else error
        raise BanditError(f"{place} is not a dead letter ({problem}). Nothing was sent.") from None
    if letter.topic not in config.consumed_topics:
        raise BanditError(
            f"{place} is of {letter.topic!r}, which this config does not read. Nothing was sent."
        )
    return letter.topic, value
