"""Reads a table's cells as people spell them, and writes them as JSON."""

from collections.abc import Set
from pathlib import Path

import numpy as np
import polars as pl
from polars.datatypes import DataTypeClass

from bandit_worker.columns.kernel import Ints
from bandit_worker.columns.tokens import FLOAT, INTEGER, LIST, TEXT, make_tokens
from bandit_worker.core.errors import BanditError
from bandit_worker.core.feature_values import as_number
from bandit_worker.messages.timestamps import parse_timestamp
from bandit_worker.offline.recordings.readers.columns import Use
from bandit_worker.offline.recordings.series import as_slices, json_text
from bandit_worker.pipeline.ingest.times import DECLINED, read_time_lists, read_times

MISSING = "(?i)^(n/?a|null|none|-)$"
NUMBER_USES = {Use.NUMBER, Use.NUMBER_FEATURE}
_WHOLE_NUMBER = r"-?(?:0|[1-9][0-9]{0,17})"
_PLAIN_NUMBER = rf"^{_WHOLE_NUMBER}(?:\.[0-9]*[1-9])?$"
_NEEDS_ESCAPE = r'["\\\x00-\x1f]'


def as_numbers(column: pl.Series) -> pl.Series:
    """As `parse_number` reads them, or null. It sees each distinct text that polars cannot read."""
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64)
    texts = column.cast(pl.String)
    numbers = texts.cast(pl.Float64, strict=False)
    if numbers.null_count() == texts.null_count():
        return numbers
    others = texts.filter(numbers.is_null()).drop_nulls().unique()
    read = pl.Series(list(map(as_number, others)), dtype=pl.Float64)
    return numbers.fill_null(texts.replace_strict(others, read, default=None, return_dtype=pl.Float64))


def as_times(column: pl.Series, time_format: str | None) -> pl.Series:
    """As `parse_timestamp` reads them. Raises BanditError for one that it refuses."""
    if isinstance(column.dtype, pl.Datetime | pl.Date):
        return column
    count, text = len(column), np.empty(0, np.uint8)
    if column.dtype == pl.List and column.list.explode().dtype.is_integer():
        sizes = column.list.len().fill_null(0).to_numpy()
        parts = column.filter(sizes > 0).list.explode().fill_null(DECLINED).to_numpy()
        heads = make_tokens(count, LIST, np.cumsum(sizes) - sizes, sizes)
        times = read_time_lists(heads, make_tokens(len(parts), INTEGER, parts))
    elif column.dtype.is_integer():
        numbers = column.cast(pl.Int64, strict=False).fill_null(DECLINED).to_numpy()
        times = read_times(make_tokens(count, INTEGER, numbers), text, time_format)
    elif column.dtype.is_float():
        bits = column.cast(pl.Float64).to_numpy().view(np.int64)
        times = read_times(make_tokens(count, FLOAT, bits), text, time_format)
    elif column.dtype.is_nested() or column.dtype.is_temporal() or column.dtype == pl.Object:
        raise BanditError(f"The column {column.name} holds {column.dtype}. Convert it to datetimes.")
    else:
        texts = as_slices(column.cast(pl.String))
        times = read_times(
            make_tokens(count, TEXT, texts.starts, texts.sizes), texts.data.copy(), time_format
        )
    for at in np.flatnonzero((times == DECLINED) & column.is_not_null().to_numpy())[:1].tolist():
        try:
            parse_timestamp(value := column.slice(at, 1).to_list()[0], time_format)
        except ValueError as error:
            raise BanditError(f"Row {at}: {column.name} is {value!r:.80}: {error}.") from None
    return pl.Series(column.name, times).replace(DECLINED, None).cast(pl.Datetime("us", "UTC"))


def refuse_ambiguous_points(path: Path, texts: pl.Series, lines: Ints, separator: str) -> None:
    """With semicolons, a spreadsheet writes 1500 as 1.500. Any other use of a point rules that out."""
    if separator == ";":
        is_grouped = texts.str.contains(r"^[-+\u2212]?[1-9]\d{0,2}(\.\d{3})+$")
        if not (texts.str.contains(r"\.\d+$") & ~is_grouped).any():
            for at in is_grouped.arg_true().head(1):
                raise BanditError(
                    f"{path}, line {lines[at]}: {texts.name} is {texts[at]}, whose point could mark "
                    "thousands or a fraction. Export it without thousands separators, or with commas between "
                    "the cells."
                )


def _quoted(texts: pl.Series) -> pl.Expr:
    if texts.str.contains(_NEEDS_ESCAPE).any():
        return json_text(pl.lit(texts))
    return pl.concat_str(pl.lit('"'), pl.lit(texts), pl.lit('"'))


def _number_json(number: pl.Expr) -> pl.Expr:
    """NaN is spelled out. As null it would turn a broken reward into the default of 1."""
    is_whole = (number % 1 == 0) & (number.abs() < 2**53)
    whole, text = number.cast(pl.Int64, strict=False).cast(pl.String), number.cast(pl.String)
    return pl.when(is_whole).then(whole).when(number.is_finite()).then(text).otherwise(json_text(text))


def _as_json_types(dtype: pl.DataType | DataTypeClass) -> pl.DataType | DataTypeClass:
    """polars would write a decimal as text."""
    if isinstance(dtype, pl.Struct):
        return pl.Struct({each.name: _as_json_types(each.dtype) for each in dtype.fields})
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(_as_json_types(dtype.inner))
    if isinstance(dtype, pl.Decimal):
        return pl.Float64 if dtype.scale else pl.Int128
    return dtype


def _without_bytes(column: pl.Expr, dtype: pl.DataType | DataTypeClass) -> pl.Expr:
    """polars cannot write them as JSON."""
    if isinstance(dtype, pl.Struct):
        return column.struct.with_fields(
            _without_bytes(pl.field(each.name), each.dtype) for each in dtype.fields
        )
    if isinstance(dtype, pl.List):
        return column.list.eval(_without_bytes(pl.element(), dtype.inner))
    return column.bin.encode("hex") if dtype == pl.Binary else column


def as_json(cells: pl.Series, uses: Set[Use]) -> pl.Expr:
    """What does not suit its uses stays as it is, for the decoder to say why."""
    if isinstance(cells.dtype, pl.Categorical | pl.Enum):
        cells = cells.cast(pl.String)
    cells = cells.cast(_as_json_types(cells.dtype))
    column = pl.lit(cells)
    if cells.dtype.is_float():  # through text, a Float32's 0.1 stays 0.1
        exact = column.cast(pl.String) if cells.dtype == pl.Float32 else column
        return _number_json(exact.cast(pl.Float64))
    if cells.dtype.is_integer():
        return column.cast(pl.String)
    if cells.dtype != pl.String:
        return json_text(_without_bytes(column, cells.dtype) if "Binary" in str(cells.dtype) else column)
    # pandas writes whole numbers so, if the column has a gap. To look is far quicker than to replace nothing.
    if Use.ID in uses and cells.str.ends_with(".0").any():
        column = pl.lit(cells := cells.str.replace(r"^(\d+)\.0$", "${1}"))
    spelled = _quoted(cells)
    if uses & NUMBER_USES and uses & {Use.TEXT, Use.ID, Use.TIME}:
        # 7 is the same name as "7", but 007 is not.
        spelled = pl.when(column.str.contains(f"^{_WHOLE_NUMBER}$")).then(column).otherwise(spelled)
    elif uses & NUMBER_USES:
        if cells.str.contains(_PLAIN_NUMBER).all():
            return column
        number = pl.lit(as_numbers(cells))
        if Use.NUMBER_FEATURE in uses:  # the decoder would take it for missing, but it refuses a list
            spelled = pl.when(~column.str.contains(MISSING)).then(pl.format("[{}]", spelled))
        spelled = pl.when(number.is_not_null()).then(_number_json(number)).otherwise(spelled)
    if Use.BOOLEAN in uses:
        is_boolean = column.str.contains("^(?:true|false|True|False|TRUE|FALSE)$")
        spelled = pl.when(is_boolean).then(column.str.to_lowercase()).otherwise(spelled)
    if Use.NESTED in uses or (Use.TIME in uses and cells.str.starts_with("[").any()):
        spelled = pl.when(column.str.contains(r"(?s)^(\[.*\]|\{.*\})$")).then(column).otherwise(spelled)
    return spelled
