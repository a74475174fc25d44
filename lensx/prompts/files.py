"""Finds input files, local or remote, plain or compressed, and reads their lines."""

import io
import lzma
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

from fsspec.core import get_compression, has_magic

from lensx.errors import LensxError, first_line
from lensx.paths import filesystem

Paths = str | os.PathLike | Sequence["str | os.PathLike | File"]

LONGEST_RECORD = 32_000_000  # characters
TOO_LONG = f"is longer than the limit of {LONGEST_RECORD:,} characters. Split it into several records."


@dataclass(frozen=True)
class File:
    fs: Any
    path: str
    name: str  # as messages show it

    @property
    def _plain_path(self) -> PurePosixPath:
        path = PurePosixPath(self.path)
        return path.with_suffix("") if get_compression(self.path, "infer") else path

    @property
    def suffix(self) -> str:
        return self._plain_path.suffix.lower()

    @property
    def stem(self) -> str:
        return self._plain_path.stem

    def open(self) -> IO[bytes]:
        return self.fs.open(self.path, "rb", compression="infer")

    def error(self, line: int, problem: str) -> LensxError:
        return LensxError(f"{self.place(line)}: {problem}")

    def place(self, line: int) -> str:
        return f"{self.name}, {'row' if self.suffix == '.parquet' else 'line'} {line}"

    def lines(self, piece: int | None = None) -> Iterator[str]:
        """Lines that end in "\\n", whatever the file uses. With `piece`, longer ones come in pieces."""
        number = 1
        try:
            with io.TextIOWrapper(self.open(), "utf-8-sig", "surrogateescape") as text:
                while line := text.readline(piece or LONGEST_RECORD + 1):
                    if len(line) > LONGEST_RECORD:
                        raise self.error(number, f"this line {TOO_LONG}")
                    if not is_unicode(line):
                        raise self.error(number, "this is not UTF-8 text. Save the file as UTF-8.")
                    if "\0" in line:
                        raise self.error(number, "it holds a NUL byte, as UTF-16 does. Remove it, or save as UTF-8.")
                    yield line
                    number += line.endswith("\n")
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise self.error(number, f"cannot read the file: {first_line(error)}") from error


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def find_files(paths: Paths) -> list[File]:
    """The files that paths, globs or URLs name, in the order given; each glob's in sorted order."""
    files = []
    for item in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if isinstance(item, File):
            files.append(item)
            continue
        fs, path = filesystem(given := os.fspath(item))
        if fs.isfile(path):
            files.append(File(fs, path, given))
        elif has_magic(path) and (matches := sorted(filter(fs.isfile, fs.glob(path)))):
            files += [File(fs, match, match) for match in matches]
        elif fs.isdir(path):
            raise LensxError(f"{given} is a folder. Name a file, or a glob such as '{given}/*.jsonl'.")
        else:
            raise LensxError(f"There is no file {given}. Check the path.")
    return files
