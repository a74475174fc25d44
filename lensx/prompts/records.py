"""Prompt records, from files or from a list, checked as they are read."""

import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lensx.console import log
from lensx.errors import LensxError
from lensx.prompts.delimited import MissingColumn
from lensx.prompts.files import File, find_files, is_unicode
from lensx.prompts.tables import Row, as_text, find_column, read_rows

MOST_OPTIONS = 32
MOST_COLUMNS = 1000


class Record(NamedTuple):
    """`fields` has `text`, then `answer` and `options` if given, then every other column that has a value."""

    fields: dict[str, Any]
    line: int
    file: File | None = None

    @property
    def text(self) -> str:
        return self.fields["text"]

    def error(self, problem: str) -> LensxError:
        return self.file.error(self.line, problem) if self.file else LensxError(f"Prompt {self.line}: {problem}")


class Prompts:
    """Records that can be read more than once.

    `source` is a path, glob or URL; a list of `pathlib.Path`; a pandas table; or a list of texts or records.
    """

    def __init__(self, source: Any, text_column: str | None = None, limit: int | None = None, fix: str = "") -> None:
        self.fix = fix  # for a file with no column of prompts, where --text-column is not the answer
        self.wanted = (text_column,) if text_column else ("text", "prompt")
        self.limit = limit
        self.files: list[File] = []
        self.items: list[Any] = []
        if isinstance(source, str | os.PathLike):
            self.files = find_files(source)
        elif hasattr(source, "iterrows"):
            self.items = source.astype(object).where(source.notna(), None).to_dict("records")
        elif isinstance(source, Mapping):
            raise LensxError("Give the prompts as a list of texts or of records, not as one dictionary.")
        else:
            self.items = list(itertools.islice(source, None if isinstance(source, list | tuple) else limit))
            if all(isinstance(item, os.PathLike | File) for item in self.items):
                self.files, self.items = find_files(self.items), []

    @property
    def name(self) -> str:
        return self.files[0].stem if self.files else "prompts"

    def __iter__(self) -> Iterator[Record]:
        return itertools.islice(self.records(), self.limit)

    def records(self, skip_empty: bool = False) -> Iterator[Record]:
        for number, item in enumerate(self.items, 1):
            row = item if isinstance(item, dict | Mapping) else {self.wanted[0]: item}
            yield from _checked(row, number, None, self.wanted, skip_empty)
        for file in self.files:
            line = 0
            try:
                for line, row in read_rows(file, [name.casefold() for name in self.wanted]):
                    yield from _checked(row, line, file, self.wanted, skip_empty)
            except MissingColumn as error:
                fix = self.fix or "Add a header, or name the column with --text-column."
                raise LensxError(f"{error} {fix}") from None
            if not line and len(self.files) > 1:
                log.warning(f"{file.name} has no records.")


def read_corpus(source: Any, text_column: str | None = None) -> Iterator[str]:
    """A corpus's texts. Unlike a prompt file, it may hold empty ones, which have nothing to read."""
    return (record.text for record in Prompts(source, text_column).records(skip_empty=True))


def in_chunks(items: Iterable[Any], most: int, size: Callable[[Any], int] = len) -> Iterator[list[Any]]:
    """Lists of up to `most` items, cut short where their text passes a few megabytes."""
    chunk: list[Any] = []
    characters = 0
    for item in items:
        chunk.append(item)
        characters += size(item)
        if len(chunk) == most or characters > 4_000_000:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


@functools.lru_cache(1024)
def _names(columns: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[str, ...] | None:
    """The columns as records name them; None if there is none for the text."""
    text = find_column(columns, wanted)
    if text is None:
        return None
    renamed: dict[str | None, str] = {find_column(columns, (name,)): name for name in ("answer", "options", "id")}
    renamed["text"] = "original_text"
    renamed[text] = "text"
    return tuple(renamed.get(column, str(column)) for column in columns)


def _checked(row: Row, line: int, file: File | None, wanted: tuple[str, ...], skip_empty: bool) -> tuple[Record, ...]:
    names = _names(tuple(row), wanted)
    fields = {name: value for name, value in zip(names or (), row.values()) if value is not None}
    record = Record(fields, line, file)
    if names is None and not (file and file.suffix in (".csv", ".tsv")):  # there, the cell is only empty
        has = ", ".join(map(str, itertools.islice(row, 20))) or "none"
        raise record.error(f"no column named {' or '.join(map(repr, wanted))} (it has: {has}). Use --text-column.")
    for name in ("text", "answer"):
        if type(fields.get(name, "")) is str:
            continue
        if isinstance(fields[name], dict | list | tuple | bytes):
            raise record.error(f"its {name} is a {type(fields[name]).__name__}, where one text is needed.")
        fields[name] = as_text(fields[name])
    if not fields.get("text", "").strip():
        if skip_empty:
            return ()
        raise record.error("the prompt is empty. Fill it in or remove the record.")
    if not fields.get("answer", "absent").strip():
        del fields["answer"]
    if "options" in fields:
        fields["options"] = _options(record)
    if not is_unicode("".join([value if type(value) is str else as_text(value) for value in fields.values()])):
        raise record.error("it holds half of a surrogate pair, which is not a character. Mend the text.")
    return (record,)


def _options(record: Record) -> list[str]:
    options = record.fields["options"]
    problem = 'options must be a list of texts, such as ["Yes", "No"], or in a table Yes|No.'
    if isinstance(options, str):
        try:
            listed = options.lstrip().startswith("[")
            options = json.loads(options, parse_float=str) if listed else [o.strip() for o in options.split("|")]
        except ValueError:
            raise record.error(problem) from None
        if not listed and len(options) < 2:
            raise record.error(problem)
    if isinstance(options, Mapping) or not isinstance(options, Iterable):
        raise record.error(problem)
    if any(option is None or isinstance(option, dict | list) or not str(option).strip() for option in options):
        raise record.error(problem)
    if len(options := [as_text(option) for option in options]) > MOST_OPTIONS:
        raise record.error(f"it has {len(options)} options, and the limit is {MOST_OPTIONS}.")
    return options
