"""Accuracy, AUROC and calibration, with 95% intervals that treat the fact as the unit."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from lensx.analyses.intervals import clustered_mean

BINS = 10


def _placements(score: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Per row, the share of the other class that is on the side where it belongs. A tie counts half."""
    shares = np.empty(len(score))
    for own, sign in [(right, 1), (~right, -1)]:
        others = np.sort(sign * score[~own])
        shares[own] = sum(np.searchsorted(others, sign * score[own], side) for side in ("left", "right")) / len(others)  # type: ignore[call-overload]
    return shares / 2


def merit(score: np.ndarray, right: np.ndarray) -> float:
    """What epochs and layers are chosen by: the mean of AUROC and of the accuracy with a threshold of 0."""
    return float(_placements(score, right)[right].mean() + ((score > 0) == right).mean()) / 2


def bin_of(probability: np.ndarray) -> np.ndarray:
    return np.minimum(probability * BINS, BINS - 1).astype(int)


def measure(probability: np.ndarray, rows: pd.DataFrame) -> dict[str, Any]:
    """Each figure is the mean of a value per row, whose spread between facts gives its interval."""
    right, bins = rows["right"].to_numpy(), bin_of(probability)
    values = {"accuracy": (probability > 0.5) == right, "auroc": np.full(len(rows), np.nan)}
    if 0 < right.sum() < len(right):  # DeLong's: each row's placement, weighted for the size of its class
        placed = _placements(probability, right)
        values["auroc"] = placed.mean() + (placed - placed.mean()) / np.where(right, right.mean(), 1 - right.mean())
    gaps = right - probability
    values |= {"calibration_error": gaps * np.sign(np.bincount(bins, gaps))[bins], "brier": gaps**2}
    figures: dict[str, Any] = {}
    for name, value in values.items():
        mean, low, high = clustered_mean(value, rows["group"].to_numpy(), name in ("accuracy", "auroc")).tolist()
        figures |= {name: mean, f"{name}_low": float(np.clip(low, 0, 1)), f"{name}_high": float(np.clip(high, 0, 1))}
    return figures | {"n": len(rows), "right": int(right.sum()), "facts": rows["group"].nunique()}


def calibrate(score: np.ndarray, right: np.ndarray, through_zero: bool = False) -> list[float]:
    """Platt's slope and intercept. His softened labels keep both finite when the classes do not overlap."""
    from scipy import optimize

    target = np.where(right, (right.sum() + 1) / (right.sum() + 2), 1 / ((~right).sum() + 2))
    spread = float(score.std()) or 1.0
    design = np.stack([score / spread, np.full(len(score), not through_zero)], 1).astype(float)

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        logit = design @ line
        return (np.logaddexp(0, logit) - target * logit).sum(), (special.expit(logit) - target) @ design

    slope, intercept = optimize.minimize(loss, np.zeros(2), jac=True, method="BFGS").x.tolist()
    return [slope / spread, intercept]


def probability_of(score: np.ndarray, line: list[float]) -> np.ndarray:
    return special.expit(line[0] * score.astype(float) + line[1])
