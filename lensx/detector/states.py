"""The inner states of chosen rows. They pass from the stores to scratch files once, and are read from there."""

import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from lensx.console import human_bytes, log, progress
from lensx.store.reader import require_array

Batch = Mapping[str, Tensor]  # by the store's names for them
BLOCK_BYTES = 64 * 2**20
NOTABLE_BYTES = 2 * 10**9


class InnerStates:
    """Of the examples in `rows`, by their index there. Memory holds only the batch that is asked for."""

    def __init__(
        self, datasets: Sequence[xr.Dataset], rows: pd.DataFrame, names: Sequence[str], k: int, device: torch.device
    ) -> None:
        self.names, self.device = list(names), device
        rows = rows.sort_values(["store", "row"])
        self._index = rows.index
        sources = {number: _chosen(datasets[number], names, k) for number in rows["store"].unique()}
        first = next(iter(sources.values()))
        self.shapes = {name: first[name].shape[1:] for name in names}
        self._dtypes = {name: first[name].dtype for name in names}
        # They have no names, so they go however the process ends.
        self._files = {name: tempfile.TemporaryFile() for name in names}  # noqa: SIM115
        for file in self._files.values():
            weakref.finalize(self, file.close)
        if (size := len(rows) * self._row_bytes(names)) > NOTABLE_BYTES:
            log.info(f"Copying {human_bytes(size)} of inner states to {tempfile.gettempdir()}; TMPDIR moves that.")
        with progress(len(rows), "rows") as show:
            for number, source in sources.items():
                for block in self.blocks(rows[rows["store"] == number], names, 2**16):
                    self._append(source, block["row"].to_numpy())
                    show(self._index.get_loc(block.index[-1]) + 1)

    def _append(self, source: xr.Dataset, wanted: np.ndarray) -> None:
        near = source.isel(row=slice(wanted[0], wanted[-1] + 1))
        for name, values in near.isel(row=wanted - wanted[0]).compute().items():
            self._files[str(name)].write(np.ascontiguousarray(values).data)
            self._files[str(name)].flush()

    def _row_bytes(self, names: Sequence[str]) -> int:
        return sum(4 * math.prod(self.shapes[name]) for name in names)

    def blocks(self, rows: pd.DataFrame, names: Sequence[str], most: int = 64) -> Iterator[pd.DataFrame]:
        step = min(max(BLOCK_BYTES // self._row_bytes(names), 1), most)
        return (rows.iloc[start : start + step] for start in range(0, len(rows), step))

    def read(self, rows: pd.DataFrame, names: Sequence[str], *within: Any) -> Batch:
        places, batch = self._index.get_indexer(rows.index), {}
        assert (places >= 0).all()
        for name in names:
            shape = (len(self._index), *self.shapes[name])
            # Mapped anew each time, so that the pages which were read do not stay in this process.
            mapped = np.memmap(self._files[name], self._dtypes[name], "r", shape=shape)
            batch[name] = torch.from_numpy(np.asarray(mapped[places, *within])).to(self.device)
        return batch


def _chosen(dataset: xr.Dataset, names: Sequence[str], k: int) -> xr.Dataset:
    return xr.Dataset({name: require_array(dataset, name) for name in names}).isel(k=slice(k), missing_dims="ignore")


def moments(batches: Iterable[Batch]) -> dict[str, tuple[Tensor, Tensor]]:
    """The mean and the deviation of each value, over the rows of all batches."""
    origins: dict[str, Tensor] = {}  # without them, a large mean would swamp the variance
    sums: dict[str, Tensor] = {}
    rows = 0
    for batch in batches:
        for name, values in batch.items():
            values = values - origins.setdefault(name, values[0].clone())
            sums[name] = sums.get(name, 0) + torch.stack([values.sum(0), values.square_().sum(0)]).double()
        rows += len(values)
    return {
        name: (
            (origins[name] + total / rows).float(),
            (squares / rows - (total / rows) ** 2).clamp(min=0).sqrt().float(),
        )
        for name, (total, squares) in sums.items()
    }
