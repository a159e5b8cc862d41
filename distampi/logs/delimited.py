"""CSV files and workbooks as people save them. Each cell is read as text, for `cells`."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import islice
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc

from distampi.core.errors import LogError
from distampi.core.spec import plain
from distampi.data.folder import Folder
from distampi.logs.cells import Notation
from distampi.logs.columns import lay_out, stems
from distampi.logs.parts import File, unpacked
from distampi.logs.settings import Reading

#: The lines in which the header is looked for, and the rows that show the decimal mark.
_TOP, _PROBE = 100, 2000
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_FRACTION = re.compile(r"[-+−]?(?:\d{1,3}(?:[.,\s'’]\d{3})*|\d*)([.,])\d+(?:[eE][-+]?\d+)?")


class Csv(File):
    def __init__(self, place: Folder, settings: Reading) -> None:
        super().__init__(place)
        self.encoding = settings.encoding.replace("utf-8-sig", "utf-8")
        self._settings, known = settings, stems(settings)
        with self._text() as file:
            texts = list(islice(file, _TOP))
            hints = [number for number, text in enumerate(texts, 1) if known.search(plain(text))]
            lines = [_split(text, settings.delimiter) for text in texts[: max(hints, default=_TOP)]]
        if not any(any(names) for _, names in lines):
            raise LogError(f"{self} is empty. A log needs a header and at least one row.")
        scores = [(_recognised(names, known), _words(names)) for _, names in lines]
        self.top = scores.index(max(scores)) + 1
        self.delimiter, self.names = lines[self.top - 1]
        self.width = len(self.names)
        for number, (_, cells) in enumerate(lines[: self.top - 1], 1):
            digits = sum(map(bool, cells)) - _words(cells)
            if len(cells) == self.width and digits > self.width / 2 and max(scores)[0]:
                raise LogError(
                    f"{self}, row {number} looks like data, but the header is in row {self.top}. "
                    "Move the row below the header, or remove it."
                )

    def _bytes(self) -> AbstractContextManager[Any]:
        return unpacked(self.place)

    @contextmanager
    def _text(self) -> Iterator[TextIO]:
        with self._bytes() as stream:
            try:
                yield io.TextIOWrapper(stream, self.encoding, newline="")
            except (UnicodeError, csv.Error) as error:
                raise LogError(
                    f"{self} is not CSV in {self.encoding}: {error}. Save it as CSV in UTF-8, or "
                    "name its encoding, as in encoding='cp1252' or encoding='utf-16'."
                ) from None

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The rows that are not blank, numbered as in a spreadsheet. Slow, so only for a few."""
        with self._text() as file:
            rows = csv.reader(islice(file, self.top, None), delimiter=self.delimiter)
            number = self.top
            try:
                for number, row in enumerate(rows, self.top + 1):
                    if "".join(row).strip():
                        yield number, row
            except csv.Error as error:
                raise LogError(f"{self}, row {number + 1}: {error}. Is a quote open?") from None

    def where(self, row: int) -> str:
        return f"{self}, row {next(islice(self._records(), row, None))[0]}"

    @cached_property
    def notation(self) -> Notation:  # type: ignore[override]
        """The decimal mark is that of the first number that can be read in only one way."""
        if (settings := self._settings).decimal:
            return Notation(settings.decimal, stated=True)
        layout = lay_out(self.names, settings, str(self))
        numeric, doubt = {*layout.state, *layout.next_state, *layout.reward, *layout.action}, None
        for number, row in islice(self._records(), _PROBE):
            for name, cell in zip(self.names, map(str.strip, row), strict=False):
                if name not in numeric or not (match := _FRACTION.fullmatch(cell)):
                    continue
                if not _THOUSANDS.fullmatch(cell) and cell.count(match[1]) == 1:
                    return Notation(match[1])
                if match[1] == "," or self.delimiter == ";":
                    doubt = doubt or f"{self}, row {number}, column {name!r} holds {cell!r}"
        if doubt:
            raise LogError(
                f"{doubt}, where the mark may set off decimals or thousands. State the decimal "
                "mark: decimal=',' or decimal='.'."
            )
        return Notation()

    def _batches(self, span: None, columns: list[str]) -> Iterator[pa.RecordBatch]:
        from pyarrow import csv as arrow_csv

        if next(self._records(), None) is None:
            return
        keys = [str(index) for index in range(self.width)]
        reading = arrow_csv.ReadOptions(
            use_threads=False, skip_rows=self.top, column_names=keys, encoding=self.encoding
        )
        parsing = arrow_csv.ParseOptions(
            delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=self._uneven
        )
        as_text = arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()))
        with self._bytes() as stream:
            try:
                for batch in arrow_csv.open_csv(stream, reading, parsing, as_text):
                    if any(self._has_swallowed(column) for column in batch.columns):
                        self._blame()
                    chosen = _filled(batch).select([self.names.index(name) for name in columns])
                    yield chosen.rename_columns(columns)
            except (pa.ArrowInvalid, UnicodeError):
                self._blame()
                raise

    def _uneven(self, row: Any) -> str:
        return "error" if row.text.replace(self.delimiter, "").replace('"', "").strip() else "skip"

    def _swallows(self, cell: str) -> bool:
        """Whether a stray quote has made one cell of whole rows."""
        return any(line.count(self.delimiter) >= self.width - 1 for line in cell.splitlines()[1:])

    def _has_swallowed(self, column: pa.Array) -> bool:
        text = bytes(column.buffers()[2] or b"")
        if b"\n" not in text and b"\r" not in text:
            return False
        broken = column.filter(pc.match_substring_regex(column, r"[\r\n]"))
        return any(map(self._swallows, broken.to_pylist()))

    def _blame(self) -> None:
        for number, row in self._records():
            if any(map(self._swallows, row)):
                raise LogError(
                    f"{self}, row {number} opens a quote that takes in the rows after it. Close "
                    "or remove the quote."
                ) from None
            if len(row) != self.width:
                short = len(row) < self.width
                fault = f"ends before column {self.names[len(row)]!r}" if short else "is too long"
                raise LogError(
                    f"{self}, row {number} {fault}: it has {len(row)} cells, and the header has "
                    f"{self.width}. Correct or remove the row, and quote any cell that holds "
                    f"{self.delimiter!r}."
                ) from None


class Workbook(Csv):
    """The sheet that holds the log, as the CSV that saving it would give."""

    def __init__(self, place: Folder, settings: Reading) -> None:
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            with unpacked(place) as stream:
                book = CalamineWorkbook.from_filelike(io.BytesIO(stream.read()))
            sheets = {
                s: book.get_sheet_by_name(s, load_merged_cells=False).to_python(False)
                for s in book.sheet_names
            }
        except CalamineError as error:
            raise LogError(f"Cannot read {place}: {error}. Check that it is whole.") from None
        known = stems(settings)
        scores = {
            name: max((_recognised(row, known) for row in rows[:_TOP]), default=0)
            for name, rows in sheets.items()
        }
        best = [name for name, score in scores.items() if score == max(scores.values())]
        if len(best) > 1 and scores[best[0]]:
            raise LogError(
                f"{place} has logs in the sheets {best}. Save each in a file of its own."
            )
        mark = settings.decimal or "."
        rows = (
            [str(c).removesuffix(".0").replace(".", mark) if type(c) is float else c for c in row]
            for row in sheets[best[0]]
        )
        csv.writer(text := io.StringIO()).writerows(rows)
        self._saved = text.getvalue().encode()
        super().__init__(place, settings.replace(delimiter=",", encoding="utf-8"))

    def _bytes(self) -> AbstractContextManager[Any]:
        return nullcontext(io.BytesIO(self._saved))


def _recognised(cells: list[Any], known: re.Pattern[str]) -> int:
    """How many of these name a column that the settings ask for. It tells a header from a title."""
    return sum(bool(known.fullmatch(plain(str(cell)))) for cell in cells)


def _words(cells: list[str]) -> int:
    """The cells that hold something other than a number."""
    return sum(not re.fullmatch(r"([-+.,]*\d[-+.,\deE]*)?", cell) for cell in cells)


def _split(line: str, delimiter: str | None) -> tuple[str, list[str]]:
    """A line that may be the header. Unlike the rows, it has no decimal commas to mislead."""
    line = line.lstrip("\ufeff")
    if marked := re.match(r"# (?=\w)", line):  # as np.savetxt writes it, with spaces by default
        line = line[2:]
    if delimiter is None:
        with suppress(csv.Error):
            delimiter = csv.Sniffer().sniff(line[:2000], ",;\t|").delimiter
    delimiter = delimiter or (" " if marked and "," not in line else ",")
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return delimiter, [name.strip() for name in names]


def _filled(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Without the rows in which every cell is blank."""
    blank = pa.scalar(True)
    for column in batch.columns:
        blank = pc.and_(blank, pc.or_(pc.utf8_is_space(column), pc.equal(column, "")))
        if not blank.true_count:
            return batch
    return batch.filter(pc.invert(blank))
