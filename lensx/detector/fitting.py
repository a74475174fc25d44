"""Fits, calibrates and adapts a scorer on rows in hand. Training, the baselines and the studies share it."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd

from lensx.detector.factoscope import Factoscope, fit_factoscope
from lensx.detector.metrics import calibrate
from lensx.detector.probe import fit_probe
from lensx.detector.scorer import Calibration, Scorer
from lensx.detector.splitting import ALL_WRONG, FEWEST, MIXES, VALIDATION, balanced_sample, side_of
from lensx.detector.states import InnerStates

Fit = Callable[..., tuple[Any, pd.DataFrame]]  # gives a scorer, and the rows that are left to calibrate it on
METHODS: dict[str, Fit] = {"probe": fit_probe, "factoscope": fit_factoscope}


class Fitted(NamedTuple):
    scorer: Scorer
    calibration: Calibration


def calibrations(rows: pd.DataFrame, scores: Any, threshold_is_zero: bool = False) -> Calibration:
    """Of validation rows and their [rows, mixes] scores. A mix with too few rows borrows the first one's line."""
    lines: Calibration = {}
    for mix, column in zip(MIXES, scores.T):
        own, right = rows[mix].to_numpy(), rows["right"].to_numpy()
        fixed = threshold_is_zero and mix == ALL_WRONG
        lines[mix] = (
            calibrate(column[own], right[own], fixed) if own.sum() >= 2 * FEWEST or not lines else lines[ALL_WRONG]
        )
    return lines


def calibrated(scorer: Scorer, states: InnerStates, rows: pd.DataFrame) -> Fitted:
    rows = side_of(rows, VALIDATION, *MIXES)
    return Fitted(scorer, calibrations(rows, scorer.scores(states, rows), scorer.threshold_is_zero))


def fit(method: Fit, states: InnerStates, rows: pd.DataFrame, seed: int, **options: Any) -> Fitted:
    scorer, left = method(states, rows, seed, **options)
    return calibrated(scorer, states, left)


def adapted(fitted: Fitted, states: InnerStates, rows: pd.DataFrame, support: int) -> Fitted:
    """To the validation rows of a new domain. The network adds them to its support set; others are calibrated anew."""
    if not isinstance(fitted.scorer, Factoscope):
        return calibrated(fitted.scorer, states, rows)
    network = copy.deepcopy(fitted.scorer)
    network.take_support(states, balanced_sample(side_of(rows, VALIDATION), support))
    return Fitted(network, fitted.calibration)
