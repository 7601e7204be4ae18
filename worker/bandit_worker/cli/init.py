"""`init`: samples the topics, asks what it must, writes the config and checks it."""

import os
import sys
import time
import tomllib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.prompt import IntPrompt

from bandit_worker.cli.check import run_check
from bandit_worker.cli.outputs import check_writable
from bandit_worker.cli.text import make_console, printable
from bandit_worker.config import Config
from bandit_worker.config.environment import with_environment
from bandit_worker.config.paths import parse_path
from bandit_worker.core.errors import BanditError, InvalidRecordError
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.schema_cache import open_registry
from bandit_worker.messages.timestamps import check_time_format
from bandit_worker.worker.checkup.cluster import take_sample
from bandit_worker.worker.checkup.decoded import DecodedSample
from bandit_worker.worker.checkup.sample import Sample
from bandit_worker.worker.drafting.draft import Doubt, Hints
from bandit_worker.worker.drafting.fields import SeenRecord
from bandit_worker.worker.drafting.inference import infer
from bandit_worker.worker.drafting.toml import as_toml
from bandit_worker.worker.drafting.window import fit_window

_MOST_RECORDS, _MOST_BYTES = 10_000, 16 << 20  # of each topic, since these are parsed one by one


def run_init(
    impressions_topic: str,
    clicks_topic: str | None,
    bootstrap_servers: str | None,
    registry: str | None,
    output: Path,
    force: bool,
    no_input: bool,
    **options: Any,
) -> int:
    hints = _hints(options)
    check_writable(output)
    if os.path.lexists(output) and not force:
        raise BanditError(f"{output} exists. Replace it with --force, or name another file with --output.")
    topics = {"impressions_topic": impressions_topic, "clicks_topic": clicks_topic or impressions_topic}
    connection = _connection(topics, bootstrap_servers, registry)
    sample, now = _sample(connection), time.time_ns() // 1000
    find_schemas = open_registry(connection.registry)
    unmapped = DecodedSample(connection, sample, now, find_schemas)
    seen = {topic: _records(unmapped, topic) for topic in connection.kafka.input_topics}
    impressions, clicks = (seen[topic] for topic in topics.values())
    if not impressions:
        raise BanditError(
            f"The topic {impressions_topic} has no records to learn their shape from. Send some first."
        )

    draft = infer(impressions, clicks, hints)
    while draft.doubts and not no_input and sys.stdin.isatty() and sys.stdout.isatty():
        hints = replace(hints, **_ask(draft.doubts[0]))
        draft = infer(impressions, clicks, hints)
    table = tomllib.loads(as_toml(draft)) | {"kafka": connection.kafka}
    drafted = Config.from_table(table, "the drafted config")
    if not draft.is_by_unit:
        decoded = DecodedSample(drafted, sample, now, find_schemas)
        draft.experiment.insert(0, fit_window(decoded.rows, decoded.joined))

    text = as_toml(draft, connection)
    with output.open("w" if force else "x", encoding="utf-8") as file:
        file.write(text)
    guesses = " Look over what is marked GUESS." if draft.doubts or draft.is_by_unit else ""
    print(f"{text}\nWrote {printable(str(output))}.{guesses} This is what `check` says of it:\n", flush=True)
    return run_check(output, sample)


def _hints(options: dict[str, Any]) -> Hints:
    checks: dict[str, Callable[[str], object]] = {"experiment": str, "time_format": check_time_format}
    for name, given in options.items():
        for text in filter(None, given if isinstance(given, list) else [given]):
            try:
                checks.get(name, parse_path)(text)
            except ValueError as error:
                raise BanditError(f"--{name.replace('_', '-')}: {error}.") from None
    hints = replace(Hints(**options), id=tuple(options["id"]), id_in_clicks=tuple(options["id_in_clicks"]))
    if hints.id and hints.id_in_clicks and len(hints.id) != len(hints.id_in_clicks):
        raise BanditError("Give --id-in-clicks as often as --id: once for each part of the id.")
    return hints


def _connection(topics: dict[str, str], servers: str | None, registry: str | None) -> Config:
    """A config that can reach the records, but does not map them. An option overrides the environment."""
    given, variables = with_environment({}, os.environ, ())
    kafka = {"bootstrap_servers": "localhost:9092"} | given.get("kafka", {}) | topics
    table = {"kafka": kafka | ({"bootstrap_servers": servers} if servers else {})}
    if registry or "registry" in given:
        table["registry"] = given.get("registry", {}) | ({"url": registry} if registry else {})
    placeholders = {"experiments": {"any": {}}, "fields": {"click": {"where": "@"}}}
    return Config.from_table(table | placeholders, ", ".join(["the options", *variables]))


def _sample(config: Config) -> Sample:
    with KafkaStore(config.kafka) as store:
        topics = store.topics(config.kafka.input_topics)
        if missing := [name for name in config.kafka.input_topics if name not in topics]:
            raise BanditError(
                f"The topic {missing[0]} does not exist at {config.kafka.bootstrap_servers}. Correct its "
                "name, or --bootstrap-servers."
            )
        print(f"Sampling {' and '.join(config.kafka.input_topics)}.\n", flush=True)
        return take_sample(config, store, topics)


def _records(decoded: DecodedSample, topic: str) -> list[SeenRecord]:
    records, failures = [], []
    for parsed, time_us in decoded.roots(topic, _MOST_RECORDS, _MOST_BYTES):
        try:
            records.append(SeenRecord.of(parsed.whole(), time_us))
        except InvalidRecordError as error:
            failures.append(str(error))
    if failures and not records:
        reason = failures[0].replace("in [registry]", "with --registry")
        raise BanditError(f"No sampled record of {topic} can be read: {printable(reason)}.")
    return records


def _ask(doubt: Doubt) -> dict[str, Any]:
    console = make_console()
    console.print(printable(doubt.question))
    for number, answer in enumerate(doubt.answers, start=1):
        console.print(f"  {number}  {printable(answer.label)}", soft_wrap=True)
    choices = [str(number + 1) for number in range(len(doubt.answers))]
    try:
        chosen = IntPrompt.ask("Choose", console=console, choices=choices, default=1, show_choices=False)
    except EOFError:
        raise BanditError(
            "There was no answer, so nothing was written. --no-input takes the guesses."
        ) from None
    console.print()
    return doubt.answers[chosen - 1].hints
