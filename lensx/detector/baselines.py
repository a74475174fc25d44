"""The paper's five baselines, and one that knows only which token was predicted."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor, nn

from lensx.console import log
from lensx.detector.fitting import Fit, calibrations, fit
from lensx.detector.metrics import merit
from lensx.detector.scorer import Best, Scorer, labels_of, seeded, shuffled_batches
from lensx.detector.splitting import MIXES, TEST, TRAIN, VALIDATION, capped, side_of
from lensx.detector.states import Batch, InnerStates, moments
from lensx.detector.trial import BALANCED, Records, Trial, figures, named, tested
from lensx.prompts.answers import first_word

LAYERS_TRIED, EPOCHS, SAMPLES = 8, 5, 10


class Witness(Protocol):
    """The model itself, for what a store does not hold."""

    def asked(self, rows: pd.DataFrame) -> np.ndarray:
        """Its log-odds that what it said is true."""

    def sampled(self, rows: pd.DataFrame, copies: int, seed: int) -> np.ndarray:
        """[rows, copies] other answers."""

    def residuals(self, rows: pd.DataFrame) -> contextlib.AbstractContextManager[xr.Dataset]:
        """A store of the rows' prompts that has `residual`."""


class OneLayer(Scorer):
    """SAPLMA's classifier (Azaria and Mitchell), on one layer of `mlp` or `residual`."""

    def __init__(self, array: str, layer: int, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.arrays, self.within = [array], (layer,)
        self.mean, self.deviation = mean, deviation.clamp(min=1e-6)
        widths = [len(mean), 256, 128, 64]
        hidden = [part for pair in zip(widths, widths[1:]) for part in (nn.Linear(*pair), nn.ReLU())]  # noqa: RUF007
        self.layers = nn.Sequential(*hidden, nn.Linear(widths[-1], 1))

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        return {"layer": (batch[self.arrays[0]] - self.mean) / self.deviation}

    def forward(self, inputs: Batch) -> Tensor:
        return self.layers(inputs["layer"])[:, 0]


def one_layer(array: str) -> Fit:
    """Its layer and its epoch are those that are best on validation rows."""

    def fit_layers(states: InnerStates, rows: pd.DataFrame, seed: int) -> tuple[Scorer, pd.DataFrame]:
        training, validation, best = side_of(rows, TRAIN), side_of(rows, VALIDATION), Best()
        last = states.shapes[array][0] - 1
        for layer in np.unique(np.linspace(last // 3, last, LAYERS_TRIED).round().astype(int)).tolist():
            scales = moments(states.read(block, [array], layer) for block in states.blocks(training, [array]))[array]
            with seeded(seed, states.device):
                scorer = OneLayer(array, layer, *scales).to(states.device)
                optimiser = torch.optim.Adam(scorer.parameters(), fused=True)
                for _ in range(EPOCHS):
                    for batch in shuffled_batches(training, 64):
                        scores, right = scorer(scorer.read(states, batch)), labels_of(batch, states.device)
                        nn.functional.binary_cross_entropy_with_logits(scores, right.float()).backward()
                        optimiser.step()
                        optimiser.zero_grad()
                    best.offer(scorer, merit(scorer.score(states, validation), validation["right"].to_numpy()))
        return best.module, rows

    return fit_layers


def trained_baselines(trial: Trial, states: InnerStates, witness: Witness) -> Iterator[tuple[str, Fit, InnerStates]]:
    if "mlp" in states.names:
        yield "one layer", one_layer("mlp"), states
    else:
        log.warning("The one-layer baseline is left out: it needs stores that were extracted with --save mlp.")
    if "residual" not in states.names:
        rows = trial.balanced
        with witness.residuals(rows) as dataset:
            states = InnerStates([dataset], rows.assign(store=0, row=range(len(rows))), ["residual"], 1, trial.device)
    yield "SAPLMA", one_layer("residual"), states


def saved_arrays(trial: Trial) -> list[str]:
    """Those that baselines read, if every store has them."""
    numbers = trial.balanced["store"].unique()
    return [name for name in ("mlp", "residual") if all(name in trial.datasets[number] for number in numbers)]


def baselines(trial: Trial, witness: Witness) -> Records:
    rows = capped(trial.balanced, trial.detector.request["options"]["rows"])
    states = trial.states(trial.balanced, [*saved_arrays(trial), "top_id", "logprob"])
    records = []
    for name, method, own in trained_baselines(trial, states, witness):
        log.info(f"Fitting the {name} baseline.")
        records += named(tested(fit(method, own, rows, trial.seed), own, rows, by_relation=True), method=name)

    final = states.read(rows, ["top_id", "logprob"], -1)
    rows = rows.assign(token=final["top_id"][:, 0].cpu().numpy(), logprob=final["logprob"].cpu().numpy())
    counts = side_of(rows, TRAIN).groupby("token")["right"].agg(["sum", "size"])
    odds = np.log((counts["sum"] + 0.5) / (counts["size"] - counts["sum"] + 0.5))
    fewer = capped(rows, 800)  # the model's time goes mostly to test rows
    for name, some, score in [
        ("token only", rows, lambda some: some["token"].map(odds).fillna(0).to_numpy()),
        ("output probability", rows, lambda some: some["logprob"].to_numpy()),
        ("asking the model", fewer, witness.asked),
        ("SelfCheckGPT", fewer, lambda some: _agreement(some, witness.sampled(some, SAMPLES, trial.seed))),
    ]:
        log.info(f"Measuring the {name} baseline.")
        validation, test = side_of(some, VALIDATION, *BALANCED), side_of(some, TEST, *BALANCED)
        fitting, testing = (np.tile(score(part)[:, None], len(MIXES)) for part in (validation, test))
        records += named(figures(test, testing, calibrations(validation, fitting), BALANCED, True), method=name)
    return records


def _agreement(rows: pd.DataFrame, samples: np.ndarray) -> np.ndarray:
    """The share of samples whose first word is the greedy answer's."""
    return (np.vectorize(first_word, [object])(samples) == rows["said"].map(first_word).to_numpy()[:, None]).mean(1)
