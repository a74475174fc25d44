"""How deep in the model the final prediction appears."""

from typing import Any

import numpy as np
import xarray as xr

from lensx.analyses.groups import group_rows
from lensx.analyses.results import best_tokens, described
from lensx.analyses.tally import estimates, tally

THRESHOLDS = np.array([1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000], np.int32)


def _crossings(rank: np.ndarray) -> tuple[np.ndarray, None]:
    best_so_far = np.minimum.accumulate(rank.T, 0)
    worst_from_here = np.maximum.accumulate(rank.T[::-1], 0)
    # Each is monotonic, so the layers that miss a threshold are as many as the first that meets it.
    layers = [
        (ranks > threshold).sum(0, dtype=np.uint16)
        for ranks in (best_so_far, worst_from_here)
        for threshold in THRESHOLDS
    ]
    return np.stack(layers, 1), None


def crossing(dataset: xr.Dataset, by: str | None = None, *, frequencies: Any = None, judge: Any = None) -> xr.Dataset:
    """Per rank threshold, the `mean_layer` where the final prediction first meets it, and from where it stays."""
    groups = group_rows(dataset, by, frequencies, judge)
    moments = tally(dataset, _crossings, [dataset["rank"]], (2, len(THRESHOLDS)), groups)
    dims = {"crossing": ["first", "last"], "threshold": THRESHOLDS}
    return described(estimates(moments, "mean_layer", dims, groups, False), "crossing", dataset, groups)


def _agrees(best: np.ndarray) -> tuple[np.ndarray, None]:
    return best == best[:, -1:], None


def early_exit(dataset: xr.Dataset, by: str | None = None, *, frequencies: Any = None, judge: Any = None) -> xr.Dataset:
    """Per layer, the `share` of rows whose best token is already the final prediction."""
    groups = group_rows(dataset, by, frequencies, judge)
    moments = tally(dataset, _agrees, [best_tokens(dataset)], (dataset.sizes["layer"],), groups)
    return described(
        estimates(moments, "share", {"layer": dataset.layer.values}, groups, True), "early-exit", dataset, groups
    )
