"""What every detector and baseline is to the rest: a module that gives rows a score, higher for right answers."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lensx.detector.splitting import MIXES
from lensx.detector.states import Batch, InnerStates

Calibration = dict[str, list[float]]  # by mix: the slope and intercept that turn a score into log-odds


class Scorer(nn.Module):
    settings: dict[str, Any]  # its constructor's arguments, as JSON
    arrays: list[str]  # what it reads of a store
    within: tuple[int, ...] = ()  # the one layer that it reads of them, if only one
    threshold_is_zero = False  # whether its method fixes the verdict, which calibration must then keep

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        """Each kind of inner state as `forward` takes it: [rows, layers, ...], ending with the last layer."""
        raise NotImplementedError

    def by_mix(self, inputs: Batch) -> Tensor:
        """[rows, mixes]. Most methods have one score for all."""
        return self(inputs)[:, None].expand(-1, len(MIXES))

    def read(self, states: InnerStates, rows: pd.DataFrame) -> dict[str, Tensor]:
        return self.inputs(states.read(rows, self.arrays, *self.within))

    def score(self, states: InnerStates, rows: pd.DataFrame) -> np.ndarray:
        return self.over(states, rows, self).cpu().numpy()

    def scores(self, states: InnerStates, rows: pd.DataFrame) -> np.ndarray:
        return self.over(states, rows, self.by_mix).cpu().numpy()

    @torch.no_grad()
    def over(self, states: InnerStates, rows: pd.DataFrame, function: Callable[..., Tensor]) -> Tensor:
        self.eval()
        return torch.cat([function(self.read(states, block)) for block in states.blocks(rows, self.arrays)])


class Best:
    """Remembers a module as it was when it measured highest."""

    def __init__(self) -> None:
        self.merit = -np.inf
        self.module: Any = None

    def offer(self, module: Any, merit: float) -> None:
        if self.module is None or merit > self.merit:
            self.merit, self.module = merit, copy.deepcopy(module)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Training repeats, needs no say-so to take gradients, and leaves the caller's random numbers alone."""
    with torch.random.fork_rng([device] * (device.type == "cuda")), torch.enable_grad():
        torch.manual_seed(seed)
        yield


def shuffled_batches(rows: pd.DataFrame, size: int) -> list[pd.DataFrame]:
    """Of nearly equal sizes, so that none is too small to normalise."""
    return [rows.iloc[some.numpy()] for some in torch.randperm(len(rows)).tensor_split(-(-len(rows) // size))]


def labels_of(rows: pd.DataFrame, device: torch.device) -> Tensor:
    return torch.tensor(rows["right"].to_numpy(), device=device)
