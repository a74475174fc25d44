"""Means over rows with 95% intervals that treat the prompt as the unit, a block of rows at a time."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr

from lensx.analyses.intervals import estimates_of, moments_of

# Given blocks of arrays, returns [rows, *cells] values, and where they count (None: everywhere).
# A value that does not count must be 0.
Measure = Callable[..., tuple[np.ndarray, np.ndarray | None]]

CELLS_AT_ONCE = 2**21  # stays in cache
FAN_IN = 16


@dataclass(frozen=True)
class Groups:
    name: str | None = None  # None: one group, which gets no dimension
    labels: Sequence[str] = ("all",)
    codes: da.Array | None = None  # [rows]; -1 leaves a row out
    note: str | None = None
    drawn: Sequence[str] | None = None  # the labels that a figure shows, if not all


@dataclass
class _Sums:
    moments: np.ndarray  # [6, groups, cells]
    edges: dict[int, np.ndarray]  # [2, groups, cells]: y and n of the first and last prompt, which may go on


def tally(
    dataset: xr.Dataset,
    measure: Measure,
    arrays: Sequence[xr.DataArray],
    cells: tuple[int, ...],
    groups: Groups,
    *args: Any,
) -> da.Array:
    """The six sums, as a lazy [6, groups, *cells]. `measure` gets blocks of `arrays`, and then `args`."""
    prompt = dataset["prompt"].chunk().data
    codes = da.zeros_like(prompt, dtype=np.int16) if groups.codes is None else groups.codes
    if "ended" in dataset:
        codes = da.where(dataset["ended"].data, -1, codes)
    inputs = [prompt, codes, *(array.transpose("row", ...).chunk().data for array in arrays)]
    blocks = [a.rechunk((prompt.chunks[0], *a.shape[1:])).to_delayed().ravel() for a in inputs]
    shape = (len(groups.labels), math.prod(cells))
    shared = dask.delayed(tuple(args), traverse=False)
    sums = [dask.delayed(_block_sums)(measure, shape, shared, *block) for block in zip(*blocks)]
    while len(sums) > 1:
        sums = [dask.delayed(_joined)(sums[start : start + FAN_IN]) for start in range(0, len(sums), FAN_IN)]
    whole = (6, len(groups.labels), *cells)
    return da.from_delayed(sums[0].moments.reshape(whole), whole, float)


def _block_sums(
    measure: Measure, shape: tuple[int, int], args: tuple, prompt: np.ndarray, codes: np.ndarray, *arrays: np.ndarray
) -> _Sums:
    edges = {int(edge): np.zeros((2, *shape)) for edge in (*prompt[:1], *prompt[-1:])}
    sums = _Sums(np.zeros((6, *shape)), edges)
    for group in np.flatnonzero(np.bincount(codes + 1)[1:]):
        chosen = slice(None) if (codes == group).all() else np.flatnonzero(codes == group)
        owners, inputs = prompt[chosen], [array[chosen] for array in arrays]
        starts = np.append(np.flatnonzero(np.diff(owners, prepend=-1)), len(owners))
        cuts = np.searchsorted(starts, np.arange(0, len(owners), max(CELLS_AT_ONCE // shape[1], 1)))
        for first, last in itertools.pairwise(np.unique([*cuts, len(starts) - 1])):
            rows = slice(starts[first], starts[last])
            y, n = measure(*(array[rows] for array in inputs), *args)
            y, n = (
                _by_prompt(x, starts[first:last] - rows.start) for x in (y, np.ones(y.shape, bool) if n is None else n)
            )
            sums.moments[:, group] += moments_of(y, n)
            for place, start in {0: starts[first], len(y) - 1: starts[last - 1]}.items():
                if (edge := edges.get(int(owners[start]))) is not None:
                    edge[:, group] += y[place], n[place]
    return sums


def _by_prompt(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    values = values.reshape(len(values), -1)
    if len(starts) == len(values):
        return values
    if values.dtype != bool:
        return np.add.reduceat(values, starts, dtype=float)
    # Eight one-byte counters at a time, in runs too short to carry into each other.
    spare = -values.shape[1] % 8
    lanes = np.ascontiguousarray(np.pad(values, [(0, 0), (0, spare)]) if spare else values)
    runs = np.union1d(starts, np.arange(0, len(values), 255))
    counts = np.add.reduceat(lanes.view(np.uint64), runs).view(np.uint8)[:, : values.shape[1]]
    totals = counts[np.searchsorted(runs, starts)].astype(float)
    for run in np.flatnonzero(~np.isin(runs, starts)):
        totals[np.searchsorted(starts, runs[run]) - 1] += counts[run]
    return totals


def _joined(parts: list[_Sums]) -> _Sums:
    moments = np.sum([part.moments for part in parts], 0)
    edges: dict[int, np.ndarray] = {}
    for prompt, piece in (edge for part in parts for edge in part.edges.items()):
        if prompt in edges:  # two pieces of one prompt were counted as two prompts
            pieces = np.stack([edges[prompt], piece], 1)
            piece = pieces.sum(1)
            moments = moments + moments_of(*piece[:, None]) - moments_of(*pieces)
        edges[prompt] = piece
    ends = [*edges][:1] + [*edges][-1:]
    return _Sums(moments, {prompt: edges[prompt] for prompt in ends})


def estimates(moments: da.Array, name: str, dims: Mapping[str, Any], groups: Groups, share: bool) -> xr.Dataset:
    """`name`, `low`, `high`, `n` and `prompts`. An empty cell is NaN, as is an interval from one prompt."""
    results = moments.rechunk({0: -1}).map_blocks(estimates_of, share, chunks=((5,), *moments.chunks[1:]), dtype=float)
    coords = {groups.name or "group": list(groups.labels), **dims}
    variables = dict(zip([name, "low", "high"], results[:3])) | dict(
        zip(["n", "prompts"], results[3:].astype(np.int64))
    )
    result = xr.Dataset({key: (list(coords), values) for key, values in variables.items()}, coords)
    return result if groups.name else result.isel(group=0, drop=True)
