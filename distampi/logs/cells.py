"""Arrow columns as numbers, flags, times and text. An empty cell becomes NaN or null."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distampi.core.spaces import Array

#: What R, spreadsheets and databases write for a missing value.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null")
TRUTHS = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(("false", "f", "no", "n"), 0)
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
#: Not (1) or (1,5), which are an accountant's negative numbers.
_LIST = re.compile(r"\[|\(.*,[ )]")
_DATE = (
    r"^(?P<a>\d{1,4})[-/.](?P<b>\d\d?)[-/.](?P<c>\d{1,4})"
    r"[\sT,]*(?P<h>\d*):?(?P<m>\d*):?(?P<s>[\d.]*)\s*(?P<half>[AaPp]?)[Mm]?$"
)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class CellError(Exception):
    """A fault in a column. Whoever catches it knows the file and the column's name."""

    def __init__(self, row: int, fault: str) -> None:
        self.row, self.fault = row, fault


class Notation(NamedTuple):
    """How text writes numbers. Only if the user `stated` it is 1,234 or 1.234 a whole number."""

    decimal: str = "."
    stated: bool = False


def first(mask: Array) -> int | None:
    """The first row in which anything is set."""
    return int(np.argmax(mask.reshape(len(mask), -1).any(axis=1))) if mask.any() else None


def simple(column: pa.Array) -> pa.Array:
    """Without dictionaries, extension types and other layouts of text."""
    if isinstance(column, pa.ExtensionArray):
        return simple(column.storage)
    if pa.types.is_dictionary(column.type):
        return simple(column.dictionary).take(column.indices)
    texts = (pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
    return column.cast(pa.string()) if column.type in texts else column


def text(column: pa.Array, missing: tuple[str, ...] = ("",)) -> pa.Array:
    """Trimmed text, which is null where it is one of the words for `missing`."""
    column = pc.utf8_trim_whitespace(column.cast(pa.string()))
    absent = pc.is_in(pc.ascii_lower(column), pa.array(missing, pa.string()))
    return pc.if_else(absent, None, column)


def _parse(column: pa.Array, notation: Notation) -> pa.Array:
    point = notation.decimal == "."
    if point or not pc.any(pc.match_substring(column, ".")).as_py():
        try:
            return (column if point else pc.replace_substring(column, ",", ".")).cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    cells = pc.replace_substring(pc.utf8_normalize(text(column, MISSING), "NFKC"), "−", "-")
    cells = pc.replace_substring_regex(cells, r"^(?:\(([\d.,' ]+)\)|([\d.,' ]+)-)$", r"-\1\2")
    other, mark = "," if point else ".", re.escape(notation.decimal)
    gap = f"[{other} '’]"
    grouped = pc.match_substring_regex(cells, rf"^[+-]?[1-9]\d{{0,2}}({gap}\d{{3}})+({mark}\d*)?$")
    if not notation.stated:
        doubtful = pc.match_substring_regex(cells, rf"^[+-]?\d+[{other}]\d+$")
        grouped = pc.and_not(grouped, doubtful)
    cells = pc.if_else(grouped, pc.replace_substring_regex(cells, gap, ""), cells)
    foreign = pc.match_substring(cells, other)
    cells = pc.replace_substring(cells, notation.decimal, ".")
    wrong = pc.or_(foreign, pc.invert(pc.match_substring_regex(cells, _NUMBER)))
    if (row := pc.index(wrong, True).as_py()) >= 0:
        repair = "Correct the cell."
        if foreign[row].as_py():
            repair = "Write all numbers alike, or state the decimal mark with `decimal`."
        raise CellError(
            row,
            f"holds {column[row].as_py()!r}, which is not a number with the decimal mark "
            f"{notation.decimal!r}. {repair}",
        )
    return cells.cast(pa.float64())


def _lists(column: pa.Array, notation: Notation) -> Array:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    filled = np.flatnonzero(lengths)
    if not len(filled):
        return np.full((len(column), 1), np.nan)
    width = int(lengths[filled[0]])
    if (row := first((lengths != width) & (lengths != 0))) is not None:
        raise CellError(
            row, f"holds {lengths[row]} numbers, after rows with {width}. Give every row as many."
        )
    try:
        values = numbers(column.flatten(), notation).reshape(len(filled), -1)
    except CellError as error:
        raise CellError(int(filled[error.row // width]), error.fault) from None
    if len(filled) == len(column):
        return values
    padded = np.full((len(column), values.shape[1]), np.nan)
    padded[filled] = values
    return padded


def leading(column: pa.Array) -> str:
    """The first cell of text that is not missing."""
    cells = (cell.strip() for scalar in column if (cell := scalar.as_py()))
    return next((cell for cell in cells if cell.lower() not in MISSING), "")


def numbers(column: pa.Array, notation: Notation) -> Array:
    """(n,) floats, or (n, k) for a column of lists. The result may share the column's memory."""
    column = simple(column)
    word = leading(column) if column.type == pa.string() else ""
    if word.lower() in ("true", "false", "yes", "no"):
        return flags(column).astype(float)
    if _LIST.match(word):
        inside = text(pc.utf8_trim(text(column, MISSING), "[]() \n,"))  # as pandas writes a list
        return _lists(pc.split_pattern_regex(inside, r"[,\s]+"), Notation())
    if isinstance(column.type, _LISTS):
        return _lists(column, notation)
    if column.type == pa.string():
        column = _parse(column, notation)
    try:
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowNotImplementedError:
        raise CellError(0, f"has the type {column.type}. Convert it to numbers.") from None


def _distinct(column: pa.Array) -> tuple[pa.Array, Array]:
    """The different cells of a column of text, trimmed, and which of them each row holds."""
    coded = column.dictionary_encode(null_encoding="encode")
    return text(coded.dictionary, MISSING), coded.indices.to_numpy()


def flags(column: pa.Array) -> Array:
    """(n,) booleans, or where some are missing floats: 1, 0 or NaN."""
    column = simple(column)
    if column.type == pa.bool_() and not column.null_count:
        return column.to_numpy(zero_copy_only=False)
    if column.type == pa.string():
        words, which = _distinct(column)
        values = np.array([_truth(word) for word in words.to_pylist()], float)[which]
    else:
        values = numbers(column, Notation())
        if values.size > len(column):
            raise CellError(0, "holds several values. Give one flag per row.")
        values = values.ravel()
    if (row := first((values != 0) & (values != 1) & ~np.isnan(values))) is not None:
        raise CellError(row, f"holds {column[row].as_py()!r}. Write true, false, 1 or 0.")
    return values


def _truth(word: str | None) -> float:
    if word is None:
        return np.nan
    if re.fullmatch(r"[01]([.,]0*)?([eE][-+]?0+)?", word):
        return float(word[0])
    return TRUTHS.get(word.lower(), -1)


def identifiers(column: pa.Array) -> Array:
    column = simple(column)
    if pa.types.is_nested(column.type):
        raise CellError(0, f"has the type {column.type}. Name an episode by one number or word.")
    names, which = _distinct(column) if column.type == pa.string() else (column, slice(None))
    empty = names.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    if (row := first(empty[which])) is not None:
        raise CellError(row, "is empty or NaN. Name the episode in every row.")
    return names.to_numpy(zero_copy_only=False)[which]


def times(column: pa.Array, notation: Notation) -> Array:
    """(n, 1) numbers that rise with time, or NaN; or (n, 2) for dates that `_dates` reads."""
    column, found = simple(column), np.array([np.nan])
    word = leading(column) if column.type == pa.string() else ""
    if re.match(rf"\d+[-/.]\d+[-/.]\d|(?i:.*({'|'.join(_MONTHS)}))", word):
        column = pc.utf8_trim_whitespace(column)
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                return times(column.cast(pa.timestamp("ns", zone)), notation)
        return _dates(text(column, MISSING))
    with suppress(CellError, pa.ArrowException, ValueError):
        if pa.types.is_date(column.type) or pa.types.is_timestamp(column.type):
            column = column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False)
        counts = column.cast(pa.int64()) if pa.types.is_temporal(column.type) else column
        found = numbers(counts, notation).reshape(len(column))
    return np.broadcast_to(found[:, None], (len(column), 1))


def _dates(column: pa.Array) -> Array:
    """Microseconds, with the day first and with the month first, unless the year leads."""
    if named := bool(re.search("[A-Za-z]{3}", leading(column))):  # put the day first, in digits
        column = pc.replace_substring_regex(column, r"^([A-Za-z]+)\W+(\d+)", r"\2 \1")
        for number, name in enumerate(_MONTHS, 1):
            column = pc.replace_substring_regex(column, rf"(?i)\W*{name}[a-z]*\W*", f"/{number}/")
    *fields, half = pc.extract_regex(column, _DATE).flatten()
    a, b, c, hour, minute, second = (numbers(pc.utf8_lpad(f, 1, "0"), Notation()) for f in fields)
    half = pc.ascii_lower(half.fill_null("")).to_numpy(zero_copy_only=False)
    seconds = (
        3600 * np.where(half == "", hour, hour % 12 + 12 * (half == "p")) + 60 * minute + second
    )
    readings = []
    for parts in [(c, b, a), (c, a, b)][: 2 - named]:
        year, month, day = np.nan_to_num(np.where(a > 31, (a, b, c), parts))
        months = (12 * (year + 2000 * (year < 100) - 1970) + month - 1).astype(int)
        days = months.astype("datetime64[M]").astype("datetime64[D]").astype(int) + day - 1
        readings.append(np.where(month <= 12, 1e6 * (86400 * days + seconds), np.nan))
    return np.column_stack(readings)
