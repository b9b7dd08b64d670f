"""One row of a data file."""

import json
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddletrainer.errors import UserError

if TYPE_CHECKING:
    from paddletrainer.data.records.memory import RowsInMemory

Warn = Callable[[str], None]


def field_name(written: str) -> str:
    """Return a key or a column's header as it is compared: `Input IDs` is `input_ids`."""
    return "_".join(written.lower().replace("-", " ").split())


@dataclass(frozen=True)
class Record:
    """The fields of a row, by `field_name` and without nulls, and where the row stands."""

    fields: dict[str, Any]
    file: "Path | RowsInMemory"
    line: int
    nulls: set[str] = field(default_factory=set, compare=False)
    """The names of the fields that are there, but null."""
    renamed: frozenset[str] = field(default=frozenset(), compare=False)
    """The names that some of the fields had in the file."""

    @classmethod
    def of(
        cls, pairs: Iterable[tuple[str, Any]], columns: Collection[str], file: "Path | RowsInMemory", line: int
    ) -> "Record":
        record = cls({}, file, line)
        for written, value in pairs:
            name = field_name(written)
            if name in record.fields and name in columns:
                raise record.error(f"the field {name!r} is there twice. Keep one.")
            if value is None:
                record.nulls.add(name)
            else:
                record.fields[name] = value
        return record

    def with_names(self, renames: Mapping[str, str]) -> "Record":
        """Rename fields. One that already has a new name gives way, and is then among the unused fields."""
        present = self.fields.keys() | self.nulls
        names = {old: new for old, new in renames.items() if old in present}
        displaced = {names[old] for old in names if self.fields.get(old, "") != ""} - names.keys()
        moved = {new: f"{new} (replaced)" for new in displaced} | names
        fields: dict[str, Any] = {}
        for name, value in self.fields.items():
            if fields.get(new := moved.get(name, name), "") == "":
                fields[new] = value
            elif value != "":
                raise self.error(f"rename_columns gives two of the row's fields the name {new!r}. Rename only one.")
        nulls = {names.get(name, name) for name in self.nulls}
        return replace(self, fields=fields, nulls=nulls, renamed=frozenset(names))

    @property
    def place(self) -> str:
        if not isinstance(self.file, Path):
            return f"{self.file}[{self.line}]"
        return f"{self.file}, {'row' if self.file.suffix.lower() == '.parquet' else 'line'} {self.line}"

    @property
    def is_from_table(self) -> bool:
        """Return whether every field is text, so that a list has to be written as JSON."""
        return isinstance(self.file, Path) and not {".csv", ".tsv"}.isdisjoint(self.file.suffixes)

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.place}: {problem}")

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Put this row's place before the errors of code that does not know it."""
        try:
            yield
        except UserError as error:
            raise self.error(str(error)) from None

    def require(self, name: str) -> Any:
        if name not in self.fields:
            if name in self.nulls:
                raise self.error(f"the row has no {name!r}, since it is null. Give it a value, or remove the row.")
            raise self.error(f"the row has no {name!r}. Its fields are {reprlib.repr(list(self.fields))}.")
        return self.fields[name]

    def text(self, name: str, default: str | None = None) -> str:
        """Return a field that holds text. It is required unless it has a default."""
        return self.as_text(self.require(name) if default is None else self.fields.get(name, default), name)

    def items(self, name: str) -> list[Any]:
        """Return a field that holds a list. A table's cell holds it as JSON."""
        value = self.require(name)
        try:
            items = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            items = None
        if not isinstance(items, list):
            raise self.error(f"{name!r} must be a JSON list, but is {reprlib.repr(value)}.")
        return items

    def as_text(self, value: Any, name: str) -> str:
        if not isinstance(value, str):
            raise self.error(f"{name!r} must be text in quotes, but is {reprlib.repr(value)}.")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.error(f"{name!r} holds {value[error.start]!r}, half of a character. Remove it.") from None
        return value
