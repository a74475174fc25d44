"""Streams CSV and TSV files as people save them. Every cell stays the text that was typed."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lensx.console import log
from lensx.errors import LensxError
from lensx.prompts.files import LONGEST_RECORD, File

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 30
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


@dataclass(frozen=True)
class _Layout:
    separator: str
    names: list[str]
    skip: int  # lines before the first row
    header: str = ""


def delimited_rows(
    file: File, wanted: Collection[str], headerless: Sequence[str] = ()
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row, with the line on which it starts. Empty cells are left out.

    The header is the first line that has one of the `wanted` names (in lower case). A file with no such line
    has the columns `headerless`, if given.
    """
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    layout = _find_layout(file, wanted, headerless)
    names = layout.names
    for line, cells in _cells(file, layout, quoted=layout.separator != "\t" or _tabs_are_quoted(file, layout)):
        if any(cell.strip() for cell in cells[len(names) :]):
            problem = f"{len(cells)} cells for {len(names)} columns. Put quotes around text that holds"
            raise file.error(line, f"{problem} {layout.separator!r}.")
        if len(names) == 1 or cells != names:  # joined files repeat their header
            yield line, {name: cell for name, cell in zip(names, cells) if cell}


def _find_layout(file: File, wanted: Collection[str], headerless: Sequence[str]) -> _Layout:
    lines = list(itertools.islice(file.lines(), HEADER_WITHIN_LINES))
    separators = sorted(SEPARATORS, key=lambda separator: separator != ("\t" if file.suffix == ".tsv" else ","))

    def split(line: str, separator: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]

    def filled(line: str, separator: str) -> int:
        return sum(map(bool, split(line, separator)))

    for (number, line), separator in itertools.product(enumerate(lines), separators):
        names = split(line, separator)
        # A title has fewer cells than the header. What has as many is a row, and so this is no header.
        below_titles = all(filled(above, separator) < max(filled(line, separator), 2) for above in lines[:number])
        if below_titles and any(name.casefold() in wanted for name in names):
            names = [name or f"column {place}" for place, name in enumerate(names, 1)]
            if len({name.casefold() for name in names}) < len(names):
                raise file.error(number + 1, "two columns have the same name. Rename one.")
            _note_titles(file, lines[:number])
            return _Layout(separator, names, number + 1, line)

    for separator in separators if headerless else ():
        cells = [filled(line, separator) for line in lines]
        if len(headerless) in cells:
            above = itertools.takewhile(lambda pair: pair[1] <= 2 and '"' not in pair[0], zip(lines, cells))
            titles = [line for line, _ in above]
            _note_titles(file, titles)
            return _Layout(separator, list(headerless), len(titles))
    first = next(filter(None, map(str.strip, lines)), None)
    found = f"its first line is {first[:80]!r}" if first else "it is empty"
    raise MissingColumn(f"{file.name} has no column named {' or '.join(map(repr, wanted))}: {found}.")


def _note_titles(file: File, lines: list[str]) -> None:
    if any(line.strip(f"{SEPARATORS} \n") for line in lines):
        log.info(f"{file.name}: the table starts on line {len(lines) + 1}; what is above it is not read.")


class MissingColumn(LensxError):
    """Callers add the fix, which depends on the command."""


def _cells(file: File, layout: _Layout, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    reader: Any = csv.reader(
        itertools.islice(file.lines(), layout.skip, None),
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=f"{layout.separator} " in layout.header,
        strict=True,
    )
    line = layout.skip + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = layout.skip + reader.line_num + 1
    except csv.Error as error:
        problem = 'a quote that opens in this row is not closed at the end of a cell. Write " inside quotes as "".'
        raise file.error(line, problem) from error


def _tabs_are_quoted(file: File, layout: _Layout) -> bool:
    """Spreadsheets quote the cells of a TSV, while in GLUE's style a quote is an ordinary character."""
    if '"' in layout.header:
        return True
    ragged = stray = False
    for _, cells in _cells(file, layout, quoted=False):
        ragged |= len(cells) < len(layout.names) or any(cells[len(layout.names) :])
        # A writer would not leave a quote bare, nor add quotes that nothing calls for.
        stray |= any('"' in c and not (_QUOTED.fullmatch(c) and re.search('[",]', c[1:-1])) for c in cells)
    if not stray or (len(layout.names) > 1 and not ragged):
        return not stray
    try:
        spanning = [line for line, cells in _cells(file, layout, quoted=True) if re.search("[\n\t]", "".join(cells))]
    except LensxError:
        if ragged:
            raise
        return False
    if spanning and not ragged:
        problem = "these quotes may join several lines into one cell, or be ordinary text. Save it as CSV."
        raise file.error(spanning[0], problem)
    return bool(spanning)
