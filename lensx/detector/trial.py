"""The rows and states on which a detector is measured, and the measuring."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from lensx.console import log, quiet
from lensx.detector.detector import Detector
from lensx.detector.examples import read_examples
from lensx.detector.fitting import Fitted
from lensx.detector.memory import recall_sides
from lensx.detector.metrics import measure, probability_of
from lensx.detector.scorer import Calibration
from lensx.detector.splitting import ALL_WRONG, MIXES, TEST, WRONG_FACTS, draw_mixes, require_enough, side_of
from lensx.detector.states import InnerStates
from lensx.detector.train import describe
from lensx.errors import LensxError
from lensx.store.reader import open_store

BALANCED = (ALL_WRONG, WRONG_FACTS)
Records = list[dict[str, Any]]


class Trial:
    """`test` has only facts that none of the detectors has met. `known` has the first one's other rows."""

    def __init__(self, detectors: Sequence[Detector], datasets: list[xr.Dataset], device: torch.device) -> None:
        self.detector, self.datasets, self.device = detectors[0], list(datasets), device
        self.seed, self.k = self.detector.request["seed"], max(detector.request["k"] for detector in detectors)
        self._examples = examples = read_examples(datasets)
        for detector in detectors:
            detector.refuse_other_stores(datasets)
            detector.scorer.to(device)
            examples = recall_sides(examples, detector.seen)
            examples = examples[examples["side"] == TEST]
        if examples.empty:
            raise LensxError("The detector was trained on every fact of these stores. Give a store with others.")
        log.info(f"{len(examples):,} of {len(self._examples):,} prompts are of facts that the detector has not met.")
        self.test = draw_mixes(examples, self.seed)
        require_enough(examples, self.test, [TEST])

    @functools.cached_property
    def known(self) -> pd.DataFrame:
        """The training and validation rows, from the given stores or else from where training found them."""
        trained_on, given = self.detector.request["stores"], {describe(d)["digest"]: d for d in self.datasets}
        examples = self._examples
        if [store["digest"] for store in trained_on] != list(given):
            datasets = [given[s["digest"]] if s["digest"] in given else _reopened(s) for s in trained_on]
            self.detector.refuse_other_stores(datasets)
            with quiet():
                examples = read_examples(datasets)
            past = int(max(self._examples.index.max(), self._examples["group"].max())) + 1
            examples = examples.assign(store=examples["store"] + len(self.datasets), group=examples["group"] + past)
            examples.index += past
            self.datasets += datasets
        rows = draw_mixes(recall_sides(examples, self.detector.seen), self.seed)
        return rows[rows["side"] != TEST]

    @functools.cached_property
    def balanced(self) -> pd.DataFrame:
        """The rows of every side, without the natural mix."""
        rows = pd.concat([self.known, self.test]).assign(natural=False)
        return rows[rows[list(MIXES)].any(axis=1)]

    def states(self, rows: pd.DataFrame, names: Sequence[str]) -> InnerStates:
        return InnerStates(self.datasets, rows, list(dict.fromkeys(names)), self.k, self.device)


def _reopened(store: dict[str, str]) -> xr.Dataset:
    fix = "Name the training stores too, or use --no-baselines."
    try:
        dataset = open_store(store["store"])
    except LensxError as error:
        raise LensxError(
            f"Baselines and studies need the training rows, and {store['store']} is gone. {fix}"
        ) from error
    if describe(dataset) != store:
        raise LensxError(f"Baselines and studies need the training rows, and {store['store']} has others now. {fix}")
    return dataset


def with_probability(rows: pd.DataFrame, scores: np.ndarray, calibration: Calibration, mix: str) -> pd.DataFrame:
    """Those of the mix, given the [rows, mixes] scores of all."""
    return rows.assign(probability=probability_of(scores[:, MIXES.index(mix)], calibration[mix]))[rows[mix]]


def figures(
    rows: pd.DataFrame, scores: np.ndarray, calibration: Calibration, mixes: Sequence[str], by_relation: bool
) -> Records:
    """Of test rows and their scores: a record per mix, and with `by_relation` per relation too."""
    records = []
    for mix in mixes:
        own = with_probability(rows, scores, calibration, mix)
        for relation, some in [("all", own), *(own.groupby("relation") if by_relation else ())]:
            records.append({"against": mix, "relation": relation, **measure(some["probability"].to_numpy(), some)})
    return records


def tested(
    fitted: Fitted, states: InnerStates, rows: pd.DataFrame, mixes: Sequence[str] = BALANCED, by_relation: bool = False
) -> Records:
    rows = side_of(rows, TEST, *mixes)
    return figures(rows, fitted.scorer.scores(states, rows), fitted.calibration, mixes, by_relation)


def named(records: Records, **names: Any) -> Records:
    return [names | {key: value for key, value in record.items() if key not in names} for record in records]
