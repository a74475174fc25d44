"""Writes records as JSON Lines."""

import itertools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lensx.errors import LensxError
from lensx.paths import replacing


def write_records(records: Iterable[Mapping[str, Any]], out: str | os.PathLike, limit: int | None = None) -> int:
    """Returns how many. If anything fails, `out` stays as it was."""
    if Path(out).suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        raise LensxError(f"Records are written as JSON Lines. End {out} in .jsonl.")
    count = 0
    with replacing(out) as path, open(path, "w", encoding="utf-8") as file:
        for count, record in enumerate(itertools.islice(records, limit), 1):  # noqa: B007
            file.write(json.dumps(record, ensure_ascii=False) + "\n")
        if not count:
            raise LensxError("The input gave no record to write. Check that it is the right kind of file.")
    return count
