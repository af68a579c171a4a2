"""CSV, TSV, Parquet and Arrow."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from linconvert.common.errors import UserError
from linconvert.data.readers import fields
from linconvert.data.readers.fields import Malformed, NoTextField, Row, field_name, too_long
from linconvert.data.readers.records import no_field, text_fields

HEADER_LINES = 50
"""How far down a header is looked for."""
_SAMPLE_LINES = 500
_BATCH_ROWS = 64
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_QUOTED_CELL = re.compile(r' *"(?:[^"]|"")*"\s*')
# How pandas, R and databases write a missing value.
_MISSING = {"NaN", "nan", "NA", "<NA>", "NULL", "\\N"}


class _Header(NamedTuple):
    line: int
    """The number of lines above it."""
    delimiter: str
    names: list[str]
    padded: bool
    """Whether a space follows each delimiter."""


def read_delimited(lines: Iterator[str], name: str, text_field: str | None) -> Iterator[Row]:
    """The rows of a CSV or TSV file. The header is the line that names a text field, and shows the delimiter too."""
    csv.field_size_limit(fields.MAX_ROW)
    head = list(itertools.islice(lines, _SAMPLE_LINES))
    if not any(map(str.strip, head)):
        return
    header = _find_header(head, name, text_field)
    sample = head[header.line + 1 :]
    for row in _split_rows(itertools.chain(sample, lines), header, _has_literal_quotes(sample, header), name):
        # Blank rows, the header again where files were joined, and a Markdown fence are not data.
        if (bare := list(map(str.strip, row.value))) not in (header.names, ["```"]) and any(bare):
            yield row._replace(value=_record(row.value, header.names))


def looks_like_table(head: str, text_field: str | None) -> bool:
    """Whether a text starts with a header of several columns, as a spreadsheet that was saved as .txt does."""
    csv.field_size_limit(fields.MAX_ROW)
    lines = [line + "\n" for line in head.lstrip("\n").split("\n", 20)[:-1]]
    headers = (_header(0, lines[0], delimiter) for delimiter in _DELIMITERS) if len(lines) > 1 else ()
    return any(text_fields(header.names, text_field) and _has_columns(header, lines) for header in headers)


def read_parquet(path: Path, text_field: str | None) -> Iterator[Row]:
    import pyarrow.parquet

    # Buffered, because a row group can be the whole file.
    with (
        _arrow_errors(path, "Parquet"),
        pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table,
    ):
        columns = _text_columns(table.schema_arrow.names, text_field)
        yield from _batch_rows(table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False), path)


def read_arrow(path: Path, text_field: str | None) -> Iterator[Row]:
    """Arrow's stream format, which `Dataset.save_to_disk` writes, or its file format (Feather)."""
    import pyarrow

    with _arrow_errors(path, "Arrow"), pyarrow.OSFile(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            reader = batches = pyarrow.ipc.open_stream(file)
        columns = _text_columns(reader.schema.names, text_field)
        yield from _batch_rows((batch.select(columns) for batch in batches), path)


def _text_columns(names: list[str], text_field: str | None) -> list[str]:
    """All columns if none is known to hold text, so that the complaint can list them."""
    wanted = text_fields(names, text_field)
    return [name for name in names if field_name(name) in wanted] or names


def _batch_rows(batches: Iterable[Any], path: Path) -> Iterator[Row]:
    numbers = itertools.count(1)
    for batch in batches:
        # Arrow trusts a file's offsets, and would read outside its buffers where they are damaged.
        batch.validate(full=True)
        for start in range(0, len(batch), _BATCH_ROWS):
            for value in batch.slice(start, _BATCH_ROWS).to_pylist():
                yield Row(value, f"{path}, row {next(numbers)}")


@contextmanager
def _arrow_errors(path: Path, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, ValueError, OverflowError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path}: not a readable {kind} file ({cause}).") from None


def _find_header(head: list[str], name: str, text_field: str | None) -> _Header:
    candidates = [
        _header(number, line, delimiter) for number, line in enumerate(head[:HEADER_LINES]) for delimiter in _DELIMITERS
    ]
    headers = [header for header in candidates if text_fields(header.names, text_field)]
    if not headers:
        widest = max(candidates[: 5 * len(_DELIMITERS)], key=lambda header: len(list(filter(None, header.names))))
        problem = no_field(widest.names, text_field)
        raise NoTextField(f"{name}, line {widest.line + 1}: {problem.reason}{problem.detail}, or add a header.")
    # A title may be the word "Text" too, so a header of several columns comes before it.
    header = next((header for header in headers if _has_columns(header, head)), headers[0])
    used = [field_name(cell) for cell in header.names if field_name(cell) in text_fields(header.names, text_field)]
    if len(set(used)) < len(used):
        raise UserError(f'{name}, line {header.line + 1}: two columns are named "{max(used, key=used.count)}".')
    return header if len(header.names) > 1 else header._replace(delimiter=_NO_DELIMITER)


def _header(number: int, line: str, delimiter: str) -> _Header:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return _Header(number, delimiter, [cell.strip() for cell in cells], f"{delimiter} " in line)


def _has_columns(header: _Header, head: list[str]) -> bool:
    """Whether the header names several columns and most rows below it have as many."""
    rows = csv.reader(head[header.line + 1 :], delimiter=header.delimiter)
    widths: list[int] = []
    with suppress(csv.Error):  # Reading the rows reports it, with its line.
        widths += (len(cells) for cells in rows if cells)
    return sum(map(bool, header.names)) > 1 and widths.count(len(header.names)) >= len(widths) / 2


def _split_rows(lines: Iterator[str], header: _Header, literal_quotes: bool, name: str) -> Iterator[Row]:
    """Each row's cells. A TSV file is read as quoted until a row shows that its quotes are ordinary characters."""
    number = header.line + 2
    row_lines: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    reader = csv.reader(recorded(), delimiter=header.delimiter, strict=True, skipinitialspace=header.padded)
    while not literal_quotes:
        where = f"{name}, line {number}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if _are_whole_rows(row_lines, header):
                break
            if "field limit" in str(error):
                raise too_long(where) from None
            raise UserError(f'{where}: a quote is not closed or not doubled ({error}). Write " as "".') from None
        if len(row_lines) > 1 and _are_whole_rows(row_lines, header):
            break
        # With one column, nothing tells a cell of several lines from two stray quotes.
        unsure = len(row_lines) > 1 and header.delimiter == _NO_DELIMITER
        yield Row(cells, where, "Read several lines between quotes as one row" * unsure)
        number += len(row_lines)
        row_lines.clear()
    for offset, line in enumerate(itertools.chain(row_lines, lines)):
        cells = line.removesuffix("\n").split(header.delimiter)
        yield Row([cell.lstrip(" ") for cell in cells] if header.padded else cells, f"{name}, line {number + offset}")


def _are_whole_rows(lines: list[str], header: _Header) -> bool:
    """Whether each line of a TSV file has all its cells. The lines of one quoted cell do not."""
    return header.delimiter == "\t" and all(line.count("\t") == len(header.names) - 1 for line in lines if line.strip())


def _has_literal_quotes(sample: list[str], header: _Header) -> bool:
    """Whether the first rows show a file without quoting. Only TSV and single columns can do without."""
    if header.delimiter not in ("\t", _NO_DELIMITER):
        return False
    if _are_whole_rows(sample, header):
        return any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for line in sample for cell in line.split("\t"))
    try:
        list(csv.reader(sample, delimiter=header.delimiter, strict=True, skipinitialspace=header.padded))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _record(cells: list[str], names: list[str]) -> dict[str, str] | Malformed:
    named = max((number for number, name in enumerate(names, 1) if name), default=0)
    if any(map(str.strip, cells[named:])) or len(cells) == 1 < named:
        detail = f" ({len(cells)} against {named}). Put a text that holds the delimiter or a line break in quotes"
        return Malformed("not as many cells as the header", detail)
    values = ("" if cell in _MISSING else cell for cell in cells[:named])
    return dict(itertools.zip_longest(names[:named], values, fillvalue=""))
