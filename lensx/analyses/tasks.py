"""Tasks with fixed options: when the options are collected, and what patching does."""

from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr

from lensx.analyses.groups import group_rows
from lensx.analyses.results import described
from lensx.analyses.tally import Groups, estimates, tally
from lensx.store.reader import require_array

OUTCOMES = ["target", "source", "neither"]


def _distinct(ids: np.ndarray) -> np.ndarray:
    return (np.diff(np.sort(ids, 1), prepend=-1) != 0).sum(1)


def _ranks(rank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.maximum(rank, 0), rank > 0


def _transitions(rank: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two cells: the transition layer of rows that have one, and whether a row has none."""
    count = _distinct(ids)
    collected = (rank.max(2) <= count[:, None]) & (count > 0)[:, None]
    reached = collected.any(1)
    return np.stack([collected.argmax(1), ~reached & (count > 0)], 1), np.stack([reached, count > 0], 1)


def _transition(dataset: xr.Dataset, groups: Groups) -> xr.Dataset:
    """The first layer whose n best tokens are the n options."""
    moments = tally(dataset, _transitions, [dataset["option_rank"], dataset["option_id"]], (2,), groups)
    layer = estimates(moments[..., 0], "layer_", {}, groups, False)
    never = estimates(moments[..., 1], "share", {}, groups, True)
    names = {"layer_": "transition_layer", "low": "transition_low", "high": "transition_high", "n": "transition_n"}
    return layer[list(names)].rename(names).assign(transition_never=never["n"] - layer["n"])


def options(dataset: xr.Dataset, by: str | None = None, *, frequencies: Any = None, judge: Any = None) -> xr.Dataset:
    """Per layer, each option's `mean_rank` in the whole vocabulary. Also the mean `transition_layer`, and in
    `transition_never` how many rows do not get there."""
    rank, ids = require_array(dataset, "option_rank"), dataset["option_id"].chunk().data
    groups = group_rows(dataset, by, frequencies, judge)
    clashes = (ids >= 0).sum(1) > ids.map_blocks(_distinct, drop_axis=1, dtype=int)
    lowest, highest, clashing = dask.compute(da.where(ids < 0, 2**30, ids).min(0), ids.max(0), clashes.sum())
    labels = [f"option {place}" for place in range(1, len(lowest) + 1)]
    if (lowest == highest).all() and "token_text" in dataset:
        texts = [text.strip() for text in dataset["token_text"].values[lowest]]
        labels = texts if len(set(texts)) == len(texts) else labels
    note = f"In {clashing:,} rows, options start with the same token, and cannot be told apart." if clashing else None

    moments = tally(dataset, _ranks, [rank], rank.shape[1:], groups)
    result = estimates(moments, "mean_rank", {"layer": dataset.layer.values, "option": labels}, groups, False)
    return described(result.merge(_transition(dataset, groups)), "options", dataset, groups, note)


def _outcomes(patched: np.ndarray, target: np.ndarray, source: np.ndarray) -> tuple[np.ndarray, None]:
    in_target, in_source = ((patched[..., None] == ids[:, None]).any(2) for ids in (target, source))
    return np.stack([in_target, in_source & ~in_target, ~in_target & ~in_source], 2), None


def patching(dataset: xr.Dataset, by: str | None = None, *, frequencies: Any = None, judge: Any = None) -> xr.Dataset:
    """Per patched layer, the `share` of predictions among the target's options, the source's, or neither."""
    arrays = [require_array(dataset, name) for name in ("patched_id", "option_id", "source_option_id")]
    groups = group_rows(dataset, by, frequencies, judge)
    shared = int(((arrays[1] == arrays[2]) & (arrays[1] >= 0)).any(["option", "source_option"]).sum())
    note = f"In {shared:,} pairs, source and target share an option; it counts as the target's." if shared else None
    moments = tally(dataset, _outcomes, arrays, (dataset.sizes["layer"], len(OUTCOMES)), groups)
    result = estimates(moments, "share", {"layer": dataset.layer.values, "outcome": OUTCOMES}, groups, True)
    return described(result.merge(_transition(dataset, groups)), "patching", dataset, groups, note)
