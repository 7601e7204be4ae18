"""Replays of traffic with units, against the oracle."""

import json
import random

import polars as pl
import pytest

from bandit_worker import Config
from bandit_worker.messages.events import STREAMS
from bandit_worker.offline import replay as replaying
from tests.support.recordings import replay
from tests.support.schedules import check_model
from tests.support.traffic import Traffic
from tests.support.unit_traffic import UNIT_EXPERIMENTS, generate_units, unit_summary

CONFIG = Config.from_table({"experiments": UNIT_EXPERIMENTS})


@pytest.mark.parametrize("order", ["as sent", "shuffled", "reversed"])
def test_json_lines_in_any_order_match_the_oracle(order, tmp_path, monkeypatch):
    monkeypatch.setattr(replaying, "_ROUND_ROWS", 500)
    traffic, letters = generate_units(5, 600), []
    written = Traffic(traffic.sends[:: -1 if order == "reversed" else 1])
    if order == "shuffled":
        random.Random(0).shuffle(written.sends)
    status = replay(
        CONFIG, written.write(tmp_path), lambda each: letters.append(each.model_dump())
    ).model_dump()
    assert unit_summary(status) == traffic.expected()
    check_model(CONFIG, status, traffic, "layout")
    traffic.check_letters(letters)


def test_tables_whose_only_id_is_the_units_match_the_oracle(tmp_path):
    traffic = generate_units(6, 600)
    for send in traffic.sends:
        closer = {"unit_id": send.event.get("impression_id"), "experiment": "signup"}
        is_banner = send.event.get("experiment") == "banner"
        send.event = {
            key: each for key, each in send.event.items() if key not in ("impression_id", "context")
        }
        if is_banner:
            send.event |= closer if "unit_id" not in send.event else {"experiment": "signup"}
    for stream in STREAMS:
        lines = "\n".join(
            json.dumps(each | {"unit_id": str(each["unit_id"])}) for each in traffic.events(stream)
        )
        pl.read_ndjson(lines.encode(), infer_schema_length=None).write_csv(tmp_path / f"{stream}.csv")
    assert unit_summary(replay(CONFIG, tmp_path).model_dump()) == traffic.expected()
