"""Streams the values of JSON Lines files and of JSON arrays."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from lensx.prompts.files import LONGEST_RECORD, TOO_LONG, File

_BLANK = re.compile(r"[\s\ufeff]*")
_PIECE = 2**16


def _float_as_typed(text: str) -> float | str:
    return float(text) if repr(float(text)) == text else text  # 1.10 is not 1.1


# NaN is how pandas writes an empty cell.
_DECODER = json.JSONDecoder(parse_float=_float_as_typed, parse_constant=lambda t: None if t == "NaN" else t)


def json_values(file: File) -> Iterator[tuple[int, Any]]:
    """Each record, with the line on which it starts."""
    opening = next(filter(None, map(str.strip, file.lines(_PIECE))), "")
    if file.suffix == ".json" or opening.startswith("[") or opening == "{":
        return _Scanner(file).values()
    return _one_per_line(file)


def _broken(error: Exception) -> str:
    return f"this is not valid JSON ({getattr(error, 'msg', 'it is too deep or too long')}). Mend or remove it."


def _one_per_line(file: File) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if line := line.lstrip("\ufeff").strip():
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise file.error(number, _broken(error)) from error


class _Scanner:
    """Decodes one value at a time from a window that slides over the file."""

    def __init__(self, file: File) -> None:
        self.file, self.pieces = file, file.lines(_PIECE)
        self.window, self.at, self.line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        while opening := self._peek():
            if opening != "[":
                yield self._value()
                continue
            self.at += 1
            while self._peek() != "]":
                yield self._value()
                if self._peek() not in (",", "]"):
                    raise self.file.error(self.line, "a comma or the closing ] is missing. Is the file whole?")
                self.at += self._peek() == ","
            self.at += 1

    def _grow(self) -> bool:
        """At least doubles what is left of the window, so that retrying a long value stays linear."""
        rest, size = self.window[self.at :], 0
        pieces = []
        for piece in self.pieces:
            pieces.append(piece)
            if (size := size + len(piece)) > max(len(rest), _PIECE):
                break
        self.window, self.at = "".join(itertools.chain([rest], pieces)), 0
        return bool(pieces)

    def _advance(self, to: int) -> None:
        self.line += self.window.count("\n", self.at, to)
        self.at = to

    def _peek(self) -> str:
        while True:
            self._advance(_BLANK.match(self.window, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.window) or not self._grow():
                return self.window[self.at : self.at + 1]

    def _value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.window, self.at)
            except json.JSONDecodeError as error:
                line = self.line + self.window.count("\n", self.at, error.pos)
                cut_off = error.msg.startswith("Unterminated") or len(self.window) - error.pos < 16
                if cut_off and len(self.window) - self.at > LONGEST_RECORD:
                    raise self.file.error(self.line, f"this record {TOO_LONG}") from error
                if not (cut_off and self._grow()):
                    raise self.file.error(line, _broken(error)) from error
            except (ValueError, RecursionError) as error:
                raise self.file.error(self.line, _broken(error)) from error
            else:
                line = self.line
                self._advance(end)
                return line, value
