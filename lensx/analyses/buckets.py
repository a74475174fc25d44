"""Token frequencies, and the four buckets made from them."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from lensx.errors import LensxError, first_line
from lensx.store.reader import require_array

BUCKETS = ["1-10", "11-100", "101-1000", "1001+"]


@dataclass(frozen=True)
class Frequencies:
    order: np.ndarray  # token ids, most frequent first; ties by id
    note: str

    @classmethod
    def of(cls, dataset: xr.Dataset, table: Any = None) -> "Frequencies":
        """`table` is a file from `lensx frequencies`, counts by id, or None for the store's own prompts."""
        if table is None:
            counts = require_array(dataset, "token_count").values
            note = "Token frequencies are counted from the store's own prompts; --frequencies takes a corpus's."
        elif isinstance(table, str | os.PathLike):
            counts, note = _read(Path(table), dataset), f"Token frequencies are from {Path(table).name}."
        else:
            counts, note = np.asarray(table), "Token frequencies were given."
        if counts.shape != (dataset.sizes["vocab"],):
            raise LensxError(f"Give one count for each of the model's {dataset.sizes['vocab']:,} tokens.")
        return cls(np.argsort(-counts.astype(float), kind="stable"), note)

    @property
    def bucket(self) -> np.ndarray:
        """By token id."""
        return np.searchsorted([10, 100, 1000], np.argsort(self.order), "right").astype(np.uint8)


def _read(path: Path, dataset: xr.Dataset) -> np.ndarray:
    try:
        entries = {int(token): entry for token, entry in json.loads(path.read_text("utf-8-sig")).items()}
        counted = {token: float(entry["count"]) for token, entry in entries.items()}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        fix = "`lensx frequencies` writes one."
        raise LensxError(f"Cannot read {path} as a frequency table: {first_line(error)}. {fix}") from error
    counts = np.zeros(dataset.sizes["vocab"])
    common = [token for token in sorted(counted, key=counted.__getitem__)[-50:] if "token" in entries[token]]
    fits = bool(counted) and min(counted) >= 0 and max(counted) < len(counts)
    if fits and common and "token_text" in dataset:
        texts = dataset["token_text"].values[common]
        same = [str(entries[token]["token"]).strip("Ġ▁ \n") == text.strip() for token, text in zip(common, texts)]
        fits = 2 * sum(same) >= len(same)
    if not fits:
        raise LensxError(f"{path} does not count this model's tokens. Make one with `lensx frequencies`.")
    counts[list(counted)] = list(counted.values())
    return counts
