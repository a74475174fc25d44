"""LLM Factoscope (He et al.): a Siamese network, whose verdict is that of the nearest row in a support set."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from lensx.console import log, progress
from lensx.detector.branches import WIDTH, branch
from lensx.detector.metrics import merit
from lensx.detector.scorer import Best, Scorer, labels_of, seeded, shuffled_batches
from lensx.detector.splitting import TRAIN, VALIDATION, balanced_sample, side_of
from lensx.detector.states import Batch, InnerStates, moments

# In the order in which the paper adds them, with the store's array for each.
FEATURES = {"activations": "mlp", "ranks": "rank", "similarities": "top_similarity", "probabilities": "top_logprob"}
EMBEDDING, MARGIN, BATCH, LEARNING_RATE, EPOCHS, SUPPORT = 64, 1.0, 64, 1e-3, 30, 100


def paper_features(batch: Batch, k: int) -> dict[str, Tensor]:
    """Those that the batch has, for layers 1 to L. Activations are not yet standardised."""
    found = {}
    if "mlp" in batch:
        found["activations"] = batch["mlp"]
    if "rank" in batch:
        found["ranks"] = 1 / batch["rank"][:, 1:]
    if "top_similarity" in batch:
        found["similarities"] = nn.functional.pad(batch["top_similarity"][:, 2:, :k], (0, 0, 1, 0))
    if "top_logprob" in batch:
        found["probabilities"] = batch["top_logprob"][:, 1:, :k].exp()
    return found


class Factoscope(Scorer):
    threshold_is_zero = True
    support: Tensor
    support_right: Tensor

    def __init__(
        self, shapes: dict[str, list[int]], k: int, plain: Sequence[str], mean: float, deviation: float
    ) -> None:
        super().__init__()
        self.settings = {"shapes": shapes, "k": k, "plain": list(plain), "mean": mean, "deviation": deviation}
        self.arrays = [FEATURES[name] for name in shapes]
        self.branches = nn.ModuleDict({name: branch(shape, name in plain) for name, shape in shapes.items()})
        self.mix = nn.Linear(WIDTH * len(shapes), EMBEDDING)
        self.register_buffer("support", torch.empty(0, EMBEDDING))
        self.register_buffer("support_right", torch.empty(0, dtype=torch.bool))

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        found = paper_features({name: batch[name] for name in self.arrays}, self.settings["k"])
        if "activations" in found:
            found["activations"] = (found["activations"] - self.settings["mean"]) / self.settings["deviation"]
        return found

    def embed(self, inputs: Batch) -> Tensor:
        joined = torch.cat([part(inputs[name]) for name, part in self.branches.items()], 1)
        return nn.functional.normalize(self.mix(joined).relu())

    def forward(self, inputs: Batch) -> Tensor:
        """How much nearer the nearest right row is than the nearest wrong one."""
        far = distances(self.embed(inputs), self.support)
        return far[:, ~self.support_right].amin(1) - far[:, self.support_right].amin(1)

    def take_support(self, states: InnerStates, rows: pd.DataFrame) -> None:
        self.support = torch.cat([self.support, self.over(states, rows, self.embed)])
        self.support_right = torch.cat([self.support_right, labels_of(rows, states.device)])

    def forget_support(self) -> None:
        self.support, self.support_right = self.support[:0], self.support_right[:0]


def distances(left: Tensor, right: Tensor) -> Tensor:
    return torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist")


def triplet_loss(embedded: Tensor, right: Tensor) -> Tensor:
    """The mean over every triplet of the batch, so that a row is embedded once and not three times."""
    far, alike = distances(embedded, embedded), right[:, None] == right
    triplets = (alike & ~torch.eye(len(right), dtype=torch.bool, device=right.device))[:, :, None] & ~alike[:, None]
    return ((far[:, :, None] - far[:, None] + MARGIN).relu() * triplets).sum() / triplets.sum().clamp(min=1)


def fit_factoscope(
    states: InnerStates,
    rows: pd.DataFrame,
    seed: int,
    *,
    epochs: int = EPOCHS,
    support: int = SUPPORT,
    features: Sequence[str] = tuple(FEATURES),
    k: int | None = None,
    plain: Sequence[str] = (),
) -> tuple[Factoscope, pd.DataFrame]:
    """The epoch that is best on validation rows; and the rows that are left once the support set has taken its own."""
    training, validation = side_of(rows, TRAIN), side_of(rows, VALIDATION)
    supporting = balanced_sample(validation, min(support, len(validation) // 2))
    shared = rows["group"].isin(supporting["group"])
    if side_of(rows[~shared], VALIDATION)["right"].nunique() < 2:  # so few facts that paraphrases must stay
        shared = rows.index.isin(supporting.index)
    rows = rows[~shared]
    validation = side_of(rows, VALIDATION)

    k = k or states.shapes["top_logprob"][1]
    sample = paper_features(states.read(training[:1], [FEATURES[name] for name in features]), k)
    shapes = {name: list(values.shape[1:]) for name, values in sample.items()}
    means, deviations = moments(states.read(block, ["mlp"]) for block in states.blocks(training, ["mlp"]))["mlp"]
    scale: Any = {"mean": means.mean().item(), "deviation": (deviations.square().mean() + means.var()).sqrt().item()}
    best = Best()
    with seeded(seed, states.device), progress(epochs * len(training), "rows") as show:
        network = Factoscope(shapes, k, plain, **scale).to(states.device)
        optimiser, done = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True), 0
        for epoch in range(1, epochs + 1):
            network.train()
            for batch in shuffled_batches(training, BATCH):
                triplet_loss(network.embed(network.read(states, batch)), labels_of(batch, states.device)).backward()
                optimiser.step()
                optimiser.zero_grad()
                show(done := done + len(batch))
            network.forget_support()
            network.take_support(states, supporting)
            best.offer(network, measured := merit(network.score(states, validation), validation["right"].to_numpy()))
            log.info(f"Epoch {epoch} of {epochs}: the mean of accuracy and AUROC on validation rows is {measured:.3f}.")
    return best.module, rows
