"""Sorts rows into groups: by any column, or in the ways of the depth paper."""

from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from lensx.analyses import facts, speech
from lensx.analyses.buckets import BUCKETS, Frequencies
from lensx.analyses.results import final_prediction
from lensx.analyses.tally import Groups
from lensx.errors import LensxError
from lensx.store.tables import Tables, column

MOST_GROUPS = 1000
NO_VALUE = "(none)"
# A group's dimension must not take the name of another column of the result.
_TAKEN = {"layer", "bucket", "threshold", "crossing", "option", "outcome", "token", "token_id", "frequency_rank"}
_TAKEN |= {"n", "low", "high", "prompts", "share", "flip_rate", "mean_layer", "mean_rank", "model", "lens", "store"}


def group_rows(dataset: xr.Dataset, by: str | None, frequencies: Any = None, judge: Any = None) -> Groups:
    """A column or per-row variable of that name wins over one of the built-in groupings."""
    if by is None:
        return Groups()
    if by in dataset and dataset[by].dims == ("row",):
        return _by_value(by, dataset[by].chunk().data)
    built_in = by.lower().replace("_", "-") if by not in Tables.of(dataset).own else None
    if built_in in ("pos", "part-of-speech"):
        return speech.by_part_of_speech(dataset)
    if built_in in ("fact-token", "fact-token-forced"):
        return facts.by_fact_token(dataset, whole=built_in == "fact-token")
    if built_in == "wrong-fact":
        return facts.by_wrong_fact(dataset, judge or "fact")
    if built_in in ("frequency", "bucket"):
        counted = Frequencies.of(dataset, frequencies)
        codes = final_prediction(dataset).map_blocks(counted.bucket.astype(np.int16).take, dtype=np.int16)
        return Groups("frequency", BUCKETS, codes, counted.note)
    try:
        return _by_value(by, column(dataset, by).data)
    except LensxError as error:
        if type(error) is not LensxError or "no column" not in str(error):
            raise
        raise LensxError(
            f"{error} --by also takes: pos, fact-token, fact-token-forced, wrong-fact, frequency."
        ) from None


def _by_value(name: str, values: da.Array) -> Groups:
    found = set().union(*dask.compute(*(dask.delayed(_labels)(block) for block in values.to_delayed())))
    if len(found) > MOST_GROUPS:
        raise LensxError(f"{name!r} has more than {MOST_GROUPS:,} different values. Group by a coarser column.")
    labels = sorted(found, key=_in_natural_order)
    codes = values.map_blocks(_codes, labels, meta=np.empty(0, np.int16))
    return Groups(f"by_{name}" if name in _TAKEN else name, labels, codes)


def _texts(values: np.ndarray) -> np.ndarray:
    return np.array([NO_VALUE if value is None else str(value) for value in values.tolist()], object)


def _labels(values: np.ndarray) -> set[str]:
    return set(pd.unique(_texts(values))[: MOST_GROUPS + 1])


def _codes(values: np.ndarray, labels: list[str]) -> np.ndarray:
    return pd.Index(labels, object).get_indexer(_texts(values)).astype(np.int16)


def _in_natural_order(label: str) -> tuple[float, str]:
    number = pd.to_numeric(label, errors="coerce")
    return (np.inf if pd.isna(number) else float(number), label)
