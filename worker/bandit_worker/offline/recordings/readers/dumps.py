"""Takes records out of the lines that `kcat -J` and `kafka-console-consumer` print."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from operator import attrgetter

import msgspec
import numpy as np

from bandit_worker.columns.kernel import Ints
from bandit_worker.columns.slices import Slices
from bandit_worker.columns.tokens import FLOAT, make_tokens
from bandit_worker.core.units import NEVER
from bandit_worker.pipeline.ingest.headers import encode_headers
from bandit_worker.pipeline.ingest.records import Records
from bandit_worker.pipeline.ingest.times import DECLINED, read_times

_SAMPLE_LINES = 20
_REFUSALS = (ValueError, msgspec.DecodeError, RecursionError)

_TIME = rb"(?:(?:Create|LogAppend)Time:(-?\d{1,19})|NO_TIMESTAMP)"
_NUMBERS = rb"(?:Partition|Offset|Delivery|Epoch):(?:\d+|NOT_PRESENT)"
_FIRST_SEPARATOR = re.compile(rb"(?:%b|%b)(?P<separator>\t|[^\w{\0]+)" % (_TIME, _NUMBERS))
_VALUE_START = rb'(?:\0.{4})?\{\s*"'
_KEY_AND_VALUE = re.compile(
    rb'(?:[^\t\0]*(\t)(?:[^\t]*\t)?|[^\s{"]+?( ?[-|:;,=] ?))%b' % _VALUE_START, re.DOTALL
)
_SUMMARY = re.compile(rb"Processed a total of \d+ messages")
_HEADER = re.compile(rb"[\w.-]+:")
_NO_HEADERS, _NULL = b"NO_HEADERS", b"null"

_Part = str | dict[str, object] | None


class _Envelope(msgspec.Struct, gc=False):
    topic: str
    partition: object
    offset: object
    payload: _Part
    ts: float | None = None
    key: _Part | int | list[object] = None
    headers: tuple[str | None, ...] | dict[str, str | None] | None = None
    """Names and values in turn, or by name."""


_open_envelope = msgspec.json.Decoder(_Envelope, strict=False).decode


def unwrapper_for(first: Records) -> Callable[[Records], Records]:
    """Tells from a file's first lines whether it is a dump."""
    lines = first.values.take(slice(_SAMPLE_LINES)).tolist()
    if any(map(_envelope_or_none, lines)):
        return _from_kcat
    if layout := _console_layout(lines):
        return partial(_from_console, layout)
    return lambda records: records


def _envelope_or_none(line: bytes) -> _Envelope | None:
    with suppress(*_REFUSALS):
        return _open_envelope(line)
    with suppress(*_REFUSALS):  # kcat writes a binary record's bytes as they are, which is not UTF-8
        return msgspec.convert(json.loads(line.decode(errors="surrogateescape")), _Envelope, strict=False)
    return None


def _as_bytes(part: object) -> bytes | None:
    """With `-s avro`, kcat has made a key or a payload an object."""
    if part is None:
        return None
    text = part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")


def _as_slices(parts: Sequence[object]) -> Slices | None:
    """None if all are null."""
    with suppress(TypeError, ValueError):
        return Slices.of(list(map(str.encode, parts)))  # type: ignore[arg-type]
    return None if parts.count(None) == len(parts) else Slices.of_nullable(list(map(_as_bytes, parts)))


def _kcat_headers(headers: tuple[str | None, ...] | dict[str, str | None] | None) -> bytes:
    parts = list(chain(*headers.items())) if isinstance(headers, dict) else headers or ()
    names = ((each or "").encode(errors="replace").decode() for each in parts[::2])
    return encode_headers(zip(names, map(_as_bytes, parts[1::2]), strict=False))


def _from_kcat(records: Records) -> Records:
    lines = records.values.tolist()
    try:
        envelopes = list(map(_open_envelope, lines))
    except _REFUSALS:  # a line that is no envelope stays as it is, to be counted as invalid
        envelopes = [
            _envelope_or_none(line) or _Envelope("", 0, 0, line.decode(errors="surrogateescape"))
            for line in lines
        ]
    values, stamps, keys, headers = (
        list(map(attrgetter(name), envelopes)) for name in ("payload", "ts", "key", "headers")
    )
    encode = _kcat_headers if dict in map(type, headers) else cache(_kcat_headers)
    return replace(
        records,
        values=_as_slices(values) or Slices.of([b""] * len(lines)),
        times=_record_times(stamps),
        keys=_as_slices(keys),
        headers=Slices.of(list(map(encode, headers))) if any(headers) else None,
    )


def _record_times(stamps: Sequence[float | bytes | None]) -> Ints:
    """The tools write milliseconds, but a script in their place may write any unit."""
    bits = np.nan_to_num(np.array(stamps, np.float64)).view(np.int64)
    times = read_times(make_tokens(len(bits), FLOAT, bits), np.empty(0, np.uint8))
    return np.where(times == DECLINED, NEVER, times)


def _console_layout(lines: list[bytes]) -> re.Pattern[bytes] | None:
    """It matches any line. Its groups are the time, the headers, the key and the value.

    The console consumer prints whichever of them it was asked to, in that order. One field before the value
    may be the key or the headers, so it is read as both.
    """
    lines = [each for each in lines if not _SUMMARY.fullmatch(each)]
    if marked := next(filter(None, map(_FIRST_SEPARATOR.match, lines)), None):
        separator = re.escape(marked["separator"])
    else:
        keyed = [found for each in lines if not _is_record(each) and (found := _KEY_AND_VALUE.match(each))]
        if 2 * len(keyed) <= len(lines):
            return None
        separator = re.escape(keyed[0][1] or keyed[0][2])
    start = rb"(?:%b%b)?(?:%b%b)*" % (_TIME, separator, _NUMBERS, separator)
    # A separator such as a dash may well be in a key, so then all before the value is the key.
    is_distinct = separator == re.escape(b"\t") or b"|" in separator or b" " in separator
    field = rb"((?:(?!%b).)*+)%b" % (separator, separator)
    fields = rb"(?:%b)??%b" % (field, field) if is_distinct else rb"()([^{]*?)%b" % separator
    value = rb"(?=%b|null$)" % _VALUE_START
    return re.compile(rb"%b(?:(?!\0.{4}\{)%b%b)?(.*)" % (start, fields, value), re.DOTALL)


def _is_record(line: bytes) -> bool:
    with suppress(*_REFUSALS):
        return line.startswith(b"\0") or isinstance(msgspec.json.decode(line), dict)
    return False


def _console_headers(text: bytes | None) -> bytes:
    """A comma parts two headers only where a name and a colon follow it."""
    pairs = (each.partition(b":") for each in re.split(rb",(?=%b)" % _HEADER.pattern, text or b""))
    return encode_headers(
        (name.decode(errors="replace"), None if value == _NULL else value)
        for name, colon, value in pairs
        if colon
    )


def _from_console(layout: re.Pattern[bytes], records: Records) -> Records:
    if _SUMMARY.fullmatch(records.values[len(records) - 1]):
        records = records.take(slice(-1))
    if not len(records):
        return records
    matches = filter(None, map(layout.match, records.values))
    stamps, own_headers, keys, values = zip(*map(re.Match.groups, matches), strict=True)
    headers = [
        own or (key if key and _HEADER.match(key) else None)
        for own, key in zip(own_headers, keys, strict=True)
    ]
    return replace(
        records,
        values=Slices.of([b"" if each == _NULL else each for each in values]),
        times=_record_times(stamps),
        keys=Slices.of_nullable([None if each in (_NULL, _NO_HEADERS) else each for each in keys]),
        headers=Slices.of(list(map(cache(_console_headers), headers))) if any(headers) else None,
    )
