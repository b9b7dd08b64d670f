"""CSV and TSV."""

import csv
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from paddletrainer.data.records import text
from paddletrainer.data.records.record import Record, Warn, field_name
from paddletrainer.errors import UserError

HEADER_WITHIN_LINES = 50
_SHOWN_COLUMNS = 12
_SHOWN_CHARACTERS = 80
_LONGEST_HEADER = 2**16
_SEPARATORS = ",\t;|"
_FENCE = "```"  # around a table that was copied from Markdown


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return _names(self.cells)

    @property
    def is_padded(self) -> bool:
        """Return whether the table was typed with spaces after its separators, which are then no part of the cells."""
        return any(cell.startswith(" ") for cell in self.cells[1:])


def read_table(file: Path, columns: Collection[str], encoding: str, warn: Warn) -> Iterator[Record]:
    # The csv module has this limit only for the whole process, so it is raised and never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_ROW_CHARACTERS))
    with text.open_text(file, encoding) as stream:
        lines = (line for _, line in text.numbered_lines(stream, file))
        top = list(islice(lines, HEADER_WITHIN_LINES))
        if not top:
            return
        header = _find_header(top, columns, file)
        is_fenced = any(line.startswith(_FENCE) for line in top[: header.line - 1])
        names = header.names
        has_quoting = header.separator != "\t" or not _is_unquoted(file, header, encoding, warn)
        for line, cells in _rows(chain(top[header.line :], lines), header, file, has_quoting, warn):
            # Tables that were joined end to end repeat their header.
            if not any(cell.strip() for cell in cells) or (_names(cells[:1]) == names[:1] and _names(cells) == names):
                continue
            if is_fenced and cells == [_FENCE]:
                continue
            if any(cell.strip() for cell in cells[len(names) :]):
                raise UserError(
                    f"{file}, line {line}: the row has {len(cells)} cells, and the header {len(names)}. "
                    f"Put quotes around a cell that holds {header.separator!r}."
                )
            yield Record.of(zip(names, cells, strict=False), columns, file, line)


def _names(cells: list[str]) -> list[str]:
    names = [field_name(cell.strip(f'{text.BYTE_ORDER_MARK} "')) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _find_header(top: list[str], columns: Collection[str], file: Path) -> _Header:
    """Return the line and separator that give the most known columns. What stands above that line is a title."""
    # A table of one column shows no separator, and then the file's name decides.
    separators = _SEPARATORS if ".tsv" not in file.name.lower() else "\t" + _SEPARATORS
    candidates = [
        _Header(number, separator, next(csv.reader([line[:_LONGEST_HEADER].replace("\0", "?")], delimiter=separator)))
        for number, line in enumerate(top, start=1)
        for separator in separators
    ]
    header = max(candidates, key=lambda candidate: len({*candidate.names} & {*columns}), default=None)
    if header is None or not {*header.names} & {*columns}:
        first = next(filter(None, map(str.strip, top)), "")
        raise UserError(
            f"{file} has no header with a known column within its first {HEADER_WITHIN_LINES} lines. It starts with "
            f"{first[:_SHOWN_CHARACTERS]!r}. Map its columns with rename_columns, or put a line above the rows that "
            f"names them, such as: {', '.join(islice(columns, _SHOWN_COLUMNS))}."
        )
    return header


def _reader(lines: Iterable[str], header: _Header, has_quoting: bool = True) -> Any:
    return csv.reader(
        lines,
        delimiter=header.separator,
        skipinitialspace=header.is_padded,
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        strict=True,
    )


def _is_unquoted(file: Path, header: _Header, encoding: str, warn: Warn) -> bool:
    """Return whether a tab-separated file can only be read with its quotes as text, as databases and scripts write it.

    That is so if each line has all cells, and the quotes do not pair up.
    """

    def lines() -> Iterator[str]:
        with text.open_text(file, encoding) as stream:
            yield from (
                line for number, line in text.numbered_lines(stream, file) if number > header.line and line.strip()
            )

    tabs = len(header.cells) - 1
    if not tabs or any(line.count("\t") != tabs for line in lines()):
        return False
    try:
        deque(_reader(lines(), header), maxlen=0)
    except csv.Error:
        warn(f"{file}: its quotes do not pair up, so each line is read as one row, and every quote as text.")
        return True
    return False


def _check_not_merged(cells: list[str], header: _Header, file: Path, first: int, last: int, warn: Warn) -> None:
    """Detect a quote in a tab-separated file that was meant as text, but joins the following rows into one."""
    tabs = len(header.cells) - 1
    if tabs and not any("\t" in cell and "\n" in cell for cell in cells):
        return
    lines = [line for line in "\t".join(cells).split("\n") if line.strip()]
    is_indented = all(line.startswith("\t") for line in lines[1:])
    if tabs and not is_indented and all(0 < line.count("\t") <= tabs for line in lines):
        raise UserError(
            f"{file}, line {first}: a quote would join lines {first} to {last} into one row, but each of them looks "
            'like a row of its own. If the quotes are text, put quotes around those cells and write each " inside '
            'them as "". If it is one row, save the table as CSV or JSON Lines.'
        )
    warn(
        f"{file}: quotes join several lines into one row, and those lines could also be rows of their own. "
        "If the quotes are text, save the table as CSV or JSON Lines."
    )


def _rows(
    lines: Iterator[str], header: _Header, file: Path, has_quoting: bool, warn: Warn
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells, with the line on which it starts."""
    reader, line = _reader(lines, header, has_quoting), header.line + 1
    try:
        for cells in reader:
            if sum(map(len, cells)) > text.MAX_ROW_CHARACTERS:
                raise text.row_too_long(file, line)
            last = header.line + reader.line_num
            if last > line and header.separator == "\t":
                _check_not_merged(cells, header, file, line, last, warn)
            yield line, cells
            line = last + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise text.row_too_long(file, line) from None
        raise UserError(
            f"{file}, line {line}: the row's quotes do not pair up ({error}). "
            'Put quotes around the whole cell, and write each " inside it as "".'
        ) from None
