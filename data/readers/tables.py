"""CSV, TSV and Parquet."""

import csv
import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from linconvert.common.errors import UserError
from linconvert.data.readers import records
from linconvert.data.readers.records import Malformed, NoTextField, Row, field_name, no_field, text_fields, too_long

HEADER_LINES = 50
"""How far down a header is looked for."""
_SAMPLE_LINES = 500
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


class _Layout(NamedTuple):
    line: int
    """The lines above the header."""
    delimiter: str
    names: list[str]
    padded: bool
    """Whether a space follows each delimiter."""


def read_delimited(lines: Iterator[str], name: str, text_field: str | None) -> Iterator[Row]:
    """The header is the line that names a text field, and it shows the delimiter too."""
    csv.field_size_limit(records.MAX_ROW)
    head = list(itertools.islice(lines, _SAMPLE_LINES))
    if not any(map(str.strip, head)):
        return
    layout = _find_layout(head, name, text_field)
    body = head[layout.line + 1 :]
    reader = csv.reader(itertools.chain(body, lines), **_dialect(body, layout))
    while True:
        where = f"{name}, line {layout.line + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(where) from None
            raise UserError(f'{where}: a quote is not closed or not doubled ({error}). Write " as "".') from None
        # Blank rows, the header again where files were joined, and a Markdown fence are not data.
        if (bare := list(map(str.strip, cells))) not in (layout.names, ["```"]) and any(bare):
            yield Row(_record(cells, layout.names), where)


def read_parquet(path: Path, text_field: str | None) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Buffered, because a row group can be the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
            names = table.schema_arrow.names
            wanted = text_fields(names, text_field)
            columns = [name for name in names if field_name(name) in wanted] or None
            batches = table.iter_batches(batch_size=64, columns=columns, use_threads=False)
            for number, value in enumerate((value for batch in batches for value in batch.to_pylist()), 1):
                yield Row(value, f"{path}, row {number}")
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path}: not a readable Parquet file ({str(error).splitlines()[0]}).") from None


def _find_layout(head: list[str], name: str, text_field: str | None) -> _Layout:
    layouts = [
        _Layout(number, delimiter, _cells(line, delimiter), f"{delimiter} " in line)
        for number, line in enumerate(head[:HEADER_LINES])
        for delimiter in _DELIMITERS
    ]
    headers = [layout for layout in layouts if text_fields(layout.names, text_field)]
    if not headers:
        widest = max(layouts[: 5 * len(_DELIMITERS)], key=lambda layout: len(list(filter(None, layout.names))))
        problem = no_field(widest.names, text_field)
        raise NoTextField(f"{name}, line {widest.line + 1}: {problem.reason}{problem.detail}, or add a header.")
    # A title may be the word "Text" too, so a header of several columns comes before it.
    layout = next((layout for layout in headers if _has_columns(layout, head)), headers[0])
    used = [field_name(cell) for cell in layout.names if field_name(cell) in text_fields(layout.names, text_field)]
    if len(set(used)) < len(used):
        raise UserError(f'{name}, line {layout.line + 1}: two columns are named "{max(used, key=used.count)}".')
    return layout if len(layout.names) > 1 else layout._replace(delimiter=_NO_DELIMITER)


def _has_columns(layout: _Layout, head: list[str]) -> bool:
    """Whether the header names several columns and most rows below it have as many."""
    rows = csv.reader(head[layout.line + 1 :], delimiter=layout.delimiter)
    widths: list[int] = []
    with suppress(csv.Error):  # Reading the rows reports it, with its line.
        widths += (len(cells) for cells in rows if cells)
    return sum(map(bool, layout.names)) > 1 and widths.count(len(layout.names)) >= len(widths) / 2


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _dialect(body: list[str], layout: _Layout) -> dict[str, Any]:
    """Quoted as in CSV, unless the first rows show a TSV file in which a quote is an ordinary character."""
    dialect = {"delimiter": layout.delimiter, "strict": True, "skipinitialspace": layout.padded}
    if layout.delimiter in ("\t", _NO_DELIMITER):
        try:
            list(csv.reader(body, **dialect))  # type: ignore[arg-type]
        except csv.Error as error:
            if "expected after" in str(error):
                return dialect | {"quoting": csv.QUOTE_NONE}
    return dialect


def _record(cells: list[str], names: list[str]) -> dict[str, str] | Malformed:
    named = max(number for number, name in enumerate(names, 1) if name)
    if any(map(str.strip, cells[named:])) or len(cells) == 1 < named:
        detail = f" ({len(cells)} against {named}). Put a text that holds the delimiter or a line break in quotes"
        return Malformed("not as many cells as the header", detail)
    return dict(itertools.zip_longest(names[:named], cells[:named], fillvalue=""))
