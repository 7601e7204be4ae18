"""What the decoders of Avro and Protobuf share: the tables that they fill, and why they refuse a record."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bandit_worker.columns.kernel import Bytes, Ints, Row, Table, as_bytes, inlined, table_type
from bandit_worker.columns.slices import Slices
from bandit_worker.columns.tokens import NULL, TOKEN, UNKNOWN, set_token
from bandit_worker.core.errors import InvalidRecordError
from bandit_worker.core.limits import MAX_BINARY_NESTING, MAX_RECORD_BYTES
from bandit_worker.pipeline.ingest.codecs.plan import DataType, Plan, make_plan
from bandit_worker.pipeline.ingest.document import Document, Selection

WHOLE, DECLINED, NO_ROOM, TOO_LARGE, TOO_DEEP, TOO_MANY, CUT, TRAILING, NOT_UTF8, NO_CHOICE, BAD_TAG = range(
    11
)
"""How a record's reading ends. It is at fault from TOO_LARGE on."""

_DAMAGE = {
    CUT: "it ends in the middle of a value",
    TRAILING: "it has bytes after its last value",
    NOT_UTF8: "a string is not UTF-8",
    NO_CHOICE: "a union, enum or boolean has a value that the schema lacks",
    BAD_TAG: "a field's tag is impossible",
}
_TABLE = table_type("start", "width", "capacity", "rows", "kept_rows")
_BYTES_PER_ROW = (16, 4, 1)
"""Guesses for a list's elements, tried in turn until they fit."""
_TEXT_PER_BYTE = 4  # one byte in base64


class Output(NamedTuple):
    tokens: Table
    """All the tables, one after another. A row is known by where it starts here."""
    tables: Table
    text: Bytes
    text_end: Ints
    stack: Ints
    visits: Ints
    """[purpose, edge] Notes on what a row has met so far."""
    endings: Ints


Kernel = Callable[[Bytes, Ints, Ints, Plan, Output], None]


class BinaryReader:
    def __init__(self, name: str, kernel: Kernel, root: DataType, selection: Selection) -> None:
        self._name, self._kernel = name, kernel
        self._widths = {scope: len(columns) + 1 for scope, columns in selection.scopes.items()}
        self._plan, self._skipping_plan = make_plan(root, selection), make_plan(root, Selection())

    def read(self, values: Slices) -> Document:
        size, widths = int(values.sizes.clip(0, MAX_RECORD_BYTES).sum()), list(self._widths.values())
        for bytes_per_row in _BYTES_PER_ROW:
            capacities = [len(values)] + [len(values) + size // bytes_per_row] * (len(widths) - 1)
            output = self._run(self._plan, values, widths, capacities, _TEXT_PER_BYTE * size)
            if NO_ROOM not in output.endings:
                break
        tables = {
            scope: output.tokens[start : start + rows * width].reshape(rows, width)
            for scope, (start, width, _, rows, _) in zip(self._widths, output.tables.tolist(), strict=True)
        }
        return Document(tables, output.text[: output.text_end[0]])

    def check(self, value: bytes) -> None:
        """Goes before a library, which may take unbounded time or stack, or overlook stray bytes."""
        ending = self._run(self._skipping_plan, Slices.of([value]), [1], [1], 0).endings[0]
        if ending == TOO_LARGE:
            raise InvalidRecordError(f"the record is larger than {MAX_RECORD_BYTES:,} bytes")
        if ending == TOO_DEEP:
            raise InvalidRecordError(f"the record is nested deeper than {MAX_BINARY_NESTING} levels")
        if ending == TOO_MANY:
            raise InvalidRecordError("the record has too many values that take no bytes")
        if ending in _DAMAGE:
            raise self.damaged(_DAMAGE[ending])

    def damaged(self, cause: object) -> InvalidRecordError:
        return InvalidRecordError(
            f"the record does not fit its {self._name} schema: {cause}. It is damaged, or was written with "
            "another schema"
        )

    def _run(self, plan: Plan, values: Slices, widths: list[int], capacities: list[int], text: int) -> Output:
        tables, end = [], 0
        for width, capacity in zip(widths, capacities, strict=True):
            tables.append((end, width, capacity, 0, 0))
            end += width * capacity
        output = Output(
            np.empty(end, TOKEN),
            np.array(tables, _TABLE),
            np.empty(len(plan.text) + text, np.uint8),
            np.array([len(plan.text)]),
            np.empty((MAX_BINARY_NESTING, 5), np.int64),
            np.full((3, len(plan.edges)), -1),
            np.empty(len(values), np.int64),
        )
        output.text[: len(plan.text)] = plan.text
        starts, sizes = (np.array(each, np.int64) for each in (values.starts, values.sizes))
        self._kernel(as_bytes(values.data.data), starts, sizes.clip(0), plan, output)
        return output


@inlined
def add_row(output: Output, table: Row) -> int:
    row = int(table["start"] + table["rows"] * table["width"])
    table["rows"] += 1
    for column in range(table["width"]):
        set_token(output.tokens[np.uint64(row + column)], NULL, 0, 0)
    return row


@inlined
def add_element(output: Output, node: Row, row: int) -> int:
    """To the list at this node. Returns the element's row, or -1 if its table is full."""
    if node["column"] < 0:
        return row
    head = output.tokens[row + node["column"]]
    head["size"] += 1
    if node["table"] < 0:
        return row
    table = output.tables[node["table"]]
    head["value"] = table["rows"] + 1 - head["size"]
    return add_row(output, table) if table["rows"] < table["capacity"] else -1


@inlined
def write_defaults(plan: Plan, output: Output, node: Row, row: int) -> None:
    for index in range(node["first_default"], node["first_default"] + node["defaults"]):
        default = plan.defaults[np.uint64(index)]
        set_token(
            output.tokens[np.uint64(row + default["column"])],
            default["kind"],
            default["value"],
            default["size"],
        )


@inlined
def visit_of(output: Output, row: int) -> int:
    """A number for a row that no other has, though a refused record's rows are used again."""
    return int(output.tables[0]["rows"] * len(output.tokens) + row)


@inlined
def end_record(output: Output, index: int, row: int, ending: int) -> None:
    output.endings[index] = ending
    for number in range(1, len(output.tables)):
        table = output.tables[number]
        table["rows"] = table["kept_rows"] = table["kept_rows"] if ending else table["rows"]
    if ending:
        for column in range(output.tables[0]["width"] - 1):
            set_token(output.tokens[row + column], UNKNOWN, 0, 0)
