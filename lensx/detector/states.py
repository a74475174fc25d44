"""The inner states of chosen rows. They pass from the stores to a scratch folder once, and are read from there."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from lensx.console import progress
from lensx.store.reader import require_array

Batch = Mapping[str, Tensor]  # by the store's names for them
BLOCK_BYTES = 64 * 2**20


class InnerStates:
    """Of the examples in `rows`, by their index there. Memory holds only the batch that is asked for."""

    def __init__(
        self, datasets: Sequence[xr.Dataset], rows: pd.DataFrame, names: Sequence[str], k: int, device: torch.device
    ) -> None:
        self.names, self.device = list(names), device
        self._scratch = tempfile.TemporaryDirectory(prefix="lensx-")
        rows = rows.sort_values(["store", "row"])
        self._index = rows.index
        arrays = [{name: require_array(dataset, name) for name in names} for dataset in datasets]
        arrays = [{name: a.isel(k=slice(k), missing_dims="ignore") for name, a in own.items()} for own in arrays]
        self.shapes = {name: array.shape[1:] for name, array in arrays[0].items()}
        self._dtypes = {name: array.dtype for name, array in arrays[0].items()}
        done = 0
        with progress(len(rows), "rows read") as show:
            for number, own in enumerate(arrays):
                for block in self.blocks(rows[rows["store"] == number], names, 2**16):
                    wanted = block["row"].to_numpy()
                    near = xr.Dataset(own).isel(row=slice(wanted[0], wanted[-1] + 1))
                    for name, values in near.isel(row=wanted - wanted[0]).compute().items():
                        with open(Path(self._scratch.name, str(name)), "ab") as file:
                            file.write(np.ascontiguousarray(values).data)
                    show(done := done + len(block))

    def blocks(self, rows: pd.DataFrame, names: Sequence[str], most: int = 64) -> Iterator[pd.DataFrame]:
        step = min(max(BLOCK_BYTES // sum(4 * math.prod(self.shapes[name]) for name in names), 1), most)
        return (rows.iloc[start : start + step] for start in range(0, len(rows), step))

    def read(self, rows: pd.DataFrame, names: Sequence[str], *within: Any) -> Batch:
        places, batch = self._index.get_indexer(rows.index), {}
        assert (places >= 0).all()
        for name in names:
            shape = (len(self._index), *self.shapes[name])
            # Mapped anew each time, so that the pages which were read do not stay in this process.
            mapped = np.memmap(Path(self._scratch.name, name), self._dtypes[name], "r", shape=shape)
            batch[name] = torch.from_numpy(np.asarray(mapped[places, *within])).to(self.device)
        return batch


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
