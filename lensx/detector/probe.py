"""The default detector: small networks on every layer's lens readings and the main directions of its activations."""

import copy
import math
from collections.abc import Sequence

import pandas as pd
import torch
import xarray as xr
from torch import Tensor, nn

from lensx.detector.scorer import Scorer, labels_of, seeded
from lensx.detector.splitting import MIXES, NATURAL, TRAIN, side_of
from lensx.detector.states import Batch, InnerStates, moments

ALWAYS, IF_SAVED = ["rank", "logprob", "entropy", "top_logprob"], ["top_similarity", "mlp"]
DIRECTIONS = 768  # of activations, shared among the blocks
SAMPLE = 4096  # rows that the scales and directions are found on
MEMBERS, WIDTH = 4, 128
EPOCHS, BATCH, FEWEST_STEPS, LEARNING_RATE, DECAY, DROPOUT = 20, 128, 100, 3e-3, 0.1, 0.4
FARTHEST = 6.0  # deviations; a stranger value counts as this strange


def probe_arrays(datasets: Sequence[xr.Dataset]) -> list[str]:
    return ALWAYS + [name for name in IF_SAVED if all(name in dataset for dataset in datasets)]


def _features(batch: Batch, k: int) -> dict[str, Tensor]:
    """Each is [rows, layers, values]."""
    top = batch["top_logprob"][..., :k]
    found = {
        "ranks": torch.stack([batch["rank"].log(), batch["logprob"]], 2),
        "probabilities": torch.cat([top.exp(), top[..., :2].diff(), batch["entropy"][..., None]], 2),
    }
    found |= {"similarities": batch["top_similarity"][..., :k]} if "top_similarity" in batch else {}
    return found | ({"activations": batch["mlp"]} if "mlp" in batch else {})


class Probe(Scorer):
    directions: Tensor  # [blocks, neurons, directions]

    def __init__(self, arrays: list[str], shapes: dict[str, list[int]], k: int) -> None:
        super().__init__()
        self.settings, self.arrays = {"arrays": arrays, "shapes": shapes, "k": k}, arrays
        for name, shape in shapes.items():
            self.register_buffer(f"{name}_mean", torch.zeros(shape))
            self.register_buffer(f"{name}_scale", torch.ones(shape))
        blocks, neurons = shapes.get("activations", (1, 0))
        self.register_buffer("directions", torch.randn(blocks, neurons, min(math.ceil(DIRECTIONS / blocks), neurons)))
        width = sum(math.prod(shape) for shape in shapes.values()) + blocks * (self.directions.shape[2] - neurons)
        self.members = nn.ModuleList(
            nn.Sequential(nn.Linear(width, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 1))
            for _ in range(MEMBERS)
        )
        # Balanced rows hide that the model is nearly always wrong in some relations. These learn that too.
        self.natural = copy.deepcopy(self.members)

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        found = _features({name: batch[name] for name in self.arrays}, self.settings["k"])
        return {
            name: (x - self.get_buffer(f"{name}_mean"))
            .mul_(self.get_buffer(f"{name}_scale"))
            .clamp_(-FARTHEST, FARTHEST)
            for name, x in found.items()
        }

    def project(self, activations: Tensor) -> Tensor:
        return (activations.transpose(0, 1) @ self.directions).transpose(0, 1)

    def summary(self, inputs: Batch) -> Tensor:
        return torch.cat(
            [(self.project(x) if name == "activations" else x).flatten(1) for name, x in inputs.items()], 1
        )

    def forward(self, inputs: Batch) -> Tensor:
        return _vote(self.members, self.summary(inputs))

    def by_mix(self, inputs: Batch) -> Tensor:
        summary = self.summary(inputs)
        return torch.stack([_vote(self.natural if mix == NATURAL else self.members, summary) for mix in MIXES], 1)


def _vote(members: nn.ModuleList, summary: Tensor) -> Tensor:
    return torch.cat([member(summary) for member in members], 1).mean(1)


def fit_probe(
    states: InnerStates, rows: pd.DataFrame, seed: int, arrays: list[str] | None = None
) -> tuple[Probe, pd.DataFrame]:
    training, arrays, k = side_of(rows, TRAIN), arrays or states.names, states.shapes["top_logprob"][1]
    sample = training[:SAMPLE]
    scales = moments(_features(states.read(block, arrays), k) for block in states.blocks(sample, arrays))
    with seeded(seed, states.device):
        probe = Probe(arrays, {name: list(mean.shape) for name, (mean, _) in scales.items()}, k).to(states.device)
        for name, (mean, deviation) in scales.items():
            floor = 0.3 * deviation.mean() * (name == "activations")  # a neuron that is nearly dead stays quiet
            probe.get_buffer(f"{name}_mean").copy_(mean)
            probe.get_buffer(f"{name}_scale").copy_(torch.where(deviation > 1e-6, 1 / (deviation + floor), 0))
        if "activations" in scales:
            _find_directions(probe, states, sample)
        for members, own in [(probe.members, training), (probe.natural, side_of(rows, TRAIN, NATURAL))]:
            if len(own):  # the studies have no natural mix
                _train(members, probe.over(states, own, probe.summary), labels_of(own, states.device).float())
    return probe.eval(), rows


def _find_directions(probe: Probe, states: InnerStates, rows: pd.DataFrame) -> None:
    """Each block's principal components, by one step of subspace iteration from random directions."""

    def covariance_times_directions() -> Tensor:
        blocks = (probe.read(states, block)["activations"] for block in states.blocks(rows, probe.arrays))
        return sum((x.permute(1, 2, 0) @ probe.project(x).transpose(0, 1) for x in blocks), torch.tensor(0)) / len(rows)

    probe.directions = torch.linalg.qr(covariance_times_directions()).Q.contiguous()
    variances, turn = torch.linalg.eigh(probe.directions.mT @ covariance_times_directions())
    # Halfway to whitening, so that the main directions still count for more; and of unit variance on average.
    variances = variances.clamp(min=1e-6 * variances.max().item() + 1e-12)
    probe.directions = probe.directions @ (turn * (variances**-0.25 / variances.sqrt().mean().sqrt())[:, None])


def _train(members: nn.ModuleList, summaries: Tensor, right: Tensor) -> None:
    steps = max(EPOCHS * len(right) // BATCH, FEWEST_STEPS)
    optimiser = torch.optim.AdamW(members.parameters(), LEARNING_RATE, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, steps)
    for _ in range(steps):
        for member in members:
            some = torch.randint(len(right), (BATCH,), device=right.device)
            thinned = summaries.index_select(0, some)
            thinned.mul_(torch.rand_like(thinned).gt_(DROPOUT)).div_(1 - DROPOUT)
            nn.functional.binary_cross_entropy_with_logits(member(thinned)[:, 0], right[some]).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
