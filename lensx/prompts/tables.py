"""One way to read every kind of input file: as a stream of rows."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lensx.errors import LensxError, first_line
from lensx.prompts.delimited import delimited_rows
from lensx.prompts.files import File
from lensx.prompts.json_rows import json_values

Row = Mapping[str, Any]


def read_rows(file: File, wanted: Sequence[str], headerless: Sequence[str] = ()) -> Iterator[tuple[int, Row]]:
    """Each row, with its line. `wanted` are the names, in lower case, that its main column may have.

    A line of plain text, or a bare JSON string, is a row with only that column.
    """
    if file.suffix in (".csv", ".tsv"):
        yield from delimited_rows(file, wanted, headerless)
    elif file.suffix in (".jsonl", ".ndjson", ".json"):
        for line, value in json_values(file):
            if not isinstance(value, dict | str):
                raise file.error(line, f'a record must be an object such as {{"{wanted[0]}": "..."}}.')
            yield line, {wanted[0]: value} if isinstance(value, str) else value
    elif file.suffix == ".parquet":
        yield from enumerate(_parquet_rows(file), 1)
    elif file.suffix in (".txt", ".text"):
        for line, text in enumerate(file.lines(), 1):
            if text.strip():
                yield line, {wanted[0]: text.rstrip()}  # a space that nobody sees would be the last token
    else:
        raise LensxError(
            f"Cannot tell the format of {file.name}. End its name in .jsonl, .json, .csv, .tsv, .parquet or .txt."
        )


def _parquet_rows(file: File) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with file.open() as stream:
            for batch in pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(1024):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise LensxError(f"Cannot read {file.name} as Parquet: {first_line(error)}") from error


@functools.lru_cache(1024)
def find_column(columns: tuple[str, ...], wanted: tuple[str, ...]) -> str | None:
    """The column that has the first of the `wanted` names, as typed or else in any letter case."""
    folded = {str(column).strip().casefold(): column for column in columns}
    found = (name if name in columns else folded.get(name.casefold()) for name in wanted)
    return next((column for column in found if column is not None), None)


def cell(row: Row, *names: str) -> Any:
    """The row's value under any of `names`, or None."""
    column = find_column(tuple(row), names)
    return None if column is None else row[column]


def as_text(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
