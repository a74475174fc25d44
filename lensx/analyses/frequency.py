"""How frequent the tokens are that each layer guesses, and how often those guesses are overturned."""

from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr

from lensx.analyses.buckets import BUCKETS, Frequencies
from lensx.analyses.groups import group_rows
from lensx.analyses.results import best_tokens, described
from lensx.analyses.tally import Groups, estimates, tally
from lensx.errors import LensxError
from lensx.store.reader import require_array


def _layers_last(moments: da.Array) -> da.Array:
    """Measures give [rows, kinds, layers], whose long last axis NumPy is quick on."""
    return moments.swapaxes(-1, -2)


def _in_each(values: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    return values[:, None] == kinds[:, None]


def _onsets(best: np.ndarray, bucket: np.ndarray) -> tuple[np.ndarray, None]:
    return _in_each(bucket.take(best), np.arange(len(BUCKETS), dtype=np.uint8)), None


def frequency_onset(
    dataset: xr.Dataset, by: str | None = None, *, frequencies: Any = None, judge: Any = None
) -> xr.Dataset:
    """Per layer, each frequency bucket's `share` of the best tokens."""
    counted, groups = Frequencies.of(dataset, frequencies), group_rows(dataset, by, frequencies, judge)
    moments = tally(dataset, _onsets, [best_tokens(dataset)], (4, dataset.sizes["layer"]), groups, counted.bucket)
    result = estimates(_layers_last(moments), "share", {"layer": dataset.layer.values, "bucket": BUCKETS}, groups, True)
    return described(result, "frequency-onset", dataset, groups, counted.note)


def _flips(best: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`cells` has eight booleans for each token, as one word: "all", one for each bucket, and three spare."""
    counted = cells.take(best)
    return (counted * (best != best[:, -1:])).view(bool), counted.view(bool)


def flip_rate(dataset: xr.Dataset, by: str | None = None, *, frequencies: Any = None, judge: Any = None) -> xr.Dataset:
    """Per layer and bucket of that layer's best token, the share that differs from the final prediction."""
    counted, groups = Frequencies.of(dataset, frequencies), group_rows(dataset, by, frequencies, judge)
    cells = (np.arange(8) == 0) | (np.arange(8) == 1 + counted.bucket[:, None])
    moments = tally(
        dataset, _flips, [best_tokens(dataset)], (dataset.sizes["layer"], 8), groups, cells.view(np.uint64)[:, 0]
    )
    dims = {"layer": dataset.layer.values, "bucket": ["all", *BUCKETS]}
    result = estimates(moments[..., :5], "flip_rate", dims, groups, True)
    return described(result, "flip-rate", dataset, groups, counted.note)


def _is_token(best: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, None]:
    return _in_each(best, tokens), None


def top_tokens(
    dataset: xr.Dataset, by: str | None = None, *, top: int = 10, frequencies: Any = None, judge: Any = None
) -> xr.Dataset:
    """Per layer, the `count` and `share` of rows won by each of the tokens that win most often in any layer."""
    if not 1 <= top <= 1000:
        raise LensxError("--top must be from 1 to 1,000 here.")
    best, groups = best_tokens(dataset), group_rows(dataset, by, frequencies, judge)
    blocks = best.chunk().data.to_delayed().ravel()
    counts = [dask.delayed(np.bincount)(block.ravel(), minlength=dataset.sizes["vocab"]) for block in blocks]
    wins = da.stack([da.from_delayed(count, (dataset.sizes["vocab"],), int) for count in counts]).sum(0).compute()
    tokens = np.argsort(-wins, kind="stable")[: min(top, np.count_nonzero(wins))].astype(np.int32)
    moments = _layers_last(tally(dataset, _is_token, [best], (len(tokens), dataset.sizes["layer"]), groups, tokens))
    result = estimates(moments, "share", {"layer": dataset.layer.values, "token_id": tokens}, groups, True)
    result["count"] = (result["share"] * result["n"]).fillna(0).round().astype(np.int64)
    texts = require_array(dataset, "token_text").values[tokens]
    return described(result.assign_coords(token=("token_id", texts)), "top-tokens", dataset, groups)


def _ones(prompt: np.ndarray) -> tuple[np.ndarray, None]:
    return np.ones((len(prompt), 1), bool), None


def mean_probability(dataset: xr.Dataset, *, top: int = 100, frequencies: Any = None) -> xr.Dataset:
    """Per layer, the mean `probability` of each of the `top` most frequent tokens; 0 takes them all."""
    sums = require_array(dataset, "probability_moments").chunk().data
    if dataset.sizes["row"] != dataset.attrs["rows"] and "partial" not in dataset.attrs:
        raise LensxError("mean-probability was summed over all rows during extraction. Give it the whole store.")
    counted, groups = Frequencies.of(dataset, frequencies), Groups()
    tokens = counted.order[: top or None]
    y, yy, yn = sums.sum(0, dtype=float)[..., tokens]
    _, n, _, _, nn, prompts = tally(dataset, _ones, [dataset["prompt"]], (1,), groups)
    moments = da.stack(da.broadcast_arrays(y, n, yy, yn, nn, prompts))[:, None]
    dims = {"layer": dataset.layer.values, "frequency_rank": np.arange(1, len(tokens) + 1)}
    texts = require_array(dataset, "token_text").values[tokens]
    result = estimates(moments, "probability", dims, groups, False)
    result = result.assign_coords(token_id=("frequency_rank", tokens), token=("frequency_rank", texts))
    return described(result, "mean-probability", dataset, groups, counted.note)
