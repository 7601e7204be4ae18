"""Generates `schemas/` from the models: `python -m bandit_worker.cli.schemas FOLDER`."""

import json
import sys
from pathlib import Path

from pydantic import BaseModel

from bandit_worker.cli.vectors import vectors
from bandit_worker.config import Config
from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.messages.dead_letter import DeadLetter
from bandit_worker.messages.events import Click, Impression, JsonSchema
from bandit_worker.messages.policy import Policy
from bandit_worker.messages.status import Status

_DEFAULTS = KafkaConfig()
_CHANNELS: dict[str, tuple[type[BaseModel], str, str]] = {
    "impression": (Impression, _DEFAULTS.impressions_topic, "receive"),
    "click": (Click, _DEFAULTS.clicks_topic, "receive"),
    "policy": (Policy, _DEFAULTS.policies_topic, "send"),
    "dead-letter": (DeadLetter, _DEFAULTS.dead_letters_topic, "send"),
}
_MODELS: dict[str, type[BaseModel]] = {"config": Config, "status": Status}
_MODELS |= {name: model for name, (model, _, _) in _CHANNELS.items()}


def _async_api() -> JsonSchema:
    channels, operations = {}, {}
    for name, (model, topic, action) in _CHANNELS.items():
        message = {"summary": model.__doc__, "payload": {"$ref": f"./{name}.schema.json"}}
        channels[topic] = {"address": topic, "messages": {name: message}}
        operations[f"{action}-{name}"] = {"action": action, "channel": {"$ref": f"#/channels/{topic}"}}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "bandit-worker", "version": "1"},
        "defaultContentType": "application/json",
        "servers": {"kafka": {"host": _DEFAULTS.bootstrap_servers, "protocol": "kafka"}},
        "channels": channels,
        "operations": operations,
    }


def schema_files() -> dict[str, str]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    documents = {
        f"{name}.schema.json": dialect | model.model_json_schema() for name, model in _MODELS.items()
    }
    documents["asyncapi.json"] = _async_api()
    documents["test-vectors.json"] = vectors()
    return {
        name: json.dumps(document, indent=2, ensure_ascii=False) + "\n"
        for name, document in documents.items()
    }


if __name__ == "__main__":
    for file_name, text in schema_files().items():
        Path(sys.argv[1], file_name).write_text(text, encoding="utf-8")
