"""The plan: everything that decides a store's contents, fixed before the first row is computed."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lensx.errors import DamagedStore, LensxError
from lensx.store import schema
from lensx.store.folder import Folder


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Plan:
    request: dict[str, Any]  # model, input and options: a store resumes only for an equal request
    lens: dict[str, Any]  # what the request's lens came to: `name`, `source` and `hash`
    sizes: dict[str, int]  # of every dimension, and `record`
    arrays: list[str]
    unit_rows: int
    starts: list[list[int]]  # per unit: its first record, and how many of that one's rows came before
    tokens: int  # in all prompts, estimated
    special_tokens: list[int]  # left out of the token counts
    versions: dict[str, str]
    format: int = schema.FORMAT

    @property
    def rows(self) -> int:
        return self.sizes["row"]

    @property
    def units(self) -> range:
        return range(len(self.starts))

    def rows_in(self, unit: int) -> int:
        return min(self.unit_rows, self.rows - unit * self.unit_rows)

    def rows_in_all(self, units: Iterable[int]) -> int:
        return sum(map(self.rows_in, units))

    def records_of(self, unit: int) -> range:
        """The records that have a row in the unit."""
        following, inside = self.starts[unit + 1] if unit + 1 in self.units else (self.sizes["record"], 0)
        return range(self.starts[unit][0], following + bool(inside))

    def to_bytes(self) -> bytes:
        fields = dataclasses.asdict(self)
        return json.dumps(fields | {"digest": digest(fields)}).encode()

    @classmethod
    def read(cls, folder: Folder) -> "Plan":
        if not folder.has(schema.PLAN):
            if folder.has(schema.MANIFEST) or folder.has("lensx/units"):
                raise DamagedStore(f"{folder} is damaged: {schema.PLAN} is missing. Extract it again elsewhere.")
            raise LensxError(f"{folder} is not a lensx store. `lensx extract` makes one.")
        fields = folder.read_json(schema.PLAN)
        if isinstance(fields.get("format"), int):
            refuse_newer(folder, fields["format"])
        if fields.pop("digest", None) != digest(fields):
            raise DamagedStore(f"{folder} is damaged: {schema.PLAN} was changed. Extract it again elsewhere.")
        return cls(**fields)


def refuse_newer(folder: Folder, version: int) -> None:
    if version > schema.FORMAT:
        raise LensxError(f"{folder} has store format {version}, and this lensx reads {schema.FORMAT}. Upgrade lensx.")
