"""The fast path of JMESPath: an expression is evaluated for all of a document's records at once.

It covers keys; indexes, filters, projections and `[:n]` of lists; comparisons, `||`, `&&`, `!`, `not_null`,
`starts_with`, and `contains` on a literal list. Anything else comes out UNKNOWN, and goes to the library.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Bytes, Ints, Table, as_bytes, kernel
from bandit_worker.columns.memory import copy_bytes, is_ascii
from bandit_worker.columns.slices import Slices
from bandit_worker.columns.tokens import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    LIST,
    NULL,
    OBJECT,
    TEXT,
    TOKEN,
    UNKNOWN,
    make_tokens,
    owners_of,
    set_token,
)
from bandit_worker.config.paths import HEADERS, ITEM, KEY, Node
from bandit_worker.pipeline.ingest import operators
from bandit_worker.pipeline.ingest.document import (
    ELEMENT,
    Document,
    Selection,
    Steps,
    is_selectable,
    scope_of,
)
from bandit_worker.pipeline.ingest.headers import header_values
from bandit_worker.pipeline.ingest.lists import filtered, gather, rows_at, take_rows, unnest
from bandit_worker.pipeline.ingest.operators import FALSE, TRUE, UNDECIDED, as_answers, choose, unknown_where
from bandit_worker.pipeline.ingest.records import Records

# For each kind of token.
_IS_NOT_NULL = np.array([{NULL: FALSE, UNKNOWN: UNDECIDED}.get(kind, TRUE) for kind in range(UNKNOWN + 1)])


class Place(NamedTuple):
    """Values that are not read yet, so that an expression can go on inside them."""

    steps: Steps
    rows: Ints
    """In the table of the steps' scope."""


class Lists(NamedTuple):
    heads: Table
    """For each row a LIST that points into `elements`, or else NULL or UNKNOWN."""
    elements: "Value"


Value = Place | Lists | Table


class Queries:
    """Evaluates expressions on one chunk of records. A first run on none finds what must be selected."""

    def __init__(self, selection: Selection, document: Document, records: Records) -> None:
        self._selection, self.tables, self.records = selection, document.tables, records
        self.text = document.text
        """The document's, with the keys, headers and literals that have been used."""
        self._text_size, self.omits_zeros = len(document.text), document.omits_zeros
        self._virtual: dict[Steps, Table] = {}
        self.item: Value | None = None
        """What `_item` stands for, in step with the rows that are being evaluated."""

    @classmethod
    def planning(cls, selection: Selection) -> "Queries":
        tables: dict[Steps, Table] = defaultdict(lambda: np.empty((0, 1 << 20), TOKEN))
        records = Records.without_kafka("", [], np.arange(0))
        return cls(selection, Document(tables, np.empty(0, np.uint8)), records)

    def evaluate(self, node: Node, current: Value) -> Value:
        kind, children = node["type"], node["children"]
        if kind in ("identity", "current"):
            return current
        if kind == "field":
            return self._field(current, node["value"])
        if kind == "index":
            return self._index(self.lists(current), node["value"])
        if kind in ("subexpression", "index_expression", "pipe"):
            for child in children:
                current = self.evaluate(child, current)
            return current
        if kind in ("projection", "filter_projection"):
            return self._project(self.lists(self.evaluate(children[0], current)), *children[1:])
        if kind == "flatten":
            heads, elements = self.lists(self.evaluate(children[0], current))
            is_nested = np.isin(self.tokens(elements)["kind"], (LIST, UNKNOWN))
            is_unsure = np.bincount(owners_of(heads)[is_nested], minlength=len(heads)) > 0
            return Lists(unknown_where(is_unsure, heads), elements)
        if kind == "slice" and not children[0] and (children[1] or 0) > 0 and children[2] is None:
            lists = self.lists(current)
            lists.heads["size"] = lists.heads["size"].clip(max=min(children[1], (1 << 31) - 1))
            return lists
        if kind == "literal":
            return self._literal(node["value"], _length(current))
        if kind == "function_expression":
            return self._call(node["value"], children, current)
        if kind == "comparator":
            return as_answers(self._compare(node["value"], children, current))
        if kind not in ("not_expression", "or_expression", "and_expression"):
            return make_tokens(_length(current), UNKNOWN)
        first, *others = (self.tokens(self.evaluate(child, current)) for child in children)
        answers = operators.truth(first)
        if kind == "not_expression":
            return as_answers(np.where(answers == UNDECIDED, UNDECIDED, TRUE - answers))
        keeps_first = answers == (TRUE if kind == "or_expression" else FALSE)
        return unknown_where(answers == UNDECIDED, choose(keeps_first, first, others[0]))

    def truth(self, node: Node, current: Value) -> Ints:
        """As `operators.truth` of what it evaluates to."""
        if node["type"] == "comparator" and node["value"] in ("eq", "ne"):  # which always have an answer
            return self._compare(node["value"], node["children"], current)
        return operators.truth(self.tokens(self.evaluate(node, current)))

    def tokens(self, value: Value) -> Table:
        if isinstance(value, Lists):
            return value.heads
        if not isinstance(value, Place):
            return value
        steps = value.steps
        if not steps or steps[0] in (KEY, HEADERS):
            return _take_tokens(self._virtual_column(steps), value.rows)
        return gather(self.tables[scope_of(steps)], self._selection.column(steps), value.rows)

    def lists(self, value: Value) -> Lists:
        """With the elements one list after another, and no others among them."""
        heads, rows = unnest(self.tokens(value))
        elements: Value
        if isinstance(value, Lists):
            elements = take(value.elements, rows)
        elif isinstance(value, Place) and value.steps and value.steps[0] not in (KEY, HEADERS):
            self._selection.column((*value.steps, ELEMENT))
            elements = Place((*value.steps, ELEMENT), rows)
        else:  # such as `a || b`, where a token no longer tells which table holds its elements
            elements = make_tokens(len(rows), UNKNOWN)
        return Lists(heads, elements)

    def _field(self, value: Value, key: str) -> Value:
        if not isinstance(value, Place):
            kinds = self.tokens(value)["kind"]
            return make_tokens(len(kinds), np.where((kinds == OBJECT) | (kinds == UNKNOWN), UNKNOWN, NULL))
        if (*value.steps, key) == (ITEM,):
            return make_tokens(len(value.rows), NULL) if self.item is None else self.item
        if not is_selectable(key):
            return make_tokens(len(value.rows), UNKNOWN)
        return Place((*value.steps, key), value.rows)

    def _index(self, lists: Lists, index: int) -> Value:
        if abs(index) >= 1 << 31:
            return make_tokens(len(lists.heads), UNKNOWN)
        return take(lists.elements, rows_at(lists.heads, index))

    def _project(self, lists: Lists, right: Node, condition: Node | None = None) -> Lists:
        if condition:
            lists = _keep(lists, self.truth(condition, lists.elements))
        elements = self.evaluate(right, lists.elements)
        return _keep(Lists(lists.heads, elements), _IS_NOT_NULL.take(self.tokens(elements)["kind"]))

    def _compare(self, comparison: str, sides: list[Node], current: Value) -> Ints:
        left = self.tokens(self.evaluate(sides[0], current))
        is_literal = sides[1]["type"] == "literal"
        right = self._literal(sides[1]["value"], 1) if is_literal else self.evaluate(sides[1], current)
        return operators.compare(comparison, left, self.tokens(right), self.text)

    def _call(self, name: str, arguments: list[Node], current: Value) -> Table:
        count = _length(current)
        if name == "contains" and (options := _literal_scalars(arguments[0])) is not None:
            sought, answers = self.tokens(self.evaluate(arguments[1], current)), np.full(count, FALSE)
            for option in options:
                literal = self._literal(option, 1)
                answers = np.maximum(answers, operators.compare("eq", sought, literal, self.text))
            # The library takes true for 1 here, and fails to make ['a', 'b'] where `@` is null.
            is_odd = np.isin(sought["kind"], (BOOLEAN, UNKNOWN)) | (self.tokens(current)["kind"] == NULL)
            return unknown_where(is_odd, as_answers(answers))
        if name == "starts_with":
            return as_answers(self._compare(name, arguments, current))
        if name != "not_null":
            return make_tokens(count, UNKNOWN)
        first, *others = (self.tokens(self.evaluate(each, current)) for each in arguments)
        for other in others:
            # An argument that is not chosen may still fail the whole expression.
            first = unknown_where(other["kind"] == UNKNOWN, choose(first["kind"] != NULL, first, other))
        return first

    def _literal(self, value: object, count: int) -> Table:
        if isinstance(value, str):
            encoded = as_bytes(value.encode(errors="surrogatepass"))
            start = self._reserve_text(len(encoded))
            self.text[start : start + len(encoded)] = encoded
            return make_tokens(count, TEXT, start, len(encoded))
        if isinstance(value, float):
            return make_tokens(count, FLOAT, int(np.float64(value).view(np.int64)))
        if isinstance(value, int) and abs(value) < 1 << 63:
            return make_tokens(count, BOOLEAN if isinstance(value, bool) else INTEGER, value)
        return make_tokens(count, NULL if value is None else UNKNOWN)

    def _virtual_column(self, steps: Steps) -> Table:
        if steps not in self._virtual:
            records, count = self.records, len(self.records)
            if steps == (KEY,):
                self._virtual[steps] = self._as_text(records.keys)
            elif len(steps) == 2 and steps[0] == HEADERS and steps[1] is not ELEMENT:
                values = records.headers and header_values(records.headers, steps[1])
                self._virtual[steps] = self._as_text(values)
            else:
                self._virtual[steps] = make_tokens(count, UNKNOWN)
        return self._virtual[steps]

    def _as_text(self, values: Slices | None) -> Table:
        tokens = make_tokens(len(self.records), NULL)
        if values:
            start = self._reserve_text(int(values.sizes.clip(0).sum()))
            _copy_ascii(values.data, values.starts, values.sizes, tokens, self.text, start)
        return tokens

    def _reserve_text(self, size: int) -> int:
        start, self._text_size = self._text_size, self._text_size + size
        if self._text_size > len(self.text):
            self.text = np.concatenate([self.text, np.empty(size + 4096, np.uint8)])
        return start


def take(value: Value, which: Ints) -> Value:
    if isinstance(value, Place):
        return Place(value.steps, take_rows(value.rows, which))
    if isinstance(value, Lists):
        return Lists(_take_tokens(value.heads, which), value.elements)
    return _take_tokens(value, which)


def _take_tokens(tokens: Table, which: Ints) -> Table:
    return gather(tokens.reshape(-1, 1), 0, which)


def _keep(lists: Lists, answers: Ints) -> Lists:
    heads, kept = filtered(lists.heads, answers)
    return Lists(heads, take(lists.elements, kept))


def _length(value: Value) -> int:
    return len(value.rows if isinstance(value, Place) else value.heads if isinstance(value, Lists) else value)


def _literal_scalars(node: Node) -> Iterable[object] | None:
    """Of `["a", 1]` in backticks, or of ['a', 'b'], if they are all text or numbers."""
    if node["type"] == "multi_select_list" and all(each["type"] == "literal" for each in node["children"]):
        node = {"type": "literal", "value": [each["value"] for each in node["children"]]}
    options = node["value"] if node["type"] == "literal" else None
    is_plain = isinstance(options, list) and all(type(each) in (str, int, float) for each in options)
    return options if is_plain else None


@kernel
def _copy_ascii(data: Bytes, starts: Ints, sizes: Ints, tokens: Table, text: Bytes, at: int) -> None:
    """Other bytes may not be UTF-8, so they are left to the slow path."""
    for index in range(len(tokens)):
        start, size = starts[index], sizes[index]
        if size >= 0:
            copy_bytes(text, at, data, start, size)
            set_token(tokens[index], TEXT if is_ascii(data, start, start + size) else UNKNOWN, at, size)
            at += size
