"""The fast path of JMESPath, against its library."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bandit_worker.columns import tokens
from bandit_worker.columns.slices import Slices
from bandit_worker.config.paths import literal, parse_path
from bandit_worker.pipeline.ingest.codecs.json import JsonCodec
from bandit_worker.pipeline.ingest.document import Selection
from bandit_worker.pipeline.ingest.headers import decode_headers, encode_headers
from bandit_worker.pipeline.ingest.queries import Place, Queries
from bandit_worker.pipeline.ingest.records import Records
from bandit_worker.pipeline.ingest.validate import ParsedRecord, search

UNKNOWN = ("unknown",)


def outline(value):
    """As much as a token tells."""
    if isinstance(value, list | dict):
        return ("list", len(value)) if isinstance(value, list) else ("object",)
    return type(value).__name__, value


def outline_of_token(text, kind, size, value):
    return {
        tokens.NULL: lambda: outline(None),
        tokens.INTEGER: lambda: outline(value),
        tokens.UNSIGNED: lambda: outline(value + 2**64),
        tokens.FLOAT: lambda: outline(np.int64(value).view(np.float64).item()),
        tokens.BOOLEAN: lambda: outline(bool(value)),
        tokens.TEXT: lambda: outline(text[value : value + size].tobytes().decode()),
        tokens.LIST: lambda: ("list", size),
        tokens.OBJECT: lambda: ("object",),
        tokens.UNKNOWN: lambda: UNKNOWN,
    }[kind]()


def both_ways(expressions, events, key=b"k", headers=()):
    """For each expression and event, what the fast path finds and what the library does."""
    count, selection, paths = len(events), Selection(), list(map(parse_path, expressions))
    values = Slices.of([json.dumps(each).encode() for each in events])
    extras = (Slices.of([each] * count) for each in (key, encode_headers(headers)))
    records = Records("t", 0, values, np.arange(count), np.arange(count), *extras)

    def run(queries):
        root = Place((), np.arange(len(queries.records)))
        found = [queries.tokens(queries.evaluate(path.tree, root)) for path in paths]
        return [outline_of_token(queries.text, *token) for column in found for token in column.tolist()]

    run(Queries.planning(selection))
    codec = JsonCodec(selection)
    roots = [ParsedRecord(records, index, lambda at: codec.parse(records, at)).root for index in range(count)]
    slow = [outline(search(path, root)) for path in paths for root in roots]
    return run(Queries(selection, codec.read(records), records)), slow


EVENT = {
    "event": "ranking",
    "a.b": 1,
    "total": 80.5,
    "context": {"bot": False},
    "items": [{"id": "x", "tags": ["new"]}, {"id": "y", "hidden": True}],
    "params": [{"key": "n", "value": {"int": "7"}}, {"key": "arm", "value": {"text": "b"}}],
}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ('"a.b"', 1),
        ("items[0].id", "x"),
        ("items[-1].id", "y"),
        ("items[0].tags[0]", "new"),
        ("items[2].id", None),
        ("params[?key=='arm'].value.text | [0]", "b"),
        ("params[?key=='n'] | [0].value.int", "7"),
        ("(params[?key=='n'].value)[0].int", "7"),
        ("items[?!hidden]", [0]),
        ("items[].id", [0, 0]),
        ("items[:1]", [0]),
        ("revenue || total", 80.5),
        ("not_null(context.bot, total)", False),
        ("event == 'ranking' && !context.bot", True),
        ("total >= `100` || event != 'ranking'", False),
        ("contains(['view', 'ranking'], event)", True),
        ("starts_with(_headers.ce_type, 'shop.')", True),
        ('_headers."trace-id"', None),
        ("_key", "k"),
        ("'hero'", "hero"),
    ],
)
def test_the_usual_paths_stay_on_the_fast_path(expression, expected):
    headers = [("ce_type", b"old"), ("trace-id", None), ("ce_type", b"shop.shown")]
    assert both_ways([expression], [EVENT], headers=headers) == ([outline(expected)], [outline(expected)])


def test_lists_keep_their_elements_across_the_blocks_in_which_a_chunk_is_parsed():
    events = [
        {"items": [{"id": f"{n}-{at}", "tags": [n] * at} for at in range(n % 7)]}
        if n != 3000
        else {"items": 1}
        for n in range(5000)
    ]
    fast, slow = both_ways(["items[-1].id", "items[-1].tags[0]", "items[?tags].id | [0]"], events)
    assert fast == slow


def test_a_key_that_is_json_or_not_ascii_is_read_by_the_library():
    fast, slow = both_ways(["_key.id", "_key"], [{}], key='{"id":"é"}'.encode())
    assert (fast, slow) == ([UNKNOWN] * 2, [outline("é"), outline('{"id":"é"}')])


@given(st.lists(st.tuples(st.text(), st.none() | st.binary(max_size=200)), max_size=4), st.integers(0, 40))
def test_headers_come_back_as_far_as_they_are_whole(headers, lost):
    encoded = encode_headers(headers)
    assert decode_headers(encoded) == headers
    cut = decode_headers(encoded[: max(len(encoded) - lost, 0)])
    assert cut == headers[: len(cut)]


keys = st.sampled_from("ab")
scalars = st.sampled_from(
    [None, True, False, 0, 1, -1, 1.0, 0.5, 2**53 + 1, 2**63, 2**64, "", "x", "xé", "1"]
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=12
)
FORMS = [
    *(
        "{}.a",
        "{}.b",
        "{}[0]",
        "{}[-1]",
        "{}[1].a",
        "{}[*]",
        "{}[*].a",
        "{}[]",
        "{}[].b",
        "{}[:2]",
        "{}[*].a[0]",
    ),
    *(
        "({})[?{}]",
        "({})[?{}].a | [0]",
        "({}) | [0]",
        "({})[*].b[*]",
        "!({})",
        "({}) || ({})",
        "({}) && ({})",
    ),
    *(f"({{}}) {operator} ({{}})" for operator in ("==", "!=", "<", "<=", ">", ">=")),
    *("not_null({}, {})", "starts_with({}, {})", "contains(['x', `1`], {})", "length({})", "({}).a"),
]
expressions = st.recursive(
    st.sampled_from(["a", "b", "a.b", "b.a", "a", "b"]) | scalars.map(literal),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=4,
)


@settings(max_examples=250)
@given(
    st.lists(expressions, min_size=1, max_size=4),
    st.lists(st.fixed_dictionaries({"a": values, "b": values}), max_size=6),
)
def test_whatever_the_fast_path_decides_the_library_does_too(texts, events):
    fast, slow = both_ways(texts, events)
    assert [UNKNOWN if ours == UNKNOWN else theirs for ours, theirs in zip(fast, slow, strict=True)] == fast
