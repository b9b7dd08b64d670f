"""Text files, plain or gzipped."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from paddletrainer.errors import UserError

MAX_ROW_CHARACTERS = 16 * 2**20
BYTE_ORDER_MARK = "\ufeff"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a]")


@contextmanager
def open_text(file: Path, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """Open a file past its byte-order mark. What goes wrong in reading it becomes a `UserError`."""
    try:
        "".encode(encoding)
    except LookupError:
        raise UserError(f"data_encoding is {encoding!r}, which is no text codec. Try utf-8 or gb18030.") from None
    try:
        with (gzip.open if file.suffix.lower() == ".gz" else open)(file, "rt", encoding=encoding) as stream:
            _check_is_text(stream.read(1024), file, encoding)
            stream.seek(0)
            if stream.read(1) != BYTE_ORDER_MARK:
                stream.seek(0)
            yield stream
    except UnicodeError as error:
        raise UserError(
            f"{file} does not decode as {encoding} ({getattr(error, 'reason', error)}). "
            "Save it as UTF-8, or name its codec in data_encoding, such as gb18030 or utf-16."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{file} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _check_is_text(start: str, file: Path, encoding: str) -> None:
    """Detect UTF-16 without a byte-order mark. It decodes as UTF-8 without an error, with a NUL after each letter."""
    if len(_CONTROL_CHARACTER.findall(start)) > max(len(start) // 5, 1):
        raise UserError(
            f"{file} is full of control characters when it is read as {encoding}. If it is text, save it as UTF-8, "
            "or name its codec in data_encoding, such as utf-16-le."
        )


def read_document(file: Path, encoding: str) -> str:
    """Return all the text of a file, as one row."""
    with open_text(file, encoding) as stream:
        text = stream.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        raise UserError(
            f"{file} is one document, and longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
            "Split it into several files, or make token files of it with `paddletrainer preprocess`."
        )
    return text


def numbered_lines(stream: IO[str], file: Path) -> Iterator[tuple[int, str]]:
    """Yield the lines with their numbers, from 1. An endless line is refused before it fills the memory."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise row_too_long(file, number)
        yield number, line


def row_too_long(file: Path, line: int) -> UserError:
    return UserError(
        f"{file}, line {line}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Split it, or look for a quote that is never closed."
    )
