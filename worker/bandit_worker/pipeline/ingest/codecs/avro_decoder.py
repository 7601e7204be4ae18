"""Avro's binary encoding, compiled. It checks every value, and makes tokens of the selected ones."""

from bandit_worker.columns.kernel import Bytes, Ints, inlined, kernel
from bandit_worker.columns.varints import read_zigzag
from bandit_worker.core import limits
from bandit_worker.pipeline.ingest.codecs import binary
from bandit_worker.pipeline.ingest.codecs.binary import Output
from bandit_worker.pipeline.ingest.codecs.plan import (
    ARRAY,
    BOOL,
    ENUM,
    FLOAT32,
    FLOAT64,
    MAP,
    OPAQUE,
    RECORD,
    ROOT,
    STRING,
    UNION,
    Plan,
    find_key,
    is_repeat,
)
from bandit_worker.pipeline.ingest.codecs.scalars import is_utf8, load_little_endian, write_scalar

FIXED, LONG, SIZED, SCALE_AND_SIZED = range(4)
"""The encodings of scalars."""


@kernel
def decode_avro(data: Bytes, starts: Ints, sizes: Ints, plan: Plan, output: Output) -> None:
    for index in range(len(starts)):
        row, ending = binary.add_row(output, output.tables[0]), binary.TOO_LARGE
        if sizes[index] <= limits.MAX_RECORD_BYTES:
            ending = _read_record(data, starts[index], starts[index] + sizes[index], plan, output, row)
        binary.end_record(output, index, row, ending)


@inlined
def _read_record(data: Bytes, at: int, end: int, plan: Plan, output: Output, row: int) -> int:
    # The holder is the record, array or map that is being read, and `left` counts down its fields or block.
    index, depth, holder_index, holder_row, left, is_object = ROOT, 0, OPAQUE, row, 0, False
    for _ in range(limits.MAX_ITEMS + limits.MAX_AVRO_VALUES_PER_BYTE * (end - at)):
        node = plan.nodes[index]
        if node["kind"] == UNION:
            branch, at = read_zigzag(data, at, end)
            if at > end or not 0 <= branch < node["edges"]:
                return binary.CUT if at > end else binary.NO_CHOICE
            index = plan.edges[node["first_edge"] + branch]["node"]
            node = plan.nodes[index]
        kind = node["kind"]
        if not depth:
            is_object = kind in (RECORD, MAP)
        if kind >= RECORD:
            if depth == limits.MAX_BINARY_NESTING:
                return binary.TOO_DEEP
            output.stack[depth, 0], output.stack[depth, 1] = holder_index, holder_row
            output.stack[depth, 2], depth = left, depth + 1
            holder_index, holder_row, left = index, row, node["edges"] if kind == RECORD else 0
            binary.write_defaults(plan, output, node, row)
        else:
            value, scale, encoding = node["size"], node["scale"], node["encoding"]
            if encoding == SCALE_AND_SIZED:
                scale, at = read_zigzag(data, at, end)
            if encoding != FIXED:
                value, at = read_zigzag(data, at, end)
            size = 0 if encoding == LONG else value
            if not 0 <= size <= end - at:
                return binary.CUT
            if kind == STRING:
                if not is_utf8(data, at, at + size):
                    return binary.NOT_UTF8
            elif kind in (FLOAT32, FLOAT64):
                value = load_little_endian(data, at, size)
            elif kind in (BOOL, ENUM):
                value, choices = (int(data[at]), 2) if kind == BOOL else (value, node["edges"])
                if not 0 <= value < choices:
                    return binary.NO_CHOICE
            at += size
            if node["column"] >= 0:
                write_scalar(plan, output, node, output.tokens[row + node["column"]], value, data, at, scale)

        holder = plan.nodes[holder_index]
        while not left:
            if not depth:
                return binary.TRAILING if at < end else binary.WHOLE if is_object else binary.DECLINED
            if holder["kind"] != RECORD:
                left, at = read_zigzag(data, at, end)
                if left < 0:  # then the block's size in bytes follows
                    left, at = -left, read_zigzag(data, at, end)[1]
                if at > end or left < 0:
                    return binary.CUT
            if not left:
                depth -= 1
                holder_index, holder_row = output.stack[depth, 0], output.stack[depth, 1]
                holder, left = plan.nodes[holder_index], output.stack[depth, 2]

        edge, row = holder["first_edge"], holder_row
        if holder["kind"] == RECORD:
            edge += holder["edges"] - left
        elif holder["kind"] == ARRAY:
            row = binary.add_element(output, holder, row)
            if row < 0:
                return binary.NO_ROOM
        else:
            size, at = read_zigzag(data, at, end)
            if not 0 <= size <= end - at:
                return binary.CUT
            if not is_utf8(data, at, at + size):
                return binary.NOT_UTF8
            edge, at = find_key(plan, holder, data, at, size), at + size
            is_selected = edge != holder["first_edge"]
            if is_selected and is_repeat(output.visits[0], edge, binary.visit_of(output, row)):
                return binary.DECLINED
        index, left = plan.edges[edge]["node"], left - 1
    return binary.TOO_MANY
