"""The formats of data files. To add one, write its reader in this folder and give it a line in `READERS`."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from paddletrainer.data.records.json_rows import read_json, starts_like_json
from paddletrainer.data.records.memory import RowsInMemory
from paddletrainer.data.records.parquet import read_parquet
from paddletrainer.data.records.record import Record, Warn, field_name
from paddletrainer.data.records.tables import read_table
from paddletrainer.errors import UserError
from paddletrainer.monitoring.messages import warn_once

# A reader is called as `read(file, columns, encoding, warn)`, and yields a `Record` for each row.
READERS = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
}
SUFFIXES = tuple(READERS)

_UNPACK, _EXPORT = "Unpack it first.", "Export its rows as JSON Lines, CSV or Parquet."
_CONVERT_ARROW = "Open it with datasets or pyarrow, and write it as Parquet."
_DECOMPRESS = "Decompress it, or compress it with gzip."


class _Unsupported(NamedTuple):
    name: str
    cure: str
    suffixes: str
    signatures: tuple[bytes, ...] = ()
    """The first bytes, which identify the format if the file's name does not."""


_UNSUPPORTED = (
    _Unsupported("a spreadsheet", "Save the sheet as CSV in UTF-8.", ".xlsx .xlsm .xlsb .xls .ods .numbers"),
    _Unsupported("an office document", "Save its text as a .txt file.", ".docx .doc .odt .rtf .pptx .ppt .epub .mobi"),
    _Unsupported("a PDF document", "Extract its text into a .txt file.", ".pdf", (b"%PDF-",)),
    _Unsupported("an older Microsoft Office file", "Save it as CSV or as text.", "", (b"\xd0\xcf\x11\xe0",)),
    _Unsupported("a ZIP archive or an office file", "Unpack it, or save it as CSV or as text.", "", (b"PK\x03\x04",)),
    _Unsupported("an archive", _UNPACK, ".zip .tar .tgz .7z .rar", (b"7z\xbc\xaf", b"Rar!\x1a")),
    _Unsupported("compressed with xz", _DECOMPRESS, ".xz .lzma", (b"\xfd7zXZ",)),
    _Unsupported("compressed with bzip2", _DECOMPRESS, ".bz2", (b"BZh91AY",)),
    _Unsupported("compressed with Zstandard", _DECOMPRESS, ".zst .zstd", (b"\x28\xb5\x2f\xfd",)),
    _Unsupported("compressed with LZ4", _DECOMPRESS, ".lz4", (b"\x04\x22\x4d\x18",)),
    _Unsupported("an Arrow file", _CONVERT_ARROW, ".arrow .feather", (b"ARROW1", b"\xff\xff\xff\xff")),
    _Unsupported("a pickle", _EXPORT, ".pkl .pickle", (b"\x80\x04\x95", b"\x80\x05\x95")),
    _Unsupported("a database", _EXPORT, ".sqlite .sqlite3 .duckdb .mdb", (b"SQLite format 3\0",)),
    _Unsupported("a file of arrays", _EXPORT, ".npy .npz .h5 .hdf5 .safetensors", (b"\x93NUMPY", b"\x89HDF")),
    _Unsupported("a file of binary records", _EXPORT, ".avro .orc .tfrecord .tfrecords .msgpack"),
    _Unsupported("an image or a recording", "Only text is read.", ".png .jpg .jpeg .gif .webp .wav .mp3 .flac .mp4"),
)
_BY_SUFFIX = {suffix: kind for kind in _UNSUPPORTED for suffix in kind.suffixes.split()}
_LFS_POINTER = b"version https://git-lfs"
_SIGNATURE_BYTES = 32


def read_records(
    files: Iterable[Path | RowsInMemory],
    columns: Collection[str],
    encoding: str = "utf-8",
    warn: Warn = warn_once,
    renames: Mapping[str, str] | None = None,
) -> Iterator[Record]:
    """Yield the rows of the files in order. `columns` are the fields that the caller knows, which identify a header.

    `warn` receives a message when a file could also be read in another way. `renames` gives fields other names.
    """
    renames = {field_name(old): field_name(new) for old, new in (renames or {}).items()}
    columns = [*map(field_name, columns), *renames]
    for file in files:
        record = None
        for record in _read_file(file, columns, encoding, warn) if isinstance(file, Path) else file.read(columns, warn):
            yield record.with_names(renames) if renames else record
        if record is None:
            warn(f"{file} holds no rows.")


def _read_file(file: Path, columns: Collection[str], encoding: str, warn: Warn) -> Iterator[Record]:
    check_format(file)
    if format_of(file) not in READERS and not starts_like_json(file, encoding):
        raise UserError(
            f"{file} does not hold JSON, and its ending names no supported format of rows. "
            f"Save the rows in one of these: {', '.join(SUFFIXES)}."
        )
    return READERS.get(format_of(file), read_json)(file, columns, encoding, warn)


def format_of(file: Path) -> str:
    """Return the ending that tells a file's format, in lower case and without `.gz`."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def is_like_data_file(file: Path) -> bool:
    """Return whether the name ends like that of a file of data, even one whose format is not read."""
    return format_of(file) in (*SUFFIXES, ".txt", *_BY_SUFFIX)


def why_unsupported(file: Path) -> str | None:
    """Return a message for a file whose name shows a format that is not read."""
    kind = _BY_SUFFIX.get(format_of(file))
    return _message(file, kind) if kind else None


def check_format(file: Path) -> None:
    """Refuse a file whose name or first bytes show that no reader would understand it."""
    if problem := why_unsupported(file) or _why_content_is_unsupported(file):
        raise UserError(problem)


def _why_content_is_unsupported(file: Path) -> str | None:
    try:
        with open(file, "rb") as stream:
            start = stream.read(_SIGNATURE_BYTES)
    except OSError as error:
        return f"{file} cannot be read: {error.strerror}."
    if start.startswith(_LFS_POINTER):
        return f"{file} is a Git LFS pointer, and not the data. Fetch the data with `git lfs pull`."
    if start.startswith(b"\x1f\x8b") and format_of(file) == ".parquet":
        return f"{file} is compressed with gzip, and Parquet is not read that way. Decompress it."
    if start.startswith(b"\x1f\x8b") and file.suffix.lower() != ".gz":
        return f"{file} is compressed with gzip. Add .gz to its name."
    if start.startswith(b"PAR1\x15") and format_of(file) != ".parquet":
        return f"{file} is a Parquet file. Give it a name that ends in .parquet."
    return next((_message(file, kind) for kind in _UNSUPPORTED if start.startswith(kind.signatures)), None)


def _message(file: Path, kind: _Unsupported) -> str:
    return f"{file} is {kind.name}, and that format is not supported. {kind.cure}"
