"""Reads a store's per-prompt tables: the records as given, and their tokens."""

import functools
import threading
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xarray as xr

from lensx.errors import LensxError
from lensx.store import schema
from lensx.store.folder import Folder
from lensx.store.ledger import PROMPTS_RECORD, read_record
from lensx.store.plan import Plan

TOKEN_COLUMNS = pa.schema(
    {
        "token_ids": pa.list_(pa.int32()),
        "answer_ids": pa.list_(pa.int32()),
        "truncated": pa.bool_(),
        "generated_ids": pa.list_(pa.int32()),
        "generated_text": pa.string(),
    }
)


class Tables:
    """Any columns of any records, read from only the files and row groups that hold them."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.plan = folder, Plan.read(folder)
        stamp = read_record(folder, PROMPTS_RECORD)[schema.PROMPTS]
        with _CHECKING:
            self.metadata = _checked_metadata(folder.url, *stamp)
        sizes = [self.metadata.row_group(group).num_rows for group in range(self.metadata.num_row_groups)]
        self.group_starts = np.append(0, np.cumsum(sizes))
        # A record's tokens are in the unit that has its first row.
        self.unit_starts = [record + bool(inside) for record, inside in self.plan.starts]
        self.own: list[str] = self.metadata.schema.to_arrow_schema().names

    def __reduce__(self) -> tuple[Any, ...]:
        return Tables, (self.folder,)

    @classmethod
    def of(cls, dataset: xr.Dataset) -> "Tables":
        if "store" not in dataset.attrs:
            raise LensxError("This needs the store's prompts. Open the store with lensx.open.")
        return cls(Folder(dataset.attrs["store"]))

    def find(self, name: str) -> str:
        columns = [*self.own, *TOKEN_COLUMNS.names]
        matches = [name] if name in columns else [c for c in columns if c.casefold() == name.casefold()]
        if not matches:
            raise LensxError(f"The prompts have no column {name!r}. They have: {', '.join(self.own)}.")
        return matches[0]

    def records(self, indices: np.ndarray, columns: Sequence[str]) -> pa.Table:
        """Columns of prompts.parquet, one row per index."""
        groups = np.searchsorted(self.group_starts, indices, "right") - 1
        needed = np.unique(groups)

        def read(stream: IO[bytes]) -> pa.Table:
            parquet = pq.ParquetFile(stream, metadata=self.metadata, page_checksum_verification=True)
            return parquet.read_row_groups(needed.tolist(), list(columns), use_threads=False)

        table = self.folder.read_with(schema.PROMPTS, read)
        offsets = np.append(0, np.diff(self.group_starts)[needed].cumsum())
        return table.take(offsets[np.searchsorted(needed, groups)] + indices - self.group_starts[groups])

    def tokens(self, indices: np.ndarray, columns: Sequence[str]) -> pa.Table:
        """Columns of the token tables, one row per index."""
        parts, places, used = [TOKEN_COLUMNS.empty_table().select(columns)], np.zeros(len(indices), int), 0
        units = np.searchsorted(self.unit_starts, indices, "right") - 1
        for unit in np.unique(units).tolist():
            file = schema.tokens_file(unit)
            content = self.folder.read(file, read_record(self.folder, schema.commit_file(unit))[file])
            parts.append(pq.ParquetFile(pa.BufferReader(content)).read(list(columns), use_threads=False))
            places[units == unit] = used + indices[units == unit] - self.unit_starts[unit]
            used += len(parts[-1])
        return pa.concat_tables(parts).take(places)

    def sequences(self, indices: np.ndarray) -> list[np.ndarray]:
        """The tokens that `position` counts in: each prompt's, and then those generated or else its answer's."""
        following = "generated_ids" if self.plan.request["positions"] == "generated" else "answer_ids"
        table = self.tokens(indices, ["token_ids", following])
        return [np.append(a.values.to_numpy(), b.values.to_numpy()) for a, b in zip(*table.columns)]

    def column(self, indices: np.ndarray, name: str) -> pa.ChunkedArray:
        """A column of either table. The user's own wins over one of ours with the same name."""
        return (self.records if name in self.own else self.tokens)(indices, [name])[name]


_CHECKING = threading.Lock()


@functools.lru_cache(16)
def _checked_metadata(url: str, size: int, sha256: str) -> pq.FileMetaData:
    folder = Folder(url)
    if folder.stamp(schema.PROMPTS) != [size, sha256]:
        raise folder.damage(schema.PROMPTS, "is not what was written")
    return folder.read_with(schema.PROMPTS, pq.read_metadata)


def column(dataset: xr.Dataset, name: str) -> xr.DataArray:
    """A column of the prompts, or of their token tables, as a lazy array with one Python object per row."""
    tables = Tables.of(dataset)
    name = tables.find(name)
    prompt = dataset["prompt"].chunk().data
    values = prompt.map_blocks(_objects, tables, name, meta=np.empty(0, object))
    return xr.DataArray(values, dims="row", name=name)


def _objects(prompts: np.ndarray, tables: Tables, name: str) -> np.ndarray:
    distinct, inverse = np.unique(prompts, return_inverse=True)
    return np.fromiter(tables.column(distinct, name).to_pylist(), object, len(distinct))[inverse]
