"""CSV, TSV and Parquet."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from paddletrainer.data.records.record import Record, field_name
from paddletrainer.data.records.text import (
    BYTE_ORDER_MARK,
    MAX_ROW_CHARACTERS,
    numbered_lines,
    open_text,
    row_too_long,
)
from paddletrainer.errors import UserError

HEADER_WITHIN_LINES = 50
_LONGEST_HEADER = 2**16
_SEPARATORS = ",\t;|"
_PARQUET_ROWS_AT_ONCE = 256


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return _names(self.cells)

    @property
    def is_padded(self) -> bool:
        """Whether the table was typed with spaces after its separators, which are then no part of the cells."""
        return any(cell.startswith(" ") for cell in self.cells[1:])


def read_table(file: Path, columns: Collection[str], encoding: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(file, encoding) as stream:
        lines = (line for _, line in numbered_lines(stream, file))
        top = list(islice(lines, HEADER_WITHIN_LINES))
        header = _find_header(top, columns, file)
        names = header.names
        for line, cells in _rows(chain(top[header.line :], lines), header, file):
            # Tables that were joined end to end repeat their header.
            if not any(cell.strip() for cell in cells) or (_names(cells[:1]) == names[:1] and _names(cells) == names):
                continue
            if any(cell.strip() for cell in cells[len(names) :]):
                raise UserError(
                    f"{file}, line {line}: the row has {len(cells)} cells, and the header {len(names)}. "
                    f"Put quotes around a cell that holds {header.separator!r}."
                )
            yield Record.of(zip(names, cells, strict=False), columns, file, line)


def _names(cells: list[str]) -> list[str]:
    names = [field_name(cell.strip(f'{BYTE_ORDER_MARK} "')) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _find_header(top: list[str], columns: Collection[str], file: Path) -> _Header:
    """The line and separator that give the most known columns. What stands above that line is a title."""
    # A table of one column shows no separator, and then the file's name decides.
    separators = _SEPARATORS if ".tsv" not in file.name.lower() else "\t" + _SEPARATORS
    candidates = [
        _Header(number, separator, next(csv.reader([line[:_LONGEST_HEADER].replace("\0", "?")], delimiter=separator)))
        for number, line in enumerate(top, start=1)
        for separator in separators
    ]
    header = max(candidates, key=lambda candidate: len({*candidate.names} & {*columns}), default=None)
    if header is None or not {*header.names} & {*columns}:
        raise UserError(
            f"{file} has no header within its first {HEADER_WITHIN_LINES} lines. "
            f"Put a line above the rows that names their columns, from: {', '.join(columns)}."
        )
    return header


def _rows(lines: Iterator[str], header: _Header, file: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the line on which it starts."""
    is_padded, line = header.is_padded, header.line + 1
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=is_padded, strict=True)
    try:
        for cells in reader:
            if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
                raise row_too_long(file, line)
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise row_too_long(file, line) from None
        raise UserError(
            f"{file}, line {line}: the row's quotes do not pair up ({error}). "
            'Put quotes around the whole cell, and write each " inside it as "".'
        ) from None


def read_parquet(file: Path, columns: Collection[str]) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{file} is a Parquet file. To read it: pip install 'paddletrainer[parquet]'") from None
    try:
        with pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            batches = table.iter_batches(_PARQUET_ROWS_AT_ONCE, use_threads=False)
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1):
                record = Record.of(row.items(), columns, file, number)
                if sum(len(value) for value in row.values() if isinstance(value, str)) > MAX_ROW_CHARACTERS:
                    raise row_too_long(file, number)
                yield record
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file} cannot be read as Parquet: {error}") from None
