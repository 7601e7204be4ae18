"""A draft as commented TOML. Whatever came from an event stays inside a string or a comment."""

import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping

from pydantic import BaseModel, SecretStr

from bandit_worker.config import Config
from bandit_worker.worker.drafting.draft import Answer, Draft, Setting

_WIDTH = 110


def _visible(text: str) -> str:
    """With TOML's escapes for what cannot be printed."""
    return "".join(each if each.isprintable() else _escape(ord(each)) for each in text)


def _escape(code: int) -> str:
    return f"\\u{code:04X}" if code < 1 << 16 else f"\\U{code:08X}"


def _value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, int):
        return str(value)
    if '"' in (text := str(value)) and "'" not in text and text.isprintable():
        return f"'{text}'"
    return '"' + _visible(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _key(name: str) -> str:
    return name if re.fullmatch("[A-Za-z0-9_-]+", name) else _value(name)


def _comment(text: str) -> list[str]:
    lines = textwrap.wrap(_visible(text), _WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    return [f"# {line}" for line in lines]


def _argument(text: str) -> str:
    return f'"{text}"' if "'" in text and not re.search(r'["$`!\\]', text) else shlex.quote(text)


def _as_options(answer: Answer) -> str:
    """What gives that answer on the command line."""
    return " ".join(
        f"--{name.replace('_', '-')} {_argument(each)}"
        for name, value in answer.hints.items()
        for each in (value if isinstance(value, tuple) else [value])
        if each
    )


def _lines(setting: Setting) -> Iterator[str]:
    if doubt := setting.doubt:
        yield from _comment(f"GUESS. {doubt.question} Edit this, or run init again with one of:")
        yield from (f"#   {_visible(_as_options(each))}" for each in doubt.answers)
    line, comment = f"{_key(setting.key)} = {_value(setting.value)}", _visible(setting.comment)
    if comment and len(line) + len(comment) + 4 <= _WIDTH:
        yield f"{line}  # {comment}"
    else:
        yield from (*_comment(setting.comment), line)


def _connection(name: str, section: BaseModel) -> Iterator[str]:
    """The settings that were given, but no secret. A SASL extension may be one."""
    for key, value in section.model_dump(mode="json", exclude_unset=True, exclude_none=True).items():
        if isinstance(getattr(section, key), SecretStr | Mapping):
            yield f"# {key} stays in the environment, as BANDIT_{name.upper()}__{key.upper()}."
        else:
            yield from _lines(Setting(key, value))


def as_toml(draft: Draft, connection: Config | None = None) -> str:
    sections = {"kafka": connection.kafka, "registry": connection.registry} if connection else {}
    tables = {name: list(_connection(name, section)) for name, section in sections.items() if section}
    named = {"fields.impression": draft.impression, "fields.click": draft.click}
    named |= {f"experiments.{_key(name)}": draft.experiment for name in draft.experiments}
    tables |= {name: [line for each in settings for line in _lines(each)] for name, settings in named.items()}
    head = "# Written by `bandit-worker init` from a sample of the events. After an edit, run `check`.\n"
    return head + "".join(
        f"\n[{name}]\n" + "".join(f"{line}\n" for line in lines) for name, lines in tables.items()
    )
