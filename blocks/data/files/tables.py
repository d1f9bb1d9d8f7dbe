"""CSV and TSV as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, tee
from pathlib import Path

from blocks.data.fields import Fields, fold, is_of_turns
from blocks.data.files.numbers import with_plain_numbers
from blocks.data.files.text import open_text
from blocks.data.notices import Notices
from rollflow.errors import BadInput
from rollflow.wording import counted

_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 30
_TOTALS = ("total", "totals", "subtotal", "grand total")
_NAME_IN_ARGS = (
    "Name the prompt's column with prompt_field in args. "
    'A table needs a header row, or its names in args, as in columns = ["question", "answer"].'
)

csv.field_size_limit(2**31 - 1)


@dataclass(frozen=True)
class _Table:
    path: Path
    encoding: str
    delimiter: str
    header_line: int
    header: list[str]
    quoted: bool = True


def table_rows(
    path: Path,
    fields: Fields,
    notices: Notices,
    encoding: str | None = None,
    columns: Sequence[str] = (),
    remedy: str = _NAME_IN_ARGS,
) -> Iterator[tuple[str, dict[str, str]]]:
    """`columns` name those of a table that has no header. `remedy` is for a table whose header is not found."""
    with open_text(path, encoding, notices.say) as file:
        lines, encoding = list(islice(file, _LINES_SEARCHED)), file.encoding
    if (found := _without_header(path, lines, columns) if columns else _find_header(lines, fields)) is None:
        return iter(())
    delimiter, line, names = found
    table = _Table(path, encoding, delimiter, line, [name or f"column {at}" for at, name in enumerate(names, 1)])
    if not (columns or fields.can_prompt_from(names)):
        raise BadInput(
            f"{path}, line {line}: no column looks like the prompt. The columns are: {', '.join(names)[:300]}. "
            + remedy
        )
    above = [sum(map(bool, _split(text, delimiter))) for text in lines[: max(line - 1, 0)]]
    if len(above) > 1 and min(above) >= len(names) > 2:  # Rows like any other, not a title.
        raise BadInput(f"{path}: line {line} reads as a header, but there are rows above it. {remedy}")
    if twice := next((name for name in table.header if table.header.count(name) > 1), None):
        raise BadInput(f"{path}, line {line}: two columns are named {twice!r}. Rename one.")
    if delimiter == "\t" and not _quotes_are_sound(table):
        table = replace(table, quoted=False)  # Many tools write TSV with no quoting at all.
    if line > 1:
        notices.say(f"{path}: the header is on line {line}; the lines above it are skipped.")
    rows, answer = _rows(table, notices), fields.column("answer", table.header, f"{path}, line {line}")
    if answer is None or answer not in table.header:
        return rows
    answers = ((place, row[answer]) for place, row in _rows(table, Notices()))
    return with_plain_numbers(rows, answer, answers, fields.decimal, delimiter, notices)


def _find_header(lines: list[str], fields: Fields) -> tuple[str, int, list[str]] | None:
    """The line, split by the delimiter, that has the most known column names, then the most cells."""
    usual, best, best_rank = fields.header_names(), None, (-1, False)

    def known(cells: list[str]) -> int:
        names = {*map(fold, cells)}
        return len(usual & names) + 2 * is_of_turns(names)

    for number, line in enumerate(lines, 1):
        splits = [(delimiter, _split(line, delimiter)) for delimiter in _DELIMITERS]
        delimiter, cells = max(splits, key=lambda split: (known(split[1]), len(split[1])))
        rank = (known(cells), sum(map(bool, cells)) > 1)
        if any(cells) and rank > best_rank and not line.startswith("sep="):
            best, best_rank = (delimiter, number, cells), rank
            if rank[0] and rank[1]:
                break
    return best


def _without_header(path: Path, lines: list[str], columns: Sequence[str]) -> tuple[str, int, list[str]]:
    def fitting(delimiter: str) -> int:
        return sum(len(cells) == len(columns) for cells in csv.reader(lines, delimiter=delimiter))

    if not fitting(delimiter := max("\t;,|", key=fitting)):
        raise BadInput(f"{path}: the arg columns has {counted(len(columns), 'name')}, and no row has that many cells.")
    return delimiter, 0, list(columns)


def _split(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _cells(table: _Table) -> Iterator[tuple[int, list[str]]]:
    """Spaces around a cell are padding, unless they are inside its quotes."""
    with open_text(table.path, table.encoding) as file:
        lines, written = tee(islice(file, table.header_line, None))
        reader = csv.reader(
            # Blanks after a line's last quote would break strict parsing.
            (re.sub(r'" +$', '"', line) if line.endswith(" \n") else line for line in lines),
            delimiter=table.delimiter,
            skipinitialspace=True,
            strict=True,
            quoting=csv.QUOTE_MINIMAL if table.quoted else csv.QUOTE_NONE,
        )
        done = 0
        try:
            for cells in reader:
                row = "".join(islice(written, reader.line_num - done))
                cells = [c if c == c.strip() or '"' + c.replace('"', '""') + '"' in row else c.strip() for c in cells]
                yield table.header_line + done + 1, cells
                done = reader.line_num
        except csv.Error as error:
            raise BadInput(
                f"{table.path}, line {table.header_line + done + 1}: a quoted cell is not closed properly ({error}). "
                'Put the whole cell in quotes, and write each quote inside it as "".'
            ) from None


def _quotes_are_sound(table: _Table) -> bool:
    try:
        return all(len(cells) < 2 or "\n" not in cells[0] or "\t" not in cells[0] for _, cells in _cells(table))
    except BadInput:
        return False


def _rows(table: _Table, notices: Notices) -> Iterator[tuple[str, dict[str, str]]]:
    header, width = table.header, len(table.header)
    for line, cells in _cells(table):
        place = f"{table.path}, line {line}"
        if not any(cell.strip("\x1a ") for cell in cells):
            notices.count("Blank rows skipped", place)
        elif all(cell.lstrip("\ufeff") in (name, "") for cell, name in zip(cells, header, strict=False)):
            notices.count("Repeats of the header skipped", place)
        elif any(cells[width:]):
            raise BadInput(
                f"{place}: the row has {len(cells)} cells and the header has {width}. "
                f"Put quotes around any cell that holds {table.delimiter!r}."
            )
        else:
            # It may also be a word to translate, so it stays.
            if next(filter(None, cells)).rstrip(":").casefold() in _TOTALS:
                notices.count("Rows that look like a spreadsheet's total, kept as data", place)
            yield place, dict(zip(header, cells + [""] * width, strict=False))
