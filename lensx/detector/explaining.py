"""What a detector looks at, how inner states differ between right and wrong answers, and how true its numbers are."""

from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor

from lensx.analyses.intervals import clustered_mean
from lensx.detector.detector import Detector
from lensx.detector.factoscope import FEATURES, paper_features
from lensx.detector.metrics import bin_of
from lensx.detector.scorer import Scorer
from lensx.detector.splitting import MIXES, TEST, TRAIN, side_of
from lensx.detector.states import Batch, InnerStates
from lensx.detector.trial import Records, Trial, named, with_probability

STEPS = 32
ATTRIBUTED_ROWS = 32  # of each kind of answer
TOP_NEURONS = 0.01


@torch.enable_grad()
def integrated_gradients(scorer: Scorer, inputs: Batch, steps: int = STEPS) -> dict[str, Tensor]:
    """Each input's part in the score's rise from all-zero inputs (Sundararajan et al.), by the midpoint rule."""
    totals = {name: torch.zeros_like(values) for name, values in inputs.items()}
    for step in range(steps):
        between = {name: (values * ((step + 0.5) / steps)).requires_grad_() for name, values in inputs.items()}
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN's GRU has no gradient outside training
            slopes = torch.autograd.grad(scorer.eval()(between).sum(), list(between.values()))
        for total, slope in zip(totals.values(), slopes):
            total += slope
    return {name: totals[name] * values / steps for name, values in inputs.items()}


def attribution(trial: Trial, detector: Detector) -> Records:
    """Figure 11: the parts in the score, summed within each layer."""
    rows = side_of(trial.test, TEST).groupby("kind").head(ATTRIBUTED_ROWS)
    scorer, states = detector.scorer, trial.states(rows, [*detector.scorer.arrays, "rank"])

    def parts(block: pd.DataFrame) -> Batch:
        found = integrated_gradients(scorer, scorer.read(states, block))
        return {name: values.reshape(*values.shape[:2], -1).sum(2) for name, values in found.items()}

    return _by_layer(states, rows, parts)


def inner_states(trial: Trial) -> Records:
    """Figures 1 to 3, as means over the test rows. Factual neurons are found on the training rows."""
    known, rows = side_of(trial.known, TRAIN), side_of(trial.test, TEST)
    known = known[known["right"]]
    states = trial.states(pd.concat([known, rows]), list(FEATURES.values()))
    top = max(round(states.shapes["mlp"][1] * TOP_NEURONS), 1)
    often = torch.zeros(states.shapes["mlp"], device=states.device)
    for block in states.blocks(known, ["mlp"]):
        highest = states.read(block, ["mlp"])["mlp"].topk(top).indices.transpose(0, 1).flatten(1)
        often.scatter_add_(1, highest, torch.ones_like(highest, dtype=often.dtype))
    factual = often.topk(top).indices

    def means(block: pd.DataFrame) -> Batch:
        found = paper_features(states.read(block, states.names), 1)
        return {
            "activation of factual neurons": found["activations"].take_along_dim(factual[None], 2).mean(2),
            "1 / rank of the prediction": found["ranks"],
            "best token's similarity": found["similarities"][..., 0],
            "best token's probability": found["probabilities"][..., 0],
        }

    return _by_layer(states, rows, means)


def _by_layer(states: InnerStates, rows: pd.DataFrame, measure: Callable[[pd.DataFrame], Batch]) -> Records:
    """`measure` gives [rows, layers] values that end with the last layer."""
    records = []
    for kind, own in rows.groupby("kind"):
        measured = [measure(block) for block in states.blocks(own, states.names, 32)]
        for feature in measured[0]:
            values = torch.cat([part[feature] for part in measured]).cpu().numpy()
            estimates = clustered_mean(values, own["group"].to_numpy(), False).T.tolist()
            for layer, (mean, low, high) in enumerate(estimates, states.shapes["rank"][0] - values.shape[1]):
                cell = {"feature": feature, "kind": kind, "layer": layer}
                records.append(cell | {"value": mean, "low": low, "high": high, "n": len(own)})
    return records


def reliability(trial: Trial, detector: Detector) -> Records:
    """For each tenth of the range of probabilities, the share of test rows that are right."""
    rows = trial.test
    scores = detector.scorer.scores(trial.states(rows, detector.scorer.arrays), rows)
    records = []
    for mix in MIXES:
        own = with_probability(rows, scores, detector.calibration, mix)
        for _, some in own.groupby(bin_of(own["probability"].to_numpy())):
            estimates = clustered_mean(some["right"].to_numpy(), some["group"].to_numpy(), True).tolist()
            cell = {"probability": some["probability"].mean(), **dict(zip(("value", "low", "high"), estimates))}
            records += named([cell | {"n": len(some)}], against=mix)
    return records
